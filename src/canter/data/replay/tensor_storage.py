"""Storages with one preallocated column for each leaf, laid out by the first write."""

import contextlib
import math
import mmap
import os
import shutil
import tempfile
import weakref
from collections.abc import Collection
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np
import torch
from tensordict import TensorDict
from torch import Tensor

from canter.data.encoding import DTYPES, Stream, dtype_name, numpy_view
from canter.data.files import State, byte_chunks, read_into
from canter.data.keys import Key, Leaves, nest
from canter.data.replay.rows import PLAIN, Array, Form, Rows, as_tensor, holds_objects
from canter.data.replay.storage import CPU, Storage, capacity_for
from canter.data.room import check_memory, check_room
from canter.errors import InputError, suggest


class Field(NamedTuple):
    """One row's worth of a leaf. Python objects have no dtype."""

    shape: tuple[int, ...]
    dtype: torch.dtype | None

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * (8 if self.dtype is None else self.dtype.itemsize)


def _field_of(key: Key, value: Array) -> Field:
    if holds_objects(value):
        return Field(value.shape[1:], None)
    try:
        dtype = as_tensor(value[:0]).dtype
    except TypeError:
        dtype = None
    if dtype not in DTYPES.values():
        raise InputError(f"{key!r} has dtype {value.dtype}, which cannot be stored.")
    return Field(tuple(value.shape[1:]), dtype)


def _cast(key: Key, value: Array, dtype: torch.dtype | None) -> Tensor:
    """Casts may round, and may not change the kind of number or wrap around."""
    given = _field_of(key, value).dtype
    if given is None or dtype is None or not torch.can_cast(given, dtype):
        came, held = (kind or "Python objects" for kind in (given, dtype))
        raise InputError(f"{key!r} holds {came}, which cannot go into the buffer's column of {held}.")
    value = as_tensor(value)
    cast = value.to(dtype)
    narrowed = not (dtype.is_floating_point or dtype.is_complex or torch.compiler.is_compiling())
    if narrowed and given is not dtype and not (torch.equal(cast.to(given), value) and _same_signs(cast, value)):
        raise InputError(f"{key!r} holds {given} values outside the range of the buffer's column of {dtype}.")
    return cast


def _same_signs(cast: Tensor, value: Tensor) -> bool:
    return cast.is_signed() == value.is_signed() or not bool(((cast if cast.is_signed() else value) < 0).any())


class LazyTensorStorage(Storage):
    """Up to `max_size` rows in the memory of `device`. The first write fixes the keys, shapes and dtypes.

    With `ndim=2` it takes batches of [envs, time], and knows which rows came from which env. `compilable` does as
    the buffer's.
    """

    _on_host = False  # Whether the rows stay there, and only samples go to the device.

    def __init__(
        self, max_size: int, *, device: torch.device | str | int = "cpu", ndim: int = 1, compilable: bool = False
    ) -> None:
        super().__init__(max_size, device, ndim)
        self.compilable = compilable
        self._form, self._fields = PLAIN, dict[Key, Field]()
        # The same memory twice, where it is the host's. NumPy is the quicker to call.
        self._tensors: dict[Key, Tensor] = {}
        self._arrays: dict[Key, np.ndarray] = {}
        self._disguised: dict[Key, torch.dtype] = {}  # Dtypes that NumPy lacks, and holds as integers.
        self._home = CPU if self._on_host else self.device or CPU
        self.on_device, self.traceable = self._home.type != "cpu", True
        self._start_clock(self._home, 0)

    def _allocate(self, sizes: list[int], rows: int) -> list[Tensor]:
        """A block of bytes for each column."""
        if self.on_device:
            check_memory(sum(sizes), rows, self._home, "keep it on the CPU")
            return [torch.empty(size, dtype=torch.uint8, device=self._home) for size in sizes]
        check_memory(sum(sizes), rows, CPU, "use a LazyMemmapStorage, which keeps it on disk")
        # NumPy asks the system for huge pages, which spare a large buffer most of its address translations.
        return [torch.from_numpy(np.empty(size, np.uint8)) for size in sizes]

    def _stored(self, fields: dict[Key, Field]) -> dict[Key, Field]:
        """The columns that hold these fields."""
        return fields

    def _lay_out(self, fields: dict[Key, Field], form: Form, envs: int) -> None:
        rows, stored = capacity_for(self, envs), self._stored(fields)
        numeric = {key: dtype for key, (_, dtype) in stored.items() if dtype is not None}
        with torch.inference_mode(False):
            # No block is empty, since an empty one could not be viewed as another dtype.
            blocks = self._allocate([max(rows * stored[key].nbytes, 16) for key in numeric], rows)
            self._tensors = {
                key: block.view(dtype)[: rows * math.prod(stored[key].shape)].view(rows, *stored[key].shape)
                for (key, dtype), block in zip(numeric.items(), blocks, strict=True)
            }
        views = {} if self.on_device else {key: numpy_view(column) for key, column in self._tensors.items()}
        self._disguised = {k: numeric[k] for k, v in views.items() if as_tensor(v[:0]).dtype != numeric[k]}
        self._arrays = {
            key: views[key] if key in views else np.empty((rows, *field.shape), object)
            for key, field in stored.items()
            if key in views or key not in numeric
        }
        self._fields, self._form, self.capacity, self.envs = fields, form, rows, envs
        # A graph can work only on tensors that are stored as they came.
        self.traceable, self.row_dims = stored is fields and len(numeric) == len(stored), len(form.shape)

    def _lacks(self, key: Key) -> bool:
        return bool(self._fields) and key not in self._fields

    @property
    def _storage(self) -> TensorDict:
        """The columns themselves, which TorchRL's programs reach for."""
        return nest(self._tensors, (self.capacity, *self._form.shape), None, dict(self._form.groups))

    def _refuse(self, rows: Rows) -> None:
        for key in rows.leaves:
            if key not in self._fields:
                hint = suggest(key, self._fields)
                raise InputError(f"The write has the key {key!r}, which the buffer does not hold. {hint}".rstrip())
        for key in self._fields:
            if key not in rows.leaves:
                raise InputError(f"The write lacks the key {key!r}, which the buffer holds.")
        if rows.envs != self.envs:
            raise InputError(f"The write has {rows.envs} envs, and the buffer holds {self.envs}.")
        raise InputError(f"The write is a {rows.form.kind}, and the buffer holds rows of a {self._form.kind}.")

    def stage(self, batches: list[Rows]) -> list[object]:
        if self._fields:
            return super().stage(batches)
        before = dict(vars(self))
        try:
            return super().stage(batches)
        except (InputError, KeyError):  # A first write that is refused does not fix the layout.
            vars(self).update(before)
            raise

    def _stage(self, rows: Rows) -> Leaves:
        leaves = rows.leaves
        if not self._fields:
            self._lay_out({key: _field_of(key, value) for key, value in leaves.items()}, rows.form, rows.envs)
        if leaves.keys() != self._fields.keys() or rows.envs != self.envs or rows.form.kind != self._form.kind:
            self._refuse(rows)
        in_torch, staged = self.on_device or self.is_traced, {}
        for key, (shape, dtype) in self._fields.items():
            value = leaves[key]
            if value.shape[1:] != shape:
                raise InputError(f"{key!r} has rows of shape {list(value.shape[1:])}, not the buffer's {list(shape)}.")
            if not isinstance(value, Tensor) and self._is_stored_as(key, value):
                staged[key] = value
                continue
            if value.dtype is not dtype:
                value = _cast(key, value, dtype)
            staged[key] = value.detach().to(self._home) if in_torch else numpy_view(value)
        return staged

    def _is_stored_as(self, key: Key, value: np.ndarray) -> bool:
        return key in self._arrays and self._arrays[key].dtype == value.dtype and key not in self._disguised

    def put(self, slots: Array, staged: Leaves, in_order: bool = False) -> None:
        if isinstance(slots, Tensor) or self.on_device:
            slots = torch.as_tensor(slots, device=self._home)
            for key, value in staged.items():
                if isinstance(value, Tensor):
                    self._tensors[key].index_copy_(0, slots, value)
                else:
                    self._arrays[key][slots.cpu().numpy()] = value
        elif not in_order:
            for key, value in staged.items():
                self._arrays[key][slots] = value
        else:
            start, count = slots.item(0), len(slots)
            room = self.capacity - start
            for key, value in staged.items():
                column = self._arrays[key]
                if count <= room:
                    column[start : start + count] = value
                else:
                    column[start:], column[: count - room] = value[:room], value[room:]

    def append_step(self, leaves: Leaves) -> bool:
        arrays, envs, counted = self._arrays, self.envs, self._count
        plain = self.traceable and self.has_rows and self.ndim == 2 and not self._disguised
        if counted is None or not plain or leaves.keys() != arrays.keys():
            return False
        start = counted[0] % self.capacity
        places = [(arrays[key][start : start + envs], value) for key, value in leaves.items()]
        for place, value in places:
            if place.shape != value.shape or place.dtype is not value.dtype:
                return False
        for place, value in places:
            place[...] = value
        counted[0] += envs
        return True

    def take(self, slots: Array, keys: Collection[Key] | None = None) -> tuple[Leaves, Form]:
        leaves: Leaves = {}
        if isinstance(slots, Tensor) or self.on_device:
            slots = torch.as_tensor(slots, device=self._home)
            for key, (_, dtype) in self._fields.items():
                if keys is None or key in keys:
                    leaves[key] = self._arrays[key][slots.cpu().numpy()] if dtype is None else self._tensors[key][slots]
        else:
            for key, column in self._arrays.items():
                if keys is None or key in keys:
                    rows = column.take(slots, 0)
                    leaves[key] = torch.from_numpy(rows) if key in self._tensors else rows
            for key, dtype in self._disguised.items():
                if key in leaves:
                    leaves[key] = leaves[key].view(dtype)
        return leaves, self._form

    def snapshot(self) -> State:
        columns: Leaves = {key: column[: len(self)] for key, column in self._arrays.items()}
        columns.update({key: Stream(byte_chunks(column[: len(self)])) for key, column in self._tensors.items()})
        fields = {key: (shape, dtype and dtype_name(dtype)) for key, (shape, dtype) in self._fields.items()}
        return {"form": tuple(self._form), "envs": self.envs, "fields": fields, "columns": columns}

    def restore(self, state: State, write_count: int) -> None:
        fields = {key: Field(shape, dtype and DTYPES[dtype]) for key, (shape, dtype) in state["fields"].items()}
        self._lay_out(fields, Form(*state["form"]), state["envs"])
        self._start_clock(self._home, write_count)
        for key, column in state["columns"].items():  # A journal's save has its tensors elsewhere.
            if key in self._tensors:
                read_into(column, self._tensors[key][: len(self)])
            else:
                self._arrays[key][: len(self)] = column


class LazyMemmapStorage(LazyTensorStorage):
    """A `LazyTensorStorage` on disk, which may be larger than memory. Samples are moved to `device`.

    Its file in `scratch_dir`, or in the system's temporary folder, has no name. The system frees it when the
    storage is collected or the process ends, however it ends. To keep the rows, use the buffer's `dumps`.
    """

    _on_host = True

    def __init__(
        self,
        max_size: int,
        *,
        scratch_dir: str | os.PathLike[str] | None = None,
        device: torch.device | str | int = "cpu",
        ndim: int = 1,
        compilable: bool = False,
    ) -> None:
        super().__init__(max_size, device=device, ndim=ndim, compilable=compilable)
        self.scratch_dir = scratch_dir

    def _allocate(self, sizes: list[int], rows: int) -> list[Tensor]:
        folder = self.scratch_dir or tempfile.gettempdir()
        try:
            Path(folder).mkdir(parents=True, exist_ok=True)
            advice = "give a scratch_dir on a larger disk, or use a CompressedListStorage"
            check_room(sum(sizes), rows, shutil.disk_usage(folder).free, f"in {folder}", advice)
            self._files = [_scratch_file(size, folder) for size in sizes]
            blocks = [np.frombuffer(mmap.mmap(file.fileno(), 0), np.uint8) for file in self._files]
            for block, file in zip(blocks, self._files, strict=True):
                weakref.finalize(block, file.close)
            return list(map(torch.from_numpy, blocks))
        except OSError as error:
            raise InputError(f"The buffer's scratch file cannot be made in {folder}: {error}.") from error

    def _lay_out(self, fields: dict[Key, Field], form: Form, envs: int) -> None:
        super()._lay_out(fields, form, envs)
        for column, file in zip(self._tensors.values(), self._files, strict=True):
            vars(column)["filename"] = file.name if isinstance(file.name, str) else f"/dev/fd/{file.fileno()}"


def _scratch_file(size: int, folder: str | os.PathLike[str]) -> IO[bytes]:
    with contextlib.ExitStack() as on_failure:
        file = on_failure.enter_context(tempfile.TemporaryFile(dir=folder, buffering=0))
        if hasattr(os, "posix_fallocate"):  # Writing to a mapped hole on a full disk would kill the process.
            os.posix_fallocate(file.fileno(), 0, size)
        else:
            file.truncate(size)
        on_failure.pop_all()
    return file
