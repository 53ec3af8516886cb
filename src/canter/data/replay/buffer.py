"""The replay buffer."""

import os
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

import torch
from numpy.typing import ArrayLike
from tensordict import TensorDictBase, is_tensor_collection, is_tensorclass
from torch import Tensor
from torch.compiler import is_compiling
from torch.utils._pytree import tree_map_only

from canter.data.keys import Key, Leaves
from canter.data.replay import saving
from canter.data.replay.chain import Chain, Reversed, inverted
from canter.data.replay.list_storage import ListStorage
from canter.data.replay.prefetch import Prefetcher
from canter.data.replay.prioritized import PrioritizedSampler, WriteCount
from canter.data.replay.rows import PLAIN, Form, Rows, build, in_time_order, many_rows, one_row
from canter.data.replay.samplers import RandomSampler, Sampler
from canter.data.replay.storage import Storage, capacity_for, positive, slots_at
from canter.errors import InputError

# An attribute of the index tensors that a prioritised buffer hands out: how many rows had been written by then.
_STAMP = "_write_count"
Part = TypeVar("Part")
BufferT = TypeVar("BufferT", bound="ReplayBuffer")
_Sample = tuple[object, Leaves, bool]  # With its info, and whether it ends a pass.


def _part(name: str, given: object, kind: type[Part]) -> Part:
    part = given() if callable(given) else given
    if not isinstance(part, kind):
        raise InputError(f"{name} must be one of Canter's {name}s, not {type(part)}.")
    return part


def _pinned(data: object) -> object:
    if isinstance(data, Tensor):
        return data.pin_memory() if data.is_cpu else data
    return data.apply(_pinned) if isinstance(data, TensorDictBase) else tree_map_only(Tensor, _pinned, data)


class ReplayBuffer:
    """The latest rows written: tensors, TensorDicts, dicts and tuples of tensors, or in a list storage anything.

    Threads may share it. A write copies its tensors, and one that is refused changes nothing. Sampling has a
    random stream of its own, seeded when the buffer is made, from `generator` or from torch's. `storage` and `sampler`,
    or functions that make them, default to a list of 1,000 rows and to uniform. A sample has `batch_size` rows.
    `collate_fn` and then `transform` are applied to whatever is read, and a transform's inverse to whatever is written.
    With `compilable`, a tensor storage that has been written to can be extended and sampled, at random or by priority,
    without breaking a compiled graph.

    A thread keeps `prefetch` samples ready, which so hold rows of that many samples ago. `pin_memory` pins samples if
    there is a GPU. Collectors write from the caller's process, so `shared` makes no difference.
    """

    def __init__(
        self,
        *,
        storage: Storage | Callable[[], Storage] | None = None,
        sampler: Sampler | Callable[[], Sampler] | None = None,
        batch_size: int | None = None,
        collate_fn: Callable[..., object] | None = None,
        transform: Callable[..., object] | None = None,
        generator: torch.Generator | None = None,
        compilable: bool = False,
        prefetch: int | None = None,
        pin_memory: bool = False,
        shared: bool = False,
    ) -> None:
        if prefetch and batch_size is None:
            raise InputError("prefetch needs the batch_size of the samples that it prepares.")
        self.storage: Storage = ListStorage(1000) if storage is None else _part("storage", storage, Storage)
        self.sampler: Sampler = RandomSampler() if sampler is None else _part("sampler", sampler, Sampler)
        if self.storage.has_buffer or hasattr(self.sampler, "storage"):
            name = "storage" if self.storage.has_buffer else "sampler"
            raise InputError(f"This {name} already belongs to a buffer. Give each buffer its own.")
        if transform is not None and not callable(transform):
            raise InputError(f"transform must be a function of a sample, and a {type(transform).__name__} is not.")
        self.batch_size = None if batch_size is None else positive("batch_size", batch_size)
        self.collate_fn, self.transform = collate_fn, transform
        self.compilable = compilable or self.storage.compilable
        self._prioritized = isinstance(self.sampler, PrioritizedSampler)
        self._lock, self.pin_memory = threading.RLock(), pin_memory
        self._ahead = Prefetcher[_Sample](positive("prefetch", prefetch)) if prefetch else None
        self._row_classes: set[type] = set()  # Of the TensorDicts and tensorclasses that have been written.
        seed = torch.randint(2**58, (), generator=generator, device=generator.device if generator else "cpu")
        self.sampler.attach(self.storage, int(seed), self.compilable)
        self.storage.has_buffer = True

    def __len__(self) -> int:
        return len(self.storage)

    @property
    def write_count(self) -> int:
        """How many rows have been written, those since overwritten included."""
        return self.storage.write_count

    # TorchRL's programs reach for these.
    _storage, _sampler = property(lambda self: self.storage), property(lambda self: self.sampler)

    def append_transform(self: BufferT, transform: Callable[..., object], *, invert: bool = False) -> BufferT:
        """Add `transform`, or a function, after the others. With `invert`, it acts on what is written instead."""
        if not callable(transform):
            raise InputError(f"transform must be a function of a sample, and a {type(transform).__name__} is not.")
        added = Reversed(transform) if invert else transform
        with self._alone():
            self.transform = added if self.transform is None else Chain([self.transform, added])
        return self

    def _alone(self) -> "threading.RLock":
        """The lock, once nothing is being drawn ahead."""
        if self._ahead is not None:
            self._ahead.settle()
        return self._lock

    def _inbound(self, data: object) -> object:
        if type(data) not in self._row_classes and is_tensor_collection(data):
            self._row_classes.add(type(data))
        return data if self.transform is None else inverted(self.transform, data)

    def _traces(self) -> bool:
        return self.compilable and self.storage.traceable and self.sampler.traceable and self.storage.has_rows

    def _accept(self, rows: Rows) -> Rows:
        return rows

    def _write(self, batches: list[Rows]) -> Tensor:
        """All the batches, or none."""
        storage, pieces = self.storage, []
        for rows in batches:
            rows, most = self._accept(rows), capacity_for(storage, rows.envs or 1)
            if rows.size > most:
                pieces += [rows.part(start, start + most) for start in range(0, rows.size, most)]
            elif rows.size:
                pieces.append(rows)
        if not pieces:
            return torch.empty(0, dtype=torch.int64)
        if is_compiling():
            return self._commit(pieces)
        with self._alone():
            index = self._commit(pieces)
            if self._prioritized and not (storage.on_device or storage.is_traced):
                setattr(index, _STAMP, storage.write_count)
            return index

    def _commit(self, pieces: list[Rows]) -> Tensor:
        storage, sampler, written = self.storage, self.sampler, []
        notes = [sampler.stage(rows) for rows in pieces]
        for rows, note, staged in zip(pieces, notes, storage.stage(pieces), strict=True):
            slots = storage.append(staged, rows.size)
            sampler.written(slots, note)
            written.append(slots if isinstance(slots, Tensor) else torch.from_numpy(slots))
        return written[0] if len(written) == 1 else torch.cat(written)

    def _one(self, item: object) -> Rows:
        item = self._inbound(item)
        if self.storage.ndim == 1:
            return one_row(item, self.storage.keeps_objects)
        rows = many_rows(item, 1)
        return Rows(rows.leaves, rows.form, rows.size, envs=rows.size)

    def add(self, data: object) -> int | Tensor:
        """Write `data` as one row and return its index. With `ndim=2`, write one step of every env."""
        if is_compiling() and not self._traces():
            return torch.compiler.disable(self.add)(data)
        index = self._write([self._one(data)])
        return index if self.storage.ndim == 2 else index[0] if is_compiling() else int(index)

    def extend(self, data: object) -> Tensor:
        """Write `data`: a list of rows, or a batch along its first dimension. Returns their indices."""
        if is_compiling() and not self._traces():
            return torch.compiler.disable(self.extend)(data)
        if isinstance(data, list | range):
            return self._write([self._one(item) for item in data])
        return self._write([many_rows(self._inbound(data), self.storage.ndim)])

    def extend_leaves(self, leaves: Leaves) -> Tensor:
        """`extend`, given a TensorDict's `leaves` as a flat dict of tensors or arrays."""
        if is_compiling() and not self._traces():
            return torch.compiler.disable(self.extend_leaves)(leaves)
        return self._write([in_time_order(leaves, PLAIN, self.storage.ndim)] if leaves else [])

    def add_leaves(self, leaves: Leaves) -> None:
        """`add` for a storage with `ndim=2`, given one step of every env as flat `leaves`: tensors or arrays."""
        if type(self.sampler) is RandomSampler:
            with self._alone():
                if self.storage.append_step(leaves):
                    return
        self.extend_leaves({key: value[:, None] for key, value in leaves.items()})

    def _draw(self, count: int) -> tuple[Leaves, Form, Leaves]:
        if not self.storage.has_rows:
            raise InputError("The buffer is empty, so there is nothing to sample.")
        leaves, form, info = self.sampler.draw(count)
        return (self._moved(leaves), form, self._moved(info)) if self.storage.sends_away else (leaves, form, info)

    def _sample(self, batch_size: int | None) -> tuple[Leaves, Form, Leaves]:
        count = self.batch_size if batch_size is None else positive("batch_size", batch_size)
        if count is None:
            raise InputError("Sampling needs a batch_size, given to the buffer or to sample.")
        if is_compiling():
            return self._draw(count)
        with self._lock:
            leaves, form, info = self._draw(count)
        if self._prioritized:
            setattr(info["index"], _STAMP, info["write_count"])
        return leaves, form, info

    def _moved(self, leaves: Leaves) -> Leaves:
        device = self.storage.device
        return {key: value.to(device) if isinstance(value, Tensor) else value for key, value in leaves.items()}

    def _present(self, leaves: Leaves, form: Form, batch: tuple[int, ...], info: Leaves) -> object:
        return self._in_its_class(build(leaves, form, batch, self.storage.device))

    @property
    def _tensorclass(self) -> Any:
        """That of every row, if they came in one."""
        return next(filter(is_tensorclass, self._row_classes), None) if len(self._row_classes) == 1 else None

    def _in_its_class(self, data: object) -> object:
        kind = self._tensorclass
        return kind.from_tensordict(data) if kind is not None and isinstance(data, TensorDictBase) else data

    def _finish(self, data: Any, batched: bool = True) -> object:
        if self.collate_fn is not None and batched:
            data = self.collate_fn(list(data) if self.storage.keeps_objects and not isinstance(data, dict) else data)
        return data if self.transform is None else self.transform(data)

    def sample(self, batch_size: int | None = None, return_info: bool = False) -> Any:
        """`batch_size` rows. With `return_info`, also a dict of "index" and whatever else the sampler gives."""
        if is_compiling() and not self._traces():
            return torch.compiler.disable(self.sample)(batch_size, return_info)
        data, info, _ = self._next_sample(batch_size)
        return (data, info) if return_info else data

    def _next_sample(self, batch_size: int | None) -> _Sample:
        if self._ahead is None or is_compiling():
            return self._prepared(batch_size)
        if batch_size not in (None, self.batch_size):
            self._ahead.settle()
            return self._prepared(batch_size)
        sample = self._ahead.take() or self._prepared(batch_size)
        # The next pass may be over other rows.
        self._ahead.fill(lambda: None if self.sampler.ran_out else self._prepared(None))
        return sample

    def _prepared(self, batch_size: int | None) -> _Sample:
        leaves, form, info = self._sample(batch_size)
        ran_out, data = self.sampler.ran_out, self._finish(self._present(leaves, form, (info["index"].shape[0],), info))
        return _pinned(data) if self.pin_memory and torch.cuda.is_available() else data, info, ran_out

    def sample_leaves(self, batch_size: int | None = None) -> Leaves:
        """The leaves and info of a sample of `batch_size` in one flat dict, without `collate_fn` or `transform`."""
        if is_compiling() and not self._traces():
            return torch.compiler.disable(self.sample_leaves)(batch_size)
        leaves, _, info = self._sample(batch_size)
        leaves.update(info)
        return leaves

    def sample_apart(self, batch_size: int | None = None) -> tuple[Leaves, Leaves]:
        """`sample_leaves` for a `batch_size`, as the leaves and the info, so that no name in one hides the other's."""
        leaves, _, info = self._sample(batch_size)
        return leaves, info

    def __iter__(self) -> Iterator[Any]:
        """Samples: to the end of a pass for a sampler without replacement, and without end for the others."""
        while True:
            if self._ahead is None:
                yield self.sample()
                ran_out = self.sampler.ran_out
            else:
                data, _, ran_out = self._next_sample(None)
                yield data
            if ran_out:
                return

    def __getitem__(self, index: object) -> Any:
        """The rows at some indices, or one key of every row."""
        if isinstance(index, str) or (isinstance(index, tuple) and index and isinstance(index[0], str)):
            return self[:][index]
        with self._lock:
            slots = slots_at(index, self.storage)
            leaves, form = self.storage.take(slots.reshape(-1))
        if self.storage.sends_away:
            leaves = self._moved(leaves)
        if slots.ndim != 1:
            leaves = {key: value.reshape(slots.shape + value.shape[1:]) for key, value in leaves.items()}
        return self._finish(
            self._present(leaves, form, slots.shape, {"index": torch.from_numpy(slots)}), slots.ndim > 0
        )

    def __setitem__(self, index: object, data: object) -> None:
        """Replace rows where they lie. They keep their age and their priority."""
        storage = self.storage
        with self._alone():
            slots = slots_at(index, storage)
            if slots.ndim == 0 or isinstance(data, list):
                items = data if slots.ndim and isinstance(data, list) else [data]
                batches = [one_row(self._inbound(item), storage.keeps_objects) for item in items]
            else:
                batches = [many_rows(self._inbound(data), min(slots.ndim, 2))]
            if (given := sum(rows.size for rows in batches)) != slots.size:
                raise InputError(f"The index picks {slots.size} rows, and {given} were given.")
            batches = [self._accept(rows)._replace(envs=storage.envs) for rows in batches if rows.size]
            slots = slots.T.reshape(-1)
            for rows, staged in zip(batches, storage.stage(batches), strict=True):
                storage.put(slots[: rows.size], staged)
                slots = slots[rows.size :]
            self.sampler.edited()

    def update_priority(
        self, index: ArrayLike | Tensor, priority: ArrayLike | Tensor, write_count: WriteCount = None
    ) -> None:
        """Set the `priority` of the sampled rows at `index`. Without a prioritised sampler this does nothing.

        A row that has been overwritten since it was sampled is skipped. The index tensor that the buffer gave
        knows when that was. With a copy or a part of it, pass the sample's `write_count` too.
        """
        self._update_priority(index, priority, write_count, "priority")

    def _update_priority(
        self, index: ArrayLike | Tensor, priority: ArrayLike | Tensor, write_count: WriteCount, name: Key
    ) -> None:
        sampler = self.sampler
        if not isinstance(sampler, PrioritizedSampler):
            return
        if is_compiling():
            update = sampler.update if self._traces() else torch.compiler.disable(sampler.update)
            update(index, priority, write_count, name)
            return
        with self._alone():
            write_count = getattr(index, _STAMP, None) if write_count is None else write_count
            sampler.update(index, priority, write_count, name)

    def empty(self) -> None:
        """Forget every row. A tensor storage keeps its columns."""
        self._drop_prepared()
        with self._lock:
            self._row_classes.clear()
            self.storage.clear()
            self.sampler.clear()

    def _drop_prepared(self) -> None:
        if self._ahead is not None:
            self._ahead.clear()

    def _settings(self) -> dict[str, object]:
        return {"batch_size": self.batch_size}

    def dumps(self, path: str | os.PathLike[str]) -> None:
        """Save the rows and the sampler's state in the folder `path`. An earlier save stands until this is whole."""
        with self._alone():
            saving.write(Path(path), saving.describe(self.storage, self.sampler, self._settings()))

    def loads(self, path: str | os.PathLike[str]) -> None:
        """Replace everything with the save in `path`, from a storage of this size. Another sampler starts afresh."""
        state = saving.read(Path(path))
        self._drop_prepared()
        with self._lock:
            saving.restore(Path(path), state, self.storage, self.sampler)

    def __getstate__(self) -> None:
        raise TypeError("A replay buffer cannot be pickled or copied. Use dumps and loads.")

    def __repr__(self) -> str:
        return f"{type(self).__name__}(storage={self.storage}, sampler={self.sampler}, batch_size={self.batch_size})"
