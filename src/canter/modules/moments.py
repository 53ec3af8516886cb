"""Running mean and variance."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn


class RunningMoments(nn.Module):
    """The mean and variance of all samples of a given shape seen so far, as float64 buffers.

    With `decay` below 1, each update first scales down the weight of the earlier ones.
    """

    count: Tensor
    mean: Tensor
    var: Tensor

    def __init__(self, shape: Sequence[int] = (), decay: float = 1.0) -> None:
        super().__init__()
        self.decay = decay
        self.register_buffer("count", torch.zeros((), dtype=torch.float64))
        self.register_buffer("mean", torch.zeros(tuple(shape), dtype=torch.float64))
        self.register_buffer("var", torch.ones(tuple(shape), dtype=torch.float64))

    @torch.no_grad()
    def update(self, samples: Tensor) -> None:
        """Merge in samples with any leading dimensions."""
        samples = samples.reshape(-1, *self.mean.shape).to(self.mean)
        if not len(samples):
            return
        var, mean = torch.var_mean(samples, 0, correction=0)
        share = len(samples) / self.count.mul_(self.decay).add_(len(samples))
        shift = mean - self.mean
        self.var.lerp_(var, share).add_(shift.square() * (share * (1 - share)))
        self.mean.addcmul_(shift, share)
