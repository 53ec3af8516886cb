"""Judge an algorithm's defaults, without presets, on unlike tasks. Settings that are given stand in their place.

python -m benchmarks.defaults ALGO [--seeds N ...] [--tasks ENV ...] [--set NAME=VALUE ...]
"""

import argparse
import statistics
import tempfile
from pathlib import Path
from typing import NamedTuple

import canter
from benchmarks import report


class Task(NamedTuple):
    """A score of 0 is a return of `random`, and 1 one of `solved`. Those that replay get a quarter of the `steps`."""

    random: float
    solved: float
    steps: int


DISCRETE = {
    "CartPole-v1": Task(22, 500, 100_000),
    "Acrobot-v1": Task(-500, -80, 100_000),
    "MountainCar-v0": Task(-200, -105, 480_000),
    "LunarLander-v3": Task(-180, 250, 400_000),
    "FrozenLake-v1": Task(0, 0.74, 120_000),
    "Taxi-v4": Task(-200, 8, 200_000),
    "MiniGrid-Empty-Random-6x6-v0": Task(0.2, 0.96, 60_000),
    "MinAtar/Breakout-v1": Task(0.5, 12, 120_000),
}
CONTINUOUS = {
    "Pendulum-v1": Task(-1200, -150, 100_000),
    "MountainCarContinuous-v0": Task(0, 93, 100_000),
    "LunarLanderContinuous-v3": Task(-200, 250, 200_000),
    "InvertedDoublePendulum-v5": Task(50, 9350, 120_000),
    "Reacher-v5": Task(-43, -4, 120_000),
    "Hopper-v5": Task(15, 2000, 200_000),
}
_ON_POLICY = "ppo", "a2c", "reinforce", "pqn"


def suite(algorithm: str) -> dict[str, Task]:
    """The tasks that it can take, with its own numbers of steps."""
    tasks = DISCRETE if algorithm in ("dqn", "pqn") else CONTINUOUS
    tasks = DISCRETE | CONTINUOUS if algorithm in ("ppo", "a2c", "reinforce", "sac") else tasks
    return {
        env: task._replace(steps=task.steps // (1 if algorithm in _ON_POLICY else 4)) for env, task in tasks.items()
    }


def score(task: Task, mean_return: float) -> float:
    return min(max((mean_return - task.random) / (task.solved - task.random), 0), 1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("algorithm")
    parser.add_argument("--seeds", type=int, nargs="+", default=[100, 101, 102])
    parser.add_argument("--tasks", nargs="+", choices=[*DISCRETE, *CONTINUOUS], metavar="ENV")
    parser.add_argument("--set", nargs="+", default=[], metavar="NAME=VALUE")
    args = parser.parse_args()
    rows, scores = [], []
    for env, task in suite(args.algorithm).items():
        if args.tasks and env not in args.tasks:
            continue
        settings = {"steps": task.steps, "eval_episodes": 20, "eval_max_steps": 2000, "threads": 1}
        settings |= dict(each.split("=", 1) for each in args.set)
        with tempfile.TemporaryDirectory() as folder:
            runs = canter.train(args.algorithm, env, preset="none", seeds=args.seeds, out=Path(folder), **settings)
        returns = [run.summary["eval_return_mean"] for run in runs]
        scores.append(statistics.fmean(score(task, each) for each in returns))
        seconds = statistics.median(run.summary["train_seconds"] for run in runs)
        figures = ", ".join(f"{each:.4g}" for each in returns)
        rows.append([env, f"{runs[0].summary['steps']:,}", f"{seconds:.0f} s", figures, f"{scores[-1]:.2f}"])
        print(*rows[-1], flush=True)
    print(f"\n{report.machine()}\n\n" + report.table(["Env", "Steps", "Training", "Return by seed", "Score"], rows))
    print(f"\nMean score: {statistics.fmean(scores):.2f}")


if __name__ == "__main__":
    main()
