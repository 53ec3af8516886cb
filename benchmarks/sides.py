"""Timing a row: one process for each side, taking turns."""

import gc
import math
import multiprocessing
import os
import sys
import time
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

_SAMPLE_SECONDS = 0.03  # Quick calls are repeated until a sample lasts this long.


def _plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return value.detach().cpu().numpy().copy() if hasattr(value, "detach") else value


def _serve(name: str, source: str | None, connection: Any) -> None:
    if source is not None:
        sys.path.insert(0, source)
        os.environ["PYTHONPATH"] = source  # The fork server of workers preloads modules without sys.path.
    warnings.simplefilter("ignore")
    import torch

    from benchmarks.workload import Library, NotApplicable, Work, families

    torch.set_num_threads(1)
    table, work = families(), Work(lambda: None)
    while (request := connection.recv()) is not None:
        try:
            if request == "close":
                finished, work = work, Work(lambda: None)
                finished.close()
                reply: Any = None
            elif isinstance(request, int):
                start = time.perf_counter()
                for _ in range(request):
                    work.run()
                reply = (time.perf_counter() - start) / request
            else:
                torch.manual_seed(0)
                work = table[request[0]].rows[request[1]](Library(name))
                start = time.perf_counter()
                result = work.run()
                for _ in range(work.warmup):
                    work.run()
                reply = time.perf_counter() - start, _plain(work.summarise(result))
                gc.collect()
            connection.send((True, reply))
        except NotApplicable:
            connection.send((False, ""))
        except Exception as error:
            connection.send((False, f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0][:150]}"))


class CannotRun(Exception):
    pass


class Side:
    """A process that runs one library. `source` is a folder to import it from."""

    def __init__(self, library: str, source: str | None = None) -> None:
        os.environ.update(OMP_NUM_THREADS="1", MKL_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")
        context = multiprocessing.get_context("spawn")
        self._connection, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(library, source, theirs))
        self._process.start()
        theirs.close()

    def ask(self, request: Any) -> Any:
        self._connection.send(request)
        succeeded, reply = self._connection.recv()
        if not succeeded:
            raise CannotRun(reply)
        return reply

    def close(self) -> None:
        if self._process.is_alive():
            self._connection.send(None)
        self._process.join(10)
        self._process.kill()


@dataclass
class Timing:
    """Seconds a call. `first` is the first call's, with any compiling."""

    first: float = math.nan
    samples: list[float] = field(default_factory=list)
    error: str | None = None

    @property
    def median(self) -> float | None:
        return float(np.median(self.samples)) if self.samples and self.error is None else None


def _check_same(ours: Any, theirs: Any, tolerance: float, where: str) -> None:
    if isinstance(ours, dict) and isinstance(theirs, dict) and ours.keys() == theirs.keys():
        for key in ours:
            _check_same(ours[key], theirs[key], tolerance, f"{where}, {key}")
    elif isinstance(ours, list) and isinstance(theirs, list) and len(ours) == len(theirs):
        for mine, other in zip(ours, theirs, strict=True):
            _check_same(mine, other, tolerance, where)
    elif isinstance(ours, np.ndarray | float):
        assert np.shape(ours) == np.shape(theirs), f"{where}: shapes {np.shape(ours)} and {np.shape(theirs)}"
        np.testing.assert_allclose(ours, theirs, rtol=tolerance, atol=tolerance, err_msg=where)
    else:
        assert ours == theirs, f"{where}: the sides disagree.\n{ours}\n{theirs}"


def time_row(
    sides: dict[str, Side], family: str, row: str, tolerance: float | None, seconds: float
) -> dict[str, Timing]:
    """Check that the first two sides agree, warm up, and then alternate for about `seconds`."""
    timings = {name: Timing() for name in sides}
    results, repeats = {}, {}
    for name, side in sides.items():
        try:
            timings[name].first, results[name] = side.ask((family, row))
            warm = side.ask(1)
            repeats[name] = math.ceil(_SAMPLE_SECONDS / side.ask(1)) if warm < 0.3 else 1
        except CannotRun as error:
            timings[name].error = str(error)
    ours, theirs = list(sides)[:2]
    if tolerance is not None and ours in repeats and theirs in repeats:
        _check_same(results[ours], results[theirs], tolerance, f"{family}: {row}")
    start, rounds = time.monotonic(), 0
    # At least five turns each, or three if they are long.
    while repeats and (rounds < 3 or time.monotonic() - start < (max(seconds, 4) if rounds < 5 else seconds)):
        for name in list(repeats)[:: 1 if rounds % 2 else -1]:
            timings[name].samples.append(sides[name].ask(repeats[name]))
        rounds += 1
    for side in sides.values():
        side.ask("close")
    return timings
