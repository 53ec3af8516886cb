"""What every storage is: a ring of slots, and a count of the rows ever written."""

import operator
from collections.abc import Collection
from typing import Any

import numpy as np
import torch
from torch import Tensor

from canter.data.keys import Key, Leaves
from canter.data.replay.rows import Form, Rows
from canter.errors import InputError
from canter.graphs.tracing import is_recording

CPU = torch.device("cpu")
Slots = Any  # int64 and 1-D: an array on the host, or a tensor where the work is done in torch operations.


def positive(name: str, value: Any) -> int:
    """A whole number of 1 or more. 1e6 will do."""
    whole = int(value) if isinstance(value, float) and value.is_integer() else value
    if not hasattr(whole, "__index__") or whole < 1:
        raise InputError(f"{name} must be a whole number of 1 or more, not {value!r}.")
    return operator.index(whole)


def _in_graph(device: torch.device) -> bool:
    """Whether operations are being recorded, to run later and perhaps many times."""
    return torch.compiler.is_compiling() or (device.type == "cuda" and torch.cuda.is_current_stream_capturing())


def ring_slots(start: int, count: int, capacity: int) -> np.ndarray:
    """The slots of `count` rows, at most a ring's worth, from the `start`th ever written."""
    first = start % capacity
    slots = np.arange(first, first + count, dtype=np.int64)
    if first + count > capacity:
        slots[capacity - first :] -= capacity
    return slots


class Storage:
    """Row number n sits in slot n % capacity. A write is `_stage`, which may refuse, and then `_put`."""

    _format = ""  # Storages with the same format load each other's saves.
    _keeps_objects = False
    _traceable = False
    compilable = False
    _taken = False  # By a buffer.

    def __init__(self, max_size: int, device: torch.device | str | int | None, ndim: int = 1) -> None:
        if ndim not in (1, 2):
            raise InputError(f"ndim must be 1, or 2 for batches of [envs, time], not {ndim!r}.")
        self.max_size, self.ndim = positive("max_size", max_size), ndim
        self.device = None if device is None else torch.empty(0, device=device).device
        self.capacity, self.envs = self.max_size, 1
        self.on_device = False
        self.sends_away = self.device is not None and self.device.type != "cpu"
        self.has_rows = False
        self._start_clock(CPU, 0)

    def _start_clock(self, device: torch.device, count: int) -> None:
        # Graphs read and advance `clock`. On the CPU `_count` is the same memory, and elsewhere a copy.
        with torch.inference_mode(False):
            self.clock = torch.full((1,), count, device=device)
        self._count: Any = self.clock.numpy().data if device.type == "cpu" else [count]
        self.has_rows = count > 0

    @property
    def write_count(self) -> int:
        return int(self.clock) if self._count is None else self._count[0]

    def __len__(self) -> int:
        return min(self.write_count, self.capacity)

    @property
    def is_traced(self) -> bool:
        """Whether work on the rows has to be in torch operations, for a compiler or a graph to see it."""
        return torch.compiler.is_compiling() or (self._traceable and is_recording())

    def _tensor_length(self) -> Tensor:
        return self.clock.clamp_max(self.capacity)

    def _next_slots(self, count: int) -> Tensor:
        """`ring_slots` in torch operations."""
        slots = self.clock % self.capacity + torch.arange(count, device=self.clock.device)
        return torch.where(slots < self.capacity, slots, slots - self.capacity)

    def _advance(self, count: int) -> None:
        self.has_rows = True
        if not self.clock.is_cpu:
            self.clock.add_(count)
            self._count = None if _in_graph(self.clock.device) or self._count is None else [self._count[0] + count]
        elif self.is_traced:
            self.clock.add_(count)
        else:
            self._count[0] += count

    def _clear(self) -> None:
        self.clock.zero_()
        self.has_rows = False
        if self._count is not None:
            self._count[0] = 0

    @property
    def _row_dims(self) -> int:
        """How many batch dimensions a TensorDict row has of its own."""
        raise NotImplementedError

    def _capacity_for(self, envs: int) -> int:
        if envs > self.max_size:
            raise InputError(f"A storage of max_size {self.max_size} cannot hold one step of {envs} envs.")
        return self.max_size // envs * envs

    def _stage(self, rows: Rows) -> Any:
        """Check rows and convert them for `_put`, without touching what is stored."""
        raise NotImplementedError

    def _stage_all(self, batches: list[Rows]) -> list[Any]:
        return [self._stage(rows) for rows in batches]

    def _put(self, slots: Slots, staged: Any, in_order: bool = False) -> None:
        """`in_order` promises that the slots follow each other round the ring."""
        raise NotImplementedError

    def _put_step(self, leaves: Leaves) -> bool:
        """Write and count one step of every env, if it can be stored just as it is. This is only a short cut."""
        return False

    def _take(self, slots: Slots, keys: Collection[Key] | None = None) -> tuple[Leaves, Form]:
        """Copies of these rows, with all their keys or with those among `keys`."""
        raise NotImplementedError

    def _settings(self) -> dict[str, Any]:
        """The arguments that make an empty storage like this one, on the CPU."""
        return {"max_size": self.max_size}

    def _state(self) -> dict[str, Any]:
        raise NotImplementedError

    def _restore(self, state: dict[str, Any], write_count: int) -> None:
        """Take on saved rows. Attributes are replaced and never changed in place, so a shallow copy can try first."""
        raise NotImplementedError

    def __repr__(self) -> str:
        return f"{type(self).__name__}({len(self)} of {self.capacity} rows)"
