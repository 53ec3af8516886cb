"""The races' results as tables."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from benchmarks import report
from benchmarks.races.entrants import ENTRANTS
from benchmarks.races.settings import RACES


@dataclass(frozen=True)
class Result:
    """One run. Its loop goes from the first env step to the last update, and its process from launch to the end."""

    race: str
    entrant: str
    cache: str  # "cold" or "warm".
    seed: int
    error: str | None = None
    loop: float = 0.0
    process: float = 0.0
    mean_return: float = 0.0
    version: str = ""


def _runs(results: Sequence[Result], race: str, entrant: str, cache: str) -> list[Result]:
    cache = cache if ENTRANTS[entrant].caches else "cold"
    return [run for run in results if (run.race, run.entrant, run.cache) == (race, entrant, cache)]


def _compared(ours: list[Result], theirs: list[Result], span: str) -> tuple[str, float]:
    """Only runs of the same seed took turns, so the ratio is the median of theirs."""
    mine, other = ([getattr(run, span) for run in runs] for runs in (ours, theirs))
    ratio = statistics.median(b / a for a, b in zip(mine, other, strict=True))
    return f"{statistics.median(mine):.1f} s / {statistics.median(other):.1f} s = {report.times(ratio)}", ratio


def table(results: Sequence[Result], judged: bool = True) -> str:
    rows = []
    for name, peer in dict.fromkeys((run.race, run.entrant) for run in results if run.entrant != "canter"):
        race = RACES[name]
        for cache in ("warm", "cold"):
            ours, theirs = (_runs(results, name, entrant, cache) for entrant in ("canter", peer))
            cells = [f"{race.title}, {race.env}", f"{ENTRANTS[peer].title} {theirs[0].version}".strip(), cache]
            if errors := [run.error for run in theirs if run.error]:
                rows.append([*cells, f"cannot run ({errors[0]})", "-", "-", "-"])
                continue
            (loop, ratio), (process, _) = (_compared(ours, theirs, span) for span in ("loop", "process"))
            returns = " / ".join(", ".join(f"{run.mean_return:.0f}" for run in runs) for runs in (ours, theirs))
            reach = race.reach[peer] if judged and cache == "warm" else None
            rows.append([*cells, loop, report.verdict(ratio, reach), process, returns])
    header = ["Race", "Peer", "Caches", "Training loop, Canter / peer", "Reach", "Whole process", "Returns by seed"]
    return report.table(header, rows)
