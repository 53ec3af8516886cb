"""Running mean and variance."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn


class RunningMoments(nn.Module):
    """The mean and variance of all samples of a given shape seen so far, as float64 buffers."""

    count: Tensor
    mean: Tensor
    var: Tensor

    def __init__(self, shape: Sequence[int] = ()) -> None:
        super().__init__()
        self.register_buffer("count", torch.zeros((), dtype=torch.float64))
        self.register_buffer("mean", torch.zeros(tuple(shape), dtype=torch.float64))
        self.register_buffer("var", torch.ones(tuple(shape), dtype=torch.float64))

    @torch.no_grad()
    def update(self, samples: Tensor, decay: float = 1.0) -> None:
        """Merge in samples with any leading dimensions, after scaling the weight of the earlier ones by `decay`."""
        samples = samples.reshape(-1, *self.mean.shape).to(self.mean)
        if not len(samples):
            return
        var, mean = torch.var_mean(samples, 0, correction=0)
        share = len(samples) / self.count.mul_(decay).add_(len(samples))
        shift = mean - self.mean
        self.var.lerp_(var, share).add_(shift.square() * (share * (1 - share)))
        self.mean.addcmul_(shift, share)
