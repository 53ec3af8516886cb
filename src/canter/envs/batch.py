"""What batches of envs share, whether their members are in this process or in workers."""

from collections.abc import Callable, Sequence
from functools import partial, wraps
from typing import Any

import numpy as np
import torch
from tensordict import LazyStackedTensorDict, TensorDictBase

from canter.data.columns import Row
from canter.data.composite import Composite
from canter.data.keys import Key
from canter.data.non_tensor import NonTensor
from canter.data.specs import Bounded, Unbounded
from canter.envs.base import ArrayEnv, EnvBase
from canter.envs.rollout import Policy
from canter.envs.spec_set import KINDS, Layout

_METHOD = "__method__"  # What a member's method is read as, since a bound one cannot leave its process.


def check_alike(layouts: Sequence[Layout], optional: Sequence[Key] = ()) -> None:
    """Refuse members whose data could not be stacked. Any may lack the `optional` keys."""
    forms = [layout.forms(*KINDS) for layout in layouts]
    for key in {key: None for each in forms for key in each}:
        (first, form), *others = [
            (i, x.get(key, "missing")) for i, x in enumerate(forms) if key in x or key not in optional
        ]
        for index, other in others:
            if other != form:
                raise ValueError(
                    f"Envs {first} and {index} cannot be batched: {key!r} is {form} in one and {other} in the other."
                )


def _stacked(layouts: Sequence[Layout], kind: str) -> Composite:
    """A batch's specs, in which each member keeps its own bounds."""
    union = Composite(shape=layouts[0].specs[kind].shape, device=layouts[0].specs[kind].device)
    for layout in [layouts[0], *(x for x in layouts[1:] if x.leaves(kind).keys() != layouts[0].leaves(kind).keys())]:
        union.update(layout.specs[kind].clone())
    stacked = union.expand(len(layouts), *union.shape)
    for key, spec in union.items(True, True):
        specs = [layout.leaves(kind).get(key, spec) for layout in layouts]
        odd = [index for index, other in enumerate(specs) if other != spec and other.to(spec.device) != spec]
        if not odd:
            continue
        if all(isinstance(other, Bounded) for other in specs):
            low, high = (torch.stack([getattr(other, end).cpu() for other in specs]) for end in ("low", "high"))
            stacked[key] = Bounded(low, high, device=spec.device, dtype=spec.dtype)
        elif kind == "action":
            raise ValueError(
                f"Envs 0 and {odd[0]} cannot be batched: {key!r} is {spec} in one and {specs[odd[0]]} in the other."
            )
        elif not isinstance(spec, NonTensor):
            stacked[key] = Unbounded(stacked[key].shape, spec.device, spec.dtype)
    return stacked


class Batch(ArrayEnv):
    """An attribute that the batch lacks is read from each member, as a list, and a method is called on each.
    `batch[index]` is a batch of some of the same members, which closing it leaves open.

    Members may differ in which observations they have. `reset`, `step` and `rollout` then work on lazy stacks, and the
    specs hold every member's keys. Transforms and collectors refuse such a batch.
    """

    num_workers: int
    _single_task = True
    _borrowed = False  # Whether its members are another batch's, and so not its to close.

    def _stack(self, layouts: Sequence[Layout], device: torch.device | str | None) -> None:
        seen = [layout.leaves("observation") for layout in layouts]
        every = list({key: None for own in seen for key in own})
        check_alike(layouts, every)
        ArrayEnv.__init__(self, device=device, batch_size=(len(layouts), *layouts[0].specs["done"].shape))
        self._set_specs({kind: _stacked(layouts, kind) for kind in KINDS})
        self.num_workers, self._layouts = len(layouts), list(layouts)
        self._absent = [[key for key in every if key not in own] for own in seen]
        self._single_task = not any(self._absent)

    def _each(self, function: Callable[[EnvBase], object]) -> list[object]:
        """What `function` gives for each member, where that member is."""
        raise NotImplementedError

    def _part(self, members: list[int]) -> "Batch":
        raise NotImplementedError

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name in ("envs", "unwrapped") or "_layouts" not in vars(self) or self.is_closed:
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        found = self._each(partial(_read_or_fail, name=name))
        if failures := [value for value in found if isinstance(value, AttributeError)]:
            raise failures[0]
        if not any(isinstance(value, str) and value == _METHOD for value in found):
            return found
        return lambda *args, **kwargs: self._each(lambda env: getattr(env, name)(*args, **kwargs))

    def __getitem__(self, index: int | slice | Sequence[int] | np.ndarray | torch.Tensor) -> "Batch":
        picked = np.arange(self.num_workers)[index.tolist() if isinstance(index, torch.Tensor) else index]
        members = np.atleast_1d(picked).tolist()
        if not members or picked.ndim > 1 or len(set(members)) < len(members):
            raise IndexError(f"The index must pick at least one env, and each only once, but it picks {members}.")
        return self._part(members)

    # Where the members have different keys, rows have them all, with blanks that no TensorDict shows.

    def reset_row(self, row: Row, mask: np.ndarray) -> Row:
        if not self._single_task:
            check_alike(self._layouts)
        return super().reset_row(row, mask)

    def _padded(self, data: TensorDictBase) -> TensorDictBase:
        blanks = self.full_observation_spec.zero()
        shared = [key for key in data.keys(True, True) if key[0] != "next"]
        members = zip(blanks.unbind(0), data.unbind(0), strict=True)
        return torch.stack(
            [blank.update(own.select(*blank.keys(True, True), *shared, strict=False)) for blank, own in members]
        )

    def _apart(self, data: TensorDictBase) -> list[TensorDictBase]:
        return [member.exclude(*absent) for member, absent in zip(data.unbind(0), self._absent, strict=True)]

    def reset(self, tensordict: TensorDictBase | None = None, **kwargs: object) -> TensorDictBase:
        if self._single_task:
            return super().reset(tensordict, **kwargs)
        given = None if tensordict is None else self._padded(tensordict)
        return LazyStackedTensorDict(*self._apart(super().reset(given, **kwargs)))

    def step(self, tensordict: TensorDictBase) -> TensorDictBase:
        if self._single_task:
            return super().step(tensordict)
        return tensordict.set(
            "next", LazyStackedTensorDict(*self._apart(super().step(self._padded(tensordict))["next"]))
        )

    @wraps(EnvBase.rollout)
    def rollout(
        self,
        max_steps: int,
        policy: Policy | None = None,
        callback: Callable[[EnvBase, TensorDictBase], object] | None = None,
        **options: Any,
    ) -> TensorDictBase:
        if self._single_task:
            return super().rollout(max_steps, policy, callback, **options)
        return self._lazy_rollout(max_steps, policy or self.rand_action, callback, **options)

    def _lazy_rollout(
        self,
        max_steps: int,
        policy: Policy,
        callback: Callable[[EnvBase, TensorDictBase], object] | None,
        *,
        auto_reset: bool = True,
        auto_cast_to_device: bool = True,
        break_when_any_done: bool = True,
        tensordict: TensorDictBase | None = None,
        return_contiguous: bool = False,
        trust_policy: bool = False,
    ) -> TensorDictBase:
        if return_contiguous:
            check_alike(self._layouts)
        data, steps = self.reset(tensordict) if auto_reset or tensordict is None else tensordict.copy(), []
        for _ in range(max_steps):
            steps.append(self.step(policy(data)))
            data = self.step_mdp(steps[-1])
            if callback is not None:
                callback(self, data)
            if (ended := data["done"]).any():
                if break_when_any_done:
                    break
                data = self.reset(data.set("_reset", ended))
        members = zip(*(step.unbind(0) for step in steps), strict=True)
        by_member: list[TensorDictBase] = [torch.stack(own, -1) for own in members]
        return LazyStackedTensorDict(*(own.refine_names(..., "time") for own in by_member))


def _read_or_fail(env: EnvBase, name: str) -> object:
    try:
        return _METHOD if callable(found := getattr(env, name)) else found
    except AttributeError as error:  # Raised in a worker, it would close the batch.
        return error
