"""Messages between two processes, through shared memory that has no name and so cannot outlive them."""

import functools
import math
import mmap
import os
import pickle
import sys
import tempfile
import uuid
import weakref
from multiprocessing import reduction
from typing import Any

import cloudpickle
import numpy as np

from canter.data.columns import Row
from canter.data.keys import Key

_ALIGNMENT = 64
_PLAIN = frozenset([type(None), bool, int, float, str, bytes])
_OBJECTS = np.empty(0, object)  # Keeps the place of a column that is pickled.
_PLANS = 16  # Layouts remembered at a time. Rows have two or three, unless their keys keep changing.
_Layout = tuple[tuple[Key, tuple[int, ...], np.dtype], ...]
_places = functools.lru_cache(_PLANS)(pickle.loads)


class Mailbox:
    """Holds one message, which a row may come with. One process puts, and the other gets.

    The row's arrays are copied into columns, and the rest is pickled behind them. `put` returns a
    receipt of a few bytes, which is all that has to cross a pipe, so writing to one never blocks.
    Without `columns`, the arrays are pickled too. A mailbox reaches its other process as an argument of `Process`.
    """

    def __init__(self, columns: bool = True, handle: Any = None) -> None:
        self._has_columns = columns
        if sys.platform == "win32":
            self._name = handle or f"canter-{uuid.uuid4().hex}"
        else:
            self._file = _anonymous_file() if handle is None else handle.detach()
            self._release = weakref.finalize(self, os.close, self._file)
        self._memory: mmap.mmap | bytearray = bytearray()
        self._plan = functools.lru_cache(_PLANS)(_plan)
        self._views: dict[bytes, Row] = {}

    def __reduce__(self) -> tuple[object, ...]:
        if sys.platform == "win32":
            return Mailbox, (self._has_columns, self._name)
        return Mailbox, (self._has_columns, reduction.DupFd(self._file))

    def put(self, message: object, row: Row | None = None) -> tuple[int, int, int]:
        plan, start, objects = None, 0, {}
        if row is not None:
            layout = tuple([(key, value.shape, value.dtype) for key, value in row.items()])
            plan, start = self._plan(layout)
            objects = {key: (shape, row[key].ravel().tolist()) for key, shape, dtype in layout if dtype.hasobject}
        # Only cloudpickle can send what a script or a notebook defines, but it takes longer to start.
        plain = type(message) in _PLAIN and all(_PLAIN.issuperset(map(type, items)) for _, items in objects.values())
        inline = None
        if row is not None and not self._has_columns:
            start, inline = 0, {key: value.tobytes() for key, value in row.items() if key not in objects}
        text = (pickle.dumps if plain else cloudpickle.dumps)((message, plan, objects, inline))
        end = start + len(text)
        if end > len(self._memory):
            self._map(max(2 * end, mmap.PAGESIZE), grow=True)
        self._memory[start:end] = text
        if row is not None and plan is not None and inline is None:
            for key, column in self._columns(plan).items():
                if column is not _OBJECTS:
                    column[...] = row[key]
        return len(self._memory), start, end

    def get(self, size: int, start: int, end: int) -> tuple[Any, Row | None]:
        """The message and its row, whose arrays are only good until the next `put`."""
        if size != len(self._memory):
            self._map(size, grow=False)
        message, plan, objects, inline = pickle.loads(self._memory[start:end])
        if plan is None:
            return message, None
        row = self._columns(plan).copy() if inline is None else _from_bytes(plan, inline)
        for key, (shape, items) in objects.items():
            row[key] = np.fromiter(items, object, len(items)).reshape(shape)
        return message, row

    def close(self) -> None:
        """The memory is freed once the last view of it has gone."""
        self._memory, self._views = bytearray(), {}
        if sys.platform != "win32":
            self._release()

    def _columns(self, plan: bytes) -> Row:
        if plan not in self._views:
            if len(self._views) >= _PLANS:
                self._views.clear()
            self._views[plan] = {
                key: _OBJECTS if dtype.hasobject else np.ndarray(shape, dtype, self._memory, offset)
                for key, shape, dtype, offset in _places(plan)
            }
        return self._views[plan]

    def _map(self, size: int, grow: bool) -> None:
        self._views.clear()
        if sys.platform == "win32":
            self._memory = mmap.mmap(-1, size, tagname=f"{self._name}-{size}")
        else:
            if grow:
                os.ftruncate(self._file, size)
            self._memory = mmap.mmap(self._file, size)


def _plan(layout: _Layout) -> tuple[bytes, int]:
    """Where each column lies, pickled once, and where the last one ends."""
    places, end = [], 0
    for key, shape, dtype in layout:
        places.append((key, shape, dtype, end))
        if not dtype.hasobject:
            end += -(-math.prod(shape) * dtype.itemsize // _ALIGNMENT) * _ALIGNMENT
    return pickle.dumps(places), end


def _from_bytes(plan: bytes, data: dict[Key, bytes]) -> Row:
    return {key: np.ndarray(size, kind, data[key]) if key in data else _OBJECTS for key, size, kind, _ in _places(plan)}


def _anonymous_file() -> int:
    if hasattr(os, "memfd_create"):  # Not bound by the size of /dev/shm, which is small in containers.
        return os.memfd_create("canter")
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())
