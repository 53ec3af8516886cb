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
        members = [learnt] if "normalizers" in learnt else [x for x in learnt.values() if isinstance(x, dict)]
        found = [state for member in members for state in member.get("normalizers", ()) if "epsilon" in state]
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
