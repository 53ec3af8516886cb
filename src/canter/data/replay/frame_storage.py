"""Replay of stacked frames, with each frame held once."""

from collections.abc import Collection, Sequence
from pathlib import Path

import numpy as np
import torch

from canter.data.encoding import Stream
from canter.data.files import State, byte_chunks, read_into
from canter.data.keys import Key, Leaves, as_keys, missing_key, under
from canter.data.replay.rows import Array, Form
from canter.data.replay.storage import CPU
from canter.data.replay.tensor_storage import Field, LazyTensorStorage
from canter.data.room import check_memory
from canter.errors import InputError
from canter.kernels import frames


class _Pool:
    """Distinct frames of `width` bytes, known by their places."""

    def __init__(self, width: int, expected: int) -> None:
        self.width = width
        self._frames, self._table = np.empty((0, -(-width // 8)), np.uint64), np.empty((0, 3), np.int64)
        # Episodes' first frames come on top of one a row. Spare room costs nothing until it is written to.
        self._grow(expected + expected // 4 + 64)

    def _grow(self, places: int) -> None:
        grown, table = np.empty((places, self._frames.shape[1]), np.uint64), np.zeros((places, 3), np.int64)
        grown[: len(self._frames)], table[: len(self._table)] = self._frames, self._table
        self._frames, self._table, self._heads = grown, table, np.empty(places + 1, np.int64)
        frames.index(self._frames, self._table, self._heads)

    def __len__(self) -> int:
        return int(np.count_nonzero(self._table[:, frames.USERS]))

    def acquire(self, stacks: np.ndarray) -> np.ndarray:
        data = np.require(stacks, requirements=["C", "W"]).reshape(-1).view(np.uint8).reshape(-1, self.width)
        words = (np.pad(data, ((0, 0), (0, -self.width % 8))) if self.width % 8 else data).view(np.uint64)
        places, done = np.empty(len(words), np.int32), 0
        while True:
            done += frames.acquire(self._frames, self._table, self._heads, words[done:], places[done:])
            if done == len(words):
                return places.reshape(stacks.shape[:2])
            self._grow(len(self._frames) * 3 // 2)

    def retain(self, places: np.ndarray) -> None:
        """Count one more user for each of `places`, which are in use."""
        np.add.at(self._table[:, frames.USERS], places.reshape(-1), 1)

    def release(self, places: np.ndarray) -> None:
        frames.release(self._table, self._heads, places.reshape(-1))

    def take(self, places: np.ndarray) -> torch.Tensor:
        data = self._frames.take(places.reshape(-1), 0).view(np.uint8)
        return torch.from_numpy(np.ascontiguousarray(data[:, : self.width]))

    def in_use(self) -> torch.Tensor:
        used = np.flatnonzero(self._table[:, frames.USERS])
        return torch.from_numpy(self._frames[: used[-1] + 1 if len(used) else 0].view(np.uint8))

    def restore(self, path: Path, places: np.ndarray) -> None:
        users = np.bincount(places)
        if len(users) > len(self._frames):
            self._grow(len(users) + len(users) // 4)
        self._table[: len(users), frames.USERS] = users
        read_into(path, self.in_use())
        frames.index(self._frames, self._table, self._heads)


class FrameStackStorage(LazyTensorStorage):
    """A `LazyTensorStorage` in which each of `keys`, and its twin under "next", is a stack of frames [k, ...].

    Frames are recognised by their bytes and held once, so rows come back exactly as written, whatever their
    order and however many steps they span. Everything is held in host memory, and samples are moved to `device`.
    """

    _on_host = True

    def __init__(
        self,
        max_size: int,
        *,
        keys: Key | Sequence[Key] = "observation",
        device: torch.device | str | int = "cpu",
        ndim: int = 1,
    ) -> None:
        super().__init__(max_size, device=device, ndim=ndim)
        self.keys, self.traceable = as_keys(keys), False
        self._pools: dict[Key, _Pool] = {}

    @property
    def frames(self) -> int:
        """How many frames are held."""
        return sum(len(self._pools[key]) for key in self.keys if key in self._pools)

    def _stacks(self, fields: dict[Key, Field]) -> dict[Key, Key]:
        """The root key of every stack."""
        return {key: root for root in self.keys for key in (root, under("next", root)) if key in fields}

    def _stored(self, fields: dict[Key, Field]) -> dict[Key, Field]:
        return {**fields, **{key: Field(fields[key].shape[:1], torch.int32) for key in self._stacks(fields)}}

    def _lay_out(self, fields: dict[Key, Field], form: Form, envs: int) -> None:
        widths = {}
        for key in self.keys if fields else ():
            if key not in fields:
                raise missing_key(key, fields, "FrameStackStorage")
            field = fields[key]
            if len(field.shape) < 2 or field.dtype is None or not field.nbytes:
                raise InputError(f"{key!r} has rows of shape {list(field.shape)}, which are not stacks of frames.")
            if fields.get(under("next", key), field) != field:
                raise InputError(f"{key!r} and {under('next', key)!r} differ in shape or dtype.")
            widths[key] = field.nbytes // field.shape[0]
        row = sum(widths.values()) + sum(field.nbytes for field in self._stored(fields).values())
        check_memory(row * self.max_size, self.max_size, CPU, "use a CompressedListStorage")
        super()._lay_out(fields, form, envs)
        pools = {key: _Pool(width, self.capacity) for key, width in widths.items()}
        self._pools = {key: pools[root] for key, root in self._stacks(fields).items()}

    def _is_stored_as(self, key: Key, value: np.ndarray) -> bool:
        return key not in self._pools and super()._is_stored_as(key, value)

    def put(self, slots: Array, staged: Leaves, in_order: bool = False) -> None:
        slots = np.asarray(slots)
        places = {key: pool.acquire(staged[key]) for key, pool in self._pools.items()}
        if not in_order:  # Of a slot that is named twice, only the last row stays.
            last = len(slots) - 1 - np.unique(slots[::-1], return_index=True)[1]
            for key, pool in self._pools.items():
                pool.release(np.delete(places[key], last, 0))
            slots, staged = slots[last], {key: value[last] for key, value in {**staged, **places}.items()}
        self._release(slots[slots < len(self)])
        super().put(slots, {**staged, **places} if in_order else staged, in_order)

    def _release(self, slots: np.ndarray) -> None:
        for key, pool in self._pools.items():
            pool.release(self._arrays[key][slots])

    def clear(self) -> None:
        self._release(np.arange(len(self)))
        super().clear()

    def take(self, slots: Array, keys: Collection[Key] | None = None) -> tuple[Leaves, Form]:
        leaves, form = super().take(slots, keys)
        for key, pool in self._pools.items():
            if key in leaves:
                shape, dtype = self._fields[key]
                leaves[key] = pool.take(leaves[key].numpy()).view(dtype or torch.uint8).view(len(slots), *shape)
        return leaves, form

    def snapshot(self) -> State:
        held = {key: Stream(byte_chunks(pool.in_use())) for key, pool in self._pools.items() if key in self.keys}
        return {**super().snapshot(), "frames": held}

    def restore(self, state: State, write_count: int) -> None:
        super().restore(state, write_count)
        for root, path in state.get("frames", {}).items():
            stacks = [key for key, pool in self._pools.items() if pool is self._pools[root]]
            self._pools[root].restore(path, np.concatenate([self._arrays[key][: len(self)] for key in stacks], None))
