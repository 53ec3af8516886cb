"""Storages that hold each row by itself, so that rows need not be alike."""

import struct
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from canter.data.columns import objects
from canter.data.encoding import DTYPES, Stream, dtype_name, from_bytes, numpy_view, to_bytes
from canter.data.files import State
from canter.data.keys import Key, Leaves
from canter.data.replay.rows import OBJECT, ONLY, Array, Form, Rows, as_tensor, build, holds_objects
from canter.data.replay.storage import CPU, UNBOUNDED, Storage
from canter.errors import InputError, require

_LENGTH = struct.Struct("<Q")
LeafLayout = tuple[
    Key, tuple[int, ...], torch.dtype | None, torch.device
]  # With one row's shape. Objects have no dtype.
Layout = tuple[Form, tuple[LeafLayout, ...]]  # Rows that are alike share one.
Entry = tuple[Any, ...]  # A layout, and then the row's leaves.
Pieces = tuple[Any, ...]  # One leaf of several rows: bytes, tensors or objects.


class ListStorage(Storage):
    """Up to `max_size` Python objects, or any number if it is None. Tensors are copied, and all else is kept as it is.

    A sample of tensors or TensorDicts is stacked if they are alike. Otherwise TensorDicts are stacked lazily,
    and the rest come as a list. Tensors are kept on `device`, or by default where they were. With or without
    `compilable`, a compiled graph breaks at it.
    """

    def __init__(
        self, max_size: int | None = None, *, device: torch.device | str | int | None = None, compilable: bool = False
    ) -> None:
        super().__init__(UNBOUNDED if max_size is None else max_size, device)
        self.keeps_objects = True
        self._entries: list[Entry] = []
        self._layout: Layout | None = None

    def clear(self) -> None:
        super().clear()
        self._entries = []

    def _split(self, key: Key, value: Tensor) -> tuple[torch.device, Sequence[object]]:
        """Where a leaf's rows are kept, and each one: as bytes on the host, which are the quickest to join."""
        value = value if self.device is None else value.to(self.device)
        if not value.is_cpu:
            return value.device, value.detach().clone().unbind()
        return CPU, list(map(np.ndarray.tobytes, numpy_view(value)[:, None]))

    def _joined(self, pieces: Pieces, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
        if device.type != "cpu":
            return torch.stack(pieces)
        data = bytearray().join(pieces)
        return (torch.frombuffer(data, dtype=dtype) if data else torch.empty(0, dtype=dtype)).view(len(pieces), *shape)

    def _stage(self, rows: Rows) -> list[Entry]:
        fields: list[LeafLayout] = []
        columns: list[Sequence[object]] = []
        for key, value in rows.leaves.items():
            if holds_objects(value):
                fields.append((key, value.shape[1:], None, CPU))
                columns.append(list(value.copy()[:, None]))
            else:
                value = as_tensor(value)
                device, pieces = self._split(key, value)
                fields.append((key, tuple(value.shape[1:]), value.dtype, device))
                columns.append(pieces)
        return list(zip([self._shared((rows.form, tuple(fields)))] * rows.size, *columns, strict=True))

    def _shared(self, layout: Layout) -> Layout:
        if self._layout is None or layout != self._layout:
            self._layout = layout
        return self._layout

    def put(self, slots: Array, staged: list[Entry], in_order: bool = False) -> None:
        entries = self._entries
        for slot, entry in zip(slots.tolist(), staged, strict=True):
            if slot < len(entries):
                entries[slot] = entry
            else:
                entries.append(entry)
        self.row_dims = len(entries[0][0][0].shape)

    def _leaves(self, layout: Layout, columns: Iterable[Pieces], keys: Collection[Key] | None) -> Leaves:
        return {
            key: np.concatenate(pieces) if dtype is None else self._joined(pieces, shape, dtype, device)
            for (key, shape, dtype, device), pieces in zip(layout[1], columns, strict=True)
            if keys is None or key in keys
        }

    def take(self, slots: Array, keys: Collection[Key] | None = None) -> tuple[Leaves, Form]:
        entries = list(map(self._entries.__getitem__, slots.tolist()))
        if not entries:
            return {ONLY: objects([])}, OBJECT
        layouts, *columns = zip(*entries, strict=False)
        if layouts.count(layouts[0]) == len(layouts):
            return self._leaves(layouts[0], columns, keys), layouts[0][0]
        rows = [(self._leaves(entry[0], zip(entry[1:]), keys), entry[0][0]) for entry in entries]
        if (joined := _join_if_alike(rows)) is not None:
            return joined
        items = [build({key: v[0, ...] for key, v in row.items()}, form, (), self.device) for row, form in rows]
        return {ONLY: objects(items)}, OBJECT

    def _records(self) -> Iterator[bytes]:
        for slot in range(len(self)):
            record = self._record(slot)
            yield _LENGTH.pack(len(record))
            yield record

    def _record(self, slot: int) -> bytes:
        leaves, form = self.take(np.array([slot]))
        return to_bytes({"form": tuple(form), "leaves": leaves}, f"Row {slot}")

    def _entry(self, record: State) -> Entry:
        return self._stage(Rows(record["leaves"], Form(*record["form"]), 1))[0]

    def snapshot(self) -> State:
        return {"rows": Stream(self._records())}

    def restore(self, state: State, write_count: int) -> None:
        self._start_clock(CPU, write_count)
        with state["rows"].open("rb") as file:
            records = (file.read(*_LENGTH.unpack(file.read(_LENGTH.size))) for _ in range(len(self)))
            self._entries = [self._entry(from_bytes(record)) for record in records]
        self.row_dims = len(self._entries[0][0][0].shape) if self._entries else 0


def _join_if_alike(rows: list[tuple[Leaves, Form]]) -> tuple[Leaves, Form] | None:
    """Rows of different layouts may differ only in the order of their keys, or in keys that were not asked for."""
    described = [(form, {k: (v.shape, v.dtype, v.device) for k, v in leaves.items()}) for leaves, form in rows]
    if any(description != described[0] for description in described):
        return None
    first, form = rows[0]
    columns = {key: [leaves[key] for leaves, _ in rows] for key in first}
    return {k: np.concatenate(v) if holds_objects(v[0]) else torch.cat(v) for k, v in columns.items()}, form


class CompressedListStorage(ListStorage):
    """A `ListStorage` whose tensors are compressed by zstd at `compression_level`. Samples are moved to `device`."""

    def __init__(
        self,
        max_size: int,
        *,
        compression_level: int = 3,
        device: torch.device | str | int = "cpu",
        compilable: bool = False,
    ) -> None:
        super().__init__(max_size, device=device)
        zstd = require("zstandard", "zstd")
        if compression_level > zstd.MAX_COMPRESSION_LEVEL:
            raise InputError(f"compression_level is {compression_level}, and zstd's highest is 22.")
        self.compression_level = compression_level
        self._compressor, self._decompressor = zstd.ZstdCompressor(compression_level), zstd.ZstdDecompressor()

    def _stage(self, rows: Rows) -> list[Entry]:
        if rows.form.kind == "object":
            name = type(rows.leaves[ONLY][0]).__name__
            raise InputError(f"A {name} cannot be compressed: it is not made of tensors. Use a ListStorage.")
        return super()._stage(rows)

    def _split(self, key: Key, value: Tensor) -> tuple[torch.device, Sequence[object]]:
        # The compressor's result keeps the room that it set aside for the worst case, and a copy does not.
        compress = self._compressor.compress
        return CPU, [bytes(memoryview(compress(to_bytes(row, repr(key))))) for row in value.detach().cpu()]

    def _joined(self, pieces: Pieces, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
        return torch.stack([from_bytes(self._decompressor.decompress(piece)) for piece in pieces])

    def _record(self, slot: int) -> bytes:
        (form, fields), *pieces = self._entries[slot]
        leaves = {
            key: (shape, dtype and dtype_name(dtype), piece)
            for (key, shape, dtype, _), piece in zip(fields, pieces, strict=True)
        }
        return to_bytes({"form": tuple(form), "leaves": leaves}, f"Row {slot}")

    def _entry(self, record: State) -> Entry:
        leaves = record["leaves"]
        fields = tuple((key, shape, dtype and DTYPES[dtype], CPU) for key, (shape, dtype, _) in leaves.items())
        return self._shared((Form(*record["form"]), fields)), *(piece for _, _, piece in leaves.values())
