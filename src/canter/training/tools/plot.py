"""Learning curves."""

import math
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from canter.data.files import replacing
from canter.errors import InputError, require, suggest
from canter.training.runs.folder import RunFolder, check_new_file
from canter.training.runs.groups import grouped, runs_at

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

Curve = tuple[list[float], list[float]]  # Steps, and values.
_POINTS = 200


def _begun(paths: Sequence[Path]) -> list[RunFolder]:
    """Without the seeds that wait their turn, which have a folder already."""
    runs = runs_at(paths)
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


def across_seeds(curves: Sequence[Curve]) -> tuple[np.ndarray, np.ndarray]:
    """Steps, and a row of values for each curve, over the stretch that they all cover."""
    start, end = max(steps[0] for steps, _ in curves), min(steps[-1] for steps, _ in curves)
    grid = np.linspace(start, max(start, end), _POINTS)
    return grid, np.array([np.interp(grid, *curve) for curve in curves])


def plot(paths: Sequence[Path], out: Path | None, metric: str = "return") -> "Figure":
    """A panel for each env. Runs that differ only in their seed share a line: their mean, within their range."""
    if out is not None:
        check_new_file(out, (".png", ".svg", ".pdf"))
    panels: dict[str, list[RunFolder]] = {}
    for run in _begun(paths):
        panels.setdefault(run.config().env, []).append(run)
    columns = min(len(panels), 3)
    rows = -(-len(panels) // columns)
    # A name with dollar signs is no formula.
    plain = dict.fromkeys(("text.parse_math", "text.usetex", "axes.formatter.use_mathtext"), False)
    with require("matplotlib", "plot").rc_context(plain):
        # Not the constrained layout, whose solver can crash the interpreter as it exits.
        figure = require("matplotlib.figure", "plot").Figure(figsize=(6 * columns, 3.6 * rows), layout="tight")
        for index, (env, runs) in enumerate(panels.items(), 1):
            _draw(figure.add_subplot(rows, columns, index, title=env, xlabel="steps", ylabel=metric), runs, metric)
        if out is not None:
            with replacing(out) as scratch:
                figure.savefig(scratch, dpi=130)
    return figure


def _draw(axes: "Axes", runs: Sequence[RunFolder], metric: str) -> None:
    lines, labels = [], []
    for group in grouped(runs):
        if group.doubt:
            warnings.warn(f"The line of {group.label} {group.doubt}", stacklevel=2)
        steps, values = across_seeds([_curve(run, metric) for run in group.runs])
        lines += axes.plot(steps, values.mean(0), marker="o" if steps[0] == steps[-1] else "")
        labels.append(group.label + (f" ({len(values)} seeds)" if len(values) > 1 else ""))
        axes.fill_between(steps, values.min(0), values.max(0), color=lines[-1].get_color(), alpha=0.2, linewidth=0)
    axes.xaxis.set_major_formatter(require("matplotlib.ticker", "plot").EngFormatter(sep=""))
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)
    axes.legend(lines, labels, frameon=False)
