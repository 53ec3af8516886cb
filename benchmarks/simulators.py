"""Train PPO with its presets on the slower and the compiled simulators, and score it in plain Gymnasium.

python -m benchmarks.simulators [ENV ...]
"""

import argparse
import statistics
import tempfile

import canter
from benchmarks import report
from benchmarks.episodes import play

# The mean return that the median seed must reach, and the episodes that it is taken over.
TARGETS = {"HalfCheetah-v5": (3_000, 10), "compiled:CartPole-v1": (475, 100)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("envs", nargs="*", metavar="ENV", help=f"of {', '.join(TARGETS)} (all)")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    args = parser.parse_args()
    if unknown := set(args.envs) - set(TARGETS):
        parser.error(f"no target for {', '.join(unknown)}")
    rows = []
    for env in args.envs or TARGETS:
        (target, episodes), scores, speeds = TARGETS[env], [], []
        for seed in args.seeds:
            with tempfile.TemporaryDirectory() as folder:
                run = canter.train("ppo", env, seed=seed, eval_episodes=0, out=folder)
                scores.append(play(canter.load(run).act, env.removeprefix("compiled:"), episodes))
            speeds.append(run.summary["steps"] / run.summary["train_seconds"])
            print(f"{env} seed {seed}: {scores[-1]:.1f} at {speeds[-1]:,.0f} steps/s", flush=True)
        figures = [
            f"{run.summary['steps']:,}",
            f"{statistics.median(speeds):,.0f}",
            ", ".join(f"{s:.0f}" for s in scores),
        ]
        rows.append([env, *figures, f"{target}, {'met' if statistics.median(scores) >= target else 'MISSED'}"])
    header = ["Env", "Steps", "Steps a second", "Return by seed", "Target for the median"]
    print(f"\n{report.machine()}\n\n{report.table(header, rows)}")
    if any("MISSED" in row[-1] for row in rows):
        raise SystemExit(1)


if __name__ == "__main__":
    main()
