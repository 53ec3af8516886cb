"""What each group of runs scored, with intervals over its seeds (Agarwal et al., 2021)."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from canter.errors import InputError, suggest
from canter.training.runs.folder import RunFolder
from canter.training.runs.groups import Group, grouped, runs_at

Interval = tuple[float, float]
FEWEST = 3  # Runs for an interval. Resampling two gives only their range.
_RESAMPLES = 10_000


@dataclass(frozen=True)
class Scores:
    """A group's `label`, the `runs` that count, and their `values`.

    `iqm` is the interquartile mean. It and the `mean` are None without a run. `mean_interval` and `iqm_interval` are
    their 95% bootstrap intervals, or None with fewer than three.
    """

    label: str
    runs: list[Path]
    values: list[float]
    mean: float | None
    iqm: float | None
    mean_interval: Interval | None
    iqm_interval: Interval | None


@dataclass(frozen=True, repr=False)
class Comparison:
    """It prints as a table of its `groups`, which are `Scores` of the `metric`, followed by its `notes`."""

    metric: str
    groups: list[Scores]
    notes: list[str]

    def __repr__(self) -> str:
        rows = [[self.metric, "runs", "mean", "95% interval", "IQM", "95% interval"], *map(_cells, self.groups)]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ["  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in rows]
        return "\n".join([*lines, *[""] * bool(self.notes), *self.notes])


def _cells(group: Scores) -> list[str]:
    def written(*values: float | None) -> str:
        numbers = [f"{x:.2f}" if abs(x) >= 1 else f"{x:.3g}" for x in values if x is not None]
        return " to ".join(numbers) or "-"

    spans = [written(*interval or ()) for interval in (group.mean_interval, group.iqm_interval)]
    return [group.label, str(len(group.values)), written(group.mean), spans[0], written(group.iqm), spans[1]]


def interquartile_mean(values: np.ndarray) -> np.ndarray:
    """Along the last axis, the mean without the lowest and the highest floor(n / 4) values."""
    count = values.shape[-1]
    return np.sort(values)[..., count // 4 : count - count // 4].mean(-1)


def bootstrap(values: Sequence[float]) -> tuple[Interval, Interval]:
    """The 95% percentile intervals of the mean and of the interquartile mean: the same for the same values."""
    samples = np.random.default_rng(0).choice(np.sort(values), (_RESAMPLES, len(values)))
    low, high = np.percentile([samples.mean(-1), interquartile_mean(samples)], [2.5, 97.5], axis=-1).tolist()
    return (low[0], high[0]), (low[1], high[1])


def compare(paths: Sequence[Path], metric: str = "return") -> Comparison:
    """`metric` is read from the final evaluation or the summary. If it is in neither, its last logged value counts."""
    groups = grouped(runs := runs_at(paths))
    title, values = _values([run for run in runs if run.summary() is not None], metric)
    notes: list[str] = []
    scores = [_scores(group, values, metric, notes) for group in groups]
    told = [f"{group.label} has {' '.join(group.differences)}" for group in groups if _is_cut_short(group)]
    told += [f"{group.label} {group.doubt}" for group in groups if group.doubt]
    return Comparison(title, scores, told + notes)


def _is_cut_short(group: Group) -> bool:
    return not all(difference in group.label for difference in group.differences)


def _values(finished: Sequence[RunFolder], metric: str) -> tuple[str, dict[RunFolder, object]]:
    """Every run's value is from the same place, which the first result names."""
    summaries = {run: run.summary() or {} for run in finished}
    for key in (f"eval_{metric}_mean", f"{metric}_mean", metric):
        if any(key in summary for summary in summaries.values()):
            if all(summary.get(key) is None for summary in summaries.values()):
                raise InputError(f"These runs were not evaluated, so they have no {key}. Choose another --metric.")
            return key, {run: summary.get(key) for run, summary in summaries.items()}
    latest = {run: {name: value for row in run.metrics() for name, value in row.items()} for run in finished}
    if finished and not any(metric in row for row in latest.values()):
        known = sorted({name for row in (*latest.values(), *summaries.values()) for name in row})
        raise InputError(f"None of these runs has a {metric!r}. {suggest(metric, known)}".rstrip())
    return f"last {metric}" if finished else metric, {run: row.get(metric) for run, row in latest.items()}


def _scores(group: Group, found: dict[RunFolder, object], metric: str, notes: list[str]) -> Scores:
    counted: dict[Path, float] = {}
    for run in group.runs:
        if run not in found:
            notes.append(f"{run.path} has not finished, and is left out.")
        elif not isinstance(value := found[run], int | float) or not math.isfinite(value):
            notes.append(f"{run.path} has no finite {metric}, and is left out.")
        else:
            counted[run.path], summary, steps = float(value), run.summary() or {}, run.config().settings.steps
            if summary.get("steps", steps) < steps:
                notes.append(f"{run.path} was ended early, at step {summary['steps']:,} of {steps:,}.")
            if "untrained" in summary:
                notes.append(f"{run.path} has had no update.")
    values = list(counted.values())
    if len(values) < FEWEST:
        notes.append(f"{group.label} has too few runs for an interval, which needs {FEWEST}.")
    mean, iqm = (float(np.mean(values)), float(interquartile_mean(np.array(values)))) if values else (None, None)
    intervals = bootstrap(values) if len(values) >= FEWEST else (None, None)
    return Scores(group.label, list(counted), values, mean, iqm, *intervals)
