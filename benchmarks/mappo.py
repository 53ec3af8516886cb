"""Train MAPPO on simple_spread, and compare it with a random policy in plain PettingZoo.

python -m benchmarks.mappo [--seeds 0 1 2]
"""

import argparse
import statistics
import tempfile
from typing import Any

from mpe2 import simple_spread_v4

import canter
from benchmarks import report

EPISODES = 100
MARGIN = 5  # Standard errors by which every seed must beat the random policy, on the same episodes.


def play(act: Any) -> list[float]:
    """Each episode's return, averaged over its agents. Without `act`, actions are random."""
    env, returns = simple_spread_v4.parallel_env(), []
    for episode in range(EPISODES):
        observations, _ = env.reset(seed=10_000 + episode)
        for index, agent in enumerate(env.agents):
            env.action_space(agent).seed(10 * episode + index)
        total = 0.0
        while env.agents:
            actions = act(observations) if act else {agent: env.action_space(agent).sample() for agent in env.agents}
            observations, rewards, *_ = env.step(actions)
            total += statistics.fmean(rewards.values())
        returns.append(total)
    return returns


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    args = parser.parse_args()
    baseline = play(None)
    rows = [["random", "-", "-", f"{statistics.fmean(baseline):.1f}", "-", "-"]]
    for seed in args.seeds:
        with tempfile.TemporaryDirectory() as folder:
            settings = {"central_critic": True, "seed": seed, "eval_episodes": 0}
            run = canter.train("ppo", "pettingzoo:mpe2.simple_spread_v4", out=folder, **settings)
            returns = play(canter.load(run).act)
        gains = [ours - random for ours, random in zip(returns, baseline, strict=True)]
        gain, error = statistics.fmean(gains), statistics.stdev(gains) / EPISODES**0.5
        figures = [f"{run.summary['steps']:,}", f"{run.summary['train_seconds']:.0f} s"]
        verdict = f"{MARGIN} errors, {'met' if gain >= MARGIN * error else 'MISSED'}"
        rows.append(
            [
                f"MAPPO, seed {seed}",
                *figures,
                f"{statistics.fmean(returns):.1f}",
                f"{gain:.1f} +/- {error:.1f}",
                verdict,
            ]
        )
        print(*rows[-1], sep="  ", flush=True)
    print(
        f"\n{report.machine()}\n\n"
        + report.table(["Policy", "Decisions", "Training", "Return", "Gain", "Target"], rows)
    )
    if any("MISSED" in row[-1] for row in rows):
        raise SystemExit(1)


if __name__ == "__main__":
    main()
