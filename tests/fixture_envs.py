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


def privileged():
    return Noise(spaces.Dict(policy=VECTOR, critic=spaces.Box(-1, 1, (7,))), STICK)


def encoder(space):
    """Before a batch norm, a bias would have only rounding errors for its gradient, which Adam scales up."""
    return nn.Sequential(nn.Flatten(), nn.Linear(spaces.flatdim(space), 6, bias=False), nn.BatchNorm1d(6))


def normalised():
    """A Canter env with one-hot actions, and statistics of its own to save."""
    return TransformedEnv(GymEnv("CartPole-v1"), VecNorm(["observation"]))


def flags():
    return Noise(spaces.Box(0, 1, (8, 8, 2), bool), spaces.Discrete(3))


class Reaching(gymnasium.Env):
    """A walk along a line, to within 0.1 of a goal. Stepping off the line costs 5 more, and ends the episode."""

    observation_space = spaces.Dict(dict.fromkeys(("observation", "achieved_goal", "desired_goal"), spaces.Box(-2, 2)))

    def __init__(self, discrete=False, ends=True, length=7):
        self.action_space = spaces.Discrete(3) if discrete else spaces.Box(-1, 1, (1,))
        self.ends, self.length = ends, length

    def _seen(self):
        found = {"observation": self.time / self.length, "achieved_goal": self.place, "desired_goal": self.goal}
        return {name: np.array([value], np.float32) for name, value in found.items()}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        (self.place, self.goal), self.time = self.np_random.uniform(-0.9, 0.9, 2), 0
        return self._seen(), {}

    def compute_reward(self, achieved_goal, desired_goal, info):
        return (np.abs(achieved_goal - desired_goal)[..., 0] < 0.1) - 1.0

    def step(self, action):
        self.place += 0.3 * float(action[0] if np.ndim(action) else action - 1) + self.np_random.uniform(-0.01, 0.01)
        self.time, fell = self.time + 1, abs(self.place) > 1
        seen = self._seen()
        reward = float(self.compute_reward(seen["achieved_goal"], seen["desired_goal"], {}))
        ended = bool(fell or (self.ends and reward == 0))
        return seen, reward - 5 * fell, ended, self.time == self.length, {"is_success": reward == 0}


def goals(discrete=False):
    return Reaching(discrete)
