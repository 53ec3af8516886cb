"""Checking what the functions of `canter` are given, apart from a run's settings."""

import inspect
import math
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path

import numpy as np
import torch

from canter.data.files import State
from canter.errors import InputError, suggest
from canter.training.api import PathLike
from canter.training.seeds import Callback
from canter.training.settings.parsing import parse
from canter.training.settings.sb3 import sb3_hint

RowReader = Callable[[dict[str, float]], object] | None
Runs = PathLike | Iterable[PathLike]


def read_callback(callback: RowReader) -> Callback:
    if callback is None:
        return None
    try:
        inspect.signature(callback).bind({})
    except TypeError:
        raise InputError(
            f"callback must be a function of a row of metrics, which this {type(callback).__name__} is not. "
            "For what a Stable-Baselines3 callback does, give hook=."
        ) from None
    except ValueError:  # It has no signature to read.
        pass

    def ends(row: dict[str, float]) -> bool:
        verdict = callback(row)
        # A logger may return a count or a handle, which is no request to stop.
        return (verdict.tolist() if isinstance(verdict, np.generic | torch.Tensor) else verdict) is True

    return ends


def read_settings(settings: Mapping[str, object], allowed: Sequence[str], function: Callable[..., object]) -> State:
    """Any other setting would be accepted by the run, and do nothing."""
    known = [*allowed, *(name for name in inspect.signature(function).parameters if name != "settings")]
    for name in settings:
        if name not in allowed:
            hint = sb3_hint(name, known) or suggest(name, known)
            raise InputError(f"canter.{function.__name__} takes no {name!r}. {hint}".rstrip())
    return dict(settings)


def read_number(value: object, name: str, kind: type) -> float:
    """Read as a setting is, so that 1e5 or a NumPy integer is a count. Whatever takes it checks its range."""
    try:
        return float(parse(value, kind, {"low": -math.inf, "high": math.inf}))
    except ValueError as error:
        raise InputError(f"{name} must be {error}, not {value!r}.") from None


def read_count(value: object, name: str) -> int:
    return int(read_number(value, name, int))


def read_jobs(jobs: int | None) -> int | None:
    if jobs is not None and (jobs := read_count(jobs, "jobs")) < 1:
        raise InputError(f"jobs must be a whole number of at least 1, not {jobs!r}. Without it, the free cores decide.")
    return jobs


def is_path(runs: object) -> bool:
    return isinstance(runs, str | os.PathLike)


def read_path(given: PathLike | None, name: str) -> Path | None:
    if not (given is None or is_path(given)):
        raise InputError(f"{name} must be a path, not a {type(given).__name__}.")
    return None if given is None else Path(given)


def read_run(run: object) -> Path:
    if not isinstance(run, str | os.PathLike):
        raise InputError(f"Expected a run or its folder, not a {type(run).__name__}.")
    return Path(run)


def read_runs(runs: Runs) -> list[Path]:
    if isinstance(runs, str | os.PathLike) or not isinstance(runs, Iterable):
        return [read_run(runs)]
    if not (paths := [read_run(run) for run in runs]):
        raise InputError("No run is given.")
    return paths
