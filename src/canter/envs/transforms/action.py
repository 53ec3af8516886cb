"""Transforms of how actions are taken."""

import numpy as np
import torch
from tensordict import NestedKey

from canter.data.columns import Row, where
from canter.data.composite import Composite
from canter.data.keys import as_key, beside, missing_key
from canter.data.specs import Binary, Categorical, MultiCategorical, OneHot, Unbounded
from canter.envs.base import EnvBase
from canter.envs.spec_set import UNSEEN
from canter.envs.transforms.base import Transform


class FrameSkipTransform(Transform):
    """Repeats each action `frame_skip` times, or until the episode ends, and adds up the rewards.

    A batch can only step as a whole. So a row that ends early is reset and stepped along with the others,
    and what it does then is thrown away.
    """

    _needs_env = True

    def __init__(self, frame_skip: int = 1) -> None:
        super().__init__()
        if frame_skip < 1:
            raise ValueError(f"frame_skip must be at least 1, not {frame_skip}.")
        self.frame_skip = frame_skip

    def attach_env(self, parent: EnvBase) -> None:
        super().attach_env(parent)
        self._rewards = parent.reward_keys

    @property
    def _ends_episodes(self) -> bool:
        return True  # It reports an end some steps after the env has moved on.

    def transform_reward_spec(self, spec: Composite) -> Composite:
        for key, leaf in spec.items(True, True):
            spec[key] = Unbounded(leaf.shape, dtype=leaf.dtype)
        return spec

    def step_row(self, row: Row) -> Row:
        result = following = self.parent.step_row(row)
        size = row["done"].shape[:-1]
        unseen = isinstance(row["done"], torch.Tensor) and self.parent.resets_by_mask
        for _ in range(self.frame_skip - 1):
            over, ended = (each["done"].reshape(*size, -1, 1).any(-2)[..., 0] for each in (result, following))
            if not unseen and over.all():
                break
            row = {**row, **{key: value for key, value in following.items() if key not in self._rewards}}
            if unseen or ended.any():
                fresh = self.parent.reset_row({**row, UNSEEN: ended} if unseen else row, ended)
                row.update({key: where(ended, new, row.get(key, new)) for key, new in fresh.items()})
            following = self.parent.step_row(row)
            summed = {**following, **{key: result[key] + following[key] for key in self._rewards}}
            result = (
                {key: where(over, result.get(key, v), v) for key, v in summed.items()}
                if unseen or over.any()
                else summed
            )
        return result


class ActionMask(Transform):
    """Declares that the observation `mask_key` is True for the choices of `action_key` that are allowed.

    It appears as a boolean "action_mask" beside the action, which random actions, exploration and trainers obey.
    The options of a MultiCategorical's choices lie end to end in it.
    """

    _in_graphs = True

    def __init__(self, action_key: NestedKey = "action", mask_key: NestedKey = "action_mask") -> None:
        self.action_key = as_key(action_key)
        super().__init__([as_key(mask_key)], [beside(self.action_key, "action_mask")])
        self._fixed = "action_key", "mask_key"

    def attach_env(self, parent: EnvBase) -> None:
        super().attach_env(parent)
        actions, masks = parent.row_layout.leaves("action"), parent.row_layout.leaves("observation", "state")
        for key, known in ((self.action_key, actions), (self.in_keys[0], masks)):
            if key not in known:
                raise missing_key(key, known, "ActionMask")
        spec, shape = actions[self.action_key], masks[self.in_keys[0]].shape
        if isinstance(spec, MultiCategorical):
            fitting = [(*spec.shape[:-1], int(spec.nvec.reshape(-1, spec.shape[-1])[0].sum()))]
        elif isinstance(spec, OneHot):
            fitting = [tuple(spec.shape)]
        elif isinstance(spec, Categorical):
            fitting = [(*spec.shape, spec.n)]
            if spec.shape[len(parent.batch_size) :][-1:] == (1,):
                fitting.append((*spec.shape[:-1], spec.n))
        else:
            raise TypeError(f"ActionMask needs a Categorical, OneHot or MultiCategorical action, not {spec}.")
        if shape not in fitting:
            raise ValueError(f"{self.in_keys[0]!r} has shape {list(shape)}, but {spec} needs {list(fitting[-1])}.")
        self._spec = Binary(shape=shape, dtype=torch.bool)

    def transform_observation_spec(self, spec: Composite) -> Composite:
        return spec.update({self.out_keys[0]: self._spec})

    def _apply_transform(self, value: torch.Tensor) -> torch.Tensor:
        return value.bool()

    def _apply_array(self, array: np.ndarray) -> np.ndarray:
        return array.astype(bool)
