"""Small PettingZoo envs."""

import numpy as np
import pettingzoo
from gymnasium import spaces


class Nim(pettingzoo.AECEnv):
    """Players take one or two stones in turn, at 0.25 a move. The last stone wins 1 from the other.

    Only the player whose turn it is has a mask, in its info.
    """

    metadata = {"name": "nim"}
    possible_agents = ["player_0", "player_1"]

    def __init__(self, stones=4):
        self.stones = stones

    def observation_space(self, agent):
        return spaces.Box(0, 9, (1,))

    def action_space(self, agent):
        return spaces.Discrete(2)

    def observe(self, agent):
        return np.float32([self.left])

    def _hand_to(self, agent):
        self.agent_selection, self.infos = agent, {each: {} for each in self.agents}
        self.infos[agent]["action_mask"] = np.int8([self.left >= 1, self.left >= 2])

    def reset(self, seed=None, options=None):
        self.agents, self.left = list(self.possible_agents), self.stones
        self.rewards, self._cumulative_rewards = dict.fromkeys(self.agents, 0), dict.fromkeys(self.agents, 0)
        self.terminations, self.truncations = dict.fromkeys(self.agents, False), dict.fromkeys(self.agents, False)
        self._hand_to("player_0")

    def step(self, action):
        mover = self.agent_selection
        if self.terminations[mover]:
            return self._was_dead_step(action)
        assert self.infos[mover]["action_mask"][action]
        self.left -= int(action) + 1
        other, won = self.agents[mover == "player_0"], self.left == 0
        self.rewards, self._cumulative_rewards[mover] = {mover: won - 0.25, other: -won}, 0
        self.terminations = dict.fromkeys(self.agents, won)
        self._accumulate_rewards()
        self._hand_to(other)


class Doors(pettingzoo.ParallelEnv):
    """Three steps, each of which pays `prize`. The one open door is in the infos, and "common" is no agent."""

    possible_agents = ["guest_0", "guest_1"]

    def __init__(self, prize=1.0):
        self.prize = prize

    def observation_space(self, agent):
        return spaces.Box(0, 9, (1,))

    def action_space(self, agent):
        return spaces.Discrete(3)

    def _observe(self):
        seen = {**dict.fromkeys(self.possible_agents, np.float32([0])), "common": "hall"}
        return seen, {agent: {"action_mask": np.eye(3, dtype=np.int8)[self.time % 3]} for agent in self.possible_agents}

    def reset(self, seed=None, options=None):
        self.time, self.agents = 0, list(self.possible_agents)
        return self._observe()

    def step(self, actions):
        assert actions == dict.fromkeys(self.agents, self.time)
        self.time += 1
        self.agents = self.agents if self.time < 3 else []
        seen, infos = self._observe()
        each = [dict.fromkeys(actions, value) for value in (self.prize, not self.agents, False)]
        return seen, *each, infos
