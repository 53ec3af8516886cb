"""The replay buffer."""

import os
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

import torch
from numpy.typing import ArrayLike
from torch import Tensor
from torch.compiler import is_compiling

from canter.data.keys import Key, Leaves
from canter.data.replay import saving
from canter.data.replay.list_storage import ListStorage
from canter.data.replay.prioritized import PrioritizedSampler, WriteCount
from canter.data.replay.rows import PLAIN, Form, Rows, build, in_time_order, many_rows, one_row
from canter.data.replay.samplers import RandomSampler, Sampler
from canter.data.replay.storage import Storage, capacity_for, positive, slots_at
from canter.errors import InputError

# An attribute of the index tensors that a prioritised buffer hands out: how many rows had been written by then.
_STAMP = "_write_count"
Part = TypeVar("Part")


def _part(name: str, given: object, kind: type[Part]) -> Part:
    part = given() if callable(given) else given
    if not isinstance(part, kind):
        raise InputError(f"{name} must be one of Canter's {name}s, not {type(part)}.")
    return part


class ReplayBuffer:
    """The latest rows written: tensors, TensorDicts, dicts and tuples of tensors, or in a list storage anything.

    Threads may share it. A write copies its tensors, and one that is refused changes nothing. Sampling has a
    random stream of its own, seeded when the buffer is made, from `generator` or from torch's. `storage` and `sampler`,
    or functions that make them, default to a list of 1,000 rows and to uniform. A sample has `batch_size` rows.
    `collate_fn` and then `transform` are applied to whatever is read. With `compilable`, a tensor storage that
    has been written to can be extended and sampled, at random or by priority, without breaking a compiled graph.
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
    ) -> None:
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
        self._lock = threading.RLock()
        seed = torch.randint(2**58, (), generator=generator, device=generator.device if generator else "cpu")
        self.sampler.attach(self.storage, int(seed), self.compilable)
        self.storage.has_buffer = True

    def __len__(self) -> int:
        return len(self.storage)

    @property
    def write_count(self) -> int:
        """How many rows have been written, those since overwritten included."""
        return self.storage.write_count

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
        with self._lock:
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
        return self._write([many_rows(data, self.storage.ndim)])

    def extend_leaves(self, leaves: Leaves) -> Tensor:
        """`extend`, given a TensorDict's `leaves` as a flat dict of tensors or arrays."""
        if is_compiling() and not self._traces():
            return torch.compiler.disable(self.extend_leaves)(leaves)
        return self._write([in_time_order(leaves, PLAIN, self.storage.ndim)] if leaves else [])

    def add_leaves(self, leaves: Leaves) -> None:
        """`add` for a storage with `ndim=2`, given one step of every env as flat `leaves`: tensors or arrays."""
        if type(self.sampler) is RandomSampler:
            with self._lock:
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
        return build(leaves, form, batch, self.storage.device)

    def _finish(self, data: Any, batched: bool = True) -> object:
        if self.collate_fn is not None and batched:
            data = self.collate_fn(list(data) if self.storage.keeps_objects and not isinstance(data, dict) else data)
        return data if self.transform is None else self.transform(data)

    def sample(self, batch_size: int | None = None, return_info: bool = False) -> Any:
        """`batch_size` rows. With `return_info`, also a dict of "index" and whatever else the sampler gives."""
        if is_compiling() and not self._traces():
            return torch.compiler.disable(self.sample)(batch_size, return_info)
        leaves, form, info = self._sample(batch_size)
        data = self._finish(self._present(leaves, form, (info["index"].shape[0],), info))
        return (data, info) if return_info else data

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
            yield self.sample()
            if self.sampler.ran_out:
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
        with self._lock:
            slots = slots_at(index, storage)
            if slots.ndim == 0 or isinstance(data, list):
                items = data if slots.ndim and isinstance(data, list) else [data]
                batches = [one_row(item, storage.keeps_objects) for item in items]
            else:
                batches = [many_rows(data, min(slots.ndim, 2))]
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
        with self._lock:
            write_count = getattr(index, _STAMP, None) if write_count is None else write_count
            sampler.update(index, priority, write_count, name)

    def empty(self) -> None:
        """Forget every row. A tensor storage keeps its columns."""
        with self._lock:
            self.storage.clear()
            self.sampler.clear()

    def _settings(self) -> dict[str, object]:
        return {"batch_size": self.batch_size}

    def dumps(self, path: str | os.PathLike[str]) -> None:
        """Save the rows and the sampler's state in the folder `path`. An earlier save stands until this is whole."""
        with self._lock:
            saving.write(Path(path), saving.describe(self.storage, self.sampler, self._settings()))

    def loads(self, path: str | os.PathLike[str]) -> None:
        """Replace everything with the save in `path`, from a storage of this size. Another sampler starts afresh."""
        state = saving.read(Path(path))
        with self._lock:
            saving.restore(Path(path), state, self.storage, self.sampler)

    def __getstate__(self) -> None:
        raise TypeError("A replay buffer cannot be pickled or copied. Use dumps and loads.")

    def __repr__(self) -> str:
        return f"{type(self).__name__}(storage={self.storage}, sampler={self.sampler}, batch_size={self.batch_size})"
