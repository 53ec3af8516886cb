"""Time Canter beside its peers: python -m benchmarks [FAMILY ...]."""

import argparse
import contextlib
import json
from pathlib import Path
from typing import Any

from benchmarks import report
from benchmarks.sides import Side, time_row
from benchmarks.workload import Family, families


def measure(name: str, family: Family, sides: dict[str, Side], match: str, seconds: float) -> dict[str, Any]:
    rows = []
    for row in family.rows:
        if match not in row:
            continue
        timings = time_row(sides, name, row, family.tolerance, seconds)
        if timings["canter"].error is not None:
            raise SystemExit(f"Canter failed at {name}: {row}. {timings['canter'].error}")
        rivals = [timings[peer].median for peer in (family.peers if family.beside_best else family.peers[:1])]
        ours, theirs = timings["canter"].median, min(filter(None, rivals), default=None)
        ratio = theirs / ours if ours and theirs else None
        found = {
            side: {"median": t.median, "first": t.first if t.median else None, "error": t.error}
            for side, t in timings.items()
        }
        rows.append({"name": row, "sides": found, "ratio": ratio, "reach": family.row_reach.get(row)})
        cells = "  ".join(f"{side} {t.error or report.duration(t.median)}" for side, t in timings.items())
        print(f"{name}: {row}: {cells}  {report.times(ratio)}", flush=True)
    described = ("title", "reach", "aim", "floor", "headline", "peers", "beside_best", "part_of")
    return {**{field: getattr(family, field) for field in described}, "rows": rows}


def write(results: dict[str, Any], out: Path) -> None:
    from benchmarks import chart  # Not at the top, which every side's process runs too.

    out.mkdir(parents=True, exist_ok=True)
    (out / "results.json").write_text(json.dumps(results, indent=1))
    (out / "results.md").write_text(report.markdown(results))
    chart.draw(results["families"], out / "chart.png")


def main() -> None:
    table = families()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("families", nargs="*", metavar="FAMILY", help=f"of {', '.join(table)} (all but the slow)")
    parser.add_argument("--slow", action="store_true", help="also the families that take many minutes")
    parser.add_argument("--rows", default="", help="only rows whose name holds this text")
    parser.add_argument("--seconds", type=float, default=1.0, help="time spent on each row, at least")
    parser.add_argument("--out", type=Path, default=Path("benchmarks/out"), help="where the results go")
    args = parser.parse_args()
    if unknown := set(args.families) - set(table):
        parser.error(f"no such family: {', '.join(unknown)}")

    results: dict[str, Any] = {"machine": report.machine(), "families": {}}
    with contextlib.ExitStack() as stack:
        started: dict[str, Side] = {}
        for name in args.families or [name for name, family in table.items() if args.slow or not family.slow]:
            wanted = ("canter", *table[name].peers)
            for side in wanted:
                if side not in started:
                    started[side] = stack.enter_context(contextlib.closing(Side(side)))
            sides = {side: started[side] for side in wanted}
            results["families"][name] = measure(name, table[name], sides, args.rows, args.seconds)
            write(results, args.out)
    print(f"\n{report.summary(results['families'])}\n\nEvery row is in {args.out / 'results.md'}")


if __name__ == "__main__":
    main()
