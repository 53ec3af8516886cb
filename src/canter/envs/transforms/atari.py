"""The transforms that agents for Atari games are trained with."""

from operator import attrgetter

import numpy as np
import torch
from tensordict import NestedKey

from canter.data.columns import Row, in_form_of, row_like
from canter.data.composite import Composite
from canter.data.keys import as_key
from canter.data.specs import Unbounded
from canter.envs.base import EnvBase
from canter.envs.spec_set import flag_spec, from_row
from canter.envs.transforms.base import Transform

_ATTEMPTS = 100


class NoopResetEnv(Transform):
    """Starts each episode of a single env with `noops` random actions, or if `random` with up to that many."""

    _needs_env = True

    def __init__(self, noops: int = 30, random: bool = True) -> None:
        super().__init__()
        if noops < 0:
            raise ValueError(f"noops cannot be negative, but is {noops}.")
        self.noops, self.random = noops, random

    @property
    def _resets_by_mask(self) -> bool:
        return False

    def attach_env(self, parent: EnvBase) -> None:
        if parent.batch_size.numel() != 1:
            raise ValueError("NoopResetEnv would step a whole batch for one member's reset. Give each member its own.")
        super().attach_env(parent)

    def reset_row(self, row: Row, mask: np.ndarray) -> Row:
        parent = self.parent
        for _ in range(_ATTEMPTS):
            fresh = parent.reset_row(row, mask)
            count = int(torch.randint(self.noops + 1, ())) if self.random else self.noops
            for _ in range(count if mask.any() else 0):
                acted = row_like(mask, parent.rand_action(from_row(parent, {**row, **fresh}, mask.shape)))
                fresh |= {key: x for key, x in parent.step_row(acted).items() if key not in parent.row_layout.spent}
                if fresh["done"].any():
                    break
            else:
                return fresh
        raise RuntimeError(
            f"{_ATTEMPTS} episodes in a row ended within NoopResetEnv's {self.noops} steps. Lower noops."
        )


class EndOfLifeTransform(Transform):
    """Writes the simulator's `eol_attribute`, a number or a method, as `lives_key`. `eol_key` is True after a step that
    cost a life or set `done_key`. To learn from that, give a loss `set_keys(done=eol_key, terminated=eol_key)`.
    """

    _needs_env = True

    def __init__(
        self,
        eol_key: NestedKey = "end-of-life",
        lives_key: NestedKey = "lives",
        done_key: NestedKey = "done",
        eol_attribute: str = "unwrapped.ale.lives",
    ) -> None:
        super().__init__()
        self.eol_key, self.lives_key, self.done_key = as_key(eol_key), as_key(lives_key), as_key(done_key)
        self.eol_attribute = eol_attribute

    def attach_env(self, parent: EnvBase) -> None:
        super().attach_env(parent)
        try:
            self._lives()
        except AttributeError as error:
            raise ValueError(f"EndOfLifeTransform finds no {self.eol_attribute}. Give each game its own.") from error

    def _lives(self) -> np.ndarray:
        lives = attrgetter(self.eol_attribute)(self.parent)
        return np.array(lives() if callable(lives) else lives, np.int64).reshape(tuple(self.parent.batch_size))

    def transform_observation_spec(self, spec: Composite) -> Composite:
        return spec.update(
            {self.eol_key: flag_spec(spec.shape), self.lives_key: Unbounded(spec.shape, dtype=torch.int64)}
        )

    def _after_reset(self, fresh: Row, mask: np.ndarray) -> Row:
        return {**fresh, self.lives_key: in_form_of(mask, self._lives()), self.eol_key: mask[..., None] & False}

    def _after_step(self, row: Row, following: Row) -> Row:
        lives = in_form_of(row["done"], self._lives())
        lost = (lives < self._carried(row, self.lives_key))[..., None]
        return {**following, self.lives_key: lives, self.eol_key: lost | following[self.done_key]}
