"""Classic control with the velocities hidden, so that only a policy that remembers can solve it.

Importing this registers CartPoleNoVel-v1 and PendulumNoVel-v1. Peers use it too.
"""

import gymnasium
import numpy as np

_SHOWN = {"CartPole": [1, 0, 1, 0], "Pendulum": [1, 1, 0]}


class HideVelocity(gymnasium.ObservationWrapper):
    def __init__(self, env: gymnasium.Env) -> None:
        super().__init__(env)
        self._shown = np.array(_SHOWN[env.spec.name], np.float32)

    def observation(self, observation: np.ndarray) -> np.ndarray:
        return observation * self._shown


def _make(name: str) -> gymnasium.Env:
    return HideVelocity(gymnasium.make(f"{name}-v1"))


for _name in _SHOWN:
    gymnasium.register(f"{_name}NoVel-v1", _make, kwargs={"name": _name})
