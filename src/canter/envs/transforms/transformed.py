"""An env seen through transforms."""

import itertools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase

from canter.data.columns import Row
from canter.data.composite import Composite
from canter.data.specs import Device
from canter.envs.base import ArrayEnv, EnvBase, Keywords, forwarded, resetting_with
from canter.envs.overrides import has_public_overrides
from canter.envs.spec_set import derived
from canter.envs.transforms.base import HOOKS, Transform
from canter.envs.transforms.compose import Compose, Function, as_transform
from canter.modules.guarded import Guarded, refuse_overrides

_SIDES = {"output": ("observation", "reward", "done"), "input": ("action", "state")}
_SPEC_METHODS = [name for name in vars(Transform) if name.startswith("transform_")]


class _Around(ArrayEnv):
    """An env that takes its rows in the form that the one beneath it does."""

    _beneath: EnvBase

    @property
    def takes_tensors(self) -> bool:
        return self._beneath.takes_tensors and self.row_layout.is_numeric

    @property
    def on_tensors(self) -> bool:
        return self._beneath.on_tensors and self.row_layout.is_numeric

    @property
    def _own_rand_action(self) -> Callable[[TensorDict], TensorDict] | None:
        if (own := super()._own_rand_action) is not None or (own := self._beneath._own_rand_action) is None:
            return own
        if self.row_layout.actions != self._beneath.row_layout.actions:
            raise TypeError("The env overrides rand_action, and a transform changes the form of its actions.")
        return own

    def rand_action(self, tensordict: TensorDictBase | None = None) -> TensorDictBase:
        if self._beneath._own_rand_action is None or self._own_rand_action is None:
            return super().rand_action(tensordict)
        return self._beneath.rand_action(tensordict)


class _Stage(_Around):
    """An env with one more transform."""

    def __init__(self, parent: EnvBase, transform: Transform) -> None:
        if transform.parent is not None:
            raise ValueError(f"This {type(transform).__name__} is already part of an env. Make a new one, or clone it.")
        refuse_overrides(type(transform), ["transform_env_device"], "Make the env on that device.")
        transform.attach_env(parent)
        super().__init__(device=parent.device, batch_size=transform.transform_env_batch_size(parent.batch_size))
        self.batch_locked, self._transform = parent.batch_locked or self.batch_size != parent.batch_size, transform
        self._beneath, self.resets_itself = parent, parent.resets_itself
        self._unrecorded = parent._unrecorded + transform._unrecorded
        if parent.on_tensors and parent.device is not None:
            transform.to(parent.device)
        # An env that resets itself must be told of an end that it has not made.
        unknown_ends = parent.resets_itself and transform._ends_episodes
        self.resets_by_mask = parent.resets_by_mask and transform._resets_by_mask and not unknown_ends
        in_graphs = vars(type(transform)).get("_in_graphs", False) and not has_public_overrides(parent)
        self.capturable = parent.capturable and in_graphs
        for side, kinds in _SIDES.items():
            given = {f"full_{kind}_spec": parent.row_layout.specs[kind].clone() for kind in kinds}
            specs = getattr(transform, f"transform_{side}_spec")(Composite(given, shape=parent.batch_size))
            self._set_specs({kind: specs[f"full_{kind}_spec"] for kind in kinds})

    def __getattr__(self, name: str) -> Any:
        return forwarded(self, name, "_beneath")

    def __repr__(self) -> str:
        return f"TransformedEnv({self._beneath!r}, {self._transform!r})"

    def _reset_arrays(self, row: Row, mask: np.ndarray) -> Row:
        return self._transform.reset_row(row, mask)

    def _step_arrays(self, row: Row) -> Row:
        return self._transform.step_row(row)

    step_row = _step_arrays  # Saves a call on every step.


def _members(transform: Transform) -> list[Transform]:
    if not isinstance(transform, Compose):
        return [transform]
    refuse_overrides(type(transform), [*HOOKS, *_SPEC_METHODS], "Put that in a Transform among its members.")
    return [member for inner in transform for member in _members(inner)]


class TransformedEnv(Guarded, _Around):
    """`base_env` with `transform`, or a function of TensorDicts, applied to every step and reset, and to the specs.

    `base_env` is first moved to any `device`.
    """

    def __init__(self, base_env: EnvBase, transform: Function | None = None, *, device: Device = None) -> None:
        if not isinstance(base_env, EnvBase):
            raise TypeError(f"TransformedEnv needs a Canter env, not {type(base_env).__name__}.")
        base_env = base_env if device is None else base_env.to(device)
        super().__init__(device=base_env.device, batch_size=base_env.batch_size)
        self.base_env = base_env
        self._fixed = ("base_env",)
        self._stages: list[_Stage] = []
        self._transform = Compose() if transform is None else as_transform(transform)
        self._restage()

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.base_env!r}, {self._transform!r})"

    @property
    def transform(self) -> Any:
        """What the env was made with, or once it has been given more, a `Compose` of all."""
        return self._transform

    def _restage(self) -> None:
        """Make the stages follow the transforms, from the first that differs. If that fails, they stay as they were."""
        wanted, before = _members(self._transform), self._stages
        same = itertools.takewhile(lambda pair: pair[0]._transform is pair[1], zip(before, wanted, strict=False))
        stages = [stage for stage, _ in same]
        joining = [part for part in wanted if part.parent is None]
        for stage in before[len(stages) :]:
            stage._transform.parent = None
        try:
            for transform in wanted[len(stages) :]:
                if any(transform is new for new in joining) and not transform._learns_in_env:
                    transform.eval()
                stages.append(_Stage(stages[-1] if stages else self.base_env, transform))
        except BaseException:
            for transform in joining:
                transform.parent = None
            for stage in before:
                stage._transform.parent = None
                stage._transform.attach_env(stage._beneath)
            raise
        last = self._last = self._beneath = stages[-1] if stages else self.base_env
        self._stages, self._unrecorded, self.resets_itself = stages, last._unrecorded, last.resets_itself
        self.batch_size, self.batch_locked, self.resets_by_mask = (
            last.batch_size,
            last.batch_locked,
            last.resets_by_mask,
        )
        self.capturable = last.capturable and not has_public_overrides(last)
        self._set_specs(last.row_layout.specs)
        for part in self._transform.modules():
            if isinstance(part, Compose):
                part._restage = self._restage
                part._gather_keys()

    def insert_transform(self, index: int, transform: Function) -> "TransformedEnv":
        """Put `transform` before the one at `index`, where 0 is nearest to the simulator."""
        before, given = self._transform, as_transform(transform)
        members = list(before) if isinstance(before, Compose) else [before]
        if not -len(members) <= index <= len(members):
            raise IndexError(f"Index {index} is outside the env's {len(members)} transforms.")
        members[index:index] = given if isinstance(given, Compose) and _members(given) else [given]
        self._transform = Compose(*members)
        try:
            self._restage()
        except BaseException:
            self._transform = before
            raise
        if type(before) is Compose:  # Whoever holds it goes on holding the env's.
            before._modules["transforms"], self._transform = self._transform.transforms, before
            before._gather_keys()
        return self

    def append_transform(self, transform: Function) -> "TransformedEnv":
        """Add `transform` to this env, furthest from the simulator."""
        return self.insert_transform(len(self._transform) if isinstance(self._transform, Compose) else 1, transform)

    def apply(self, function: Callable[..., object]) -> "TransformedEnv":
        self.base_env.apply(function)
        self._transform.apply(function)  # type: ignore[arg-type]
        return super().apply(function)

    def to(self, device: torch.device | str | int) -> "TransformedEnv":
        for env in (self.base_env, *self._stages):
            env.to(device)
        self._transform.to(device)
        return super().to(device)

    def __getattr__(self, name: str) -> Any:
        return forwarded(self, name, "base_env")

    def _check_keywords(self, keywords: Keywords) -> None:
        """That is for the simulator to do."""

    def _reset_arrays(self, row: Row, mask: np.ndarray) -> Row:
        if not self._reset_keywords:
            return self._last.reset_row(row, mask)
        with resetting_with(self.base_env, self._reset_keywords):
            return self._last.reset_row(row, mask)

    def _step_arrays(self, row: Row) -> Row:
        return self._last.step_row(row)

    def _set_seed(self, seed: int | None) -> None:
        self.base_env._set_seed(seed)

    @derived
    def is_closed(self) -> bool:
        return self.base_env.is_closed

    def start(self) -> None:
        vars(self).pop("is_closed", None)
        self.base_env.start()

    def _release(self) -> None:
        self.base_env.close()

    def train(self, mode: bool = True) -> "TransformedEnv":
        self.transform.train(mode)
        self.base_env.train(mode)
        return self

    def state_dict(self) -> dict[str, Any]:
        return {"transform": self.transform.state_dict(), "base_env": self.base_env.state_dict()}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.transform.load_state_dict(state_dict["transform"])
        self.base_env.load_state_dict(state_dict["base_env"])


EnvBase._transformed = TransformedEnv
