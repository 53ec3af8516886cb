"""The PettingZoo envs that the runs in fixtures/ name. Add here, but change nothing."""

import numpy as np
import pettingzoo
from gymnasium import spaces

from tests.fixture_envs import CHOICE, FRAMES, LENGTH, STICK, VECTOR, draw, score


class Crowd(pettingzoo.ParallelEnv):
    """`fixture_envs.Noise` for several agents. `cast` gives each one's observation and action spaces."""

    def __init__(self, cast):
        self.cast, self.possible_agents, self.random = cast, list(cast), np.random.default_rng(0)

    def observation_space(self, agent):
        return self.cast[agent][0]

    def action_space(self, agent):
        return self.cast[agent][1]

    def observe(self):
        return {agent: draw(self.observation_space(agent), self.random) for agent in self.cast}

    def reset(self, seed=None, options=None):
        self.random = self.random if seed is None else np.random.default_rng(seed)
        self.time, self.agents = 0, list(self.cast)
        return self.observe(), {agent: {} for agent in self.cast}

    def step(self, actions):
        self.time += 1
        rewards = {agent: score(self.action_space(agent), actions[agent], self.random.random()) for agent in self.cast}
        self.agents = self.agents if self.time < LENGTH else []
        ended, cut = dict.fromkeys(self.cast, not self.agents), dict.fromkeys(self.cast, False)
        return self.observe(), rewards, ended, cut, {agent: {} for agent in self.cast}


def parallel_env():
    masked = spaces.Dict(observation=VECTOR, action_mask=spaces.MultiBinary(4)), spaces.Discrete(4)
    return Crowd({"scout_0": masked, "scout_1": masked, "pilot": (VECTOR, STICK)})


def with_cameras():
    return Crowd({"watcher": (spaces.Dict(view=FRAMES, body=VECTOR), CHOICE), "pilot": (VECTOR, STICK)})
