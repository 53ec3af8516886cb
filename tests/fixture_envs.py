"""The envs that the runs in fixtures/ name. The runs record their spaces and returns: add, but change nothing."""

import gymnasium
import numpy as np
from gymnasium import spaces
from torch import nn

from canter.envs import GymEnv, TransformedEnv, VecNorm

VECTOR = spaces.Box(-1, 1, (3,))
FRAMES = spaces.Box(0, 255, (2, 8, 8), np.uint8)
CAMERA = spaces.Box(0, 255, (8, 10, 3), np.uint8)
BOARD = spaces.Box(0, 2, (3, 3), np.uint8)  # Bytes, but too small to be an image.
CHOICE = spaces.Discrete(3, start=-1)
STICK = spaces.Box(0, 4, (2,))
LENGTH = 6


def draw(space, random):
    """A value that depends on `random` alone, and not on how Gymnasium samples. Masks allow every other option."""
    if isinstance(space, spaces.Dict):
        return {name: draw(part, random) for name, part in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(draw(part, random) for part in space)
    if isinstance(space, spaces.Discrete):
        return int(random.integers(space.n))
    if isinstance(space, spaces.MultiBinary):
        return ((np.arange(space.n) + random.integers(2)) % 2).astype(np.int8)
    if space.dtype == np.uint8:
        return random.integers(space.low, space.high, endpoint=True, dtype=np.uint8)
    return random.uniform(space.low, space.high).astype(space.dtype)


def score(space, action, cue):
    flat = spaces.flatten(space, action)
    return float(np.cos(cue + np.arange(len(flat))) @ flat)


class Noise(gymnasium.Env):
    """Shows random values, and pays a random weighting of the action."""

    def __init__(self, observation_space, action_space):
        self.observation_space, self.action_space = observation_space, action_space

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return draw(self.observation_space, self.np_random), {}

    def step(self, action):
        self.time += 1
        reward = score(self.action_space, action, self.np_random.random())
        return draw(self.observation_space, self.np_random), reward, self.time == LENGTH, False, {}


def discrete():
    return Noise(VECTOR, CHOICE)


def continuous():
    return Noise(VECTOR, STICK)


def pixels():
    return Noise(FRAMES, CHOICE)


def continuous_pixels():
    return Noise(CAMERA, STICK)


def board():
    return Noise(BOARD, spaces.Discrete(9))


def masked():
    return Noise(spaces.Dict(seen=VECTOR, action_mask=spaces.MultiBinary(4)), spaces.Discrete(4))


def masked_pair():
    return Noise(spaces.Dict(seen=VECTOR, action_mask=spaces.MultiBinary(5)), spaces.MultiDiscrete([2, 3]))


def many_parts():
    seen = spaces.Dict(front=CAMERA, map=FRAMES, body=spaces.Tuple([VECTOR, spaces.Discrete(3)]))
    rest = spaces.Tuple([spaces.MultiBinary(2), spaces.Box(-1, 1, ())])
    return Noise(seen, spaces.Dict(pick=spaces.MultiDiscrete([2, 3]), move=STICK, rest=rest))


def continuous_parts():
    seen = spaces.Dict(body=VECTOR, mode=spaces.Discrete(3))
    return Noise(seen, spaces.Dict(move=STICK, grip=spaces.Box(-1, 1, (1,))))


def encoder(space):
    """Before a batch norm, a bias would have only rounding errors for its gradient, which Adam scales up."""
    return nn.Sequential(nn.Flatten(), nn.Linear(spaces.flatdim(space), 6, bias=False), nn.BatchNorm1d(6))


def normalised():
    """A Canter env with one-hot actions, and statistics of its own to save."""
    return TransformedEnv(GymEnv("CartPole-v1"), VecNorm(["observation"]))
