"""What every collector does."""

import math
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

import numpy as np
import torch
from tensordict import TensorDictBase

from canter.collectors.background import Background
from canter.collectors.episodes import Episodes
from canter.collectors.weights import Weights
from canter.data.columns import TRAJ_IDS, Row, to_row
from canter.data.keys import leaves_of
from canter.data.replay.buffer import ReplayBuffer
from canter.data.room import check_fits
from canter.data.specs import Device
from canter.data.trajectories import split_trajectories
from canter.envs.rollout import Policy
from canter.envs.spec_set import Layout
from canter.modules.guarded import Guarded

CollectorT = TypeVar("CollectorT", bound="BaseCollector")
Postproc = Callable[[TensorDictBase], TensorDictBase]
POLICY_VERSION = ("collector", "policy_version")


class BaseCollector(Guarded):
    """An iterable of batches, and a context manager that shuts it down.

    `split_trajs` gives each batch as `split_trajectories` does. With `trajs_per_batch`, a batch is that many whole
    episodes instead, however many rounds of `frames_per_batch` they take: split likewise, or end to end if
    `traj_format` is "cat". Given a `replay_buffer`, batches go into that, and None is given in their place.
    `extend_buffer` must stay True. No collector synchronises a GPU, so `no_cuda_sync` makes no difference.
    """

    _fixed: tuple[str, ...] = "create_env_fn", "create_env_kwargs", "max_frames_per_traj", "split_trajs"
    _fixed += (
        "device",
        "policy_device",
        "cudagraph_policy",
        "env_device",
        "trust_policy",
        "compile_policy",
        "compact_obs",
    )
    _fixed += "trajs_per_batch", "traj_format"
    _background: Background | None = None

    def __init__(
        self,
        frames_per_batch: int,
        total_frames: float,
        init_random_frames: int | None,
        storing_device: Device,
        postproc: Postproc | None,
        split_trajs: bool | None,
        *,
        replay_buffer: ReplayBuffer | None = None,
        extend_buffer: bool = True,
        trajs_per_batch: int | None = None,
        traj_format: str | None = None,
        no_cuda_sync: bool = False,
    ) -> None:
        if not extend_buffer:
            raise ValueError("A buffer is extended by whole batches. For single steps, lower frames_per_batch.")
        if traj_format not in (None, "padded", "cat") or (traj_format and trajs_per_batch is None):
            raise ValueError(f"traj_format is 'padded' or 'cat', and needs trajs_per_batch, but is {traj_format!r}.")
        if trajs_per_batch is not None and trajs_per_batch < 1:
            raise ValueError(f"trajs_per_batch must be at least 1, not {trajs_per_batch}.")
        self.replay_buffer, self._whole, self._gathered = replay_buffer, trajs_per_batch, Episodes()
        self._pads = split_trajs or (trajs_per_batch and traj_format != "cat" and replay_buffer is None)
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

    def _release(self) -> None:
        raise NotImplementedError

    def shutdown(self, timeout: float | None = None) -> None:
        """Close the envs and end any workers. Shutting down twice is harmless.

        After `start`, it waits up to `timeout` seconds for the batch under way, and raises any error that one met.
        """
        if (background := self._background) is not None:
            background.stop(timeout)
        self._background = None
        self._release()
        if background is not None:
            background.check()

    async_shutdown = shutdown

    def start(self) -> None:
        """Fill the `replay_buffer` from a thread, until `total_frames` or `async_shutdown`."""
        if self.replay_buffer is None:
            raise RuntimeError("A collector can only run in the background if it has a replay_buffer to fill.")
        self._check_idle()
        self._background = Background(self._in_background())

    def _in_background(self) -> Callable[[], bool]:
        return lambda: self._deliver()[0]

    def _check_idle(self) -> None:
        if self._background is not None:
            self._background.check()
            if self._background.is_running_elsewhere:
                raise RuntimeError(f"This {type(self).__name__} is at work in the background, until async_shutdown.")

    def __iter__(self) -> Iterator[TensorDictBase]:
        while self._frames < self.total_frames or len(self._gathered.whole) >= (self._whole or math.inf):
            batch = self.next()
            if batch is not None or self.replay_buffer is not None:
                yield batch

    def next(self) -> TensorDictBase | None:
        """The next batch, or None after the last."""
        self._check_idle()
        return self._deliver()[1]

    def _deliver(self) -> tuple[bool, TensorDictBase | None]:
        """Whether there was another batch, and that batch unless a buffer has it."""
        if (batch := self._round() if self._whole is None else self._whole_episodes(self._whole)) is None:
            return False, None
        batch = split_trajectories(batch) if self._pads else batch
        batch = batch if self.postproc is None else self.postproc(batch)
        if (buffer := self.replay_buffer) is None:
            return True, batch
        # The buffer may have been laid out by a rollout, without the collector's keys or the policy's.
        # Its transform may rename the latter on their way in.
        plain = buffer.transform is None and isinstance(batch, TensorDictBase)
        unheld = list(filter(buffer.storage._lacks, leaves_of(batch) if plain else (TRAJ_IDS, POLICY_VERSION)))
        if lost := [key for key in unheld if key not in (TRAJ_IDS, POLICY_VERSION)]:
            warnings.warn(f"The buffer's first write had no {lost}, so the collector leaves them out.", stacklevel=3)
        buffer.extend(batch.exclude(*unheld) if unheld else batch)
        return True, None

    def _round(self) -> TensorDictBase | None:
        if self._frames >= self.total_frames:
            return None
        batch = self._batch()
        self._frames += self.frames_per_batch
        return batch

    def _whole_episodes(self, count: int) -> TensorDictBase | None:
        while len(self._gathered.whole) < count:
            if (batch := self._round()) is None:
                return None
            self._gathered.add(batch)
        return self._gathered.take(count)

    def _forget_episodes(self) -> None:
        """For a reset, which the background's thread may make too."""
        self._check_idle()
        self._gathered.drop_unfinished()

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
        if self._whole is not None:
            raise TypeError("A collector of whole episodes has no length.")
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
