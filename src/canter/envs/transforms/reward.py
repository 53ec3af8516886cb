"""Scaling and clipping rewards."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from canter.data.specs import Bounded, TensorSpec
from canter.envs.base import EnvBase
from canter.envs.transforms.base import Keys, Transform, floating


class _RewardTransform(Transform):
    """Without `in_keys`, it takes all the env's rewards. They come out as floats."""

    def __init__(self, in_keys: Keys, out_keys: Keys) -> None:
        super().__init__(in_keys or ["reward"], out_keys)
        self._every_reward = not in_keys and not out_keys

    def attach_env(self, parent: EnvBase) -> None:
        if self._every_reward and self.in_keys == self.out_keys == ["reward"]:
            self.in_keys = self.out_keys = parent.reward_keys
        super().attach_env(parent)


class RewardScaling(_RewardTransform):
    """reward * `scale` + `loc`, or (reward - loc) / scale with `standard_normal`."""

    loc: Tensor
    scale: Tensor
    _in_graphs = True

    def __init__(
        self,
        loc: float | Sequence[float] | Tensor,
        scale: float | Sequence[float] | Tensor,
        in_keys: Keys = None,
        out_keys: Keys = None,
        standard_normal: bool = False,
    ) -> None:
        super().__init__(in_keys, out_keys)
        self.standard_normal = standard_normal
        for name, value in (("loc", loc), ("scale", scale)):
            self.register_buffer(name, torch.as_tensor(value, dtype=torch.float64).clone())
        finite = self.loc.isfinite().all() and self.scale.isfinite().all()
        if not finite or (standard_normal and not self.scale.all()):
            raise ValueError(f"loc={loc} and scale={scale} would not give finite rewards.")

    def _apply_transform(self, value: Tensor) -> Tensor:
        reward = floating(value)
        loc, scale = self.loc.to(reward), self.scale.to(reward)
        return (reward - loc) / scale if self.standard_normal else reward * scale + loc


class RewardClipping(_RewardTransform):
    """Keeps rewards from `clamp_min` to `clamp_max`. Either may be left out."""

    _in_graphs = True

    def __init__(
        self,
        clamp_min: float | None = None,
        clamp_max: float | None = None,
        in_keys: Keys = None,
        out_keys: Keys = None,
    ) -> None:
        super().__init__(in_keys, out_keys)
        self.clamp_min = -np.inf if clamp_min is None else float(clamp_min)
        self.clamp_max = np.inf if clamp_max is None else float(clamp_max)
        if (clamp_min is None and clamp_max is None) or not self.clamp_min <= self.clamp_max:
            raise ValueError(f"RewardClipping needs a bound, or two in order, not {clamp_min} and {clamp_max}.")

    def _apply_transform(self, value: Tensor) -> Tensor:
        return floating(value).clamp(self.clamp_min, self.clamp_max)

    def _leaf_spec(self, spec: TensorSpec) -> TensorSpec:
        dtype = self._apply_transform(spec.zero()).dtype
        return Bounded(self.clamp_min, self.clamp_max, spec.shape, spec.device, dtype)
