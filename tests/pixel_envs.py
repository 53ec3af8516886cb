"""A task that can only be learnt by looking."""

import gymnasium
import numpy as np
from gymnasium import spaces


class Catch(gymnasium.Env):
    """A ball falls down one of five lanes, and catching it pays `prize`. Chance catches one in five.

    The observation is the last two 12 x 12 frames, oldest first, stacked as Atari's are.
    """

    observation_space = spaces.Box(0, 255, (2, 12, 12), np.uint8)
    action_space = spaces.Discrete(3)

    def __init__(self, prize=1.0):
        self.prize = prize

    def frame(self):
        cells = np.zeros((1, 6, 6), np.uint8)
        cells[0, 5, self.paddle] = 128
        cells[0, self.height, self.lane] = 255
        return cells.repeat(2, 1).repeat(2, 2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.lane, self.height, self.paddle = int(self.np_random.integers(5)), 2, 2
        self.stack = self.frame().repeat(2, 0)
        return self.stack, {}

    def step(self, action):
        self.paddle, self.height = min(max(self.paddle + int(action) - 1, 0), 4), self.height + 1
        self.stack = np.concatenate([self.stack[1:], self.frame()])
        landed = self.height == 5
        return self.stack, self.prize * (landed and self.paddle == self.lane), landed, False, {}
