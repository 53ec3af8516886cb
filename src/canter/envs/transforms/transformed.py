"""An env seen through transforms."""

from typing import Any

import numpy as np

from canter.data.columns import Row
from canter.data.composite import Composite
from canter.envs.base import ArrayEnv, EnvBase, forwarded
from canter.envs.transforms.base import Compose, Transform

_SIDES = {"output": ("observation", "reward", "done"), "input": ("action", "state")}


class _Stage(ArrayEnv):
    """An env with one more transform."""

    def __init__(self, parent: EnvBase, transform: Transform) -> None:
        if transform.parent is not None:
            raise ValueError(f"This {type(transform).__name__} is already part of an env. Make a new one, or clone it.")
        super().__init__(device=parent.device, batch_size=parent.batch_size)
        self.batch_locked, self._transform = parent.batch_locked, transform
        transform._attach(parent)
        for side, kinds in _SIDES.items():
            given = Composite(
                {f"full_{kind}_spec": parent._spec(kind).clone() for kind in kinds}, shape=self.batch_size
            )
            specs = getattr(transform, f"transform_{side}_spec")(given)
            for kind in kinds:
                self._set_spec(kind, specs[f"full_{kind}_spec"])

    def _reset_arrays(self, row: Row, mask: np.ndarray) -> Row:
        return self._transform._reset_row(row, mask)

    def _step_arrays(self, row: Row) -> Row:
        return self._transform._step_row(row)

    _step_row = _step_arrays  # Saves a call on every step.


def _staged(env: EnvBase, transform: Transform) -> EnvBase:
    if not isinstance(transform, Compose):
        return _Stage(env, transform)
    for inner in transform:
        env = _staged(env, inner)
    return env


class TransformedEnv(ArrayEnv):
    """`base_env` with `transform` applied to every step and reset, and to the specs."""

    def __init__(self, base_env: EnvBase, transform: Transform | None = None) -> None:
        if not isinstance(base_env, EnvBase):
            raise TypeError(f"TransformedEnv needs a Canter env, not {type(base_env).__name__}.")
        super().__init__(device=base_env.device, batch_size=base_env.batch_size)
        self.base_env, self.batch_locked = base_env, base_env.batch_locked
        self._transform: Transform = Compose()
        self._last = base_env
        self.append_transform(Compose() if transform is None else transform)
        if transform is not None:
            self._transform = transform

    @property
    def transform(self) -> Any:
        """What the env was made with, or after `append_transform` a `Compose` of all."""
        return self._transform

    def append_transform(self, transform: Transform) -> "TransformedEnv":
        """Add a transform to this env, furthest from the simulator."""
        if not isinstance(transform, Transform):
            raise TypeError(f"Expected a Transform, not {type(transform).__name__}.")
        free = [part for part in transform.modules() if isinstance(part, Transform) and part.parent is None]
        try:
            self._last = _staged(self._last, transform)
        except BaseException:
            for part in free:
                part.parent = None
            raise
        self._copy_specs(self._last)
        members = [t for part in (self.transform, transform) for t in (part if isinstance(part, Compose) else [part])]
        self._transform = Compose(*members)
        return self

    def __getattr__(self, name: str) -> Any:
        return forwarded(self, name, "base_env")

    def _check_keywords(self, keywords: dict[str, Any]) -> None:
        """That is for the simulator to do."""

    def _reset_arrays(self, row: Row, mask: np.ndarray) -> Row:
        if not self._reset_keywords:
            return self._last._reset_row(row, mask)
        with self.base_env._resetting_with(self._reset_keywords):
            return self._last._reset_row(row, mask)

    def _step_arrays(self, row: Row) -> Row:
        return self._last._step_row(row)

    def _set_seed(self, seed: int | None) -> None:
        self.base_env._set_seed(seed)

    def close(self) -> None:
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
