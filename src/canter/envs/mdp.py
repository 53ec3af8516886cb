"""Moving from one step's TensorDict to the next one's."""

from functools import lru_cache
from typing import Any

from tensordict import TensorDict, TensorDictBase
from tensordict.utils import is_non_tensor
from torch import Tensor

from canter.data.keys import as_key, path_of


class _Plan:
    """What to do with the entries of one level: those of the root, and those under "next"."""

    def __init__(self) -> None:
        self.drop_old: list[str] = []
        self.keep_old: list[str] = []
        self.drop_new: list[str] = []
        self.below: dict[str, _Plan] = {}

    def add(self, action: str, keys: Any) -> None:
        for key in keys:
            plan = self
            *above, name = path_of(as_key(key))
            for branch in above:
                plan = plan.below.setdefault(branch, _Plan())
            getattr(plan, action).append(name)


_NOTHING = _Plan()


@lru_cache(maxsize=256)
def _plan(no_reward: bool, no_done: bool, no_action: bool, rewards: Any, dones: Any, actions: Any) -> _Plan:
    plan = _Plan()
    plan.add("drop_old", ["next", *rewards, *dones])
    plan.add("drop_old" if no_action else "keep_old", actions)
    plan.add("drop_new", [*(rewards if no_reward else ()), *(dones if no_done else ())])
    return plan


def _merge(old: Any, new: Any, plan: _Plan, keep_other: bool) -> Any:
    """One level of the result, or None if it is empty. Either side may be None."""
    before = {} if old is None or not (keep_other or plan.keep_old or plan.below) else dict(old.items())
    after = {} if new is None else dict(new.items())
    for name in plan.drop_new:
        after.pop(name, None)
    for name in plan.drop_old:
        before.pop(name, None)
    if keep_other:
        entries = {**before, **after}
    else:
        entries = {name: before[name] for name in (*plan.keep_old, *plan.below) if name in before}
        entries.update(after)
    for name, value in tuple(entries.items()):
        if type(value) is not Tensor and isinstance(value, TensorDictBase) and not is_non_tensor(value):
            whole = keep_other or name in plan.keep_old
            entries[name] = _merge(before.get(name), after.get(name), plan.below.get(name, _NOTHING), whole)
            if entries[name] is None:
                del entries[name]
    if not entries:
        return None
    source = old if new is None else new
    return TensorDict(entries, source.batch_size, source.device)


def step_mdp(
    tensordict: TensorDictBase,
    next_tensordict: TensorDictBase | None = None,
    keep_other: bool = True,
    exclude_reward: bool = True,
    exclude_done: bool = False,
    exclude_action: bool = True,
    reward_keys: Any = "reward",
    done_keys: Any = "done",
    action_keys: Any = "action",
) -> TensorDictBase:
    """A new TensorDict with the entries under "next" at its root. Tensors are shared, not copied.

    `keep_other` carries over root entries that "next" does not replace. Each `*_keys` is one key or a
    list of keys. The result is written into `next_tensordict` if one is given.
    """
    plan = _plan(
        exclude_reward,
        exclude_done,
        exclude_action,
        tuple(reward_keys) if type(reward_keys) is list else (reward_keys,),
        tuple(done_keys) if type(done_keys) is list else (done_keys,),
        tuple(action_keys) if type(action_keys) is list else (action_keys,),
    )
    result = _merge(tensordict, tensordict["next"], plan, keep_other)
    if result is None:
        result = tensordict.empty()
    return result if next_tensordict is None else next_tensordict.update(result)
