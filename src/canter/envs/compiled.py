"""Envs written as two plain functions, which Numba runs for a whole batch in one call."""

import functools
from collections.abc import Callable
from types import ModuleType

import numpy as np
import torch

from canter.data.columns import Row
from canter.data.specs import Bounded, Categorical, Device, TensorSpec
from canter.envs.base import ArrayEnv
from canter.envs.spec_set import blank_row, flags_spec
from canter.errors import InputError, suggest


@functools.cache
def _simulate() -> ModuleType:
    """The kernels, imported on use because they bring in Numba."""
    from canter.kernels import simulate

    return simulate


class CompiledEnv(ArrayEnv):
    """`num_envs` envs, or without it one, from the functions `reset` and `step`, which Numba compiles.

    `reset(state, observation, rng)` starts an episode, and `step(state, action, observation, rng)` returns
    `(reward, terminated)`. Both fill in `observation` and change `state`, which is `state_size` float64 values that
    are zero at a reset. `rng` is a NumPy Generator. `observation_spec` and `action_spec` are one env's.
    `max_steps` truncates episodes.
    """

    def __init__(
        self,
        reset: Callable[..., None],
        step: Callable[..., tuple[float, bool]],
        *,
        state_size: int,
        observation_spec: TensorSpec,
        action_spec: TensorSpec,
        num_envs: int | None = None,
        max_steps: int | None = None,
        device: Device = None,
    ) -> None:
        for name, value in (("state_size", state_size), ("num_envs", num_envs), ("max_steps", max_steps)):
            if value is not None and value < 1:
                raise ValueError(f"{name} must be at least 1, not {value}.")
        if not (isinstance(observation_spec, TensorSpec) and isinstance(action_spec, TensorSpec)):
            raise TypeError("A CompiledEnv has one observation and one action, so its specs cannot be Composites.")
        if not observation_spec.ndim:
            raise ValueError("The observation is filled in place, so its spec needs a dimension. Give it shape [1].")
        size, count = [] if num_envs is None else [num_envs], num_envs or 1
        super().__init__(device=device, batch_size=size)
        self.observation_spec = observation_spec.expand(*size, *observation_spec.shape)
        self.action_spec = action_spec.expand([*size, *action_spec.shape])
        self.done_spec = flags_spec(size)
        self.state = np.zeros((count, state_size))
        self._functions, self._limit = (reset, step), max_steps or np.iinfo(np.int64).max
        self._age, self._rng = np.zeros(count, np.int64), np.random.default_rng()
        self._held: object = None
        self._choices = action_spec.n if isinstance(action_spec, Categorical) else None
        self._observation_shape, self._action_shape = (count, *observation_spec.shape), (count, *action_spec.shape)
        self._signal_shape = (*size, 1)

    @classmethod
    def make(cls, env_name: str, num_envs: int | None = None, *, device: Device = None) -> "CompiledEnv":
        """The compiled twin of `env_name`, Gymnasium's CartPole-v1 or Pendulum-v1: `num_envs` of it, on `device`."""
        simulate, build = _simulate(), functools.partial(cls, num_envs=num_envs, device=device)
        if env_name == "CartPole-v1":
            functions = simulate.cartpole_reset, simulate.cartpole_step
            seen = _within(2 * simulate.TRACK_LIMIT, np.inf, 2 * simulate.ANGLE_LIMIT, np.inf)
            return build(*functions, state_size=4, observation_spec=seen, action_spec=Categorical(2), max_steps=500)
        if env_name == "Pendulum-v1":
            functions = simulate.pendulum_reset, simulate.pendulum_step
            seen, torque = _within(1, 1, simulate.MAX_SPIN), _within(simulate.MAX_TORQUE)
            return build(*functions, state_size=2, observation_spec=seen, action_spec=torque, max_steps=200)
        raise InputError(f"There is no compiled {env_name!r}. {suggest(env_name, ['CartPole-v1', 'Pendulum-v1'])}")

    def _run(self, which: int, *arrays: np.ndarray | int) -> None:
        simulate = _simulate()
        if self._held is None:
            self._held = simulate.hold(self._rng)
        try:
            simulate.batched(*self._functions)[which](*arrays, self._held)
        except simulate.CompileError as error:
            wanted = ("reset(state, observation, rng)", "step(state, action, observation, rng) -> (reward, terminated)")
            raise InputError(f"Numba cannot compile {wanted[which]}: {error}") from error

    def _reset_arrays(self, row: Row, mask: np.ndarray) -> Row:
        out = blank_row(self.row_layout.after_reset)
        self._run(0, mask.flatten(), self.state, self._age, out["observation"].reshape(self._observation_shape))
        return out

    def _step_arrays(self, row: Row) -> Row:
        given, layout = row["action"], self.row_layout
        action = np.ascontiguousarray(given, layout.actions["action"][1]).reshape(self._action_shape)
        if self._choices is not None and not _simulate().all_below(given.ravel(), self._choices):
            raise ValueError(f"'action' must be from 0 to {self._choices - 1}, not {given.min()} to {given.max()}.")
        shape, dtype = layout.after_step["observation"]
        observation = np.zeros(self._observation_shape, dtype)
        reward, flags = np.empty(len(action), np.float32), np.empty((3, len(action)), bool)
        self._run(1, self.state, self._age, action, observation, reward, flags, self._limit)
        flags = flags.reshape(3, *self._signal_shape)
        return {
            "observation": observation.reshape(shape),
            "reward": reward.reshape(self._signal_shape),
            "done": flags[0],
            "terminated": flags[1],
            "truncated": flags[2],
        }

    def _set_seed(self, seed: int | None) -> None:
        self._rng, self._held = np.random.default_rng(seed), None

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "_held": None}


def _within(*limits: float) -> Bounded:
    return Bounded([-limit for limit in limits], limits, dtype=torch.float32)
