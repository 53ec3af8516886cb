"""Running sums that several processes add to, in files that they all map."""

import os
import shutil
import tempfile
import uuid
import weakref
from pathlib import Path
from urllib.parse import quote, unquote

import numpy as np
import torch
from filelock import FileLock
from numpy.lib.format import open_memmap

from canter.modules.moments import RunningMoments

_STATISTICS = "count", "sum", "ssq"


def _remove(path: Path, owner: int) -> None:
    if os.getpid() == owner:  # A forked worker has a copy of the finalizer.
        shutil.rmtree(path, ignore_errors=True)


def _set(moments: RunningMoments, count: np.ndarray, total: np.ndarray, squares: np.ndarray) -> None:
    moments.count.fill_(count.item())
    if count.item():
        moments.mean.copy_(torch.as_tensor(mean := total / count.item()))
        moments.var.copy_(torch.as_tensor(np.maximum(squares / count.item() - mean**2, 0)))


class SumsFolder:
    """It is made on first use, and removed with the object that first named it."""

    def __init__(self) -> None:
        self.path = Path(tempfile.gettempdir(), f"canter-sums-{uuid.uuid4().hex}")
        weakref.finalize(self, _remove, self.path, os.getpid())

    def __deepcopy__(self, memo: object) -> "SumsFolder":
        return self

    def sums(self, number: int) -> dict[str, np.ndarray]:
        """Those of one normaliser, by name."""
        return {unquote(file.stem): open_memmap(file) for file in sorted((self.path / str(number)).glob("*.npy"))}


class SharedSums:
    """The truth behind one `RunningMoments` in each process. The first to come brings its own."""

    def __init__(self, folder: SumsFolder, number: int, name: str, moments: RunningMoments) -> None:
        (own := folder.path / str(number)).mkdir(parents=True, exist_ok=True)
        self._folder, self._lock = folder, FileLock(own / "lock")
        files = [own / quote(f"{name}_{statistic}.npy", safe="") for statistic in _STATISTICS]
        with self._lock:
            first, shape = not files[0].exists(), tuple(moments.mean.shape)
            self._sums = [
                open_memmap(file, "w+" if first else "r+", np.float64, shape if i else (1,))
                for i, file in enumerate(files)
            ]
            if self._sums[1].shape != shape:
                raise ValueError(f"The envs' {name!r} have different shapes, so pass EnvCreator share_memory=False.")
            (self.store if first else self.read)(moments)

    def store(self, moments: RunningMoments) -> None:
        count, mean, var = (x.numpy(force=True) for x in (moments.count, moments.mean, moments.var))
        with self._lock:
            for total, value in zip(self._sums, (1, mean, var + mean**2), strict=True):
                total[...] = value * count

    def read(self, moments: RunningMoments) -> None:
        with self._lock:
            sums = [np.array(x) for x in self._sums]
        _set(moments, *sums)

    def update(self, moments: RunningMoments, samples: torch.Tensor, decay: float) -> None:
        values = samples.numpy(force=True).astype(np.float64).reshape(-1, *moments.mean.shape)
        with self._lock:
            for total, more in zip(self._sums, (len(values), values.sum(0), np.square(values).sum(0)), strict=True):
                total[...] = total * (decay if len(values) else 1) + more
            sums = [np.array(x) for x in self._sums]
        _set(moments, *sums)

    def __reduce__(self) -> tuple[type[None], tuple[()]]:
        """A copy of a normaliser keeps statistics of its own."""
        return type(None), ()
