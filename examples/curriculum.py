"""A goal moves further off as the agent learns to reach it, with two workers: python examples/curriculum.py"""

import argparse
from pathlib import Path

import gymnasium
import numpy as np
from gymnasium import spaces

import canter

FURTHEST = 20
MOVES = np.array([[1, 0], [-1, 0], [0, 1], [0, -1]])


class Seek(gymnasium.Env):
    """The goal is `distance` moves away, and there is time for two more. Only reaching it pays.

    From the furthest distance, random moves all but never do.
    """

    observation_space = spaces.Box(-np.inf, np.inf, (2,))
    action_space = spaces.Discrete(4)

    def __init__(self, distance=FURTHEST):
        self.distance = distance

    def set_distance(self, distance):
        self.distance = distance

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        across = self.np_random.integers(self.distance + 1)
        self.offset = np.array([across, self.distance - across]) * self.np_random.choice([-1, 1], 2)
        self.time_left, self.started_at = self.distance + 2, self.distance
        return self.offset.astype(np.float32), {}

    def step(self, action):
        self.offset, self.time_left = self.offset - MOVES[action], self.time_left - 1
        reached = not self.offset.any()
        info = {"is_success": reached, "distance": self.started_at}
        return self.offset.astype(np.float32), float(reached), reached, not self.time_left, info


class Curriculum:
    def __init__(self):
        self.distance = 1

    def __call__(self, training):
        recent = training.metrics
        if recent.get("success", 0) > 0.6 and recent["distance"] == self.distance < FURTHEST:
            self.distance += 1
            training.call_envs("set_distance", self.distance)
        training.log("level", self.distance)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=200_000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", type=Path, default=Path("runs/curriculum"))
    args = parser.parse_args(arguments)

    run = canter.train(
        "ppo",
        Seek,
        env_kwargs={"distance": 1},
        eval_env_kwargs={"distance": FURTHEST},
        info_keys=["distance"],
        hook=(curriculum := Curriculum()),
        workers=2,
        normalize_observations=False,
        lr=3e-3,
        steps=args.steps,
        seed=args.seed,
        out=args.out,
    )
    success = run.summary["eval_success_mean"]
    print(f"Training reached distance {curriculum.distance}. From {FURTHEST}, {success:.0%} of episodes succeed.")
    return curriculum.distance, success


if __name__ == "__main__":
    main()
