"""Several envs as one, in this process."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np
from gymnasium.vector import SyncVectorEnv

from canter.data.columns import Row
from canter.data.room import check_fits
from canter.data.specs import Device
from canter.envs.base import EnvBase, EnvMaker, Keywords
from canter.envs.batch import Batch
from canter.envs.seeding import GENERATORS, derive_seeds
from canter.envs.spec_set import blank_row, write_member
from canter.errors import InputError

StateT = TypeVar("StateT")
MEMBER_BYTES = 4096  # The least that an env's specs and rows take.


def per_member(
    count: int, create_env_fn: EnvMaker | Sequence[EnvMaker], create_env_kwargs: Keywords | Sequence[Keywords] | None
) -> list[tuple[EnvMaker, Keywords]]:
    """One (function, keywords) pair for each member, from one of each or a list of each."""
    if count < 1:
        raise ValueError(f"A batch needs at least one env, not {count}.")
    check_fits(MEMBER_BYTES * count, f"A batch of {count:,} envs", "Use fewer envs.")
    makers = list(create_env_fn) if isinstance(create_env_fn, Sequence) else [create_env_fn] * count
    kwargs = create_env_kwargs or {}
    options = [kwargs] * count if isinstance(kwargs, Mapping) else list(kwargs)
    if not len(makers) == len(options) == count:
        raise ValueError(f"{count} envs need as many functions and keyword sets, not {len(makers)} and {len(options)}.")
    if not all(map(callable, makers)):
        raise TypeError("create_env_fn must be a function that makes an env, or a list of such functions.")
    return list(zip(makers, options, strict=True))


def member_seeds(seed: int | None, count: int) -> Sequence[int | None]:
    return [None] * count if seed is None else derive_seeds(seed, count)


def member_states(state_dict: Mapping[str, StateT], count: int) -> list[StateT]:
    return [state_dict[f"worker{index}"] for index in range(count)]


def simulators_of(env: object) -> list[object]:
    """The objects that hold the episodes' state, beneath any transforms, batches and wrappers."""
    inner = getattr(env, "unwrapped", env) if (base := vars(env).get("base_env")) is None else base
    if isinstance(env, SerialEnv | SyncVectorEnv):
        return [simulator for member in env.envs for simulator in simulators_of(member)]
    return [env] if inner is env else simulators_of(inner)


def check_distinct(envs: Sequence[object]) -> None:
    """Refuse envs that would step and reset each other's episodes."""
    simulators = [simulator for env in envs for simulator in simulators_of(env)]
    if len(set(map(id, simulators))) < len(simulators):
        raise InputError(
            f"The function returned the same env twice: one {type(simulators[-1]).__name__} lies behind several envs. "
            "Each call must make a new one. To train on copies, pass the env itself."
        )


class SerialEnv(Batch):
    """`num_workers` envs, stepped one after the other and stacked along a new first dimension.

    `create_env_fn` makes each from `create_env_kwargs`. Either may be a list with an entry for each env.
    `use_buffers`, `mp_start_method` and `serial_for_single` are `ParallelEnv`'s, and make no difference here.
    """

    def __init__(
        self,
        num_workers: int,
        create_env_fn: EnvMaker | Sequence[EnvMaker],
        *,
        create_env_kwargs: Keywords | Sequence[Keywords] | None = None,
        device: Device = None,
        use_buffers: bool | None = None,
        mp_start_method: str | None = None,
        serial_for_single: bool = False,
    ) -> None:
        self.envs: list[EnvBase] = []
        try:
            for make, options in per_member(num_workers, create_env_fn, create_env_kwargs):
                env = make(**options)
                if not isinstance(env, EnvBase):
                    raise TypeError(f"create_env_fn must return a Canter env, not {type(env).__name__}.")
                self.envs.append(env)
            check_distinct(self.envs)
            self._stack([env.row_layout for env in self.envs], device or self.envs[0].device)
        except BaseException:
            self.close()
            raise
        self._members: list[EnvBase | OwnStreams] = list(self.envs)  # Each env, or a stand-in that calls it.

    def _reset_arrays(self, row: Row, mask: np.ndarray) -> Row:
        out = blank_row(self.row_layout.after_reset)
        for index in np.flatnonzero(mask if mask.ndim == 1 else mask.reshape(len(mask), -1).any(1)).tolist():
            env, rows = self.envs[index], mask[index, ...]
            # A member that is reset whole sees what it would on its own: no trace of the last episode.
            stale = env.row_layout.after_step if "done" in row and np.count_nonzero(rows) == rows.size else {}
            given = {key: value[index, ...] for key, value in row.items() if key not in stale}
            write_member(self._members[index].reset_row(given, rows), out, index)
        return out

    def _step_arrays(self, row: Row) -> Row:
        out = blank_row(self.row_layout.after_step)
        for index, env in enumerate(self._members):
            env.step_row_into(row, out, index)
        return out

    def _set_seed(self, seed: int | None) -> None:
        self.seed_members(member_seeds(seed, self.num_workers))

    def seed_members(self, seeds: Sequence[int | None]) -> None:
        """Give each env its entry of `seeds`, where `set_seed` would derive them from one."""
        self._members = [seeded_apart(env, seed) for env, seed in zip(self.envs, seeds, strict=True)]

    def _each(self, function: Callable[[EnvBase], object]) -> list[object]:
        return [function(env) for env in self.envs]

    def _part(self, members: list[int]) -> "SerialEnv":
        part = object.__new__(SerialEnv)
        part.envs, part._members = [self.envs[i] for i in members], [self._members[i] for i in members]
        part._stack([self._layouts[i] for i in members], self.device)
        part._borrowed = True
        return part

    def apply(self, function: Callable[..., object]) -> "SerialEnv":
        self._each(lambda env: env.apply(function))
        return super().apply(function)

    def _release(self) -> None:
        for env in () if self._borrowed else self.envs:
            env.close()

    def train(self, mode: bool = True) -> "SerialEnv":
        for env in self.envs:
            env.train(mode)
        return self

    def state_dict(self) -> dict[str, Any]:
        return {f"worker{index}": env.state_dict() for index, env in enumerate(self.envs)}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        for env, state in zip(self.envs, member_states(state_dict, self.num_workers), strict=True):
            env.load_state_dict(state)


def seeded_apart(env: EnvBase, seed: int | None) -> "EnvBase | OwnStreams":
    """Seed a member of a batch, and return what to step in its place.

    One that seeds a global generator keeps that stream to itself. What it draws then does not
    depend on the policy, nor on which other envs share its process.
    """
    if seed is None:
        env._set_seed(None)
        return env
    outer = [read() for read, _, _ in GENERATORS]
    streams = {}
    try:
        env._set_seed(seed)
    finally:
        for index, ((read, write, comparable), before) in enumerate(zip(GENERATORS, outer, strict=True)):
            if comparable(own := read()) != comparable(before):
                streams[index] = own
                write(before)
    return OwnStreams(env, streams) if streams else env


class OwnStreams:
    """Swaps an env's own generator states in for the length of each step and reset."""

    def __init__(self, env: EnvBase, streams: dict[int, object]) -> None:
        self._env, self._streams = env, streams

    def _swap(self) -> None:
        for index, other in self._streams.items():
            read, write, _ = GENERATORS[index]
            self._streams[index] = read()
            write(other)

    def reset_row(self, row: Row, mask: np.ndarray) -> Row:
        self._swap()
        try:
            return self._env.reset_row(row, mask)
        finally:
            self._swap()

    def step_row_into(self, row: Row, out: Row, index: int) -> None:
        self._swap()
        try:
            self._env.step_row_into(row, out, index)
        finally:
            self._swap()
