"""Train on seeds that nothing was tuned on, and check the results in plain Gymnasium.

python -m benchmarks.learning [GROUP | ALGO[:ENV] ...] [--seeds N ...] [--keep DIR]
"""

import argparse
import statistics
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

import benchmarks.hidden  # noqa: F401
import canter
from benchmarks import report
from benchmarks.episodes import Player, play

FIRST_SEED = 200


@dataclass(frozen=True)
class Case:
    """Each of `seeds` runs must reach a mean return of `target`, or with `her` that share of successes."""

    algorithm: str
    env: str
    target: float
    settings: dict[str, object] = field(default_factory=dict)
    seeds: int = 3
    episodes: int = 100

    @property
    def judged_in(self) -> str:
        return self.env.replace("-v", "NoVel-v") if "wrappers" in self.settings else self.env


_BLIND = {"wrappers": "benchmarks.hidden:HideVelocity", "memory": "lstm"}
_CARTPOLE = {"ppo": 475, "a2c": 450, "reinforce": 400, "dqn": 450, "pqn": 475, "sac": 475}
_PENDULUM = {
    "ppo": -200,
    **dict.fromkeys(("ddpg", "td3", "sac", "redq"), -180),
    **dict.fromkeys(("tqc", "crossq", "xqc"), -170),
}
GROUPS = {
    "presets": [
        *(Case(algorithm, "CartPole-v1", target, seeds=10) for algorithm, target in _CARTPOLE.items()),
        *(Case(algorithm, "Pendulum-v1", target, seeds=10) for algorithm, target in _PENDULUM.items()),
        Case("ppo", "Acrobot-v1", -95),
    ],
    "defaults": [
        Case("ppo", "MiniGrid-Empty-5x5-v0", 0.9, {"steps": 60_000}),
        Case("ppo", "Taxi-v4", 7, {"steps": 300_000}),
        Case("ppo", "LunarLander-v3", 250),
        Case("dqn", "MountainCar-v0", -115, {"steps": 120_000}),
        Case("sac", "MountainCarContinuous-v0", 90, {"steps": 50_000}),
    ],
    "memory": [
        Case("ppo", "CartPole-v1", 490, {**_BLIND, "steps": 100_000}),
        Case("ppo", "Pendulum-v1", -220, {**_BLIND, "steps": 100_000}),
        Case("dqn", "CartPole-v1", 400, _BLIND),
        Case("sac", "Pendulum-v1", -250, _BLIND),
        Case("ppo", "popgym-RepeatPreviousEasy-v0", 0.95, {"memory": "lstm", "steps": 400_000}),
    ],
    "long": [
        Case("sac", "PointMaze_UMaze-v3", 0.9, {"her": True}),
        Case("sac", "parking-v0", 0.9, {"her": True}, seeds=1),
        Case("pqn", "MinAtar/Breakout-v1", 25, seeds=1),
        Case("xqc", "Hopper-v5", 2000, seeds=2, episodes=20),
        Case("xqc", "HalfCheetah-v5", 8000, seeds=2, episodes=20),
    ],
}


def measure(group: str, case: Case, seeds: list[int], folder: Path) -> list[str]:
    scores, seconds = [], []
    for seed in seeds:
        out = folder / group / f"{case.algorithm}-{case.env.replace('/', '-')}" / f"seed-{seed}"
        run = canter.train(case.algorithm, case.env, seed=seed, eval_episodes=0, threads=1, out=out, **case.settings)
        agent = canter.load(run)
        scores.append(play(Player(agent.act, agent.reset), case.judged_in, case.episodes, "her" in case.settings))
        seconds.append(run.summary["train_seconds"])
        print(f"{case.algorithm} {case.judged_in} seed {seed}: {scores[-1]:.4g} after {seconds[-1]:.1f} s", flush=True)
    figures = [
        f"{run.summary['steps']:,}",
        f"{statistics.median(seconds):.0f} s",
        ", ".join(f"{s:.4g}" for s in scores),
    ]
    return [
        case.algorithm,
        case.judged_in,
        *figures,
        f"{case.target}, {'met' if min(scores) >= case.target else 'MISSED'}",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="*", metavar="GROUP|ALGO[:ENV]", help=f"groups: {', '.join(GROUPS)}")
    parser.add_argument("--seeds", type=int, nargs="+")
    parser.add_argument("--keep", type=Path, metavar="DIR", help="leave the runs here, for benchmarks.curves")
    args = parser.parse_args()
    asked, rows = set(args.tasks or GROUPS.keys() - {"long"}), []
    with tempfile.TemporaryDirectory() as scratch:
        for group, cases in GROUPS.items():
            for case in cases:
                if asked & {group, case.algorithm, f"{case.algorithm}:{case.judged_in}"}:
                    seeds = args.seeds or list(range(FIRST_SEED, FIRST_SEED + case.seeds))
                    rows.append(measure(group, case, seeds, args.keep or Path(scratch)))
    header = ["Algorithm", "Env", "Steps", "Training", "Result by seed", "Target"]
    print(f"\n{report.machine()}\n\n{report.table(header, rows)}")
    if not rows or any("MISSED" in row[-1] for row in rows):
        raise SystemExit(1)


if __name__ == "__main__":
    main()
