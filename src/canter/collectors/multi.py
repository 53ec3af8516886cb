"""Collecting in several workers, each of which runs the rollout loop with its own copy of the policy."""

import contextlib
import copy
import itertools
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import cloudpickle
import numpy as np
from tensordict import TensorDictBase
from torch import nn

from canter.collectors.base import BaseCollector, Postproc
from canter.collectors.lane import Lane
from canter.collectors.runner import Order, Runner
from canter.collectors.setup import EnvSource, Setup, placed_on
from canter.collectors.weights import Weights, check_weights, packed, weights_of
from canter.data.columns import TRAJ_IDS, Row, blank, to_trajectories
from canter.data.specs import Device
from canter.envs import EnvBase, ExplorationType
from canter.envs.base import EnvMaker, Keywords
from canter.envs.batch import check_alike
from canter.envs.rollout import Policy
from canter.envs.seeding import as_seed, derive_seeds
from canter.envs.serial import member_states, per_member
from canter.graphs.cpu import are_enabled
from canter.processes.process import ABORT_SECONDS, CLOSE_SECONDS, Process
from canter.processes.remote import DEFAULT_TIMEOUT, Remote, WorkerError, answered, gather, pickled


class MultiCollector(BaseCollector):
    """One worker for each entry of `create_env_fn` and `create_env_kwargs`, or `num_workers` of one.

    Workers act with the weights that `policy` had at the last `update_policy_weights_`, which `update_at_each_batch`
    and `update_after_each_batch` both call between batches.
    One that raises, dies, or takes over `timeout` seconds for a batch gives a `WorkerError`, which shuts
    the collector down. The first `restarts` such workers are replaced instead, with a warning, and their
    episodes end as truncated. To allow that, a batch then starts with a step held back from the one before.
    `cat_results` is for sync collectors, and `use_buffers` and `mp_start_method` are as for `ParallelEnv`. As for
    `Collector` are `frames_per_batch`, `total_frames`, `device`, `policy_device`, `storing_device`, `postproc`,
    `max_frames_per_traj`, `init_random_frames`, `reset_at_each_iter`, `exploration_type`, `env_device`,
    `trust_policy`, `compile_policy`, `auto_register_policy_transforms`, `compact_obs` and `delivery`. Workers use no
    CUDA graphs, and so `cudagraph_policy` makes no difference.
    """

    _sync: bool

    def __init__(
        self,
        create_env_fn: EnvSource | Sequence[EnvSource],
        policy: Policy | None = None,
        *,
        frames_per_batch: int,
        total_frames: int = -1,
        num_workers: int | None = None,
        device: Device = None,
        policy_device: Device = None,
        storing_device: Device = None,
        create_env_kwargs: Keywords | Sequence[Keywords] | None = None,
        max_frames_per_traj: int | None = None,
        init_random_frames: int | None = None,
        reset_at_each_iter: bool = False,
        postproc: Postproc | None = None,
        split_trajs: bool | None = None,
        exploration_type: ExplorationType = ExplorationType.RANDOM,
        cat_results: str | int | None = None,
        update_at_each_batch: bool = False,
        use_buffers: bool | None = None,
        timeout: float | None = DEFAULT_TIMEOUT,
        restarts: int = 0,
        mp_start_method: str | None = None,
        update_after_each_batch: bool = False,
        env_device: Device = None,
        trust_policy: bool | None = None,
        compile_policy: bool | Mapping[str, object] | None = None,
        cudagraph_policy: bool = False,
        auto_register_policy_transforms: bool | None = None,
        compact_obs: bool = False,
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
        device = policy_device or device
        if cat_results not in ((None, "stack", 0, -1) if self._sync else (None,)):
            raise ValueError(f"cat_results is 'stack', 0 or -1, and only for sync collectors, not {cat_results!r}.")
        if restarts < 0:
            raise ValueError(f"restarts cannot be negative, but is {restarts}.")
        if isinstance(policy, nn.Module) and any(map(nn.parameter.is_lazy, policy.parameters())):
            raise ValueError("Each worker would fill the policy's lazy layers differently. Call it once first.")
        self.policy, self.restarts, self.timeout = policy, restarts, timeout
        self.reset_at_each_iter = reset_at_each_iter
        self.update_at_each_batch = update_at_each_batch or update_after_each_batch
        self._cat_results = "stack" if cat_results is None else cat_results
        self._start_method, self._use_buffers = mp_start_method, use_buffers is not False
        # Workers on other machines may lack the device that the policy is on here.
        acting = pickled(placed_on(policy, "cpu"))  # A machine without a GPU could not unpickle a GPU's tensors.
        members = _members(create_env_fn, create_env_kwargs, num_workers)
        setup = Setup(
            max_frames_per_traj, env_device, auto_register_policy_transforms, trust_policy, compile_policy, compact_obs
        )
        shared = setup, acting, device, exploration_type, are_enabled()
        self._members = members  # An `EnvCreator` must outlive the workers that share its statistics.
        self._makers = [pickled(partial(Runner, member, *shared)) for member in members]
        self.num_workers = len(self._makers)
        self._update: tuple[dict[str, object] | bytes | None, Row | None] = None, None  # For `Order.policy`.
        self._seed: int | None = None
        self._replaced, self._turns = 0, itertools.count()
        self._workers: list[Remote] = []
        self._lanes: list[Lane] = []
        self._fixed += "num_workers", "timeout", "exploration_type", "cat_results", "use_buffers", "mp_start_method"
        with self._stopping_on(BaseException):
            self._open()

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "policy" and vars(self).get(name, value) is not value:  # Workers take a module's weights alone.
            if repr(value) != repr(self.policy) and any(isinstance(x, nn.Module | None) for x in (value, self.policy)):
                raise AttributeError("The policy of workers can only be replaced by one of the same form.")
            self.update_policy_weights_(value)
        super().__setattr__(name, value)

    def _open(self) -> None:
        for index in range(self.num_workers):
            self._workers.append(self._start(index))
        layouts, devices = zip(*[value for value, _ in gather(self._workers)], strict=True)
        check_alike(layouts)
        self._layout, self.storing_device = layouts[0], self.storing_device or devices[0]
        holds_back = self.restarts > 0 and not self.reset_at_each_iter
        self._lanes = [Lane(worker, self._layout, holds_back) for worker in self._workers]
        self._split_over(
            self._layout.specs["done"].shape.numel() * (self.num_workers if self._sync else 1), self._layout
        )

    def _start(self, index: int) -> Remote:
        name = f"Worker {index}"
        return Process(self._makers[index], index, name, self.timeout, self._start_method, self._use_buffers)

    def _batch(self) -> TensorDictBase:
        self._check_open()
        if self.update_at_each_batch:
            self.update_policy_weights_()
        with self._stopping_on(WorkerError):
            self._give_orders(self._frames)
            self._take_answers(wait=False)
            while not (all if self._sync else any)(lane.ready for lane in self._lanes):
                self._give_orders(self._frames)
                self._take_answers(wait=True)
            lanes = self._lanes if self._sync else [min((x for x in self._lanes if x.ready), key=lambda x: x.turn)]
            batch = self._hand_over(lanes)
            if not self._sync:
                self._give_orders(self._frames + self.frames_per_batch)
        return batch

    def _give_orders(self, frames: int) -> None:
        """Set idle workers collecting, given the frames that have been handed out."""
        if not self._sync:
            frames += self.frames_per_batch * sum(bool(lane.wanted or lane.ready) for lane in self._lanes)
        for lane in sorted(self._lanes, key=lambda lane: lane.turn):
            if lane.worker.busy or lane.ready or frames >= self.total_frames:
                continue
            order = Order(
                steps=self._steps + lane.extra_steps,
                random=frames < self.init_random_frames,
                reset=lane.must_reset or self.reset_at_each_iter,
                seed=lane.seed,
                env_state=lane.env_state if lane.is_new else None,
                wants_env_state=self.restarts > 0,
            )
            update, version = self._update, self.policy_version  # The caller's thread may replace them meanwhile.
            order.policy, arrays = update if lane.is_new or lane.update is not update else (None, None)
            lane.worker.send("collect", order, arrays)
            lane.update, lane.version = update, version
            lane.turn, lane.seed = next(self._turns), None
            lane.wanted, lane.must_reset, lane.is_new = True, False, False
            frames += 0 if self._sync else self.frames_per_batch

    def _take_answers(self, wait: bool) -> None:
        if not (busy := [worker for worker in self._workers if worker.busy]):
            return
        try:
            for worker in answered(busy, wait):
                lane, (env_state, columns) = self._lanes[worker.index], worker.receive()
                if lane.wanted:
                    lane.env_state = env_state
                    lane.accept(columns)
        except WorkerError as error:
            self._replace(error)

    def _replace(self, error: WorkerError) -> None:
        lane = self._lanes[index := error.worker or 0]
        lane.break_episodes()
        while self._replaced < self.restarts:
            self._replaced += 1
            warnings.warn(f"Restart {self._replaced} of {self.restarts}: {error}", RuntimeWarning, stacklevel=5)
            lane.worker.close_all([lane.worker], ABORT_SECONDS)
            lane.worker = self._workers[index] = self._start(index)
            # Not the old seed, which would replay episodes that have been learnt from.
            lane.seed = None if self._seed is None else derive_seeds(self._seed, 1, 1, self._replaced)[0]
            lane.is_new = True
            try:
                gather([lane.worker])
                return
            except WorkerError as again:
                error = again
        raise error

    def _hand_over(self, lanes: list[Lane]) -> TensorDictBase:
        parts = [lane.ready for lane in lanes if lane.ready is not None]
        for lane, part in zip(lanes, parts, strict=True):
            if self.reset_at_each_iter:
                lane.episodes[...] = -1
            part[TRAJ_IDS], lane.ready = self._number_episodes(part["next", "done"], lane.episodes), None
        stacks = self._sync and self._cat_results == "stack"
        axis = lanes[0].episodes.ndim if self._cat_results == -1 else 0
        columns = {}
        for key, sample in {key: column for part in parts for key, column in part.items()}.items():
            pieces = [part[key] if key in part else blank(sample.shape, sample.dtype) for part in parts]
            columns[key] = np.array(pieces) if stacks else np.concatenate(pieces, axis)
        return to_trajectories(columns, columns[TRAJ_IDS].shape, self.storing_device, self._layout.groups)

    def update_policy_weights_(self, policy_or_weights: Policy | Weights | None = None) -> None:
        """Copy the parameters and buffers of the policy, or of `policy_or_weights`, for each worker's next batch."""
        source = self.policy if policy_or_weights is None else policy_or_weights
        if not isinstance(self.policy, nn.Module) and (source is self.policy or callable(source)):
            # A function has no weights of its own, but may close over a network. It is sent whole.
            self._update = None if source is None else pickled(source), None
        else:
            weights = weights_of(source)
            if source is not self.policy:
                check_weights(weights, self.policy)
            self._update = packed(weights)
        if self._background is not None:
            self._background.check()
        self.policy_version += 1

    def reset(self) -> None:
        """Start new episodes at the next batch."""
        self._forget_episodes()
        for lane in self._lanes:
            lane.restart()

    def set_seed(self, seed: int) -> int:
        """Give each worker's env and policy streams of their own, from `seed`. Returns a seed for something further."""
        seeds = derive_seeds(seed := as_seed(seed), self.num_workers)
        self._check_open()
        self.reset()
        self._seed = seed
        for lane, own in zip(self._lanes, seeds, strict=True):
            lane.seed = own
        return derive_seeds(seed, 1, 0)[0]

    def state_dict(self) -> dict[str, Any]:
        """Counters and each env's learnt state. Episodes under way are not saved."""
        self._check_open()
        states = [lane.env_state for lane in self._lanes]  # Sent with every batch, where workers may be replaced.
        if any(state is None for state in states):
            states = self._ask("state", [None] * self.num_workers)
        return {**self.counters(), "env": {f"worker{index}": state for index, state in enumerate(states)}}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Take up `state_dict`, from a collector with as many workers, and start new episodes."""
        self._check_open()
        states = member_states(state_dict["env"], self.num_workers)
        self.load_counters(state_dict)
        self.reset()
        self._ask("load", states)
        for lane, state in zip(self._lanes, states, strict=True):
            lane.env_state = copy.deepcopy(state) if self.restarts else None

    def _apply_to_envs(self, function: Callable[[EnvBase], bytes]) -> list[bytes]:
        """What `function` returns for each worker's env, in that worker."""
        self._check_open()
        answers = self._ask("apply", [cloudpickle.dumps(function)] * self.num_workers)
        return [result for answer in answers if answer and isinstance(result := answer["result"], bytes)]

    def _ask(self, method: str, values: Sequence[object]) -> list[dict[str, object] | None]:
        with self._stopping_on(BaseException):
            while any(worker.busy for worker in self._workers):
                self._take_answers(wait=True)
            for lane, value in zip(self._lanes, values, strict=True):
                lane.keep_ready()
                lane.worker.send(method, value)
            return [value for value, _ in gather(self._workers)]

    def _release(self) -> None:
        self._stop(CLOSE_SECONDS)

    def _stop(self, seconds: float) -> None:
        workers, self._workers, self._lanes = self._workers, [], []
        if workers:
            workers[0].close_all(workers, seconds)

    @contextlib.contextmanager
    def _stopping_on(self, kind: type[BaseException]) -> Iterator[None]:
        try:
            yield
        except kind:
            self._stop(ABORT_SECONDS)
            raise

    def _check_open(self) -> None:
        self._check_idle()
        if not self._workers:
            raise RuntimeError(f"This {type(self).__name__} has been shut down.")


def _members(
    sources: EnvSource | Sequence[EnvSource], options: Keywords | Sequence[Keywords] | None, count: int | None
) -> list[tuple[EnvMaker, Keywords]]:
    """What each worker makes its env from. An env that is given is copied."""

    def maker(source: EnvSource) -> EnvMaker:
        return (lambda: source) if isinstance(source, EnvBase) else source

    if isinstance(sources, Sequence) and not isinstance(sources, str):
        return per_member(len(sources) if count is None else count, [maker(source) for source in sources], options)
    return per_member(1 if count is None else count, maker(sources), options)


class MultiSyncCollector(MultiCollector):
    """Every worker gives a share of each batch, [workers, *envs, time], and only collects while it is waited for.

    `cat_results=0` joins the shares along their first dimension instead, and -1 along time.
    """

    _sync = True


class MultiAsyncCollector(MultiCollector):
    """Each batch, [*envs, time], is one worker's. Workers collect their next batch while the caller learns."""

    _sync = False


class AsyncCollector(MultiAsyncCollector):
    """One worker, which collects with `policy` in the env from `create_env_fn`. `options` are as for several."""

    def __init__(self, create_env_fn: EnvSource, policy: Policy | None = None, **options: Any) -> None:
        super().__init__([create_env_fn], policy, **options)
