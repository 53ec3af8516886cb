"""What every collector does, and collecting in this process."""

import copy
import math
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

import numpy as np
import torch
from tensordict import TensorDictBase
from torch import Tensor, nn

from canter.collectors.weights import Weights, check_weights, load_weights, weights_of
from canter.data.columns import TRAJ_IDS, Row, filled, to_row
from canter.data.room import check_fits
from canter.data.specs import Device
from canter.envs import EnvBase, ExplorationType, StepCounter, TransformedEnv, set_exploration_type
from canter.envs.base import EnvMaker, Keywords
from canter.envs.rollout import Policy, Rollout
from canter.envs.spec_set import Layout
from canter.envs.tensor_rollout import TensorRollout
from canter.modules.guarded import Guarded
from canter.modules.program import device_of

CollectorT = TypeVar("CollectorT", bound="BaseCollector")
Postproc = Callable[[TensorDictBase], TensorDictBase]
EnvSource = EnvBase | EnvMaker
POLICY_VERSION = ("collector", "policy_version")


class BaseCollector(Guarded):
    """An iterable of batches, and a context manager that shuts it down."""

    _fixed: tuple[str, ...] = "create_env_fn", "create_env_kwargs", "max_frames_per_traj", "split_trajs"
    _fixed += "device", "policy_device", "cudagraph_policy"

    def __init__(
        self,
        frames_per_batch: int,
        total_frames: float,
        init_random_frames: int | None,
        storing_device: Device,
        postproc: Postproc | None,
        split_trajs: bool | None,
    ) -> None:
        if split_trajs:
            raise ValueError("split_trajs=True is not supported. ('collector', 'traj_ids') tells episodes apart.")
        if frames_per_batch < 1:
            raise ValueError(f"frames_per_batch must be at least 1, not {frames_per_batch}.")
        self.frames_per_batch, self.postproc = frames_per_batch, postproc
        self.total_frames, self.init_random_frames = total_frames, init_random_frames or 0
        self.storing_device = None if storing_device is None else torch.device(storing_device)
        self.policy_version = 0  # How often the weights have been updated.
        self._frames = self._episodes = 0

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, math.inf if name == "total_frames" and value < 0 else value)

    def _batch(self) -> TensorDictBase:
        raise NotImplementedError

    def update_policy_weights_(self, policy_or_weights: Policy | Weights | None = None) -> None:
        raise NotImplementedError

    def shutdown(self) -> None:
        """Close the envs and end any workers. Shutting down twice is harmless."""
        raise NotImplementedError

    def __iter__(self) -> Iterator[TensorDictBase]:
        while self._frames < self.total_frames:
            yield self.next()

    def next(self) -> TensorDictBase | None:
        """The next batch, or None after the last."""
        if self._frames >= self.total_frames:
            return None
        batch = self._batch()
        self._frames += self.frames_per_batch
        return batch if self.postproc is None else self.postproc(batch)

    def next_columns(self) -> Row:
        """The next batch as a flat dict of NumPy arrays, whatever `total_frames` is and without `postproc`.

        From an env on tensors in this process, they are tensors on its device.
        """
        columns = self._columns()
        self._frames += self.frames_per_batch
        return columns

    def _columns(self) -> Row:
        return to_row(self._batch())

    def __len__(self) -> int:
        if self.total_frames == math.inf:
            raise TypeError("A collector without total_frames has no length.")
        return math.ceil(self.total_frames / self.frames_per_batch)

    def __bool__(self) -> bool:
        return True

    def __enter__(self: CollectorT) -> CollectorT:
        return self

    def __exit__(self, *exception: object) -> None:
        self.shutdown()

    def _split_over(self, envs: int, layout: Layout) -> None:
        """`layout` is that of one process's envs."""
        forms = [*layout.forms("observation", "action").values(), *layout.forms("observation").values()]
        frame = sum(math.prod(shape) * dtype.itemsize for shape, dtype in forms) // layout.specs["done"].shape.numel()
        check_fits(
            frame * self.frames_per_batch, f"A batch of {self.frames_per_batch:,} frames", "Lower frames_per_batch."
        )
        self._steps = math.ceil(self.frames_per_batch / envs)
        asked, self.frames_per_batch = self.frames_per_batch, self._steps * envs
        self._fixed += "frames_per_batch", "env"
        if asked != self.frames_per_batch:
            message = f"frames_per_batch={asked} does not split over {envs} envs: it will hold {self.frames_per_batch}."
            warnings.warn(message, stacklevel=3)

    def _number_episodes(self, done: np.ndarray, current: np.ndarray) -> np.ndarray:
        """Each step's episode, numbered in the order that they start.

        `current` holds each env's episode, or -1 before its next one starts, and is brought up to date.
        """
        steps = done.shape[current.ndim]
        shape = (*current.shape, steps)
        if not np.count_nonzero(done) and current.min() >= 0:
            return current.repeat(steps).reshape(shape)
        current = current.reshape(-1)
        ended = np.logical_or.reduce(done.reshape(len(current), steps, -1), -1).T
        starts = np.concatenate([[current < 0], ended[:-1]])
        numbers = np.where(starts, self._episodes + starts.cumsum().reshape(starts.shape) - 1, current)
        numbers = np.maximum.accumulate(numbers, 0)
        self._episodes += int(starts.sum())
        current[:] = np.where(ended[-1], -1, numbers[-1])
        return np.ascontiguousarray(numbers.T).reshape(shape)

    def counters(self) -> dict[str, int]:
        """The part of `state_dict` that is not the envs'."""
        return {"frames": self._frames, "episodes": self._episodes, "policy_version": self.policy_version}

    def load_counters(self, state: Mapping[str, int]) -> None:
        """Carry on counting from `state`, which `counters` gave."""
        self._frames, self._episodes, self.policy_version = state["frames"], state["episodes"], state["policy_version"]


def make_env(source: EnvSource, options: Keywords | None, max_frames_per_traj: int | None) -> EnvBase:
    if not (isinstance(source, EnvBase) or callable(source)):
        raise TypeError(f"A collector needs a Canter env or a function that makes one, not {type(source).__name__}.")
    if options and isinstance(source, EnvBase):
        raise TypeError("create_env_kwargs go to a function that makes an env, but the env is made already.")
    env = source if isinstance(source, EnvBase) else source(**(options or {}))
    if not isinstance(env, EnvBase):
        raise TypeError(f"A collector needs a Canter env, not {type(env).__name__}.")
    limited = max_frames_per_traj is not None and max_frames_per_traj > 0
    return TransformedEnv(env, StepCounter(max_frames_per_traj)) if limited else env


def placed_on(policy: Policy | None, device: Device) -> Policy | None:
    """The policy, or a copy of it if it lives on another device."""
    elsewhere = device is not None and device_of(policy) != torch.empty(0, device=device).device
    return copy.deepcopy(policy).to(device) if elsewhere and isinstance(policy, nn.Module) else policy


class Collector(BaseCollector):
    """Iterates over batches of shape [*envs, time]. Episodes carry on from one batch to the next.

    `create_env_fn` is an env, or a function that makes one from `create_env_kwargs`. Each batch has `frames_per_batch`
    frames and goes through `postproc`, until `total_frames`, or with -1 for ever. `max_frames_per_traj` truncates
    episodes, and `reset_at_each_iter` starts new ones in each batch. `split_trajs` must not be True.
    `policy` acts under `exploration_type`. Without one, and for the batches that start within `init_random_frames`,
    actions are random. It runs on `device`, as a copy if it lives elsewhere, and batches arrive there. `policy_device`
    and `storing_device` each change one of the two. ("collector", "traj_ids") numbers the episodes, and
    ("collector", "policy_version") counts the calls of `update_policy_weights_` before each step.
    `cudagraph_policy` replays a policy on CUDA as a graph, if `program.flatten` understands all of it. The graph holds
    the env's step too if that is `capturable`. The batches of an env on a GPU never leave it, and carry no gradients.
    """

    def __init__(
        self,
        create_env_fn: EnvSource,
        policy: Policy | None = None,
        *,
        frames_per_batch: int,
        total_frames: int = -1,
        device: Device = None,
        policy_device: Device = None,
        storing_device: Device = None,
        create_env_kwargs: Keywords | None = None,
        max_frames_per_traj: int | None = None,
        init_random_frames: int | None = None,
        reset_at_each_iter: bool = False,
        postproc: Postproc | None = None,
        split_trajs: bool | None = None,
        exploration_type: ExplorationType = ExplorationType.RANDOM,
        cudagraph_policy: bool = False,
    ) -> None:
        super().__init__(
            frames_per_batch, total_frames, init_random_frames, storing_device or device, postproc, split_trajs
        )
        self.env = make_env(create_env_fn, create_env_kwargs, max_frames_per_traj)
        self._split_over(self.env.batch_size.numel(), self.env.row_layout)
        self.reset_at_each_iter, self.exploration_type = reset_at_each_iter, exploration_type
        self._loop = TensorRollout(self.env) if self.env.on_tensors else Rollout(self.env)
        self._graphed, self._device = cudagraph_policy, policy_device or device
        self._numbers: Tensor | None = None  # Each env's episode, for an env on tensors.
        self._started = torch.zeros((), dtype=torch.int64)  # Episodes of an env on tensors that `_episodes` lacks.
        self.policy = policy
        self.reset()

    @property
    def policy(self) -> Policy | None:
        """The one that acts. Another that is put in its place acts from the next batch on."""
        return self._loop.policy

    @policy.setter
    def policy(self, policy: Policy | None) -> None:
        self._loop.use(placed_on(policy, self._device), self._graphed)
        self._source = policy

    def _batch(self) -> TensorDictBase:
        return self._loop.as_tensordict(self._columns(), self.storing_device)

    def step_by_step(self, steps: int, each: Callable[[Row, Row], None]) -> Row:
        """`next_columns` for `steps` steps of each env, with `each` given every row and what followed it at once."""
        columns = self._run(steps, each)
        self._frames += steps * self._current.size
        return columns

    def _columns(self) -> Row:
        return self._run(self._steps)

    def _run(self, steps: int, stop: Callable[[Row, Row], None] | None = None) -> Row:
        if self.reset_at_each_iter:
            self.reset()
        with set_exploration_type(self.exploration_type):
            columns = self._loop.run(steps, random=self._frames < self.init_random_frames, stop=stop)
        done = columns["next", "done"]
        episodes = (
            self._number_on_device(done) if isinstance(done, Tensor) else self._number_episodes(done, self._current)
        )
        columns[TRAJ_IDS], columns[POLICY_VERSION] = (
            episodes,
            filled(episodes, episodes.shape, np.int64, self.policy_version),
        )
        return columns

    def _number_on_device(self, done: Tensor) -> Tensor:
        """`_number_episodes`, with nothing read on the host."""
        size = self.env.batch_size
        ended = done.reshape(size.numel(), done.shape[len(size)], -1).any(-1).T
        current = ended.new_full(ended.shape[1:], -1, dtype=torch.int64) if self._numbers is None else self._numbers
        starts = torch.cat([current[None] < 0, ended[:-1]])
        counted = starts.flatten().cumsum(0).view_as(starts) + (self._episodes - 1) + self._started
        numbers = torch.where(starts, counted, current).cummax(0).values
        self._started, self._numbers = self._started + starts.sum(), torch.where(ended[-1], -1, numbers[-1])
        return numbers.T.reshape(*size, -1)

    def counters(self) -> dict[str, int]:
        return super().counters() | {"episodes": self._episodes + int(self._started)}

    def load_counters(self, state: Mapping[str, int]) -> None:
        super().load_counters(state)
        self._started = torch.zeros_like(self._started)

    @property
    def current_row(self) -> Row:
        """The arrays that the policy acts on next, by key. After an error, those that led to it."""
        return self._loop.row

    def reset(self) -> None:
        """Start new episodes at the next batch."""
        self._loop.restart()
        self._current = np.full(self.env.batch_size, -1, np.int64)
        self._numbers = None

    def set_seed(self, seed: int) -> int | None:
        """Start new episodes from `seed`. Returns a seed for something further."""
        self.reset()
        return self.env.set_seed(seed)

    def update_policy_weights_(self, policy_or_weights: Policy | Weights | None = None) -> None:
        """Give the acting policy the parameters and buffers of `policy_or_weights`, or of the one that it copies."""
        source = self._source if policy_or_weights is None else policy_or_weights
        if source is not self.policy:
            check_weights(weights := weights_of(source), self.policy)
            load_weights(self.policy, weights)
        self.policy_version += 1

    def state_dict(self) -> dict[str, Any]:
        """Counters and the env's learnt state. Episodes under way are not saved."""
        return {**self.counters(), "env": self.env.state_dict()}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Take up `state_dict`, and start new episodes."""
        self.env.load_state_dict(state_dict["env"])
        self.load_counters(state_dict)
        self.reset()

    def shutdown(self) -> None:
        self.env.close()
