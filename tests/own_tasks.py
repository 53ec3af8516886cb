"""Envs, wrappers and networks as users write them, importable by name."""

import gymnasium
import numpy as np
import torch
from gymnasium import spaces
from torch import nn

ON = {"steps": 64, "num_envs": 2, "rollout_steps": 16}
OFF = {"steps": 48, "warmup_steps": 16, "batch_size": 8, "rollout_steps": 8, "updates_per_step": 0.5}
QUICK = {
    **{"ppo": {**ON, "batch_size": 16, "epochs": 2}, "a2c": ON, "reinforce": ON},
    "pqn": {**ON, "batch_size": 16, "epochs": 2},
    **dict.fromkeys(("dqn", "ddpg", "td3", "sac", "tqc", "crossq", "xqc"), OFF),
    "redq": {**OFF, "critics": 3, "actor_delay": 2},
    **{name: {"steps": 6, "batch_size": 8} for name in ("bc", "cql", "iql", "td3_bc")},
}


class Paying(gymnasium.Env):
    """Pays `pay` at each of `length` steps. Every other episode succeeds, and only then does the info say so."""

    observation_space = spaces.Box(0, 100, (2,))

    def __init__(self, pay=1.0, length=4, discrete=False, note=None):
        self.pay, self.length, self.note, self.episodes = pay, length, note, 0
        self.action_space = spaces.Discrete(3) if discrete else spaces.Box(-1, 1, (1,))

    def set_pay(self, pay):
        before, self.pay = self.pay, pay
        return before

    def fail(self):
        raise KeyError("as asked")

    def observe(self):
        return np.float32([self.time, self.np_random.random()])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self.observe(), {}

    def step(self, action):
        self.time += 1
        over = self.time >= self.length
        self.episodes += over
        info = {"height": np.float32([2 * self.time]), "entropy": 7, "word": "up"}
        if over and self.episodes % 2:
            info["is_success"] = True
        return self.observe(), self.pay, over, False, info


def discrete():
    return Paying(discrete=True)


class Doubled(gymnasium.RewardWrapper):
    def __init__(self, env, times=2):
        super().__init__(env)
        self.times = times

    def reward(self, reward):
        return self.times * reward


class Dense(nn.Sequential):
    def __init__(self, space, width=5):
        super().__init__(nn.Flatten(), nn.Linear(int(np.prod(space.shape)), width), nn.Tanh())


class Noisy(nn.Sequential):
    def __init__(self, space):
        super().__init__(nn.Linear(2, 6), nn.BatchNorm1d(6), nn.Dropout(0.5))


def halving(remaining):
    return 0.01 if remaining > 0.5 else 0.0


def logs_steps(training):
    training.log("twice", 2 * training.steps)


def same(first, second):
    return first.keys() == second.keys() and all(torch.equal(first[name], second[name]) for name in first)
