"""Saving one buffer again and again, each time at the cost of what is new."""

import contextlib
import itertools
import math
import os
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from canter.data.files import State, load_entry, sync
from canter.data.replay import saving, segments
from canter.data.replay.buffer import ReplayBuffer
from canter.data.replay.prioritized import PrioritizedSampler
from canter.data.replay.priority_log import PriorityLog
from canter.data.replay.segments import Segment
from canter.data.replay.tensor_storage import LazyTensorStorage

_SEGMENTS = 8  # To a ring. Overwritten rows stay on disk until the last of their segment is overwritten.


class Journal:
    """The saves of a buffer that is only ever added to. They share the files of their rows, in a folder `store`.

    Nothing that a save names is ever changed, so each stays whole wherever a later one is stopped.
    """

    def __init__(self, buffer: ReplayBuffer) -> None:
        self._buffer = buffer
        self._segments: list[Segment] = []
        self._places: segments.Places | None = None  # Of the last segment, if it may be added to.
        self._priorities: tuple[PriorityLog, np.ndarray] | None = None

    def save(self, folder: Path, store: Path, notes: State) -> None:
        """Write a save for `load_buffer` into `folder`, with any `notes`. It finds `store` by a relative path."""
        storage, sampler = self._buffer.storage, self._buffer.sampler
        assert isinstance(storage, LazyTensorStorage)
        store.mkdir(parents=True, exist_ok=True)
        state = saving.describe(storage, sampler, self._buffer._settings())
        rows, sampling = state["storage"]["state"], state["sampler"]["state"]
        rows["columns"] = {key: column for key, column in rows["columns"].items() if key not in storage._tensors}
        rows.pop("frames", None)
        written, places = self._write_rows(storage, store)
        logs, priorities = [log for segment in written for log in segment.logs], None
        if isinstance(sampler, PrioritizedSampler):
            priorities = self._write_priorities(sampling.pop("masses").numpy().astype(np.float64), store)
            logs += priorities[0]
        sync(store)
        shared = {"store": Path(os.path.relpath(store, folder)).as_posix(), "logs": logs, "segments": written}
        saving.write(folder, {**state, **shared, "priorities": priorities and priorities[0], "notes": notes})
        self._segments, self._places, self._priorities = written, places, priorities

    def _write_rows(self, storage: LazyTensorStorage, store: Path) -> tuple[list[Segment], segments.Places | None]:
        count, size = storage.write_count, math.ceil(storage.capacity / _SEGMENTS)
        first, places = count - len(storage), self._places
        live = [segment for segment in self._segments if segment.stop > first]
        # What a failed save or the user has removed is written again.
        kept = list(itertools.takewhile(lambda segment: all(log.spare(store) >= 0 for log in segment.logs), live))
        if not kept or kept != live or kept[-1].start < first or any(log.spare(store) for log in kept[-1].logs):
            places = None
        while (done := kept[-1].stop if kept else first) < count:
            if places is None or done - kept[-1].start >= size:
                kept.append(Segment.new(storage, done))
                places = {}
            kept[-1], places = segments.extend(kept[-1], places, storage, min(count, kept[-1].start + size), store)
        return kept, places

    def _write_priorities(self, masses: np.ndarray, store: Path) -> tuple[PriorityLog, np.ndarray]:
        if self._priorities is None:
            return PriorityLog.new(masses, store), masses
        log, before = self._priorities
        return log.updated(before, masses, store), masses

    def load(self, folder: Path) -> None:
        """Take up a save of either form. Its files are shared, but never added to: a later save may have done that."""
        state = saving.read(folder)
        saving.restore(folder, state, self._buffer.storage, self._buffer.sampler)
        self._segments = Segment.all_in(state) if "store" in state else []
        self._places = self._priorities = None


def sweep(store: Path, saves: Iterable[Path]) -> None:
    """Remove the files that none of these saves names. One that cannot be removed now waits for the next time."""
    with contextlib.suppress(OSError):
        named = {name for save in saves for name, *_ in load_entry(save, "logs") or ()}
        for path in store.glob("*.bin"):
            if path.name not in named:
                path.unlink()


def bytes_beyond(save: Path, other: Path) -> tuple[int, int]:
    """How many bytes `save` keeps on disk in files that `other` has no use for, and how many `other` keeps."""
    own, theirs = ({name: size for name, size, _ in load_entry(path, "logs") or ()} for path in (save, other))
    return sum(size for name, size in own.items() if name not in theirs), sum(theirs.values())
