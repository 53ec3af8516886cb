"""Changing the shape of entries, or of the batch."""

import math
from collections.abc import Callable, Sequence

import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor

from canter.data.columns import Row
from canter.data.composite import Composite, rebatched
from canter.data.specs import TensorSpec, reshaped
from canter.envs.base import EnvBase
from canter.envs.transforms.base import Keys, Transform


class UnsqueezeTransform(Transform):
    """Gives `in_keys`, as `out_keys`, a dimension of 1 at `dim`, and takes it off `out_keys_inv` for the env's
    `in_keys_inv`. `dim` counts from the end, or with `allow_positive_dim` may count from the end of the batch's.
    """

    _in_graphs = True

    def __init__(
        self,
        dim: int,
        *,
        allow_positive_dim: bool = False,
        in_keys: Keys = None,
        out_keys: Keys = None,
        in_keys_inv: Keys = None,
        out_keys_inv: Keys = None,
    ) -> None:
        super().__init__(in_keys, out_keys, in_keys_inv, out_keys_inv)
        if dim >= 0 and not allow_positive_dim:
            raise ValueError(f"dim={dim} would depend on the batch size. Count from the end, or allow_positive_dim.")
        self.dim = dim

    @property
    def _place(self) -> int:
        return self.dim + (len(self.parent.batch_size) if self.dim >= 0 and self.parent is not None else 0)

    def _apply_transform(self, value: Tensor) -> Tensor:
        return value.unsqueeze(self._place)

    def _inv_apply_transform(self, value: Tensor) -> Tensor:
        return value.squeeze(self._place)

    def _leaf_spec(self, spec: TensorSpec) -> TensorSpec:
        return reshaped(spec, self._apply_transform)

    _inv_leaf_spec = _leaf_spec

    def transform_state_spec(self, spec: Composite) -> Composite:
        return self.transform_action_spec(spec)


class BatchSizeTransform(Transform):
    """Gives an env that is not batch-locked a `batch_size`, or any env the one that `reshape_fn` gives its TensorDicts.

    That may reshape, flatten, squeeze and the like, but not reorder.
    """

    def __init__(
        self,
        *,
        batch_size: Sequence[int] | None = None,
        reshape_fn: Callable[[TensorDictBase], TensorDictBase] | None = None,
    ) -> None:
        super().__init__()
        if (batch_size is None) == (reshape_fn is None):
            raise ValueError("BatchSizeTransform needs either batch_size or reshape_fn.")
        self.batch_size, self.reshape_fn = batch_size, reshape_fn
        self._fixed = "batch_size", "reshape_fn"

    def attach_env(self, parent: EnvBase) -> None:
        super().attach_env(parent)
        self._inner = self._outer = torch.Size(parent.batch_size if self.batch_size is None else self.batch_size)
        if self.reshape_fn is not None:
            order = torch.arange(math.prod(self._inner))
            changed = self.reshape_fn(TensorDict({"order": order.view(self._inner)}, self._inner))
            if not torch.equal(changed["order"].flatten(), order):
                raise ValueError("reshape_fn must keep every env, and their order.")
            self._outer = changed.batch_size
        elif parent.batch_locked and self._inner != parent.batch_size:
            raise ValueError("Only an env with batch_locked = False takes a batch_size. Give this one a reshape_fn.")

    def transform_env_batch_size(self, batch_size: torch.Size) -> torch.Size:
        return self._outer

    def transform_output_spec(self, spec: Composite) -> Composite:
        dims = len(self._inner)
        return rebatched(spec.expand(self._inner), lambda tensor: tensor.reshape(self._outer + tensor.shape[dims:]))

    transform_input_spec = transform_output_spec

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        return tensordict.expand(self.batch_size) if self.reshape_fn is None else self.reshape_fn(tensordict)

    def step_row(self, row: Row) -> Row:
        return _moved(self.parent.step_row(_moved(row, self._outer, self._inner)), self._inner, self._outer)

    def reset_row(self, row: Row, mask: np.ndarray) -> Row:
        fresh = self.parent.reset_row(_moved(row, self._outer, self._inner), mask.reshape(self._inner))
        return _moved(fresh, self._inner, self._outer)


def _moved(row: Row, old: torch.Size, new: torch.Size) -> Row:
    return {key: value.reshape((*new, *value.shape[len(old) :])) for key, value in row.items()}
