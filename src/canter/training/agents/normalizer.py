"""What Gymnasium's NormalizeObservation had learnt, so that an agent can do without the wrapper."""

from dataclasses import dataclass

import torch
from torch import Tensor

from canter.data.files import State


@dataclass(frozen=True)
class Normalizer:
    """`obstacle` names a wrapper above it whose work cannot be repeated, if there is one."""

    mean: Tensor
    deviation: Tensor
    low: float
    high: float
    obstacle: str

    @classmethod
    def of(cls, learnt: State) -> "Normalizer | None":
        """From the training envs' state dict. Each env kept its own statistics, and these are of them all."""
        found = [state for state in _normalizers_in(learnt) if "epsilon" in state and "is_blank" not in state]
        if not found:
            return None
        means, variances, counts = (torch.stack([x[name].double() for x in found]) for name in ("mean", "var", "count"))
        shares = (counts / counts.sum()).view(-1, *[1] * (means.ndim - 1))
        mean = (shares * means).sum(0)
        variance, first = (shares * (variances + (means - mean) ** 2)).sum(0), found[0]
        obstacle = next((state["obstacle"] for state in found if state["obstacle"]), "")
        return cls(mean, (variance + first["epsilon"]).sqrt(), first["low"], first["high"], obstacle)

    def __call__(self, raw: Tensor) -> Tensor:
        return ((raw.double() - self.mean) / self.deviation).clamp(self.low, self.high).float()


def normalizes_observations(learnt: State) -> bool:
    """Whether the envs whose state dict this is have the wrapper."""
    return any("epsilon" in state for state in _normalizers_in(learnt))


def _normalizers_in(state: State) -> list[State]:
    """Beneath any batches and transforms."""
    if "normalizers" in state:
        return list(state["normalizers"])
    return [found for inner in state.values() if isinstance(inner, dict) for found in _normalizers_in(inner)]
