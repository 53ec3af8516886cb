"""A task that only a memory of tens of steps solves. Importing this registers Cue-v0."""

import gymnasium
import numpy as np


class Cue(gymnasium.Env):
    """The first observation shows one of two cues, and noise follows. `delay` steps on, naming the cue pays 1."""

    observation_space = gymnasium.spaces.Box(-1, 1, (3,))
    action_space = gymnasium.spaces.Discrete(2)

    def __init__(self, delay: int = 30) -> None:
        self._delay = delay

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self._cue, self._time = int(self.np_random.integers(2)), 0
        return np.array([2 * self._cue - 1, 0, 0], np.float32), {}

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, dict]:
        self._time += 1
        over = self._time > self._delay
        observation = np.array([0, self._time == self._delay, self.np_random.uniform(-1, 1)], np.float32)
        return observation, float(over and action == self._cue), over, False, {}


gymnasium.register("Cue-v0", Cue)
