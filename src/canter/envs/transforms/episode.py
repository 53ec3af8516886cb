"""Transforms that keep track of an episode. Their state travels in the data, so partial resets are free."""

import numpy as np
import torch
from tensordict import NestedKey

from canter.data.columns import Row, filled
from canter.data.composite import Composite
from canter.data.keys import as_key, as_keys, beside, path_of
from canter.data.specs import Bounded, Unbounded
from canter.envs.base import EnvBase
from canter.envs.spec_set import flag_spec, leading_dims
from canter.envs.transforms.base import Keys, Transform


class StepCounter(Transform):
    """Counts an episode's steps in `step_count_key`, and truncates it at `max_steps`."""

    _needs_env = _in_graphs = True

    def __init__(self, max_steps: int | None = None, *, step_count_key: NestedKey = "step_count") -> None:
        super().__init__()
        if max_steps is not None and max_steps < 1:
            raise ValueError(f"max_steps must be at least 1, not {max_steps}.")
        self.max_steps, self.step_count_key = max_steps, as_key(step_count_key)

    def attach_env(self, parent: EnvBase) -> None:
        super().attach_env(parent)
        self._flags = [(done, beside(done, "truncated")) for done in parent.row_layout.done_keys]
        # A counter further in has already advanced the shared count.
        self._counted = self.step_count_key in parent.row_layout.after_step

    def transform_observation_spec(self, spec: Composite) -> Composite:
        limit = self.max_steps or torch.iinfo(torch.int64).max
        spec[self.step_count_key] = Bounded(0, limit, (*spec.shape, 1), dtype=torch.int64)
        return spec

    @property
    def _ends_episodes(self) -> bool:
        return self.max_steps is not None

    def transform_done_spec(self, spec: Composite) -> Composite:
        if self.max_steps is not None:
            spec.update({truncated: spec[done].clone() for done, truncated in self._flags})
        return spec

    def _after_reset(self, fresh: Row, mask: np.ndarray) -> Row:
        fresh[self.step_count_key] = filled(mask, (*mask.shape, 1), np.int64)
        return self._with_flags(fresh)

    def _with_flags(self, row: Row) -> Row:
        if self.max_steps is not None:
            for done, truncated in self._flags:
                if truncated not in row:
                    row[truncated] = filled(row[done], row[done].shape, bool)
        return row

    def _after_step(self, row: Row, following: Row) -> Row:
        key = self.step_count_key
        if not self._counted:
            following[key] = self._carried(row, key) + 1
        count = following[key]
        self._with_flags(following)
        if self.max_steps is not None and (
            isinstance(count, torch.Tensor) or (count.item() if count.size == 1 else count.max()) >= self.max_steps
        ):
            for done, truncated in self._flags:
                over = (count >= self.max_steps).reshape(count.shape + (1,) * (following[done].ndim - count.ndim))
                following[done], following[truncated] = following[done] | over, following[truncated] | over
        return following


class RewardSum(Transform):
    """Sums `in_keys` over the episode so far into `out_keys`: by default, "reward" into "episode_reward".

    `reset_keys` may name the "_reset" of any group. Every group is reset with its env, so they change nothing.
    """

    _needs_env = _in_graphs = True

    def __init__(self, in_keys: Keys = None, out_keys: Keys = None, reset_keys: Keys = None) -> None:
        super().__init__(in_keys, out_keys)
        if odd := [key for key in as_keys(reset_keys) if path_of(key)[-1] != "_reset"]:
            raise ValueError(f'A sum starts again at a reset, so reset_keys must end in "_reset", unlike {odd[0]!r}.')

    def attach_env(self, parent: EnvBase) -> None:
        named = self.out_keys != self.in_keys
        self.in_keys = self.in_keys or parent.reward_keys
        if not named:
            self.out_keys = [beside(key, f"episode_{path_of(key)[-1]}") for key in self.in_keys]
        super().attach_env(parent)

    def transform_observation_spec(self, spec: Composite) -> Composite:
        rewards = self.parent.row_layout.leaves("observation", "reward")
        for source, target in zip(self.in_keys, self.out_keys, strict=True):
            spec[target] = Unbounded(rewards[source].shape, dtype=rewards[source].dtype)
        return spec

    def _after_reset(self, fresh: Row, mask: np.ndarray) -> Row:
        for source, target in zip(self.in_keys, self.out_keys, strict=True):
            shape, dtype = self.parent.row_layout.after_step[source]
            fresh[target] = filled(mask, leading_dims(self.parent, mask.shape) + shape, dtype)
        return fresh

    def _after_step(self, row: Row, following: Row) -> Row:
        for source, target in zip(self.in_keys, self.out_keys, strict=True):
            following[target] = self._carried(row, target) + following[source]
        return following


class InitTracker(Transform):
    """Writes a flag, `init_key`, that is True on an episode's first step."""

    _needs_env = _in_graphs = True

    def __init__(self, init_key: NestedKey = "is_init") -> None:
        super().__init__()
        self.init_key = as_key(init_key)

    def transform_observation_spec(self, spec: Composite) -> Composite:
        spec[self.init_key] = flag_spec(spec.shape)
        return spec

    def _after_reset(self, fresh: Row, mask: np.ndarray) -> Row:
        fresh[self.init_key] = filled(mask, (*mask.shape, 1), bool, True)
        return fresh

    def _after_step(self, row: Row, following: Row) -> Row:
        following[self.init_key] = filled(following["done"], following["done"].shape, bool)
        return following
