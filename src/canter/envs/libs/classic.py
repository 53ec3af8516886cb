"""Gymnasium's CartPole and Pendulum, for a batch of any size on any device."""

import math

import numpy as np
import torch
from torch import Tensor

from canter.data.composite import Composite
from canter.data.keys import Leaves
from canter.data.specs import Bounded, Categorical, Device, Unbounded
from canter.envs.spec_set import flags_spec
from canter.envs.tensor_env import TensorEnv
from canter.errors import InputError, suggest

_MODULUS, _MULTIPLIER = 2**31 - 1, 48271  # Of Park and Miller's generator, which a graph can hold on any device.


class TorchEnv(TensorEnv):
    """`num_envs` envs, or without it one, on `device`. `TorchEnv.make` builds one by Gymnasium's name.

    The state travels with the data, as "state" and "elapsed", so gradients pass from step to step. `max_steps`
    replaces Gymnasium's time limit.
    """

    resets_by_mask = capturable = True
    _starts: tuple[float, ...]  # Each value of a first state is uniform within plus and minus these.
    _limit: int

    def __init__(self, num_envs: int | None = None, *, device: Device = None, max_steps: int | None = None) -> None:
        if num_envs is not None and num_envs < 1:
            raise InputError(f"num_envs must be at least 1, not {num_envs}.")
        super().__init__(device=device, batch_size=() if num_envs is None else (num_envs,))
        self._limit = max_steps or self._limit
        size, width = self.batch_size, len(self._starts)
        elapsed = Bounded(0, self._limit, (*size, 1), dtype=torch.int64)
        self.state_spec = Composite(state=Unbounded((*size, width)), elapsed=elapsed, shape=size)
        self.done_spec = flags_spec(size)
        self._spread = torch.tensor(self._starts, device=device)
        self._streams = torch.empty((*size, width), dtype=torch.int64, device=device)
        self._set_seed(None)

    @staticmethod
    def make(
        name: str, num_envs: int | None = None, *, device: Device = None, max_steps: int | None = None
    ) -> "TorchEnv":
        """The env of that `name`: "CartPole-v1" or "Pendulum-v1". `num_envs`, `device` and `max_steps` are as
        for the class.
        """
        known = {"CartPole-v1": _CartPole, "Pendulum-v1": _Pendulum}
        if name not in known:
            raise InputError(f"There is no {name!r} on tensors. {suggest(name, known)}".rstrip())
        return known[name](num_envs, device=device, max_steps=max_steps)

    def _observed(self, state: Tensor) -> Tensor:
        return state

    def _moved(self, state: Tensor, action: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The next state, the reward, and whether the episode is over."""
        raise NotImplementedError

    def _set_seed(self, seed: int | None) -> None:
        self._streams.copy_(torch.from_numpy(np.random.default_rng(seed).integers(1, _MODULUS, self._streams.shape)))

    def _reset_tensors(self, row: Leaves, mask: Tensor) -> Leaves:
        # Only the rows that start an episode draw, so episodes do not depend on how often this is called.
        self._streams.copy_(torch.where(mask[..., None], self._streams * _MULTIPLIER % _MODULUS, self._streams))
        state = (self._streams * (2 / _MODULUS) - 1).float() * self._spread
        never = torch.zeros_like(self._streams[..., :1], dtype=torch.bool)
        flags: Leaves = dict.fromkeys(("done", "terminated", "truncated"), never)
        return {"observation": self._observed(state), "state": state, "elapsed": never.long(), **flags}

    def _step_tensors(self, row: Leaves) -> Leaves:
        if "state" not in row:
            raise KeyError("This env's state travels with the data. Step it with what reset or step_mdp gave.")
        state, reward, terminated = self._moved(row["state"], row["action"])
        elapsed = row["elapsed"] + 1
        terminated, truncated = terminated[..., None], elapsed >= self._limit
        flags: Leaves = {"done": terminated | truncated, "terminated": terminated, "truncated": truncated}
        return {
            "observation": self._observed(state),
            "state": state,
            "elapsed": elapsed,
            "reward": reward[..., None],
            **flags,
        }


class _CartPole(TorchEnv):
    _starts, _limit = (0.05,) * 4, 500
    _FARTHEST, _STEEPEST = 2.4, math.radians(12)

    def __init__(self, num_envs: int | None = None, *, device: Device = None, max_steps: int | None = None) -> None:
        super().__init__(num_envs, device=device, max_steps=max_steps)
        high = torch.tensor([2 * self._FARTHEST, math.inf, 2 * self._STEEPEST, math.inf])
        self.observation_spec = Bounded(-high, high).expand(*self.batch_size, 4)
        self.action_spec = Categorical(2, self.batch_size)

    def _moved(self, state: Tensor, action: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        _, speed, angle, spin = state.unbind(-1)
        # The pole weighs 0.1 of 1.1 in all, and its centre is 0.5 from the hinge.
        push = (20.0 * action - 10 + 0.05 * spin.square() * angle.sin()) / 1.1
        turn = (9.8 * angle.sin() - angle.cos() * push) / (0.5 * (4 / 3 - 0.1 / 1.1 * angle.cos().square()))
        state = state + 0.02 * torch.stack([speed, push - 0.05 / 1.1 * turn * angle.cos(), spin, turn], -1)
        fallen = (state[..., 0].abs() > self._FARTHEST) | (state[..., 2].abs() > self._STEEPEST)
        return state, torch.ones_like(angle), fallen


class _Pendulum(TorchEnv):
    _starts, _limit = (math.pi, 1.0), 200

    def __init__(self, num_envs: int | None = None, *, device: Device = None, max_steps: int | None = None) -> None:
        super().__init__(num_envs, device=device, max_steps=max_steps)
        high = torch.tensor([1.0, 1.0, 8.0])
        self.observation_spec = Bounded(-high, high).expand(*self.batch_size, 3)
        self.action_spec = Bounded(-2, 2, (*self.batch_size, 1))

    def _observed(self, state: Tensor) -> Tensor:
        return torch.stack([state[..., 0].cos(), state[..., 0].sin(), state[..., 1]], -1)

    def _moved(self, state: Tensor, action: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        (angle, spin), torque = state.unbind(-1), action[..., 0].clamp(-2, 2)
        from_top = (angle + math.pi) % (2 * math.pi) - math.pi
        cost = from_top.square() + 0.1 * spin.square() + 0.001 * torque.square()
        spin = (spin + 0.05 * (15 * angle.sin() + 3 * torque)).clamp(-8, 8)
        return torch.stack([angle + 0.05 * spin, spin], -1), -cost, torch.zeros_like(cost, dtype=torch.bool)
