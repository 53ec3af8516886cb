"""Collecting in this process."""

import copy
from collections import deque
from collections.abc import Callable, Mapping
from functools import partial, wraps
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase
from torch import Tensor, nn

from canter.collectors.base import POLICY_VERSION, BaseCollector, Postproc
from canter.collectors.multi import MultiAsyncCollector, MultiSyncCollector
from canter.collectors.ray import RayCollector
from canter.collectors.setup import EnvSource, Setup, placed_on
from canter.collectors.weights import Weights, check_weights, load_weights, packed, unpacked, weights_of
from canter.data.columns import TRAJ_IDS, Row, filled
from canter.data.specs import Device
from canter.envs import ExplorationType, set_exploration_type
from canter.envs.base import Keywords
from canter.envs.rollout import Policy
from canter.errors import suggest

_BACKENDS = "direct", "process", "ray"
_IN_PROCESSES = MultiAsyncCollector, MultiSyncCollector


class Collector(BaseCollector):
    """Iterates over batches of shape [*envs, time]. Episodes carry on from one batch to the next.

    `create_env_fn` is an env, or a function that makes one from `create_env_kwargs`. Each batch has `frames_per_batch`
    frames and goes through `postproc`, until `total_frames`, or with -1 for ever. `max_frames_per_traj` truncates
    episodes, and `reset_at_each_iter` starts new ones in each batch. `update_at_each_batch` first updates the weights.
    `policy` acts under `exploration_type`. Without one, and for the batches that start within `init_random_frames`,
    actions are random. It runs on `device`, as a copy if it lives elsewhere, and batches arrive there. `policy_device`
    and `storing_device` each change one of the two. ("collector", "traj_ids") numbers the episodes, and
    ("collector", "policy_version") counts the calls of `update_policy_weights_` before each step.
    `cudagraph_policy` replays a policy on CUDA as a graph, if `program.flatten` understands all of it. The graph holds
    the env's step too if that is `capturable`. The batches of an env on a GPU never leave it, and carry no gradients.

    `env_device` is where the env is put. `trust_policy` is as in `rollout`. `compile_policy`, True or the options of
    `torch.compile` with a "warmup", compiles a policy that the CPU would not replay as a graph anyway.
    `auto_register_policy_transforms` adds the `InitTracker` and the primers that recurrent modules need, and
    `compact_obs` leaves the observations out under "next". `delivery` are the keywords below.

    Given `num_collectors`, or a `backend` of "process" or "ray", this returns a collector with that many workers,
    `sync` or not, whose further keywords may be in `backend_options`.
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
        env_device: Device = None,
        trust_policy: bool | None = None,
        compile_policy: bool | Mapping[str, object] | None = None,
        auto_register_policy_transforms: bool | None = None,
        compact_obs: bool = False,
        update_at_each_batch: bool = False,
        backend: str | None = None,
        backend_options: Keywords | None = None,
        num_collectors: int | None = None,
        sync: bool | None = None,
        **delivery: Any,
    ) -> None:
        super().__init__(
            frames_per_batch,
            total_frames,
            init_random_frames,
            storing_device or device,
            postproc,
            split_trajs,
            **delivery,
        )
        acting = auto_register_policy_transforms, trust_policy, compile_policy, compact_obs
        setup, self.update_at_each_batch = Setup(max_frames_per_traj, env_device, *acting), update_at_each_batch
        self.env = setup.make_env(create_env_fn, create_env_kwargs, policy)
        self._split_over(self.env.batch_size.numel(), self.env.row_layout)
        self.reset_at_each_iter, self.exploration_type = reset_at_each_iter, exploration_type
        self._loop = setup.make_loop(self.env, self.env.on_tensors)
        self._arrived: deque[Mapping[str, Tensor]] = deque(maxlen=1)  # Weights for the background's thread.
        self._graphed, self._device = bool(cudagraph_policy), policy_device or device
        self._numbers: Tensor | None = None  # Each env's episode, for an env on tensors.
        self._started = torch.zeros((), dtype=torch.int64)  # Episodes of an env on tensors that `_episodes` lacks.
        self.policy = policy
        self.reset()

    @wraps(__init__, assigned=())  # type: ignore[misc]
    def __new__(
        cls,
        *args: Any,
        backend: str | None = None,
        backend_options: Keywords | None = None,
        num_collectors: int | None = None,
        sync: bool | None = None,
        **options: Any,
    ) -> Any:
        backend = backend or ("direct" if num_collectors is None else "process")
        if backend not in _BACKENDS:
            raise ValueError(f"Unknown backend {backend!r}. {suggest(backend, _BACKENDS)}")
        if backend == "direct":
            if backend_options or sync is not None or num_collectors not in (None, 1):
                raise ValueError("sync, num_collectors and backend_options need a backend of 'process' or 'ray'.")
            return super().__new__(cls)
        if cls is not Collector:
            raise TypeError(f"Workers would not call what {cls.__name__} overrides. Subclass MultiSyncCollector.")
        kind: Callable[..., BaseCollector] = _IN_PROCESSES[bool(sync)]
        kind = partial(RayCollector, sync=bool(sync)) if backend == "ray" else kind
        return kind(*args, num_workers=num_collectors, **options, **backend_options or {})

    @property
    def policy(self) -> Policy | None:
        """The one that acts. Another that is put in its place acts from the next batch on."""
        return self._loop.policy

    @policy.setter
    def policy(self, policy: Policy | None) -> None:
        self._loop.use(placed_on(policy, self._device), self._graphed)
        self._source = policy

    def _in_background(self) -> Callable[[], bool]:
        """It acts with a copy, since a loss may swap the policy's weights at any moment."""
        deliver, source, follows = super()._in_background(), self._source, self.policy is self._source
        if not isinstance(source, nn.Module):
            return deliver
        if any(map(nn.parameter.is_lazy, source.parameters())):
            raise ValueError("The background's copy would fill the policy's lazy layers differently. Call it first.")
        live = weights_of(source)
        self._loop.use(copy.deepcopy(self.policy), self._graphed)

        def work() -> bool:
            if self._arrived:
                load_weights(self.policy, self._arrived.pop())
            elif follows and not self._given_weights:
                load_weights(self.policy, live)
            if not (more := deliver()) and follows:
                self.policy = source
            return more

        self._given_weights = False
        return work

    def _batch(self) -> TensorDictBase:
        if self.update_at_each_batch:
            self.update_policy_weights_()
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
        self._forget_episodes()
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
            if self._background is not None and self._background.is_running_elsewhere:
                self._given_weights = source is not self._source
                self._arrived.append(unpacked(*packed(weights)))
            else:
                load_weights(self.policy, weights)
        if self._background is not None:
            self._background.check()
        self.policy_version += 1

    def state_dict(self) -> dict[str, Any]:
        """Counters and the env's learnt state. Episodes under way are not saved."""
        return {**self.counters(), "env": self.env.state_dict()}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Take up `state_dict`, and start new episodes."""
        self._check_idle()
        self.env.load_state_dict(state_dict["env"])
        self.load_counters(state_dict)
        self.reset()

    def _release(self) -> None:
        self.env.close()
