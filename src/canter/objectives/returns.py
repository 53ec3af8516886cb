"""What a critic says of the return: its mean, its quantiles, or the chances of some fixed values.

Outputs are [critics, *batch, width]. A `Backup` takes values of the next state, [*batch, n], to targets for this one.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

Backup = Callable[[Tensor], Tensor]


def quantile_huber(quantiles: Tensor, targets: Tensor) -> Tensor:
    """The mean over i and j of |t_i - 1(u < 0)| Huber(u), where u = y_j - z_i and t_i = (i + 1/2) / N.

    The `quantiles` z are [*batch, N], and the `targets` y [*batch, M], which broadcast. Returns [*batch].
    """
    count = quantiles.shape[-1]
    levels = (torch.arange(count, dtype=quantiles.dtype, device=quantiles.device) + 0.5) / count
    errors = targets[..., None, :] - quantiles.detach()[..., None]
    clipped = errors.clamp(-1, 1)
    slopes = torch.where(errors < 0, 1 - levels[:, None], levels[:, None]) * clipped
    # With the slope written out, the backward pass has no need of all the pairs.
    losses, slope = (slopes * (errors - clipped / 2)).mean(-1), slopes.mean(-1)
    return (losses - slope * (quantiles - quantiles.detach())).mean(-1)


def project(chances: Tensor, values: Tensor, limit: float) -> Tensor:
    """Share each value's chance between its two nearest of N atoms, from -`limit` to `limit`. All are [*batch, N]."""
    last = chances.shape[-1] - 1
    places = (values.nan_to_num().clamp(-limit, limit) + limit) * (last / (2 * limit))
    below = places.floor().clamp_max(last - 1)
    upper, index = chances * (places - below), below.long()
    return torch.zeros_like(chances).scatter_add_(-1, index, chances - upper).scatter_add_(-1, index + 1, upper)


class Returns(Protocol):
    def means(self, outputs: Tensor) -> Tensor:
        """Each critic's expected return, [critics, *batch]."""

    def worth(self, outputs: Tensor) -> Tensor:
        """What the actor maximises, [*batch]."""

    def target(self, next_outputs: Tensor, backup: Backup) -> Tensor:
        """What all the critics learn, [*batch, n]."""

    def target_mean(self, target: Tensor) -> Tensor:
        """[*batch]."""

    def losses(self, outputs: Tensor, target: Tensor) -> Tensor:
        """[critics, *batch]."""


@dataclass(frozen=True)
class Quantiles:
    """The critics' quantiles are pooled, and the highest `dropped` for each critic left out of the target (TQC)."""

    dropped: int = 2

    def means(self, outputs: Tensor) -> Tensor:
        """Each critic's expected return, from their `outputs`."""
        return outputs.mean(-1)

    def worth(self, outputs: Tensor) -> Tensor:
        """What the actor maximises, from the critics' `outputs`."""
        return outputs.mean(-1).mean(0)

    def target(self, next_outputs: Tensor, backup: Backup) -> Tensor:
        """What all critics learn, from their `next_outputs`, whose values `backup` takes one step back."""
        if not 0 <= self.dropped < (count := next_outputs.shape[-1]):
            raise ValueError(f"{self.dropped} of each critic's {count} quantiles cannot be dropped.")
        pooled = next_outputs.movedim(0, -2).flatten(-2).sort(-1).values
        return backup(pooled[..., : len(next_outputs) * (count - self.dropped)])

    def target_mean(self, target: Tensor) -> Tensor:
        """The expected return of a `target`."""
        return target.mean(-1)

    def losses(self, outputs: Tensor, target: Tensor) -> Tensor:
        """Each critic's, from its `outputs` to the `target`."""
        return quantile_huber(outputs, target)


@dataclass(frozen=True)
class Atoms:
    """Logits of evenly spaced values from -`limit` to `limit`. The target is that of the critic with the least mean."""

    limit: float = 5.0

    def _atoms(self, like: Tensor) -> Tensor:
        count = like.shape[-1]
        return torch.arange(count, dtype=like.dtype, device=like.device) * (2 * self.limit / (count - 1)) - self.limit

    def means(self, outputs: Tensor) -> Tensor:
        """Each critic's expected return, from their `outputs`."""
        return self.target_mean(outputs.softmax(-1))

    def worth(self, outputs: Tensor) -> Tensor:
        """What the actor maximises, from the critics' `outputs`."""
        return self.means(outputs).min(0).values

    def target(self, next_outputs: Tensor, backup: Backup) -> Tensor:
        """What all critics learn, from their `next_outputs`, whose values `backup` takes one step back."""
        chances = next_outputs.nan_to_num().softmax(-1)  # The observation after a terminated step may be NaN.
        least = self.target_mean(chances).argmin(0, keepdim=True)
        chances = chances.gather(0, least[..., None].expand(1, *chances.shape[1:]))[0]
        return project(chances, backup(self._atoms(chances).expand_as(chances)), self.limit)

    def target_mean(self, target: Tensor) -> Tensor:
        """The expected return of a `target`."""
        return (target * self._atoms(target)).sum(-1)

    def losses(self, outputs: Tensor, target: Tensor) -> Tensor:
        """Each critic's, from its `outputs` to the `target`."""
        return -(target * outputs.log_softmax(-1)).sum(-1)
