"""Train with the default presets and check the returns in plain Gymnasium.

python -m benchmarks.learning [ALGO[:ENV] ...]
"""

import argparse
import statistics
import tempfile
from pathlib import Path

import canter
from benchmarks import report
from benchmarks.episodes import play

# The mean return over 100 episodes that every seed must reach.
TARGETS = {
    ("ppo", "CartPole-v1"): 475,
    ("ppo", "Acrobot-v1"): -95,
    ("ppo", "Pendulum-v1"): -200,
    ("ppo", "MiniGrid-Empty-5x5-v0"): 0.9,
    ("ppo", "Taxi-v4"): 7,
    ("a2c", "CartPole-v1"): 450,
    ("reinforce", "CartPole-v1"): 400,
    ("dqn", "CartPole-v1"): 450,
    ("ddpg", "Pendulum-v1"): -180,
    ("td3", "Pendulum-v1"): -180,
    ("sac", "Pendulum-v1"): -180,
    ("redq", "Pendulum-v1"): -180,
}
SHORTENED = {"MiniGrid-Empty-5x5-v0": {"steps": 60_000}}  # It has no preset, and its simulator is slow.


def main(targets: dict[tuple[str, str], float] = TARGETS) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="*", metavar="ALGO[:ENV]")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    args = parser.parse_args()
    rows = []
    for (algorithm, env), target in targets.items():
        if args.tasks and not {algorithm, f"{algorithm}:{env}"} & set(args.tasks):
            continue
        scores, seconds = [], []
        for seed in args.seeds:
            with tempfile.TemporaryDirectory() as folder:
                run = canter.train(
                    algorithm, env, seed=seed, eval_episodes=0, out=Path(folder), **SHORTENED.get(env, {})
                )
                scores.append(play(canter.load(run).act, env))
            seconds.append(run.summary["train_seconds"])
            print(f"{algorithm} {env} seed {seed}: {scores[-1]:.4g} after {seconds[-1]:.1f} s", flush=True)
        verdict = f"{target}, {'met' if min(scores) >= target else 'MISSED'}"
        figures = [
            f"{run.summary['steps']:,}",
            f"{statistics.median(seconds):.0f} s",
            ", ".join(f"{s:.3g}" for s in scores),
        ]
        rows.append([algorithm, env, *figures, verdict])
    print(
        f"\n{report.machine()}\n\n"
        + report.table(["Algorithm", "Env", "Steps", "Training", "Return by seed", "Target"], rows)
    )
    if not rows or any("MISSED" in row[-1] for row in rows):
        raise SystemExit(1)


if __name__ == "__main__":
    main()
