"""VMAS's balance: collecting beside the bare simulator and TorchRL, and training MAPPO.

python -m benchmarks.balance collect [--envs N]
python -m benchmarks.balance learn [--seeds N ...]
"""

import argparse
import functools
import importlib
import tempfile
import time
from collections.abc import Callable

import torch
import vmas
from tensordict.nn import TensorDictModule

import canter
from benchmarks import report

SCENARIO, LENGTH, STEPS, EPISODES = "balance", 100, 50, 200
MOST_OVER_BARE, MARGIN = 1.15, 5  # The second is in standard errors above a random policy.


def bare(network: torch.nn.Module, envs: int) -> Callable[[], None]:
    """The same actions and resets, with nothing stored."""
    env = vmas.make_env(SCENARIO, envs, max_steps=LENGTH, seed=0, clamp_actions=True)
    seen = env.reset()

    @torch.no_grad()
    def collect() -> None:
        nonlocal seen
        for _ in range(STEPS):
            seen, _, done, _ = env.step(list(network(torch.stack(seen, 1)).unbind(1)))
            if done.all():
                seen = env.reset()
            elif done.any():
                for index in done.nonzero()[:, 0].tolist():
                    env.reset_at(index, return_observations=False)
                (seen,) = env.get_from_scenario(True, False, False, False)

    return collect


def collecting(library: str, network: torch.nn.Module, envs: int) -> Callable[[], object]:
    env = importlib.import_module(f"{library}.envs").VmasEnv(SCENARIO, num_envs=envs, max_steps=LENGTH, seed=0)
    policy = TensorDictModule(network, [("agents", "observation")], [("agents", "action")])
    collector = importlib.import_module(f"{library}.collectors").Collector(env, policy, frames_per_batch=envs * STEPS)
    return functools.partial(next, iter(collector))


def time_collection(envs: int) -> bool:
    network = torch.nn.Sequential(torch.nn.Linear(16, 64), torch.nn.Tanh(), torch.nn.Linear(64, 2), torch.nn.Tanh())
    sides = {"bare": bare(network, envs), **{name: collecting(name, network, envs) for name in ("canter", "torchrl")}}
    seconds: dict[str, list[float]] = {name: [] for name in sides}
    for _ in range(14):  # In turns, since the machine's speed drifts.
        for name, collect in sides.items():
            start = time.perf_counter()
            collect()
            seconds[name].append(time.perf_counter() - start)
    totals = {name: sum(taken[2:]) for name, taken in seconds.items()}
    rows = [
        [name, report.duration(total / 12 / STEPS), report.times(total / totals["bare"])]
        for name, total in totals.items()
    ]
    print(f"{report.machine()}\n\n" + report.table([f"{envs} envs", "A step", "Over the bare simulator"], rows))
    return totals["canter"] <= MOST_OVER_BARE * totals["bare"]


def play(act: Callable[[torch.Tensor], torch.Tensor]) -> torch.Tensor:
    """The return of each env's first episode in the bare simulator."""
    env = vmas.make_env(SCENARIO, EPISODES, max_steps=LENGTH, seed=10_000)
    seen, returns, going = env.reset(), torch.zeros(EPISODES), torch.ones(EPISODES, dtype=torch.bool)
    while going.any():
        seen, rewards, done, _ = env.step([act(own) for own in seen])
        returns, going = returns + torch.stack(rewards).mean(0) * going, going & ~done
    return returns


def learn(seeds: list[int]) -> bool:
    chance = play(lambda seen: torch.rand(len(seen), 2) * 2 - 1)
    rows, gains = [["random", "-", "-", f"{chance.mean():.1f}"]], []
    for seed in seeds:
        with tempfile.TemporaryDirectory() as folder:
            run = canter.train("ppo", f"vmas:{SCENARIO}", central_critic=True, seed=seed, eval_episodes=0, out=folder)
            returns = play(lambda seen, agent=canter.load(run)["agents"]: torch.from_numpy(agent.act_batch(seen)))  # noqa: B008
        gains.append(((returns - chance).mean() / (returns - chance).std() * EPISODES**0.5).item())
        rows.append(
            [
                f"MAPPO, seed {seed}",
                f"{run.summary['steps']:,}",
                f"{run.summary['train_seconds']:.0f} s",
                f"{returns.mean():.1f}",
            ]
        )
    print(f"{report.machine()}\n\n" + report.table(["Policy", "Decisions", "Training", "Return"], rows))
    return min(gains) >= MARGIN


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=["collect", "learn"])
    parser.add_argument("--envs", type=int, default=256)
    parser.add_argument("--seeds", type=int, nargs="+", default=[100, 101, 102])
    args = parser.parse_args()
    torch.set_num_threads(1)
    if not (time_collection(args.envs) if args.what == "collect" else learn(args.seeds)):
        raise SystemExit("The target was MISSED.")


if __name__ == "__main__":
    main()
