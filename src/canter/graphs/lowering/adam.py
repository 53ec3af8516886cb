"""torch's fused Adam, which `FlatAdam` and `torch.optim.Adam(fused=True)` call: one loop for each parameter."""

import math
from functools import partial

import torch

from canter.graphs.elementary import expm1, sqrt
from canter.graphs.expressions import Expr, where
from canter.graphs.lowering.builder import RULES, Builder, Unsupported


def _unbiased(beta: float, step: Expr) -> Expr:
    """1 - beta^step, without the rounding of subtracting two numbers near 1."""
    return -expm1(step * math.log(beta)) if beta else step.like(1)


def _flushed(moment: Expr) -> Expr:
    """The moments of a dead unit decay into subnormal numbers, which some processors crawl on."""
    return where(abs(moment) < 100 * torch.finfo(moment.dtype).tiny, 0, moment)


def _adam(
    decoupled: bool,
    builder: Builder,
    params: list[Expr],
    grads: list[Expr],
    means: list[Expr],
    squares: list[Expr],
    largest: list[Expr],
    steps: list[Expr],
    *,
    lr: Expr | float,
    beta1: float,
    beta2: float,
    weight_decay: float,
    eps: float,
    amsgrad: bool,
    maximize: bool,
    **scaling: Expr | None,
) -> None:
    if amsgrad or any(value is not None for value in scaling.values()):
        raise Unsupported
    for param, grad, mean, square, count in zip(params, grads, means, squares, steps, strict=True):
        if not param.view.strides == grad.view.strides == mean.view.strides and not grad.view.is_contiguous:
            raise Unsupported
        step, rate = param.like(count), param.like(lr)
        size, unbias = builder.keep(rate / _unbiased(beta1, step)), builder.keep(1 / sqrt(_unbiased(beta2, step)))
        grad = -grad if maximize else grad
        grad = grad + param * weight_decay if weight_decay and not decoupled else grad
        builder.store(mean.view, _flushed(mean + (grad - mean) * (1 - beta1)))
        builder.store(square.view, _flushed(square * beta2 + grad * grad * (1 - beta2)))
        shrunk = param * (1 - rate * weight_decay) if weight_decay and decoupled else param
        builder.store(param.view, shrunk - size * mean / (sqrt(square) * unbias + eps))


RULES["fused_adam"], RULES["fused_adamw"] = partial(_adam, False), partial(_adam, True)
