"""Clone a rough controller, and let PPO improve on the clone: python examples/clone_then_ppo.py"""

import argparse
from pathlib import Path

import torch
from tensordict.nn import TensorDictModule

import canter
from canter.collectors import Collector
from canter.data import LazyTensorStorage, TensorDictReplayBuffer
from canter.envs import GymEnv

ENV = "CartPole-v1"


def controller(observation):
    """Pushes the way that the pole is falling, and pays no heed to where the cart goes."""
    return (observation[..., 3] > 0).long()


def record(folder, steps, seed):
    env = GymEnv(ENV, categorical_action_encoding=True)
    env.set_seed(seed)
    policy = TensorDictModule(controller, ["observation"], ["action"])
    buffer = TensorDictReplayBuffer(storage=LazyTensorStorage(steps))
    for batch in Collector(env, policy, frames_per_batch=steps, total_frames=steps):
        buffer.extend(batch)
    buffer.dumps(folder)
    return folder


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scale", type=float, default=1.0, help="share of the steps")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", type=Path, default=Path("runs/clone-then-ppo"))
    args = parser.parse_args(arguments)
    torch.manual_seed(args.seed)
    shared = {"seed": args.seed, "eval_episodes": max(round(100 * args.scale), 5)}

    dataset = record(args.out / "dataset", round(10_000 * args.scale), args.seed)
    clone = canter.train("bc", ENV, dataset=dataset, steps=round(1000 * args.scale), out=args.out / "clone", **shared)
    rows = []
    tuned = canter.train(
        "ppo", ENV, init=clone, steps=round(60_000 * args.scale), callback=rows.append, out=args.out / "ppo", **shared
    )
    first = next(row["return"] for row in rows if "return" in row)
    before, after = (run.summary["eval_return_mean"] for run in (clone, tuned))
    print(f"The clone scores {before:.0f}. PPO's first episodes score {first:.0f}, and it ends at {after:.0f}.")
    return before, first, after


if __name__ == "__main__":
    main()
