"""Clipping entries, and taking their signs."""

import math

import torch
from torch import Tensor

from canter.data.specs import Bounded, TensorSpec
from canter.envs.transforms.base import Keys, Transform


class ClipTransform(Transform):
    """Keeps `in_keys`, as `out_keys`, from `low` to `high`, and likewise gives the env `out_keys_inv` as
    `in_keys_inv`. Either bound may be left out.
    """

    _in_graphs = True

    def __init__(
        self,
        in_keys: Keys = None,
        out_keys: Keys = None,
        in_keys_inv: Keys = None,
        out_keys_inv: Keys = None,
        *,
        low: float | None = None,
        high: float | None = None,
    ) -> None:
        super().__init__(in_keys, out_keys, in_keys_inv, out_keys_inv)
        self.low, self.high = -math.inf if low is None else float(low), math.inf if high is None else float(high)
        if (low is None and high is None) or not self.low < self.high:
            raise ValueError(f"ClipTransform needs a bound, or two in order, not {low} and {high}.")

    def _apply_transform(self, value: Tensor) -> Tensor:
        return value.clamp(self.low, self.high).to(value.dtype)

    _inv_apply_transform = _apply_transform

    def _leaf_spec(self, spec: TensorSpec) -> TensorSpec:
        limits = torch.finfo(spec.dtype) if spec.dtype.is_floating_point else torch.iinfo(spec.dtype)
        low, high = (
            x if spec.dtype.is_floating_point else min(max(x, limits.min), limits.max) for x in (self.low, self.high)
        )
        return Bounded(low, high, spec.shape, spec.device, spec.dtype)


class SignTransform(Transform):
    """-1, 0 or 1 for `in_keys`, as `out_keys`. Likewise it gives the env `out_keys_inv` as `in_keys_inv`."""

    _in_graphs = True

    def _apply_transform(self, value: Tensor) -> Tensor:
        return value.sign()

    _inv_apply_transform = _apply_transform

    def _leaf_spec(self, spec: TensorSpec) -> TensorSpec:
        return Bounded(-spec.dtype.is_signed, 1, spec.shape, spec.device, spec.dtype)
