"""Envs that work on rows of tensors."""

import numpy as np
import torch

from canter.data.columns import Row, in_form_of
from canter.data.keys import Leaves
from canter.envs.base import ArrayEnv


class TensorEnv(ArrayEnv):
    """An `ArrayEnv` whose `_reset_arrays` and `_step_arrays` take and return tensors on its device."""

    @property
    def takes_tensors(self) -> bool:
        return True

    @property
    def on_tensors(self) -> bool:
        return True

    def _tensors(self, row: Row) -> Leaves:
        like = torch.empty(0, device=self.device)
        return {key: in_form_of(like, value) for key, value in row.items()}

    # A batch of envs, and a worker, hold arrays.

    def reset_row(self, row: Row, mask: np.ndarray) -> Row:
        if isinstance(mask, torch.Tensor):
            return super().reset_row(row, mask)
        fresh = super().reset_row(self._tensors(row), torch.as_tensor(mask, device=self.device))
        return {key: in_form_of(mask, value) for key, value in fresh.items()}

    def step_row(self, row: Row) -> Row:
        if isinstance(like := row["done"], torch.Tensor):
            return super().step_row(row)
        return {key: in_form_of(like, value) for key, value in super().step_row(self._tensors(row)).items()}
