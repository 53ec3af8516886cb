"""What training refuses to learn from."""

import math

import numpy as np
import torch

from canter.data.columns import Row, to_array, to_leaf
from canter.data.keys import Key, under
from canter.data.specs import Categorical, MultiCategorical
from canter.envs import EnvBase
from canter.errors import InputError
from canter.training.agents.task import TERMINATED, Task
from canter.training.loop.base import check_finite


def check_one_reward(env: EnvBase) -> None:
    if len(env.reward_keys) != 1 or env.reward_spec.shape.numel() != env.batch_size.numel():
        raise InputError(f"Training needs one reward a step, but the env has {env.full_reward_spec}.")


class StepCheck:
    """Called with a batch's columns and the steps so far."""

    def __init__(self, task: Task, reward_key: Key) -> None:
        seen = task.all_specs
        self._finite = [under("next", reward_key), *(key for name in seen for key in (under("next", name), name))]
        self._reward, self._reals = reward_key, [key for key, spec in seen.items() if spec.dtype.is_floating_point]
        self._masks = task.action_masks()
        self._counts = {
            key: np.array(spec.n) if isinstance(spec, Categorical) else spec.nvec.numpy()
            for key, spec in seen.items()
            if isinstance(spec, Categorical | MultiCategorical)
        }

    def __call__(self, columns: Row, steps: int) -> None:
        if isinstance(columns[TERMINATED], torch.Tensor):
            finite = torch.stack([to_leaf(columns[key]).isfinite().all() for key in self._finite])
            if not (self._counts or self._masks.masks) and finite.all():
                return  # One flag has been read. The batch is only to say what is wrong.
            columns = {key: to_array(columns[key]) for key in (*self._finite, TERMINATED)}
        check_finite({key: columns[key] for key in self._finite}, steps)
        for key, counts in self._counts.items():
            for values in (columns[key], columns[under("next", key)][~columns[TERMINATED][..., 0]]):
                if (outside := values[(values < 0) | (values >= counts)]).size:
                    raise InputError(f"The observation {key!r} was {outside[0]} by step {steps}, outside its spec.")
        masks = [torch.from_numpy(columns[key]) for key in self._masks.masks]
        if negative := [mask.min().item() for mask in masks if mask.min() < 0]:
            raise InputError(f"An action mask holds 1 for what is allowed and 0 for the rest, but had {negative[0]:g}.")
        if masks and not self._masks.allows_any(*masks).all():
            raise InputError(f"An action mask allowed no action by step {steps}. Allow one, or end the episode.")

    def one_step(self, row: Row, following: Row, steps: int) -> None:
        """Keep a NaN out of a step that is learnt from before its batch is whole. A dot product finds one soonest."""
        total = float(np.vdot(reward := following[self._reward], reward))
        for key in self._reals:
            total += float(np.vdot(row[key], following[key]))
        if not math.isfinite(total):
            step: Row = {**row, **{under("next", key): value for key, value in following.items()}}
            check_finite({key: step[key] for key in self._finite}, steps)
