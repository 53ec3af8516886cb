"""Statistics of the samples of all learners."""

import torch
from torch import Tensor

from canter.modules.moments import RunningMoments
from canter.processes import ranks


def pooled(samples: Tensor) -> tuple[float, Tensor, Tensor]:
    """The count, mean and variance over the first dimension, on every rank together."""
    wide = samples.detach().cpu().double()
    sums = ranks.summed(torch.stack([wide.new_full(wide.shape[1:], len(wide)), wide.sum(0)]))
    count = sums[0].flatten()[0].item()
    mean = sums[1] / max(count, 1)
    return count, mean, ranks.summed((wide - mean).square().sum(0)) / max(count, 1)


def learn_moments(moments: RunningMoments, samples: Tensor) -> None:
    if ranks.size() == 1:
        moments.update(samples)
    else:
        moments.merge(*pooled(samples.reshape(-1, *moments.mean.shape)))
