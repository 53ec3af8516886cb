"""Envs that work on rows of tensors."""

import numpy as np
import torch

from canter.data.columns import Row, in_form_of
from canter.data.keys import Leaves
from canter.envs.base import ArrayEnv


class TensorEnv(ArrayEnv):
    """Subclasses write `_reset_tensors` and `_step_tensors`, as an `ArrayEnv`'s do their forms for arrays."""

    def _reset_tensors(self, row: Leaves, mask: torch.Tensor) -> Leaves:
        raise NotImplementedError

    def _step_tensors(self, row: Leaves) -> Leaves:
        raise NotImplementedError

    @property
    def takes_tensors(self) -> bool:
        return True

    @property
    def on_tensors(self) -> bool:
        return True

    def to(self, device: torch.device | str | int) -> "TensorEnv":
        if torch.empty(0, device=device).device != torch.empty(0, device=self.device).device:
            raise ValueError(f"This {type(self).__name__} simulates on {self.device}. Make one with device={device!r}.")
        return self

    def _tensors(self, row: Row) -> Leaves:
        like = torch.empty(0, device=self.device)
        return {key: in_form_of(like, value) for key, value in row.items()}

    # A batch of envs, and a worker, hold arrays.

    def _reset_arrays(self, row: Row, mask: np.ndarray) -> Row:
        if isinstance(mask, torch.Tensor):
            return self._reset_tensors(row, mask)
        fresh = self._reset_tensors(self._tensors(row), torch.as_tensor(mask, device=self.device))
        return {key: in_form_of(mask, value) for key, value in fresh.items()}

    def _step_arrays(self, row: Row) -> Row:
        if isinstance(like := row["done"], torch.Tensor):
            return self._step_tensors(row)
        return {key: in_form_of(like, value) for key, value in self._step_tensors(self._tensors(row)).items()}
