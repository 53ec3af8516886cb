"""Changing dtypes."""

from collections.abc import Mapping

import numpy as np
import torch
from tensordict import TensorDictBase
from torch import Tensor

from canter.data.composite import Composite
from canter.data.keys import Key, leaves_of
from canter.data.specs import TensorSpec
from canter.envs.base import EnvBase
from canter.envs.transforms.base import Transform


def _doubles(leaves: Mapping[Key, object]) -> list[Key]:
    return [key for key, leaf in leaves.items() if getattr(leaf, "dtype", None) is torch.float64]


class DoubleToFloat(Transform):
    """Shows float64 entries as float32, and casts actions back. Without keys, it takes all of them."""

    _found: tuple[list[Key], list[Key]] = [], []  # The keys that it has chosen itself, for the env that it was last in.

    def attach_env(self, parent: EnvBase) -> None:
        if (self.in_keys, self.in_keys_inv) == self._found:
            self.in_keys = self.out_keys = _doubles(parent.row_layout.leaves("observation", "reward"))
            self.in_keys_inv = self.out_keys_inv = _doubles(parent.row_layout.leaves("action", "state"))
            self._found = list(self.in_keys), list(self.in_keys_inv)
        super().attach_env(parent)

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        if self.in_keys:
            return super().forward(tensordict)
        return tensordict.update({key: tensordict[key].float() for key in _doubles(leaves_of(tensordict))})

    def _apply_transform(self, value: Tensor) -> Tensor:
        return value.float()

    def _apply_array(self, array: np.ndarray) -> np.ndarray:
        return array.astype(np.float32)

    def _inv_apply_transform(self, value: Tensor) -> Tensor:
        return value.double()

    def _leaf_spec(self, spec: TensorSpec) -> TensorSpec:
        return spec.to(torch.float32)

    _inv_leaf_spec = _leaf_spec

    def transform_state_spec(self, spec: Composite) -> Composite:
        return self._map_specs(spec)
