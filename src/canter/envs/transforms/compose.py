"""Several transforms as one."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import nn

from canter.data.composite import Composite
from canter.data.keys import Key, leaves_of
from canter.data.non_tensor import NonTensor
from canter.data.specs import Unbounded
from canter.envs.transforms.base import Transform

Function = Callable[[TensorDictBase], TensorDictBase]
Restage = Callable[[], None]


class _Function(Transform):
    def __init__(self, function: Function) -> None:
        super().__init__()
        self.function = function

    def _call(self, next_tensordict: TensorDictBase) -> TensorDictBase:
        if (result := self.function(next_tensordict)) is None:
            raise TypeError(f"As a transform, {self.function!r} must return the TensorDict.")
        return result

    def transform_observation_spec(self, spec: Composite) -> Composite:
        """What it writes is found by a trial on random values, since zeros are often no valid input."""
        layout = self.parent.row_layout
        with torch.random.fork_rng(devices=[]):
            trial = spec.rand().update(layout.specs["reward"].zero()).update(layout.specs["done"].zero())
            written = leaves_of(self._call(trial))
        for key in [key for key in spec.keys(True, True) if key not in written]:
            del spec[key]
        for key, value in written.items():
            old = spec.get(key)
            same = getattr(old, "shape", None) == value.shape and getattr(old, "dtype", None) == value.dtype
            if not (same or key in layout.signals or isinstance(old, NonTensor)):
                spec[key] = Unbounded(value.shape, dtype=value.dtype)
        return spec


def as_transform(given: Function) -> Transform:
    if isinstance(given, Transform):
        return given
    if (
        not callable(given)
        or isinstance(given, type)
        or (isinstance(given, nn.Module) and not hasattr(given, "in_keys"))
    ):
        raise TypeError(f"Expected a Transform, not {type(given).__name__}. A function of TensorDicts will do too.")
    return _Function(given)


def _through_members(method: str) -> Callable[..., Composite]:
    def transform_spec(self: "Compose", spec: Composite) -> Composite:
        for transform in self:
            spec = getattr(transform, method)(spec)
        return spec

    return transform_spec


class Compose(Transform):
    """Applies `transforms`, which may be functions of TensorDicts, in order: the first is nearest to the simulator."""

    _restage: Restage | None = None  # Tells the env that it is part of, if any, of a change.

    def __init__(self, *transforms: Function) -> None:
        super().__init__()
        self.transforms = nn.ModuleList(map(as_transform, transforms))
        self._fixed = "transforms", "in_keys", "out_keys"
        self._gather_keys()

    def _gather_keys(self) -> None:
        """What the members read from outside, and what they write."""
        read: dict[Key, None] = {}
        written: dict[Key, None] = {}
        for transform in self:
            read |= dict.fromkeys(key for key in transform.in_keys if key not in written)
            written |= dict.fromkeys(transform.out_keys)
        vars(self).update(in_keys=list(read), out_keys=list(written))

    def __iter__(self) -> Iterator[Any]:
        return iter(self.transforms)

    def __len__(self) -> int:
        return len(self.transforms)

    def __getitem__(self, index: int | slice) -> Any:
        return Compose(*list(self)[index]) if isinstance(index, slice) else self.transforms[index]

    def insert(self, index: int, transform: Function) -> "Compose":
        """Put `transform` before the one at `index`. An env that this is part of follows."""
        if not -len(self) <= index <= len(self):
            raise IndexError(f"Index {index} is outside these {len(self)} transforms.")
        index += len(self) * (index < 0)
        self.transforms.insert(index, as_transform(transform))
        try:
            if self._restage is not None:
                self._restage()
        except BaseException:
            del self.transforms[index]
            raise
        self._gather_keys()
        return self

    def append(self, transform: Function) -> "Compose":
        """Put `transform` last."""
        return self.insert(len(self), transform)

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        for transform in self:
            tensordict = transform(tensordict)
        return tensordict

    @property
    def _inverts(self) -> bool:
        return any(transform._inverts for transform in self)

    def _call(self, next_tensordict: TensorDictBase) -> TensorDictBase:
        for transform in self:
            next_tensordict = transform._call(next_tensordict)
        return next_tensordict

    def _inv_call(self, tensordict: TensorDictBase) -> TensorDictBase:
        for transform in reversed(list(self)):
            tensordict = transform.inv(tensordict)
        return tensordict

    def _step(self, tensordict: TensorDictBase, next_tensordict: TensorDictBase) -> TensorDictBase:
        for transform in self:
            next_tensordict = transform._step(tensordict, next_tensordict)
        return next_tensordict

    def _reset(self, tensordict: TensorDictBase, tensordict_reset: TensorDictBase) -> TensorDictBase:
        for transform in self:
            tensordict_reset = transform._reset(tensordict, tensordict_reset)
        return tensordict_reset

    def dump(self, **kwargs: object) -> None:
        """Have each recorder among the members `dump`, with `kwargs`."""
        for transform in self:
            if transform._has_own("dump"):
                transform.dump(**kwargs)

    transform_output_spec = _through_members("transform_output_spec")
    transform_input_spec = _through_members("transform_input_spec")
    transform_observation_spec = _through_members("transform_observation_spec")
    transform_reward_spec = _through_members("transform_reward_spec")
    transform_done_spec = _through_members("transform_done_spec")
    transform_state_spec = _through_members("transform_state_spec")
    transform_action_spec = _through_members("transform_action_spec")
