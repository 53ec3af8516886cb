"""Time the working tree beside another revision: python -m benchmarks.compare BASE [FAMILY ...]."""

import argparse
import contextlib
import io
import subprocess
import tempfile
import zipfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from benchmarks import report
from benchmarks.sides import Side, Timing, time_row
from benchmarks.workload import families

THRESHOLD = 0.05
ROOT = Path(__file__).parents[1]


@dataclass
class Comparison:
    name: str
    head: Timing
    base: Timing

    def _log_gains(self) -> np.ndarray:
        # The sides took turns, so each pair of samples saw nearly the same machine.
        return np.log(np.divide(self.base.samples, self.head.samples))

    @property
    def change(self) -> float:
        """In operations a second. Positive is quicker."""
        return float(np.expm1(np.median(self._log_gains())))

    @property
    def verdict(self) -> int:
        """1 or -1 for a change over the threshold and over three standard errors, and else 0."""
        if self.head.median is None or self.base.median is None:
            return 0
        gains = self._log_gains()
        deviation = 1.4826 * np.median(np.abs(gains - np.median(gains)))
        noise = 3 * 1.2533 * deviation / np.sqrt(len(gains))  # The median's standard error, for normal noise.
        return int(np.sign(self.change)) if abs(self.change) > THRESHOLD and abs(np.median(gains)) > noise else 0

    def cells(self) -> list[str]:
        ops = [
            f"{1 / side.median:,.1f}" if side.median else f"cannot run ({side.error})"
            for side in (self.head, self.base)
        ]
        times = [report.duration(f(self.head.samples) if self.head.median else None) for f in (np.max, np.mean)]
        change = f"{self.change:+.1%}" if self.head.median and self.base.median else "-"
        return [self.name, *times, *ops, f"**{change}**" if self.verdict else change]


def markdown(base: str, rows: list[Comparison]) -> str:
    better, worse = (sum(row.verdict == sign for row in rows) for sign in (1, -1))
    counts = (
        f"Of {len(rows)} rows, {better} improved and {worse} worsened by over {THRESHOLD:.0%} and beyond their noise."
    )
    table = report.table(["Name", "Max", "Mean", "Ops", "Ops on base", "Change"], [row.cells() for row in rows])
    return f"## Benchmarks against `{base}`\n\n{counts}\n\n{report.machine()}\n\n{table}\n"


def unpack(revision: str, folder: Path) -> Path:
    """Write a revision's source into `folder`. Returns where to import it from."""
    archive = subprocess.run(["git", "archive", "--format=zip", revision, "src"], cwd=ROOT, capture_output=True)
    if archive.returncode:
        raise SystemExit(archive.stderr.decode().strip())
    zipfile.ZipFile(io.BytesIO(archive.stdout)).extractall(folder)
    return folder / "src"


def main() -> None:
    table = families()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("base", help="a git revision")
    parser.add_argument("families", nargs="*", metavar="FAMILY", help="by default, all but the slow ones")
    parser.add_argument("--rows", default="", help="only rows whose name holds this text")
    parser.add_argument("--seconds", type=float, default=1.0, help="time spent on each row, at least")
    parser.add_argument("--out", type=Path, default=Path("benchmarks/out/compare.md"))
    args = parser.parse_args()
    if unknown := set(args.families) - set(table):
        parser.error(f"no such family: {', '.join(unknown)}")

    rows = []
    with tempfile.TemporaryDirectory() as old, contextlib.ExitStack() as stack:
        sources = {"head": ROOT / "src", "base": unpack(args.base, Path(old))}
        sides = {
            name: stack.enter_context(contextlib.closing(Side("canter", str(path)))) for name, path in sources.items()
        }
        for name in args.families or [name for name, family in table.items() if not family.slow]:
            for row in table[name].rows:
                if args.rows in row:
                    # No check that the results agree: the change may be a correction.
                    rows.append(Comparison(f"{name}: {row}", **time_row(sides, name, row, None, args.seconds)))
                    print("  ".join(rows[-1].cells()), flush=True)
    args.out.parent.mkdir(parents=True, exist_ok=True)
    args.out.write_text(markdown(args.base, rows))
    print(f"\n{args.out.read_text()}")


if __name__ == "__main__":
    main()
