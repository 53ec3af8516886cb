"""Learning curves."""

import math
import warnings
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from canter.data.files import replacing
from canter.errors import InputError, require, suggest
from canter.training.runs.config import Config
from canter.training.runs.folder import RunFolder, check_new_file, runs_in

Curve = tuple[list[float], list[float]]  # Steps, and values.
_POINTS = 200


def _runs(paths: Sequence[Path]) -> list[RunFolder]:
    """The runs named, and those inside a folder of runs, once each."""
    found = {run.resolve(): run for path in paths for run in runs_in(path) or [path]}
    runs = [RunFolder(run) for run in found.values()]
    # Seeds that wait their turn have a folder already.
    waiting = [run for run in runs if run.path not in paths and not run.metrics()]
    for run in waiting if len(waiting) < len(runs) else ():
        warnings.warn(f"{run.path} has logged nothing yet, and is left out.", stacklevel=2)
    return [run for run in runs if run not in waiting] or runs


def _curve(run: RunFolder, metric: str) -> Curve:
    rows = [{name: x for name, x in row.items() if isinstance(x, int | float)} for row in run.metrics()]
    points = [row for row in rows if metric in row]
    if not points:
        hint = suggest(metric, sorted({name for row in rows for name in row} - {"step"}))
        raise InputError(f"{run.path} has logged no {metric!r}. {hint}")
    if bad := [row["step"] for row in points if not math.isfinite(row[metric])]:
        raise InputError(f"{run.path} has logged a {metric!r} that is NaN or infinite, at step {bad[0]}.")
    return [row["step"] for row in points], [row[metric] for row in points]


def _label(config: Config, siblings: Sequence[Config]) -> str:
    """The algorithm, and the settings that tell it apart from others of that algorithm."""
    others = [vars(other.settings) for other in siblings if other.algorithm == config.algorithm]
    differing = [f"{k}={v}" for k, v in vars(config.settings).items() if any(o.get(k) != v for o in others)]
    return " ".join([config.algorithm, *differing[:3]])


def across_seeds(curves: Sequence[Curve]) -> tuple[np.ndarray, np.ndarray]:
    """Steps, and a row of values for each curve, over the stretch that they all cover."""
    start, end = max(steps[0] for steps, _ in curves), min(steps[-1] for steps, _ in curves)
    grid = np.linspace(start, max(start, end), _POINTS)
    return grid, np.array([np.interp(grid, *curve) for curve in curves])


def plot(paths: Sequence[Path], out: Path, metric: str = "return") -> None:
    """A panel for each env. Runs that differ only in their seed share a line: their mean, within their range."""
    check_new_file(out, (".png", ".svg", ".pdf"))
    panels: dict[str, dict[Config, list[Curve]]] = {}
    for run in _runs(paths):
        config = run.config().with_seed(0)
        panels.setdefault(config.env, {}).setdefault(config, []).append(_curve(run, metric))
    columns = min(len(panels), 3)
    rows = -(-len(panels) // columns)
    # Not the constrained layout, whose solver can crash the interpreter as it exits.
    figure = require("matplotlib.figure", "plot").Figure(figsize=(6 * columns, 3.6 * rows), layout="tight")
    for index, (env, groups) in enumerate(panels.items(), 1):
        axes = figure.add_subplot(rows, columns, index, title=env, xlabel="steps", ylabel=metric)
        for config, curves in groups.items():
            steps, values = across_seeds(curves)
            label = _label(config, list(groups)) + (f" ({len(curves)} seeds)" if len(curves) > 1 else "")
            (line,) = axes.plot(steps, values.mean(0), label=label, marker="o" if steps[0] == steps[-1] else "")
            axes.fill_between(steps, values.min(0), values.max(0), color=line.get_color(), alpha=0.2, linewidth=0)
        axes.xaxis.set_major_formatter(require("matplotlib.ticker", "plot").EngFormatter(sep=""))
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.25)
        axes.legend(frameon=False)
    with replacing(out) as scratch:
        figure.savefig(scratch, dpi=130)
