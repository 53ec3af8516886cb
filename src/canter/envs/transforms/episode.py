"""Transforms that keep track of an episode. Their state travels in the data, so partial resets are free."""

from typing import Any

import numpy as np
import torch

from canter.data.columns import Row
from canter.data.composite import Composite
from canter.data.keys import Key, as_key, beside, missing_key, path_of
from canter.data.specs import Bounded, Unbounded
from canter.envs.base import EnvBase
from canter.envs.spec_set import flag_spec
from canter.envs.transforms.base import Transform


def _carried(row: Row, key: Key, transform: Transform) -> np.ndarray:
    try:
        return row[key]
    except KeyError:
        raise missing_key(key, (), f"{type(transform).__name__}, which writes it at a reset,") from None


class StepCounter(Transform):
    """Counts an episode's steps, and truncates it at `max_steps`."""

    _needs_env = True

    def __init__(self, max_steps: int | None = None, *, step_count_key: Any = "step_count") -> None:
        super().__init__()
        if max_steps is not None and max_steps < 1:
            raise ValueError(f"max_steps must be at least 1, not {max_steps}.")
        self.max_steps, self.step_count_key = max_steps, as_key(step_count_key)

    def _attach(self, parent: EnvBase) -> None:
        super()._attach(parent)
        self._flags = [(done, beside(done, "truncated")) for done in parent._layout.done_keys]
        # A counter further in has already advanced the shared count.
        self._counted = self.step_count_key in parent._layout.after_step

    def transform_observation_spec(self, spec: Composite) -> Composite:
        limit = self.max_steps or torch.iinfo(torch.int64).max
        spec[self.step_count_key] = Bounded(0, limit, (*spec.shape, 1), dtype=torch.int64)
        return spec

    def transform_done_spec(self, spec: Composite) -> Composite:
        if self.max_steps is not None:
            spec.update({truncated: spec[done].clone() for done, truncated in self._flags})
        return spec

    def _after_reset(self, fresh: Row, mask: np.ndarray) -> Row:
        fresh[self.step_count_key] = np.zeros((*mask.shape, 1), np.int64)
        return self._with_flags(fresh)

    def _with_flags(self, row: Row) -> Row:
        if self.max_steps is not None:
            for done, truncated in self._flags:
                if truncated not in row:
                    row[truncated] = np.zeros(row[done].shape, bool)
        return row

    def _after_step(self, row: Row, following: Row) -> Row:
        key = self.step_count_key
        if not self._counted:
            following[key] = _carried(row, key, self) + 1
        count = following[key]
        self._with_flags(following)
        if self.max_steps is not None and (count.item() if count.size == 1 else count.max()) >= self.max_steps:
            for done, truncated in self._flags:
                over = (count >= self.max_steps).reshape(count.shape + (1,) * (following[done].ndim - count.ndim))
                following[done], following[truncated] = following[done] | over, following[truncated] | over
        return following


class RewardSum(Transform):
    """The episode's reward so far. "reward" is summed into "episode_reward" by default."""

    _needs_env = True

    def __init__(self, in_keys: Any = None, out_keys: Any = None) -> None:
        super().__init__(in_keys, out_keys)

    def _attach(self, parent: EnvBase) -> None:
        named = self.out_keys != self.in_keys
        self.in_keys = self.in_keys or parent.reward_keys
        if not named:
            self.out_keys = [beside(key, f"episode_{path_of(key)[-1]}") for key in self.in_keys]
        super()._attach(parent)
        self._forms = parent._layout.after_step

    def transform_observation_spec(self, spec: Composite) -> Composite:
        rewards = self.parent._layout.leaves("observation", "reward")
        for source, target in zip(self.in_keys, self.out_keys, strict=True):
            spec[target] = Unbounded(rewards[source].shape, dtype=rewards[source].dtype)
        return spec

    def _after_reset(self, fresh: Row, mask: np.ndarray) -> Row:
        for source, target in zip(self.in_keys, self.out_keys, strict=True):
            shape, dtype = self._forms[source]
            fresh[target] = np.zeros(self.parent._leading(mask.shape) + shape, dtype)
        return fresh

    def _after_step(self, row: Row, following: Row) -> Row:
        for source, target in zip(self.in_keys, self.out_keys, strict=True):
            following[target] = _carried(row, target, self) + following[source]
        return following


class InitTracker(Transform):
    """Writes a flag that is True on an episode's first step."""

    _needs_env = True

    def __init__(self, init_key: Any = "is_init") -> None:
        super().__init__()
        self.init_key = as_key(init_key)

    def transform_observation_spec(self, spec: Composite) -> Composite:
        spec[self.init_key] = flag_spec(spec.shape)
        return spec

    def _after_reset(self, fresh: Row, mask: np.ndarray) -> Row:
        fresh[self.init_key] = np.ones((*mask.shape, 1), bool)
        return fresh

    def _after_step(self, row: Row, following: Row) -> Row:
        following[self.init_key] = np.zeros(following["done"].shape, bool)
        return following
