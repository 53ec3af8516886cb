"""A prioritised sampler's masses on disk: all of them once, and then those that have changed."""

from pathlib import Path
from typing import NamedTuple

import numpy as np

from canter.data.replay.logs import Log

_CHANGE = np.dtype([("slot", "<i8"), ("mass", "<f8")])


class PriorityLog(NamedTuple):
    masses: Log
    changes: Log

    @classmethod
    def new(cls, masses: np.ndarray, store: Path) -> "PriorityLog":
        return cls(Log.new("masses").extended(store, [masses]), Log.new("changes").extended(store, []))

    def updated(self, before: np.ndarray, masses: np.ndarray, store: Path) -> "PriorityLog":
        """From the masses that it has, `before`. It starts anew once the changes would be more bytes than the whole."""
        slots = np.concatenate([np.flatnonzero(masses[: len(before)] != before), np.arange(len(before), len(masses))])
        too_long = self.changes.size + len(slots) * _CHANGE.itemsize > masses.nbytes
        if too_long or any(log.spare(store) for log in self):
            return self.new(masses, store)
        changes = np.empty(len(slots), _CHANGE)
        changes["slot"], changes["mass"] = slots, masses[slots]
        return PriorityLog(self.masses, self.changes.extended(store, [changes]))

    def read(self, count: int, store: Path) -> np.ndarray:
        masses, done = np.zeros(count), 0
        for chunk in self.masses.records(store, masses.itemsize):
            masses[done : done + len(chunk)] = chunk.view(masses.dtype)[:, 0]
            done += len(chunk)
        for chunk in self.changes.records(store, _CHANGE.itemsize):
            changes = chunk.view(_CHANGE)[:, 0]
            masses[changes["slot"]] = changes["mass"]  # Of a slot that is named twice, the last stays.
        return masses
