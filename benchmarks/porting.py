"""The programs in examples/torchrl, unchanged: under TorchRL, and under `canter run`. Each process is timed whole.

python -m benchmarks.porting [NAME ...] [--seed N]
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks import report

FOLDER = Path(__file__).parents[1] / "examples" / "torchrl"
LEAST_RATIO = 3
# A score that counts as having learnt.
LEARNT = {
    "ppo_mujoco": 150,
    "sac": -300,
    "dqn_lstm_pixels": 0.7,
    "mappo_vmas": 1.0,
    "differentiable_env": -0.3,
    "own_loss": 100,
}


def timed(*command: str) -> tuple[float, float]:
    """Its seconds and its score. One thread suits both libraries best on networks this small."""
    with tempfile.TemporaryDirectory() as folder:
        start, variables = time.perf_counter(), os.environ | {"OMP_NUM_THREADS": "1"}
        done = subprocess.run([sys.executable, *command], cwd=folder, env=variables, capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(done.stderr)
    return time.perf_counter() - start, float(done.stdout.rpartition("Score: ")[2].split()[0])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(LEARNT))
    parser.add_argument("--seed", default="200")
    args, rows = parser.parse_args(), []
    for name in args.names or LEARNT:
        script = str(FOLDER / f"{name}.py"), "--seed", args.seed
        (theirs, their_score), (ours, our_score) = timed(*script), timed("-m", "canter", "run", *script)
        met = theirs >= LEAST_RATIO * ours and min(their_score, our_score) >= LEARNT[name]
        times = f"{theirs:.0f} s", f"{ours:.0f} s", report.times(theirs / ours)
        rows.append([name, *times, f"{their_score:g}, {our_score:g}", "met" if met else "MISSED"])
        print(*rows[-1], flush=True)
    header = ["Program", "TorchRL", "canter run", "Sooner by", "Scores", "Target"]
    print(f"\n{report.machine()}\n\n{report.table(header, rows)}")
    if any("MISSED" in row for row in rows):
        raise SystemExit(1)


if __name__ == "__main__":
    main()
