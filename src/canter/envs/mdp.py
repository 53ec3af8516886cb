"""Moving from one step's TensorDict to the next one's."""

from collections.abc import Iterable
from functools import lru_cache

from tensordict import LazyStackedTensorDict, NestedKey, TensorDict, TensorDictBase
from tensordict.utils import is_non_tensor
from torch import Tensor

from canter.data.keys import as_key, path_of

_Keys = tuple[NestedKey, ...]


class _Plan:
    """What to do with the entries of one level: those of the root, and those under "next"."""

    def __init__(self) -> None:
        self.drop_old: list[str] = []
        self.keep_old: list[str] = []
        self.drop_new: list[str] = []
        self.below: dict[str, _Plan] = {}
        self.visits_old: set[str] = set()  # The names that are in `keep_old`, or lead to one that is.

    def add(self, action: str, keys: Iterable[NestedKey]) -> None:
        for key in keys:
            plan = self
            *above, name = path_of(as_key(key))
            for branch in above:
                if action == "keep_old":
                    plan.visits_old.add(branch)
                plan = plan.below.setdefault(branch, _Plan())
            if action == "keep_old":
                plan.visits_old.add(name)
            getattr(plan, action).append(name)


_NOTHING = _Plan()


@lru_cache(maxsize=256)
def _plan(no_reward: bool, no_done: bool, no_action: bool, rewards: _Keys, dones: _Keys, actions: _Keys) -> _Plan:
    plan = _Plan()
    plan.add("drop_old", ["next", *rewards, *dones])
    plan.add("drop_old" if no_action else "keep_old", actions)
    plan.add("drop_new", [*(rewards if no_reward else ()), *(dones if no_done else ())])
    return plan


def _merge(old: TensorDictBase, new: TensorDictBase, plan: _Plan, keep_other: bool) -> TensorDict | None:
    """One level of the result, or None if it is empty. Either side may be None."""
    if old is None or not (keep_other or plan.visits_old):
        entries = {}
    elif keep_other:
        entries = dict(old.items())
        for name in plan.drop_old:
            if name in entries:
                del entries[name]
    else:
        entries = {name: value for name, value in old.items() if name in plan.visits_old}
    if new is not None:
        for name, value in new.items():
            if name in plan.drop_new:
                continue
            if type(value) is not Tensor and _is_branch(value):
                # Kept apart until the loop below, which merges the two sides.
                value = entries.get(name), value
            entries[name] = value
    for value in entries.values():
        if type(value) is not Tensor:
            entries = _merge_branches(entries, plan, keep_other)
            break
    if not entries:
        return None
    source = new if old is None else old
    # The entries were checked when they entered `source`, and checking again would double the cost.
    return TensorDict._new_unsafe(entries, source.batch_size, source.device, nested=False)


def _is_branch(value: object) -> bool:
    return type(value) is TensorDict or (isinstance(value, TensorDictBase) and not is_non_tensor(value))


def _merge_branches(entries: dict[str, object], plan: _Plan, keep_other: bool) -> dict[str, object]:
    merged = {}
    for name, value in entries.items():
        if type(value) is tuple or (type(value) is not Tensor and _is_branch(value)):
            old, new = value if type(value) is tuple else (value, None)
            value = _merge(old, new, plan.below.get(name, _NOTHING), keep_other or name in plan.keep_old)
        if value is not None:
            merged[name] = value
    return merged


def _advanced(data: TensorDictBase, plan: _Plan, keep_other: bool) -> TensorDictBase:
    if type(data) is LazyStackedTensorDict:  # Each member has keys of its own.
        members = [_advanced(member, plan, keep_other) for member in data.tensordicts]
        return LazyStackedTensorDict(*members, stack_dim=data.stack_dim)
    result = _merge(data, data["next"], plan, keep_other)
    return data.empty() if result is None else result


def step_mdp(
    tensordict: TensorDictBase,
    next_tensordict: TensorDictBase | None = None,
    keep_other: bool = True,
    exclude_reward: bool = True,
    exclude_done: bool = False,
    exclude_action: bool = True,
    reward_keys: NestedKey | list[NestedKey] = "reward",
    done_keys: NestedKey | list[NestedKey] = "done",
    action_keys: NestedKey | list[NestedKey] = "action",
) -> TensorDictBase:
    """A new TensorDict with what `tensordict` has under "next" at its root. Tensors are shared, not copied.

    `keep_other` carries over root entries that "next" does not replace. `exclude_reward`, `exclude_done` and
    `exclude_action` leave out `reward_keys`, `done_keys` and `action_keys`, each of which is one key or a list.
    The result is written into `next_tensordict` if one is given.
    """
    plan = _plan(
        exclude_reward,
        exclude_done,
        exclude_action,
        tuple(reward_keys) if type(reward_keys) is list else (reward_keys,),
        tuple(done_keys) if type(done_keys) is list else (done_keys,),
        tuple(action_keys) if type(action_keys) is list else (action_keys,),
    )
    result = _advanced(tensordict, plan, keep_other)
    return result if next_tensordict is None else next_tensordict.update(result)
