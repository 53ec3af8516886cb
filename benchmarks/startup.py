"""How long `canter train` takes to start, beyond `import torch`: python -m benchmarks.startup [--base BASE]."""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

from benchmarks import report
from benchmarks.compare import ROOT, unpack

# Each is just long enough to compile all that a full run does.
RUNS = {
    "ppo": ("CartPole-v1", "--steps", "3072"),
    "sac": ("Pendulum-v1", "--steps", "512", "--warmup-steps", "256"),
    "dqn": ("CartPole-v1", "--steps", "1024", "--warmup-steps", "256"),
}
REACH = 2  # How many times shorter than the first release's the first step and first use must be.

_STAMP = """
import json, sys, time
stamps = {}
def stamp(name):
    stamps[name] = {"wall": time.time(), "cpu": time.process_time()}
"""
_TORCH = """
import torch
stamp("end")
"""
_TRAIN = """
from benchmarks.episodes import at_step
from canter.cli.main import main
at_step(sys.argv[3], 1, lambda: stamp("step"))
assert main(sys.argv[1:]) == 0
stamp("end")
"""


def _time(code: str, arguments: list[str], clock: str, **variables: str) -> dict[str, float]:
    """The seconds from a new process's launch to each of its stamps."""
    command = [sys.executable, "-c", f"{_STAMP}{code}print(json.dumps(stamps))", *arguments]
    launched = {"wall": time.time(), "cpu": 0.0}
    output = subprocess.check_output(command, cwd=ROOT, env={**os.environ, "OMP_NUM_THREADS": "1", **variables})
    return {name: stamp[clock] - launched[clock] for name, stamp in json.loads(output.splitlines()[-1]).items()}


def measure(source: Path, algorithm: str, clock: str) -> dict[str, float]:
    """A run with empty caches, `import torch`, and the same run again."""
    with tempfile.TemporaryDirectory() as folder:
        caches = {name: f"{folder}/{name.lower()}" for name in ("CANTER_CACHE_DIR", "NUMBA_CACHE_DIR")}

        def train(out: str) -> dict[str, float]:
            arguments = ["train", algorithm, *RUNS[algorithm], "--eval-episodes", "0", "--out", f"{folder}/{out}"]
            return _time(_TRAIN, arguments, clock, PYTHONPATH=str(source), **caches)

        cold, torch, warm = train("cold"), _time(_TORCH, [], clock)["end"], train("warm")
    return {
        "`import torch`": torch,
        "To the first step": warm["step"] - torch,
        "To the end of a short run": warm["end"] - torch,
        "More on first use": cold["end"] - warm["end"],
    }


def _cell(ours: float, base: float | None) -> str:
    if base is None:
        return f"{ours:.2f} s"
    return f"{ours:.2f} s / {base:.2f} s" + (f" = {report.times(base / ours)}" if ours > 0 else "")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("algorithms", nargs="*", metavar="ALGO", help=f"of {', '.join(RUNS)} (all)")
    parser.add_argument("--base", help="a git revision, or a folder that holds `canter`, to take turns with")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--clock", choices=("wall", "cpu"), default="wall", help="cpu is steadier on a busy machine")
    args = parser.parse_args()
    if unknown := set(args.algorithms) - set(RUNS):
        parser.error(f"no such algorithm: {', '.join(unknown)}")
    if args.rounds < 1:
        parser.error("there must be at least one round")

    rows = []
    with tempfile.TemporaryDirectory() as old:
        sources = {"head": ROOT / "src"}
        if args.base is not None:
            given = Path(args.base).resolve()
            sources["base"] = given if (given / "canter").is_dir() else unpack(args.base, Path(old))
        for source in sources.values():  # As installing it would.
            subprocess.run([sys.executable, "-m", "compileall", "-q", source], check=True)
        for algorithm in args.algorithms or RUNS:
            samples: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
            for _ in range(args.rounds):
                for side, source in sources.items():
                    for name, seconds in measure(source, algorithm, args.clock).items():
                        samples[name][side].append(seconds)
            medians = [{side: statistics.median(x) for side, x in found.items()} for found in samples.values()]
            rows.append([f"{algorithm} {RUNS[algorithm][0]}", *(_cell(x["head"], x.get("base")) for x in medians)])
            print("  ".join(rows[-1]), flush=True)
    note = f"Median {args.clock} time" + (f", the working tree's / {args.base}'s" if args.base else "")
    target = f"Beside the first release, the first step and first use should each reach {REACH}x."
    print(f"\n{report.machine()}\n\n{note}. {target}\n\n{report.table(['Run', *samples], rows)}")


if __name__ == "__main__":
    main()
