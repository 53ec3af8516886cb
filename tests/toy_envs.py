"""Tiny envs whose right answers are known."""

import gymnasium
import numpy as np
import torch
from gymnasium import spaces
from tensordict import TensorDict

from canter.data import Bounded, Composite, Unbounded
from canter.envs import EnvBase


class Counting(gymnasium.Env):
    """Counts to `length` in one array that it reuses, and keeps the actions it is given."""

    observation_space = spaces.Box(0, 1e6, (1,))

    def __init__(self, length=3, truncate=False, action_space=None):
        self.length, self.truncate, self.actions = length, truncate, []
        self.action_space = spaces.Discrete(2) if action_space is None else action_space
        self.count = np.zeros(1, np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.count[:] = 0
        return self.count, {}

    def step(self, action):
        self.actions.append(action)
        self.count += 1
        over = self.count[0] >= self.length
        return self.count, 1.0, over and not self.truncate, over and self.truncate, {}


class Matching(gymnasium.Env):
    """Shows one of two cues, and pays up to 1 a step for the action that goes with it. Episodes last 4 steps."""

    observation_space = spaces.Box(-1, 1, (1,))

    def __init__(self, action_space, score):
        self.action_space, self.score = action_space, score

    def observe(self):
        self.cue = int(self.np_random.integers(2))
        return np.array([2 * self.cue - 1], np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self.observe(), {}

    def step(self, action):
        assert self.action_space.contains(action), action
        reward = float(self.score(self.cue, action))
        self.time += 1
        return self.observe(), reward, self.time == 4, False, {}


def discrete():
    return Matching(spaces.Discrete(3, start=-1), lambda cue, action: action == 2 * cue - 1)


def continuous():
    return Matching(spaces.Box(0, 100, (1,)), lambda cue, action: 1 - abs(action[0] - (20 + 50 * cue)) / 50)


def mixed():
    parts = {
        "pick": spaces.MultiDiscrete([2, 3]),
        "rest": spaces.Tuple([spaces.MultiBinary(1), spaces.Box(-1, 1, ())]),
    }

    def score(cue, action):
        bits, level = action["rest"]
        return np.mean(
            [action["pick"][0] == cue, action["pick"][1] == 2 * cue, bits[0] != cue, 1 - abs(level - cue / 2)]
        )

    return Matching(spaces.Dict(parts), score)


class Masked(Matching):
    """Forbids the action that would otherwise be best."""

    observation_space = spaces.Dict(cue=spaces.Discrete(2), action_mask=spaces.MultiBinary(3))

    def __init__(self):
        super().__init__(spaces.Discrete(3), lambda cue, action: action == 2)

    def observe(self):
        super().observe()
        return {"cue": self.cue, "action_mask": np.array([self.cue, 1 - self.cue, 1], np.int8)}

    def step(self, action):
        assert action == 2 or action != self.cue, "a forbidden action was taken"
        return super().step(action)


class Poisoned(Counting):
    """Pays NaN from its 300th step on."""

    def step(self, action):
        observation, reward, *rest = super().step(action)
        return observation, float("nan") if len(self.actions) >= 300 else reward, *rest


class Walk(EnvBase):
    """Written the TorchRL way, with its state in the TensorDict: x moves by the action, and ends at 3."""

    def __init__(self, batch_size=(), locked=True):
        super().__init__(batch_size=batch_size)
        self.batch_locked = locked
        self.observation_spec = Composite(x=Unbounded((*batch_size, 1)), shape=batch_size)
        self.action_spec = Bounded(0, 2, (*batch_size, 1))

    def _reset(self, tensordict):
        size = self.batch_size if tensordict is None else tensordict.batch_size
        return TensorDict({"x": torch.zeros(*size, 1)}, size)

    def _step(self, tensordict):
        x = tensordict["x"] + tensordict["action"]
        return TensorDict({"x": x, "reward": -x, "done": x >= 3}, tensordict.batch_size)

    def _set_seed(self, seed):
        pass
