"""Collecting in this process."""

import copy
import math
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase
from torch import nn

from canter.data.columns import Row
from canter.data.specs import Device
from canter.envs import EnvBase, ExplorationType, StepCounter, TransformedEnv, set_exploration_type
from canter.envs.rollout import Rollout
from canter.modules.row_policy import device_of


class Collector:
    """Iterates over batches of shape [*envs, time]. Episodes carry on from one batch to the next.

    `create_env_fn` is an env or a function that makes one. Without a policy, and for the batches that
    start within `init_random_frames`, actions are random. `total_frames=-1` never ends.
    The policy runs on `device`, as a copy if it lives elsewhere, and batches arrive there unless
    `storing_device` says otherwise. ("collector", "traj_ids") numbers the episodes.
    """

    def __init__(
        self,
        create_env_fn: EnvBase | Callable[..., EnvBase],
        policy: Any = None,
        *,
        frames_per_batch: int,
        total_frames: int = -1,
        device: Device = None,
        storing_device: Device = None,
        create_env_kwargs: dict[str, Any] | None = None,
        max_frames_per_traj: int | None = None,
        init_random_frames: int | None = None,
        reset_at_each_iter: bool = False,
        postproc: Callable[[TensorDictBase], TensorDictBase] | None = None,
        exploration_type: Any = ExplorationType.RANDOM,
    ) -> None:
        if frames_per_batch < 1:
            raise ValueError(f"frames_per_batch must be at least 1, not {frames_per_batch}.")
        env = create_env_fn if isinstance(create_env_fn, EnvBase) else create_env_fn(**(create_env_kwargs or {}))
        if not isinstance(env, EnvBase):
            raise TypeError(f"A collector needs a Canter env, not {type(env).__name__}.")
        if max_frames_per_traj is not None and max_frames_per_traj > 0:
            env = TransformedEnv(env, StepCounter(max_frames_per_traj))
        self.env = env
        self._steps = steps_per_batch(frames_per_batch, env.batch_size.numel())
        self.frames_per_batch = self._steps * env.batch_size.numel()
        self.total_frames = math.inf if total_frames < 0 else total_frames
        self.init_random_frames = init_random_frames or 0
        self.reset_at_each_iter, self.postproc, self.exploration_type = (
            reset_at_each_iter,
            postproc,
            exploration_type,
        )
        storage = storing_device or device
        self.storing_device = None if storage is None else torch.device(storage)
        self._source = self.policy = policy
        elsewhere = device is not None and device_of(policy) != torch.empty(0, device=device).device
        if elsewhere and isinstance(policy, nn.Module):
            self.policy = copy.deepcopy(policy).to(device)
        self._loop = Rollout(env, self.policy)
        self._frames = self._episodes = 0
        self._current: np.ndarray  # Each row's episode number, or -1 before its next episode starts.
        self.reset()

    def __iter__(self) -> Iterator[TensorDictBase]:
        while self._frames < self.total_frames:
            batch = self._loop.as_tensordict(self._collect(), self.storing_device)
            yield batch if self.postproc is None else self.postproc(batch)

    def __len__(self) -> int:
        if self.total_frames == math.inf:
            raise TypeError("A collector without total_frames has no length.")
        return math.ceil(self.total_frames / self.frames_per_batch)

    def next(self) -> TensorDictBase | None:
        """The next batch, or None after the last."""
        return next(iter(self), None)

    def _collect(self) -> Row:
        if self.reset_at_each_iter:
            self.reset()
        with set_exploration_type(self.exploration_type):
            columns = self._loop.run(self._steps, random=self._frames < self.init_random_frames)
        self._frames += self.frames_per_batch
        columns["collector", "traj_ids"] = self._number_episodes(columns["next", "done"])
        return columns

    def _number_episodes(self, done: np.ndarray) -> np.ndarray:
        """Episodes are numbered in the order that they start."""
        ended: Any = done.reshape(len(self._current), self._steps, -1).any(-1).T
        starts = np.concatenate([[self._current < 0], ended[:-1]])
        numbers: Any = np.where(starts, self._episodes + starts.cumsum().reshape(starts.shape) - 1, self._current)
        numbers = np.maximum.accumulate(numbers, 0)
        self._episodes += int(starts.sum())
        self._current = np.where(ended[-1], -1, numbers[-1])
        return np.ascontiguousarray(numbers.T).reshape(*self.env.batch_size, self._steps)

    def reset(self) -> None:
        """Start new episodes at the next batch."""
        self._loop.restart()
        self._current = np.full(self.env.batch_size.numel(), -1)

    def set_seed(self, seed: int) -> int | None:
        self.reset()
        return self.env.set_seed(seed)

    def update_policy_weights_(self, policy_or_weights: Any = None) -> None:
        """Bring the acting policy's parameters and buffers up to date, if it is a copy."""
        source = self._source if policy_or_weights is None else policy_or_weights
        if source is not self.policy:
            self.policy.load_state_dict(weights_of(source))

    def state_dict(self) -> dict[str, Any]:
        """Counters and the env's learnt state. Episodes under way are not saved."""
        return {"frames": self._frames, "episodes": self._episodes, "env": self.env.state_dict()}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.env.load_state_dict(state_dict["env"])
        self._frames, self._episodes = state_dict["frames"], state_dict["episodes"]
        self.reset()

    def shutdown(self) -> None:
        self.env.close()


def steps_per_batch(frames_per_batch: int, envs: int) -> int:
    steps = math.ceil(frames_per_batch / envs)
    if steps * envs != frames_per_batch:
        message = f"frames_per_batch={frames_per_batch} does not split over {envs} envs: it will hold {steps * envs}."
        warnings.warn(message, stacklevel=3)
    return steps


def weights_of(source: Any) -> dict[str, Any]:
    """A state dict, from a module, a TensorDict of its parameters, or a state dict."""
    if isinstance(source, TensorDictBase):
        return dict(source.flatten_keys(".").items())
    return source.state_dict() if isinstance(source, nn.Module) else source
