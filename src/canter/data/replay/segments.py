"""A tensor storage's rows on disk in the order that they were written, so that a save can add only the new ones."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from canter.data.files import State
from canter.data.keys import Key
from canter.data.replay.frame_storage import FrameStackStorage
from canter.data.replay.logs import CHUNK, Log
from canter.data.replay.tensor_storage import LazyTensorStorage
from canter.errors import DivergedError

Places = dict[Key, np.ndarray]  # For each key of stacked frames, where its pool has each frame of a segment.


class Segment(NamedTuple):
    """The rows numbered from `start` up to `stop`. A stack is held as numbers in its key's log of `frames`."""

    start: int
    stop: int
    rows: Log
    frames: dict[Key, Log]

    @classmethod
    def new(cls, storage: LazyTensorStorage, start: int) -> "Segment":
        return cls(start, start, Log.new("rows"), {root: Log.new("frames") for root in _stacks(storage).values()})

    @classmethod
    def all_in(cls, state: State) -> list["Segment"]:
        return [
            cls(start, stop, Log(*rows), {root: Log(*log) for root, log in frames.items()})
            for start, stop, rows, frames in state["segments"]
        ]

    @property
    def logs(self) -> list[Log]:
        return [self.rows, *self.frames.values()]


def _stacks(storage: LazyTensorStorage) -> dict[Key, Key]:
    return storage._stacks(storage._fields) if isinstance(storage, FrameStackStorage) else {}


def _widths(storage: LazyTensorStorage) -> dict[Key, int]:
    """The bytes of each column that has any, in the order of a record."""
    return {key: column[0].nbytes for key, column in storage._tensors.items() if column.numel()}


def _slots(storage: LazyTensorStorage, start: int, stop: int) -> Iterator[slice]:
    """Where these rows lie, in runs that end at the ring's end and are no larger than a chunk."""
    most = max(CHUNK // sum(_widths(storage).values()), 1)
    while start < stop:
        slot = start % storage.capacity
        count = min(stop - start, storage.capacity - slot, most)
        yield slice(slot, slot + count)
        start += count


def _as_bytes(key: Key, values: Tensor) -> np.ndarray:
    values = values.cpu()
    if values.is_floating_point() and not values.isfinite().all():
        raise DivergedError(f"{key!r} is NaN or infinite in the replay buffer.")
    return values.reshape(-1).view(torch.uint8).numpy().reshape(len(values), -1)


def extend(
    segment: Segment, places: Places, storage: LazyTensorStorage, stop: int, store: Path
) -> tuple[Segment, Places]:
    """Append the rows up to `stop`. Those that it has must all still be held, or their frames may have moved."""
    runs, stacks = list(_slots(storage, segment.stop, stop)), _stacks(storage)
    frames, places = dict(segment.frames), dict(places)
    for root, log in segment.frames.items():
        assert isinstance(storage, FrameStackStorage)
        pool, dtype = storage._pools[root], storage._fields[root].dtype or torch.uint8
        used = [storage._arrays[key][run] for key in stacks if stacks[key] == root for run in runs]
        known = places.get(root, np.empty(0, np.int32))
        fresh, most = np.setdiff1d(np.concatenate(used, None), known), max(CHUNK // pool.width, 1)
        pieces = (pool.take(fresh[at : at + most]).view(dtype) for at in range(0, len(fresh), most))
        frames[root] = log.extended(store, (_as_bytes(root, piece) for piece in pieces))
        places[root] = np.concatenate([known, fresh])
    orders = {root: np.argsort(known).astype(np.int32) for root, known in places.items()}

    def column(key: Key, run: slice) -> Tensor:
        if key not in stacks:
            return storage._tensors[key][run]
        order = orders[stacks[key]]
        return torch.from_numpy(order[np.searchsorted(places[stacks[key]], storage._arrays[key][run], sorter=order)])

    records = (np.concatenate([_as_bytes(key, column(key, run)) for key in _widths(storage)], 1) for run in runs)
    return Segment(segment.start, stop, segment.rows.extended(store, records), frames), places


def read(segments: Sequence[Segment], storage: LazyTensorStorage, store: Path) -> None:
    """Fill a storage that has its layout and its count of rows, but no rows yet."""
    number, widths, stacks = storage.write_count - len(storage), _widths(storage), _stacks(storage)
    for segment in segments:
        if not segment.start <= number < segment.stop:
            raise ValueError(f"it lacks row {number}")
        first = number
        for records in segment.rows.records(store, sum(widths.values()), number - segment.start):
            for run in _slots(storage, number, number + len(records)):
                count = run.stop - run.start
                parts = torch.from_numpy(records[:count]).split(list(widths.values()), 1)
                for key, part in zip(widths, parts, strict=True):
                    storage._tensors[key][run].view(-1).view(torch.uint8).view(count, -1).copy_(part)
                records, number = records[count:], number + count
        for root, log in segment.frames.items():
            assert isinstance(storage, FrameStackStorage)
            pool = storage._pools[root]
            places = np.concatenate([pool.acquire(chunk[:, None]) for chunk in log.records(store, pool.width)], None)
            for key in (key for key in stacks if stacks[key] == root):
                for run in _slots(storage, first, number):
                    storage._arrays[key][run] = places[storage._arrays[key][run]]
                    pool.retain(storage._arrays[key][run])
            pool.release(places)  # It frees the frames that only overwritten rows had.
    if number != storage.write_count:
        raise ValueError(f"it lacks row {number}")
