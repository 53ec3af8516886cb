"""Running mean and variance."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

_WITHOUT_FLOAT64 = {"mps"}


def widest_float(device: torch.device) -> torch.dtype:
    return torch.float32 if device.type in _WITHOUT_FLOAT64 else torch.float64


class RunningMoments(nn.Module):
    """The mean and variance of all samples of a given shape seen so far, as float64 buffers.

    On a device that has no float64 they are float32.
    """

    count: Tensor
    mean: Tensor
    var: Tensor

    def __init__(self, shape: Sequence[int] = ()) -> None:
        super().__init__()
        self.register_buffer("count", torch.zeros((), dtype=torch.float64))
        self.register_buffer("mean", torch.zeros(tuple(shape), dtype=torch.float64))
        self.register_buffer("var", torch.ones(tuple(shape), dtype=torch.float64))

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "RunningMoments":
        device = fn(torch.zeros((), dtype=torch.uint8, device=self.count.device)).device
        if widest_float(device) is widest_float(self.count.device):
            return super()._apply(fn, recurse)
        for name, buffer in self.named_buffers():
            setattr(self, name, buffer.float().to(device).to(widest_float(device)))
        return self

    @torch.no_grad()
    def update(self, samples: Tensor, decay: float = 1.0, counted: Tensor | None = None) -> None:
        """Merge in samples with any leading dimensions, after scaling the weight of the earlier ones by `decay`.

        `counted`, a mask of those dimensions, leaves the other samples out.
        """
        samples = samples.reshape(-1, *self.mean.shape).to(self.mean.device).to(self.mean.dtype)
        if not len(samples):
            return
        if counted is None:
            var, mean = torch.var_mean(samples, 0, correction=0)
            share = len(samples) / self.count.mul_(decay).add_(len(samples))
        else:
            counted = counted.reshape(-1, *[1] * self.mean.ndim)
            count = counted.sum()
            mean = torch.where(counted, samples, 0).sum(0) / count.clamp_min(1)
            var = torch.where(counted, samples - mean, 0).square().sum(0) / count.clamp_min(1)
            share = count / self.count.mul_(torch.where(count > 0, decay, 1.0)).add_(count).clamp_min(1)
        self._move(mean, var, share)

    @torch.no_grad()
    def merge(self, count: float, mean: Tensor, var: Tensor) -> None:
        """Take in the moments of `count` other samples."""
        if count:
            self._move(mean.to(self.mean), var.to(self.var), count / self.count.add_(count))

    def _move(self, mean: Tensor, var: Tensor, share: Tensor) -> None:
        shift = mean - self.mean
        self.var.lerp_(var, share).add_(shift.square() * (share * (1 - share)))
        self.mean.addcmul_(shift, share)
