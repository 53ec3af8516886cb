"""Batch renormalisation (Ioffe, 2017), and running a network's batch norms in either mode."""

import contextlib
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm


class BatchRenorm1d(nn.Module):
    """Batch norm over `num_features`, the last dimension, that in training corrects towards its running statistics.

    The batch's deviation is corrected by a factor of up to `max_r`, and its mean by up to `max_d` deviations. The first
    `warmup_steps` passes are plain batch norm, or with `smooth` move from that to the full correction. The running
    statistics move by the share `momentum` at each pass, and `eps` is added to the variance.
    """

    running_mean: Tensor
    running_var: Tensor
    num_batches_tracked: Tensor

    def __init__(
        self,
        num_features: int,
        *,
        momentum: float = 0.01,
        eps: float = 1e-5,
        max_r: float = 3.0,
        max_d: float = 5.0,
        warmup_steps: int = 10_000,
        smooth: bool = False,
    ) -> None:
        super().__init__()
        if not (0 <= momentum <= 1 and max_r >= 1 and max_d >= 0 and warmup_steps >= 0):
            raise ValueError("BatchRenorm1d needs momentum from 0 to 1, max_r >= 1, max_d >= 0 and warmup_steps >= 0.")
        self.num_features, self.momentum, self.eps = num_features, momentum, eps
        self.max_r, self.max_d, self.warmup_steps, self.smooth = max_r, max_d, warmup_steps, smooth
        self.weight, self.bias = nn.Parameter(torch.ones(num_features)), nn.Parameter(torch.zeros(num_features))
        self.register_buffer("running_mean", torch.zeros(num_features))
        self.register_buffer("running_var", torch.ones(num_features))
        self.register_buffer("num_batches_tracked", torch.tensor(0))

    def forward(self, x: Tensor) -> Tensor:
        """`x` is [*batch, features]."""
        if x.shape[-1:] != (self.num_features,):
            raise ValueError(f"BatchRenorm1d needs [*batch, {self.num_features}], not {list(x.shape)}.")
        if not self.training:
            scale = self.weight * (self.running_var + self.eps).rsqrt()
            return torch.addcmul(self.bias - self.running_mean * scale, x, scale)
        rows = x.reshape(-1, self.num_features)
        if rows.shape[0] < 2:
            raise ValueError("One sample has no statistics. To act with this network, call its eval() first.")
        out, mean, inverse = torch.native_batch_norm(rows, *self._corrected(rows), None, None, True, 0.0, self.eps)
        with torch.no_grad():
            self.running_mean.lerp_(mean, self.momentum)
            self.running_var.lerp_((inverse.pow(-2) - self.eps).clamp_min(0), self.momentum)
            self.num_batches_tracked.add_(1)
        return out.reshape(x.shape)

    def _corrected(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """The weight and bias with which plain batch norm renormalises."""
        if self.max_r == 1 and not self.max_d:
            return self.weight, self.bias
        with torch.no_grad():
            progress = ((self.num_batches_tracked + 0.5) / max(self.warmup_steps, 0.5)).clamp_max(1)
            share = progress if self.smooth else progress.floor()
            var, mean = torch.var_mean(rows, 0, correction=0)
            inverse = (self.running_var + self.eps).rsqrt()
            r = 1 + share * (((var + self.eps).sqrt() * inverse).clamp(1 / self.max_r, self.max_r) - 1)
            d = share * ((mean - self.running_mean) * inverse).clamp(-self.max_d, self.max_d)
        return self.weight * r, torch.addcmul(self.bias, self.weight, d)


def batch_norms_in(network: nn.Module) -> list[nn.Module]:
    return [module for module in network.modules() if isinstance(module, BatchRenorm1d | _BatchNorm)]


@contextlib.contextmanager
def in_mode(modules: Sequence[nn.Module], training: bool) -> Iterator[None]:
    """The modules' own modes, not their children's, and only for the block."""
    changed = [module for module in modules if module.training != training]
    try:
        for module in changed:
            module.training = training
        yield
    finally:
        for module in changed:
            module.training = not training
