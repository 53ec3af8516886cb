"""The table as a picture."""

from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import StrMethodFormatter

from benchmarks import report


def draw(families: dict[str, Any], path: Path) -> None:
    shown = sorted((f for f in families.values() if f["headline"] and report.figure(f)), key=report.figure)
    figure = Figure(figsize=(8, 1.2 + 0.38 * len(shown)), layout="tight")
    axes = figure.add_subplot(xscale="log", xlabel="Speed-up over TorchRL. Dots are rows; bars are geometric means.")
    labels = [f"{family['title']}: {report.times(report.figure(family))}" for family in shown]
    axes.barh(labels, [report.figure(family) - 1 for family in shown], left=1, height=0.6, color="#9ecae1")
    for level, family in enumerate(shown):
        ratios = [row["ratio"] for row in family["rows"] if row["ratio"]]
        axes.plot(ratios, [level] * len(ratios), ".", color="#08519c", alpha=0.6)
    axes.axvline(1, color="black", linewidth=1)
    axes.xaxis.set_major_formatter(StrMethodFormatter("{x:g}x"))
    axes.spines[["top", "right", "left"]].set_visible(False)
    axes.tick_params(left=False)
    figure.savefig(path, dpi=120)
