"""Gathering whole episodes from batches that cut across them."""

import torch
from tensordict import TensorDictBase

from canter.data.columns import TRAJ_IDS


class Episodes:
    """`whole` holds those that have ended and have not been taken, oldest first."""

    def __init__(self) -> None:
        self.whole: list[TensorDictBase] = []
        self._pieces: dict[int, list[TensorDictBase]] = {}

    def add(self, batch: TensorDictBase) -> None:
        steps = batch.reshape(-1)
        numbers, lengths = steps[TRAJ_IDS].unique_consecutive(return_counts=True)
        for number, piece in zip(numbers.tolist(), steps.split(lengths.tolist()), strict=True):
            self._pieces.setdefault(number, []).append(piece.clone())  # A view would keep its whole batch alive.
            if piece["next", "done"][-1].any():
                self.whole.append(torch.cat(self._pieces.pop(number)))

    def take(self, count: int) -> TensorDictBase:
        """That many, end to end."""
        taken, self.whole = self.whole[:count], self.whole[count:]
        joined: TensorDictBase = torch.cat(taken)
        return joined.refine_names("time")

    def drop_unfinished(self) -> None:
        self._pieces.clear()
