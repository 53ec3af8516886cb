"""Several learners beside one, each on one thread, where the update is nearly all the work.

python -m benchmarks.learners [--learners N] [--turns N]
"""

import argparse
import statistics
import tempfile

import canter
from benchmarks import report

TARGET = 1.6  # For two learners on two cores.
SETTINGS = {
    "num_envs": 64,
    "rollout_steps": 64,
    "batch_size": 4096,
    "epochs": 4,
    "hidden": (512, 512),
    "steps": 5 * 4096,
}


def seconds(learners: int) -> float:
    """Of the rounds after the first two, in which graphs are built."""
    rows: list[dict[str, float]] = []
    with tempfile.TemporaryDirectory() as folder:
        options = {"learners": learners, "threads": 1, "eval_episodes": 0, "preset": "none", **SETTINGS}
        canter.train("ppo", "compiled:CartPole-v1", out=folder, callback=rows.append, **options)
    return rows[-1]["seconds"] - rows[1]["seconds"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--learners", type=int, default=2)
    parser.add_argument("--turns", type=int, default=5)
    args = parser.parse_args()
    turns = [(seconds(1), seconds(args.learners)) for _ in range(args.turns)]
    ratio = statistics.median(alone / together for alone, together in turns)
    times = [report.duration(statistics.median(side)) for side in zip(*turns, strict=True)]
    print(
        f"{report.machine()}\n\n"
        + report.table(["One learner", f"{args.learners}", "Ratio"], [[*times, report.times(ratio)]])
    )
    if ratio < TARGET:
        raise SystemExit(f"The target of {TARGET}x was MISSED.")


if __name__ == "__main__":
    main()
