"""Atari games, and the preprocessing that agents are trained with."""

import importlib.util

import gymnasium
import numpy as np

from canter.errors import require

_SKIP, _STACK, _SIDE, _MAX_NOOPS = 4, 4, 84, 30


def is_atari(env_name: str) -> bool:
    """Whether the id is one of ale-py's, which Gymnasium learns of here."""
    if env_name.startswith("ALE/") or (env_name not in gymnasium.registry and importlib.util.find_spec("ale_py")):
        require("ale_py", "atari")
    spec = gymnasium.registry.get(env_name.rpartition(":")[2])
    if spec is None or not str(spec.entry_point).startswith("ale_py"):
        return False
    ale = require("ale_py", "atari")
    ale.ALEInterface.setLoggerMode(ale.LoggerMode.Error)  # Or every process prints its banner.
    return True


def _area_weights(before: int, after: int) -> np.ndarray:
    """[after, before]: the share of each new pixel that each old one covers."""
    edges, old = np.linspace(0, before, after + 1)[:, None], np.arange(before)
    overlap = np.minimum(edges[1:], old + 1) - np.maximum(edges[:-1], old)
    return (overlap.clip(0) * after / before).astype(np.float32)


class AtariFrames(gymnasium.Wrapper):
    """The last four 84 x 84 grey frames, oldest first, of a game made with `frameskip=1, obs_type="grayscale"`.

    A step lasts four screens, and its frame is the brighter of the last two, since sprites flicker. A game starts
    with up to 30 idle screens, if it has an idle action, and ends with its last life. Rewards are the game's own.
    This is Gymnasium's `AtariPreprocessing` under `FrameStackObservation(4)`, without the need for OpenCV.
    """

    def __init__(self, env: gymnasium.Env) -> None:
        super().__init__(env)
        self._can_idle = env.get_wrapper_attr("get_action_meanings")()[0] == "NOOP"  # In Backgammon it is FIRE.
        height, width = env.observation_space.shape or ()
        self._rows, self._columns = _area_weights(height, _SIDE), _area_weights(width, _SIDE).T
        self._stack = np.zeros((_STACK, _SIDE, _SIDE), np.uint8)
        self.observation_space = gymnasium.spaces.Box(0, 255, self._stack.shape, np.uint8)

    def _shrunk(self, screen: np.ndarray) -> np.ndarray:
        return np.rint(self._rows @ screen.astype(np.float32) @ self._columns).astype(np.uint8)[None]

    def reset(
        self, *, seed: int | None = None, options: dict[str, object] | None = None
    ) -> tuple[np.ndarray, dict[str, object]]:
        screen, info = self.env.reset(seed=seed, options=options)
        for _ in range(self.np_random.integers(1, _MAX_NOOPS + 1) if self._can_idle else 0):
            screen, _, terminated, truncated, info = self.env.step(0)
            if terminated or truncated:
                screen, info = self.env.reset(options=options)
        self._stack = self._shrunk(screen).repeat(_STACK, 0)
        return self._stack, info

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, dict[str, object]]:
        screens, total = [], 0.0
        for _ in range(_SKIP):
            screen, reward, terminated, truncated, info = self.env.step(action)
            screens.append(screen)
            total += float(reward)
            if terminated or truncated:
                break
        self._stack = np.concatenate([self._stack[1:], self._shrunk(np.maximum.reduce(screens[-2:]))])
        return self._stack, total, terminated, truncated, info
