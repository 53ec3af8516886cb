"""Several envs as one, in worker processes."""

import functools
import itertools
import pickle
from collections.abc import Sequence
from typing import Any

import cloudpickle
import numpy as np
import torch

from canter.data.columns import Row, blank
from canter.data.specs import Device
from canter.envs.base import ArrayEnv, EnvBase, EnvMaker, Keywords
from canter.envs.seeding import derive_seeds
from canter.envs.serial import SerialEnv, member_seeds, member_states, per_member, stacked_specs
from canter.envs.spec_set import Layout
from canter.errors import InputError
from canter.processes.process import ABORT_SECONDS, CLOSE_SECONDS, Process, usable_cores
from canter.processes.remote import DEFAULT_TIMEOUT, Reply, WorkerError, gather, seed_globals


def pickled(value: object) -> bytes:
    try:
        return cloudpickle.dumps(value)
    except Exception as error:
        raise InputError(
            f"The env or the policy cannot be sent to a worker: {error}. Pass a function that makes the env."
        ) from error


class EnvCreator:
    """Makes an env by `create_env_fn` with `create_env_kwargs`. Even around a lambda, any pickler can send it."""

    def __init__(self, create_env_fn: EnvMaker, create_env_kwargs: Keywords | None = None) -> None:
        if not callable(create_env_fn):
            raise TypeError(f"EnvCreator needs a function that makes an env, not {type(create_env_fn).__name__}.")
        self.create_env_fn, self.create_env_kwargs = create_env_fn, dict(create_env_kwargs or {})

    def __call__(self, **kwargs: object) -> EnvBase:
        """A new env. `kwargs` take the place of those in `create_env_kwargs`."""
        return self.create_env_fn(**{**self.create_env_kwargs, **kwargs})

    def __getstate__(self) -> bytes:
        return pickled(vars(self))

    def __setstate__(self, state: bytes) -> None:
        vars(self).update(pickle.loads(state))


class _Share:
    """One worker's envs."""

    def __init__(self, members: list[tuple[EnvMaker, Keywords]]) -> None:
        makers, options = zip(*members, strict=True)
        self.env = SerialEnv(len(members), makers, create_env_kwargs=options)
        self.close = self.env.close

    def describe(self) -> tuple[list[Layout], torch.device | None]:
        return [env.row_layout for env in self.env.envs], self.env.device

    def step(self, _: None, row: Row) -> Reply:
        return None, self.env._step_arrays(row)

    def reset(self, _: None, row: Row) -> Reply:
        mask = row.pop("_reset")
        return None, self.env._reset_arrays(row, mask)

    def seed(self, seeds: list[int | None], _: None) -> Reply:
        seed_globals(None if seeds[0] is None else derive_seeds(seeds[0], 1)[0])
        self.env.seed_members(seeds)
        return None, None

    def train(self, modes: list[bool], _: None) -> Reply:
        self.env.train(modes[0])
        return None, None

    def state(self, *_: object) -> Reply:
        return [env.state_dict() for env in self.env.envs], None

    def load(self, states: list[object], _: None) -> Reply:
        self.env.load_state_dict({f"worker{index}": state for index, state in enumerate(states)})
        return None, None


class ParallelEnv(ArrayEnv):
    """What `SerialEnv` gives for `num_workers` envs, stepped side by side in `num_processes` processes.

    `create_env_fn` and `create_env_kwargs` are as there. By default there is one process for each env or for each
    core, whichever is fewer, started by `mp_start_method`: "forkserver" on Linux, or "spawn". Arrays travel in shared
    columns, or pickled without `use_buffers`. A process that raises, dies, or does not answer within
    `timeout` seconds gives a `WorkerError`, and closes the env.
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
    ) -> None:
        members = per_member(num_workers, create_env_fn, create_env_kwargs)
        if num_processes is not None and not 1 <= num_processes <= num_workers:
            raise ValueError(f"num_processes must be from 1 to the {num_workers} envs, not {num_processes}.")
        count = num_processes or min(num_workers, usable_cores())
        edges = [-(-num_workers * index // count) for index in range(count + 1)]
        self.num_workers = num_workers
        self._shares = [slice(*pair) for pair in itertools.pairwise(edges)]
        self._workers: list[Process] = []
        try:
            for index, share in enumerate(self._shares):
                held = f"env {share.start}" if len(members[share]) == 1 else f"envs {share.start} to {share.stop - 1}"
                make, name = pickled(functools.partial(_Share, members[share])), f"Worker {index} ({held})"
                self._workers.append(Process(make, index, name, timeout, mp_start_method, use_buffers is not False))
            described = [value for value, _ in gather(self._workers)]
            layouts = [layout for own, _ in described for layout in own]
            size = layouts[0].specs["done"].shape
            super().__init__(device=device or described[0][1], batch_size=(num_workers, *size))
            self._set_specs(stacked_specs(layouts))
        except BaseException:
            Process.close_all(self._workers, ABORT_SECONDS)
            raise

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
            self._close(ABORT_SECONDS)
            raise

    def _call_with_rows(self, method: str, row: Row, wanted: Sequence[int]) -> Row:
        shares = self._shares
        requests = {index: (None, {key: value[shares[index]] for key, value in row.items()}) for index in wanted}
        joined: Row = {}
        for index, (_, part) in zip(wanted, self._call(method, requests), strict=True):
            for key, value in part.items():
                if key not in joined:
                    joined[key] = blank((self.num_workers, *value.shape[1:]), value.dtype)
                elif value.shape[1:] != joined[key].shape[1:]:
                    raise ValueError(f"{key!r} has different shapes in different envs, so they cannot be batched.")
                joined[key][shares[index]] = value
        return joined

    def _call_with_values(self, method: str, values: Sequence[object]) -> list[Reply]:
        return self._call(method, {index: (values[share], None) for index, share in enumerate(self._shares)})

    def _step_arrays(self, row: Row) -> Row:
        return self._call_with_rows("step", row, range(len(self._shares)))

    def _reset_arrays(self, row: Row, mask: np.ndarray) -> Row:
        wanted = [index for index, share in enumerate(self._shares) if np.count_nonzero(mask[share])]
        return self._call_with_rows("reset", {**row, "_reset": mask}, wanted or [0])

    def _set_seed(self, seed: int | None) -> None:
        self._call_with_values("seed", member_seeds(seed, self.num_workers))

    def train(self, mode: bool = True) -> "ParallelEnv":
        self._call_with_values("train", [mode] * self.num_workers)
        return self

    def state_dict(self) -> dict[str, Any]:
        states = [state for own, _ in self._call_with_values("state", []) for state in own]
        return {f"worker{index}": state for index, state in enumerate(states)}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._call_with_values("load", member_states(state_dict, self.num_workers))

    def close(self) -> None:
        self._close(CLOSE_SECONDS)

    def _close(self, seconds: float) -> None:
        workers, self._workers = self._workers, []
        Process.close_all(workers, seconds)

    def __reduce__(self) -> str:
        raise TypeError("a ParallelEnv's processes cannot be copied")
