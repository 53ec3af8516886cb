"""The kernels' tanh, for compiled code. Inductor's own takes a third of a small network's forward pass on a CPU."""

import torch
from torch import Tensor

from canter.kernels.dense import TANH_DENOMINATOR, TANH_NUMERATOR


def takes_rational_tanh(x: Tensor) -> bool:
    # Not under autograd, which would keep twice the activations. A backward pass of our own would avoid that,
    # but once traced it gives wrong second derivatives.
    compiling = torch.compiler.is_dynamo_compiling() and not torch.compiler.is_exporting()
    return compiling and x.is_cpu and x.dtype is torch.float32 and not x.requires_grad


def tanh(x: Tensor) -> Tensor:
    if not takes_rational_tanh(x):
        return x.tanh()
    x = x.clamp(-8, 8)
    u = x * x
    p, q = [(((a * u + b) * u + c) * u + d) * u + 1 for a, b, c, d in (TANH_NUMERATOR, TANH_DENOMINATOR)]
    return (x * p / q).clamp(-1, 1)
