"""How much better each reply is than the others to its prompt."""

import torch
from torch import Tensor

SCALES = ("group", "batch", "none", "each")
_LEAST_SPREAD = 1e-6


def group_advantages(returns: Tensor, groups: Tensor, scale: str = "group") -> Tensor:
    """(R - the group's mean) / std, where the std is the "group"'s, the "batch"'s or "none". Inputs are [episodes].

    A group whose returns are all equal gets 0. So does a return of NaN, which counts in no mean or std.
    """
    scored = ~returns.isnan()
    if not scored.any():
        return torch.zeros_like(returns)
    known = returns[scored]
    _, index, counts = groups[scored].unique(return_inverse=True, return_counts=True)

    def over_group(values: Tensor, how: str) -> Tensor:
        return values.new_zeros(len(counts)).scatter_reduce(0, index, values, how, include_self=False)[index]

    # Measured from one of the group's own, equal returns are exactly 0, which their mean would not leave them.
    shifted = known - over_group(known, "amin")
    centred = shifted - over_group(shifted, "mean")
    if scale == "group":
        variance = over_group(centred.square(), "sum") / (counts[index] - 1).clamp_min(1)
        centred = centred / variance.sqrt().clamp_min(_LEAST_SPREAD)
    elif scale == "batch":
        centred = centred / _spread(known)
    return torch.zeros_like(returns).masked_scatter(scored, centred)


def weighted_total(rewards: Tensor, weights: Tensor) -> Tensor:
    """Of [replies, rewards], where NaN does not apply. It is NaN for a reply to which none does."""
    return (rewards * weights).nansum(1).masked_fill(rewards.isnan().all(1), torch.nan)


def combined_advantages(rewards: Tensor, weights: Tensor, groups: Tensor, scale: str) -> Tensor:
    """With "each", every reward is standardised within its group, and their sum over the batch."""
    if scale != "each":
        return group_advantages(weighted_total(rewards, weights), groups, scale)
    total = torch.stack([group_advantages(column, groups) for column in rewards.T], 1) @ weights
    return total / _spread(total[~rewards.isnan().all(1)])


def _spread(values: Tensor) -> Tensor | float:
    return values.std().clamp_min(_LEAST_SPREAD) if len(values) > 1 else 1.0
