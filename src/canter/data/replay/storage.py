"""What every storage is: a ring of slots, and a count of the rows ever written. Slots are int64 and 1-D."""

import operator
from collections.abc import Collection
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.compiler import is_compiling

from canter.data.files import State
from canter.data.keys import Key, Leaves
from canter.data.replay.rows import Array, Form, Rows
from canter.errors import InputError
from canter.graphs.tracing import is_recording

CPU = torch.device("cpu")
UNBOUNDED = 2**62


def positive(name: str, value: float) -> int:
    """A whole number of 1 or more. 1e6 will do."""
    whole = int(value) if isinstance(value, float) and value.is_integer() else value
    if not hasattr(whole, "__index__") or whole < 1:
        raise InputError(f"{name} must be a whole number of 1 or more, not {value!r}.")
    return operator.index(whole)


def ring_slots(start: int, count: int, capacity: int) -> np.ndarray:
    """The slots of `count` rows, at most a ring's worth, from the `start`th ever written."""
    first = start % capacity
    slots = np.arange(first, first + count, dtype=np.int64)
    if first + count > capacity:
        slots[capacity - first :] -= capacity
    return slots


class Storage:
    """Row number n sits in slot n % capacity, and `write_count` rows have been written in all.

    Its buffer calls the methods. A write is `stage`, which may refuse, and then `append` or `put`, which may not.
    """

    compilable = False

    def __init__(self, max_size: int, device: torch.device | str | int | None, ndim: int = 1) -> None:
        if ndim not in (1, 2):
            raise InputError(f"ndim must be 1, or 2 for batches of [envs, time], not {ndim!r}.")
        self.max_size, self.ndim = positive("max_size", max_size), ndim
        self.device = None if device is None else torch.empty(0, device=device).device
        self.capacity, self.envs = self.max_size, 1
        self.row_dims = 0  # How many batch dimensions a TensorDict row has of its own.
        self.on_device = self.traceable = self.keeps_objects = self.has_buffer = False
        self.sends_away = self.device is not None and self.device.type != "cpu"
        self._start_clock(CPU, 0)

    def _start_clock(self, device: torch.device, count: int) -> None:
        # Graphs read and advance `clock`. On the CPU `_count` is the same memory, and elsewhere a copy.
        with torch.inference_mode(False):
            self.clock = torch.full((1,), count, device=device)
        self._count: memoryview | list[int] | None = self.clock.numpy().data if device.type == "cpu" else [count]
        self.has_rows = count > 0

    @property
    def write_count(self) -> int:
        return int(self.clock) if self._count is None else self._count[0]

    def __len__(self) -> int:
        return min(self.write_count, self.capacity)

    @property
    def is_traced(self) -> bool:
        """Whether work on the rows has to be in torch operations, for a compiler or a graph to see it."""
        return is_compiling() or (self.traceable and is_recording())

    def append(self, staged: object, count: int) -> Array:
        """Put `count` rows, `staged` by `stage`, after the latest. Returns their slots."""
        counted, self.has_rows = self._count, True
        if self.on_device or self.is_traced or counted is None:
            slots = self.clock % self.capacity + torch.arange(count, device=self.clock.device)
            slots = torch.where(slots < self.capacity, slots, slots - self.capacity)
            self.put(slots, staged, True)
            self.clock.add_(count)
            if not self.clock.is_cpu:
                # A graph may run any number of times, and then only the clock knows.
                in_graph = is_compiling() or (self.clock.is_cuda and torch.cuda.is_current_stream_capturing())
                self._count = None if in_graph or counted is None else [counted[0] + count]
            return slots
        on_host = ring_slots(counted[0], count, self.capacity)
        self.put(on_host, staged, True)
        counted[0] += count
        return on_host

    def clear(self) -> None:
        """Forget every row."""
        self.clock.zero_()
        self.has_rows = False
        if self._count is not None:
            self._count[0] = 0

    def _lacks(self, key: Key) -> bool:
        """Whether a write with `key` would be refused for it."""
        return False

    def _stage(self, rows: Rows) -> object:
        raise NotImplementedError

    def stage(self, batches: list[Rows]) -> list[object]:
        """Check each of `batches` and convert it for `put`, without touching what is stored."""
        return [self._stage(rows) for rows in batches]

    def put(self, slots: Array, staged: Any, in_order: bool = False) -> None:
        """Store `staged` rows in `slots`. `in_order` promises that those follow each other round the ring."""
        raise NotImplementedError

    def append_step(self, leaves: Leaves) -> bool:
        """A short cut for one step of every env. Does nothing and returns False unless `leaves` fit as they are."""
        return False

    def take(self, slots: Array, keys: Collection[Key] | None = None) -> tuple[Leaves, Form]:
        """Copies of the rows in `slots`, with all their keys or with those among `keys`."""
        raise NotImplementedError

    def snapshot(self) -> State:
        """The rows, for the buffer's `dumps`."""
        raise NotImplementedError

    def restore(self, state: State, write_count: int) -> None:
        """Take on a saved `state` and `write_count`. Attributes are replaced, so a shallow copy can try first."""
        raise NotImplementedError

    def __repr__(self) -> str:
        return f"{type(self).__name__}({len(self)} of {self.capacity} rows)"


def tensor_length(storage: Storage) -> Tensor:
    return storage.clock.clamp_max(storage.capacity)


def capacity_for(storage: Storage, envs: int) -> int:
    if envs > storage.max_size:
        raise InputError(f"A storage of max_size {storage.max_size} cannot hold one step of {envs} envs.")
    return storage.max_size // envs * envs


def _along(index: object, length: int) -> np.ndarray:
    """The positions that an index picks from range(length), without building the whole range."""
    if isinstance(index, slice) or index is ...:
        return np.arange(*(slice(None) if index is ... else index).indices(length), dtype=np.int64)
    picked = index.numpy(force=True) if isinstance(index, torch.Tensor) else np.asarray(index)
    if picked.dtype == bool and picked.shape == (length,):
        return np.flatnonzero(picked)
    if picked.size and picked.dtype.kind not in "iu":
        raise IndexError(f"A buffer of {length} rows takes integers, slices or a mask of that length, not {index!r}.")
    if (outside := (picked < -length) | (picked >= length)).any():
        raise IndexError(f"Index {picked[outside].flat[0]} is outside the buffer's {length} rows.")
    return np.asarray(picked.astype(np.int64) % max(length, 1))


def slots_at(index: object, storage: Storage) -> np.ndarray:
    """Array, in the shape of the result. With ndim=2, a slice or a pair indexes [envs, time]."""
    if storage.ndim == 2 and (isinstance(index, slice | tuple) or index is ...):
        first, second = (*index, slice(None))[:2] if isinstance(index, tuple) else (index, slice(None))
        envs, steps = _along(first, storage.envs), _along(second, len(storage) // storage.envs)
        crossed = any(isinstance(part, slice) or part is ... for part in (first, second))
        slots = np.add.outer(envs, steps * storage.envs) if crossed else envs + steps * storage.envs
    else:
        slots = _along(index[0] if isinstance(index, tuple) and index else index, len(storage))
    if isinstance(index, tuple) and len(index) > storage.ndim:
        raise IndexError(f"The index has {len(index)} parts, and the storage has ndim={storage.ndim}.")
    return np.asarray(slots)
