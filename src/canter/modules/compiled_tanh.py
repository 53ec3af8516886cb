"""A rational tanh, for compiled code. Inductor's own takes a third of a small network's forward pass on a CPU."""

import torch
from torch import Tensor

# A minimax fit of tanh(x) / x on [-8, 8], within 4e-7, in falling powers of x squared. Both end in 1.
_NUMERATOR = (1.529246657e-8, 2.193912769e-5, 3.574313511e-3, 0.1344679547)
_DENOMINATOR = (8.547696492e-7, 3.415718929e-4, 2.61748045e-2, 0.4678012478)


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
    p, q = [(((a * u + b) * u + c) * u + d) * u + 1 for a, b, c, d in (_NUMERATOR, _DENOMINATOR)]
    return (x * p / q).clamp(-1, 1)
