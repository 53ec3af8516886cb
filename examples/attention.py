"""An attention encoder over a set of items, under PPO, DQN and SAC, exported to ONNX: python examples/attention.py"""

import argparse
from functools import partial
from pathlib import Path

import gymnasium
import numpy as np
import torch
from gymnasium import spaces
from torch import nn

import canter

ITEMS = 6
STEPS = {"ppo": 60_000, "dqn": 15_000, "sac": 8_000}


class Richest(gymnasium.Env):
    """Up to six items lie on a line, each with a place and a worth. Pointing at the one worth most pays 1.

    A discrete action picks one of five places. An episode has ten turns, so 10 is the best return.
    """

    observation_space = spaces.Dict(items=spaces.Box(-1, 1, (ITEMS, 2)), present=spaces.MultiBinary(ITEMS))

    def __init__(self, continuous=False):
        self.action_space = spaces.Box(-1, 1, (1,)) if continuous else spaces.Discrete(5)

    def deal(self):
        places, worths = self.np_random.integers(5, size=ITEMS) / 2 - 1, self.np_random.uniform(-1, 1, ITEMS)
        present = self.np_random.permutation(ITEMS) < self.np_random.integers(2, ITEMS + 1)
        self.target = places[np.where(present, worths, -2).argmax()]
        return {"items": np.stack([places, worths], 1, dtype=np.float32), "present": present.astype(np.int8)}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.turns = 0
        return self.deal(), {}

    def step(self, action):
        place = action[0] if isinstance(self.action_space, spaces.Box) else action / 2 - 1
        reward, self.turns = 1 - abs(float(place) - self.target), self.turns + 1
        return self.deal(), reward, self.turns == 10, False, {}


class Attention(nn.Module):
    """A learnt query looks at the items that are present, so neither their order nor their number matters."""

    def __init__(self, space, width=32):
        super().__init__()
        self.embed = nn.Sequential(nn.Linear(space["items"].shape[-1], width), nn.ReLU())
        self.key, self.value = nn.Linear(width, 1), nn.Linear(width, width)

    def forward(self, observation):
        items = self.embed(observation["items"])
        scores = (5 * self.key(items)).masked_fill(observation["present"][..., None] == 0, -1e9)
        return (torch.softmax(scores, 1) * self.value(items)).sum(1)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scale", type=float, default=1.0, help="share of the steps")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", type=Path, default=Path("runs/attention"))
    args = parser.parse_args(arguments)

    returns = {}
    for algorithm, steps in STEPS.items():
        run = canter.train(
            algorithm,
            partial(Richest, continuous=algorithm == "sac"),
            encoder=Attention,
            hidden=(64,),
            gamma=0.5,
            lr=3e-3,
            steps=round(steps * args.scale),
            seed=args.seed,
            out=args.out / algorithm,
        )
        canter.export(run, run.path / "policy.onnx", encoder=Attention)
        returns[algorithm] = run.summary["eval_return_mean"]
        print(f"{algorithm}: {returns[algorithm]:.2f} of 10, in {run.path / 'policy.onnx'}")
    return returns


if __name__ == "__main__":
    main()
