"""Several envs as one, in worker processes."""

import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from operator import methodcaller
from typing import Any

import numpy as np
import torch

from canter.data.columns import Row, blank
from canter.data.specs import Device
from canter.envs.base import EnvBase, EnvMaker, Keywords
from canter.envs.batch import Batch
from canter.envs.seeding import derive_seeds
from canter.envs.serial import SerialEnv, member_seeds, member_states, per_member, seeded_apart
from canter.envs.spec_set import Layout, blank_row
from canter.processes.process import ABORT_SECONDS, CLOSE_SECONDS, Process, usable_cores
from canter.processes.remote import DEFAULT_TIMEOUT, Reply, WorkerError, gather, pickled, seed_globals

_Picked = tuple[int, ...] | None  # Some of a worker's envs, or all.


class _Share:
    """One worker's envs."""

    def __init__(self, members: list[tuple[EnvMaker, Keywords]]) -> None:
        makers, options = zip(*members, strict=True)
        self.env = SerialEnv(len(members), makers, create_env_kwargs=options)
        self.close, self._parts = self.env.close, dict[_Picked, SerialEnv]()

    def _part(self, picked: _Picked) -> SerialEnv:
        if picked is not None and picked not in self._parts:
            self._parts[picked] = self.env._part(list(picked))
        return self.env if picked is None else self._parts[picked]

    def describe(self) -> tuple[list[Layout], torch.device | None]:
        return [env.row_layout for env in self.env.envs], self.env.device

    def step(self, picked: _Picked, row: Row) -> Reply:
        return None, self._part(picked)._step_arrays(row)

    def reset(self, picked: _Picked, row: Row) -> Reply:
        mask = row.pop("_reset")
        return None, self._part(picked)._reset_arrays(row, mask)

    def seed(self, seeds: dict[int, int | None], _: None) -> Reply:
        first = next(iter(seeds.values()))
        seed_globals(None if first is None else derive_seeds(first, 1)[0])
        for index, seed in seeds.items():
            self.env._members[index] = seeded_apart(self.env.envs[index], seed)
        self._parts.clear()
        return None, None

    def apply(self, functions: dict[int, Callable[[EnvBase], object]], _: None) -> Reply:
        return [function(self.env.envs[index]) for index, function in functions.items()], None


class ParallelEnv(Batch):
    """What `SerialEnv` gives for `num_workers` envs, stepped side by side in `num_processes` processes.

    `create_env_fn` and `create_env_kwargs` are as there. By default there is one process for each env or for each
    core, whichever is fewer, started by `mp_start_method`: "forkserver" on Linux, "spawn", or "fork", which is unsafe
    once CUDA or other threads are at work. Arrays travel in shared columns, or pickled without `use_buffers`. A process
    that raises, dies, or does not answer within `timeout` seconds gives a `WorkerError`, and closes the env.
    With `serial_for_single`, a batch of one is a `SerialEnv`. `pin_memory` changes no result, and has no effect.
    """

    def __init__(
        self,
        num_workers: int,
        create_env_fn: EnvMaker | Sequence[EnvMaker],
        *,
        create_env_kwargs: Keywords | Sequence[Keywords] | None = None,
        device: Device = None,
        use_buffers: bool | None = None,
        num_processes: int | None = None,
        timeout: float | None = DEFAULT_TIMEOUT,
        mp_start_method: str | None = None,
        serial_for_single: bool = False,
        pin_memory: bool = False,
    ) -> None:
        self._makers = per_member(num_workers, create_env_fn, create_env_kwargs)
        if num_processes is not None and not 1 <= num_processes <= num_workers:
            raise ValueError(f"num_processes must be from 1 to the {num_workers} envs, not {num_processes}.")
        count = num_processes or min(num_workers, usable_cores())
        edges = [-(-num_workers * index // count) for index in range(count + 1)]
        # For each worker in use: where its envs are in the batch, and which of its own they are.
        self._shares: dict[int, tuple[slice | list[int], _Picked]] = {
            index: (slice(*pair), None) for index, pair in enumerate(itertools.pairwise(edges))
        }
        self._seats = [
            (i, seat) for i, pair in enumerate(itertools.pairwise(edges)) for seat in range(pair[1] - pair[0])
        ]
        self._options = timeout, mp_start_method, use_buffers is not False
        self._workers: list[Process] = []
        self._open(lambda layouts, theirs: self._stack(layouts, device or theirs))

    @functools.wraps(__init__, assigned=())  # type: ignore[misc]
    def __new__(cls, num_workers: int = 0, *args: Any, serial_for_single: bool = False, **kwargs: Any) -> Any:
        if serial_for_single and num_workers == 1 and cls is ParallelEnv:
            for_processes = "num_processes", "timeout", "mp_start_method", "pin_memory"
            return SerialEnv(1, *args, **{name: x for name, x in kwargs.items() if name not in for_processes})
        return super().__new__(cls)

    def _open(self, then: Callable[[list[Layout], torch.device | None], None]) -> None:
        try:
            for index, (share, _) in self._shares.items():
                assert isinstance(share, slice)
                members = self._makers[share]
                held = f"env {share.start}" if len(members) == 1 else f"envs {share.start} to {share.stop - 1}"
                make = pickled(functools.partial(_Share, members))
                self._workers.append(Process(make, index, f"Worker {index} ({held})", *self._options))
            described = [value for value, _ in gather(self._workers)]
            then([layout for own, _ in described for layout in own], described[0][1])
        except BaseException:
            self._stop(ABORT_SECONDS)
            raise

    def start(self) -> None:
        if not self._workers and not self._borrowed:
            self._open(lambda layouts, _: None)
        super().start()

    def _call(self, method: str, requests: dict[int, Reply]) -> list[Reply]:
        if not self._workers:
            raise RuntimeError("This ParallelEnv is closed.")
        workers = [self._workers[index] for index in requests]
        try:
            gather([worker for worker in workers if worker.busy])  # Left over from a call that Ctrl-C cut short.
            for worker, request in zip(workers, requests.values(), strict=True):
                worker.send(method, *request)
            return gather(workers)
        except WorkerError:
            self._stop(ABORT_SECONDS)
            raise

    def _call_with_rows(self, method: str, row: Row, wanted: Iterable[int]) -> Row:
        shares = {index: self._shares[index] for index in wanted}
        requests = {i: (picked, {key: x[share] for key, x in row.items()}) for i, (share, picked) in shares.items()}
        joined: Row = {} if self._single_task else blank_row(self.row_layout.after_reset)
        for (share, _), (_, part) in zip(shares.values(), self._call(method, requests), strict=True):
            for key, value in part.items():
                if key not in joined:
                    joined[key] = blank((self.num_workers, *value.shape[1:]), value.dtype)
                elif value.shape[1:] != joined[key].shape[1:]:
                    raise ValueError(f"{key!r} has different shapes in different envs, so they cannot be batched.")
                joined[key][share] = value
        return joined

    def _call_with_values(self, method: str, values: Sequence[object]) -> list[object]:
        """One for each member. Returns each one's result, if there are any."""
        given: dict[int, dict[int, object]] = {}
        for (worker, seat), value in zip(self._seats, values, strict=True):
            given.setdefault(worker, {})[seat] = value
        replies = self._call(method, {worker: (own, None) for worker, own in given.items()})
        results = {worker: iter(own or ()) for worker, (own, _) in zip(given, replies, strict=True)}
        return [next(results[worker], None) for worker, _ in self._seats]

    def _each(self, function: Callable[[EnvBase], object]) -> list[object]:
        return self._call_with_values("apply", [function] * self.num_workers)

    def _part(self, members: list[int]) -> "ParallelEnv":
        part = object.__new__(ParallelEnv)
        part._workers, part._borrowed, part._seats = self._workers, True, [self._seats[i] for i in members]
        places: dict[int, list[int]] = {}
        for place, (worker, _) in enumerate(part._seats):
            places.setdefault(worker, []).append(place)
        part._shares = {worker: (own, tuple(part._seats[i][1] for i in own)) for worker, own in places.items()}
        part._stack([self._layouts[i] for i in members], self.device)
        return part

    def _step_arrays(self, row: Row) -> Row:
        return self._call_with_rows("step", row, self._shares)

    def _reset_arrays(self, row: Row, mask: np.ndarray) -> Row:
        wanted = [index for index, (share, _) in self._shares.items() if np.count_nonzero(mask[share])]
        return self._call_with_rows("reset", {**row, "_reset": mask}, wanted or list(self._shares)[:1])

    def _set_seed(self, seed: int | None) -> None:
        self._call_with_values("seed", member_seeds(seed, self.num_workers))

    def train(self, mode: bool = True) -> "ParallelEnv":
        self._each(lambda env: env.train(mode) and None)
        return self

    def state_dict(self) -> dict[str, Any]:
        return {f"worker{index}": state for index, state in enumerate(self._each(methodcaller("state_dict")))}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        states = member_states(state_dict, self.num_workers)
        self._call_with_values("apply", [methodcaller("load_state_dict", state) for state in states])

    def _release(self) -> None:
        if not self._borrowed:
            self._stop(CLOSE_SECONDS)

    def _stop(self, seconds: float) -> None:
        workers, self.is_closed = list(self._workers), True
        self._workers.clear()  # In place, for the batches that share them.
        Process.close_all(workers, seconds)

    def __reduce__(self) -> str:
        raise TypeError("a ParallelEnv's processes cannot be copied")
