"""Turning what is written between square brackets into slots."""

from typing import Any

import numpy as np
import torch

from canter.data.replay.storage import Storage


def _along(index: Any, length: int) -> np.ndarray:
    """The positions that an index picks from range(length), without building the whole range."""
    if isinstance(index, slice) or index is ...:
        return np.arange(*(slice(None) if index is ... else index).indices(length), dtype=np.int64)
    picked = index.numpy(force=True) if isinstance(index, torch.Tensor) else np.asarray(index)
    if picked.dtype == bool and picked.shape == (length,):
        return np.flatnonzero(picked)
    if picked.size and picked.dtype.kind not in "iu":
        raise IndexError(f"A buffer of {length} rows takes integers, slices or a mask of that length, not {index!r}.")
    if (outside := (picked < -length) | (picked >= length)).any():
        raise IndexError(f"Index {picked[outside].flat[0]} is outside the buffer's {length} rows.")
    return np.asarray(picked.astype(np.int64) % max(length, 1))


def slots_at(index: Any, storage: Storage) -> np.ndarray:
    """Slots, in the shape of the result. With ndim=2, a slice or a pair indexes [envs, time]."""
    if storage.ndim == 2 and (isinstance(index, slice | tuple) or index is ...):
        first, second = (*index, slice(None))[:2] if isinstance(index, tuple) else (index, slice(None))
        envs, steps = _along(first, storage.envs), _along(second, len(storage) // storage.envs)
        crossed = any(isinstance(part, slice) or part is ... for part in (first, second))
        slots = np.add.outer(envs, steps * storage.envs) if crossed else envs + steps * storage.envs
    else:
        slots = _along(index[0] if isinstance(index, tuple) and index else index, len(storage))
    if isinstance(index, tuple) and len(index) > storage.ndim:
        raise IndexError(f"The index has {len(index)} parts, and the storage has ndim={storage.ndim}.")
    return np.asarray(slots)
