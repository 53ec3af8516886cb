"""Stacks of an env's latest observations, along a new first dimension. Masks and text are left as they are."""

from collections import deque
from typing import SupportsFloat

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.vector.utils import batch_space
from numpy.typing import ArrayLike

from canter.data.non_tensor import NonTensor
from canter.data.specs import OneHot
from canter.envs.libs import interface
from canter.envs.libs.spaces import Codec
from canter.errors import InputError
from canter.modules.masks import MASK_NAMES, is_mask

_Info = dict[str, object]


class Frames:
    """The last `count` observations, oldest first. Before an episode's start stand copies of its first."""

    def __init__(self, stacks: Codec, count: int) -> None:
        self._stacks, self._held = stacks, deque[list[ArrayLike]](maxlen=count)
        self._stacked = [not (is_mask(part.key) or isinstance(part.spec, NonTensor)) for part in stacks.parts]
        self._count = count

    def is_frame(self, observation: object) -> bool:
        """Rather than a stack already."""
        place = self._stacked.index(True)
        spec = self._stacks.parts[place].spec
        try:
            return np.ndim(self._stacks.leaves(observation)[place]) == spec.ndim - 1 - isinstance(spec, OneHot)
        except (InputError, ValueError):
            return False

    def clear(self) -> None:
        self._held.clear()

    def push(self, frame: object) -> object:
        pairs = list(zip(self._stacks.leaves(frame), self._stacked, strict=True))
        leaves = [np.array(leaf) if stacked else leaf for leaf, stacked in pairs]
        self._held.extend([leaves] * (1 if self._held else self._count))
        columns = zip(zip(*self._held, strict=True), self._stacked, strict=True)
        return self._stacks.joined([np.array(column) if stacked else column[-1] for column, stacked in columns])


def _stacked(space: spaces.Space, count: int) -> spaces.Space:
    if isinstance(space, spaces.Dict):
        return spaces.Dict([(name, x if name in MASK_NAMES else _stacked(x, count)) for name, x in space.items()])
    if isinstance(space, spaces.Tuple):
        return spaces.Tuple([_stacked(inner, count) for inner in space])
    if isinstance(space, spaces.MultiDiscrete):
        return spaces.MultiDiscrete(
            np.stack([space.nvec] * count), space.nvec.dtype.type, start=np.stack([space.start] * count)
        )
    if isinstance(space, spaces.MultiBinary):
        return spaces.MultiBinary([count, *space.shape])
    return batch_space(space, count) if isinstance(space, spaces.Box | spaces.Discrete) else space


class FrameStack(gymnasium.Wrapper):
    """As Gymnasium's FrameStackObservation, except that choices stay choices, and masks stay the present step's."""

    def __init__(self, env: gymnasium.Env, count: int) -> None:
        super().__init__(env)
        self.observation_space = _stacked(interface.space_of(env, "observation_space"), count)
        self._frames = Frames(Codec.of_space(self.observation_space, "observation", True), count)

    def reset(self, *, seed: int | None = None, options: _Info | None = None) -> tuple[object, _Info]:
        observation, info = self.env.reset(seed=seed, options=options)
        self._frames.clear()
        return self._frames.push(observation), info

    def step(self, action: object) -> tuple[object, SupportsFloat, bool, bool, _Info]:
        observation, reward, terminated, truncated, info = self.env.step(action)
        return self._frames.push(observation), reward, terminated, truncated, info
