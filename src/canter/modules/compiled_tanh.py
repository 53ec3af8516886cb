"""A rational tanh, for compiled code. Inductor's own takes a third of a small network's forward pass on a CPU."""

import torch
from torch import Tensor, nn

from canter.graphs.elementary import TANH_DENOMINATOR, TANH_NUMERATOR
from canter.graphs.tracing import has_hooks


def apply_layer(layer: nn.Module, x: Tensor) -> Tensor:
    """`layer(x)`, by the rational function where that is a plain `nn.Tanh` being compiled for a CPU."""
    if type(layer) is not nn.Tanh or not torch.compiler.is_dynamo_compiling() or torch.compiler.is_exporting():
        return layer(x)
    # Not under autograd, which would keep twice the activations. A backward pass of our own would avoid that,
    # but once traced it gives wrong second derivatives.
    if x.requires_grad or not x.is_cpu or x.dtype is not torch.float32 or has_hooks(layer):
        return layer(x)
    x = x.clamp(-8, 8)
    u = x * x
    p, q = [(((a * u + b) * u + c) * u + d) * u + e for a, b, c, d, e in (TANH_NUMERATOR, TANH_DENOMINATOR)]
    return (x * p / q).clamp(-1, 1)
