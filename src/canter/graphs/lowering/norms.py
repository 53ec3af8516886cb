"""Layer and batch norm. RMS norm, and the LSTM and GRU cells, reach a tape as simpler operations."""

import math
from collections.abc import Sequence

from canter.graphs.elementary import sqrt
from canter.graphs.expressions import Expr, load
from canter.graphs.lowering.builder import Builder, Unsupported, rule
from canter.graphs.lowering.reductions import moments


def _affine(x: Expr, weight: Expr | None, bias: Expr | None = None) -> Expr:
    x = x if weight is None else x * weight
    return x if bias is None else x + bias


def _input_gradient(builder: Builder, grad: Expr, standard: Expr, scale: Expr, dims: Sequence[int]) -> Expr:
    """Through y = (x - mean) * scale, where the mean and the scale are those of x along `dims`."""
    share = 1 / math.prod(standard.shape[dim] for dim in dims)
    total, along = builder.sum(grad, dims), builder.sum(grad * standard, dims)
    return (grad - total * share - standard * (along * share)) * scale


@rule("native_layer_norm")
def _layer_norm(
    builder: Builder, x: Expr, shape: list[int], weight: Expr | None, bias: Expr | None, eps: float
) -> tuple[Expr, Expr, Expr]:
    variance, mean = moments(builder, x, range(x.ndim - len(shape), x.ndim))
    scale = builder.keep(1 / sqrt(variance + eps))
    return _affine((x - mean) * scale, weight, bias), mean, scale


@rule("native_layer_norm_backward")
def _layer_norm_backward(
    builder: Builder, grad: Expr, x: Expr, shape: list[int], mean: Expr, scale: Expr, weight: Expr | None, *_: object
) -> list[Expr]:
    batch, standard = range(x.ndim - len(shape)), (x - mean) * scale
    own = [load(builder.sum(value, batch).view.reshape(shape)) for value in (grad * standard, grad)]
    return [_input_gradient(builder, _affine(grad, weight), standard, scale, range(len(batch), x.ndim)), *own]


def _by_channel(x: Expr, value: Expr) -> Expr:
    return load(value.view.unsqueeze(0, *range(2, x.ndim)))


@rule("native_batch_norm")
def _batch_norm(
    builder: Builder,
    x: Expr,
    weight: Expr | None,
    bias: Expr | None,
    running_mean: Expr | None,
    running_variance: Expr | None,
    training: bool,
    momentum: float,
    eps: float,
) -> list[Expr]:
    dims, count = [0, *range(2, x.ndim)], math.prod(x.shape) // x.shape[1]
    weight, bias, *running = (
        None if value is None else _by_channel(x, value) for value in (weight, bias, running_mean, running_variance)
    )
    if not training:
        assert running[0] is not None
        assert running[1] is not None
        return [_affine((x - running[0]) * builder.keep(1 / sqrt(running[1] + eps)), weight, bias)]
    if count < 2:
        raise Unsupported
    variance, mean = moments(builder, x, dims)
    scale = builder.keep(1 / sqrt(variance + eps))
    for held, found in zip(running, (mean, variance * (count / (count - 1))), strict=True):
        if held is not None:
            builder.store(held.view, held * (1 - momentum) + found * momentum)
    return [_affine((x - mean) * scale, weight, bias), builder.as_output(mean, 1), builder.as_output(scale, 2)]


@rule("native_batch_norm_backward")
def _batch_norm_backward(
    builder: Builder,
    grad: Expr,
    x: Expr,
    weight: Expr | None,
    running_mean: Expr,
    running_variance: Expr,
    mean: Expr,
    scale: Expr,
    training: bool,
    eps: float,
    wanted: list[bool],
) -> list[Expr]:
    if not training:
        mean, scale = running_mean, builder.keep(1 / sqrt(running_variance + eps))
    dims, scale = [0, *range(2, x.ndim)], _by_channel(x, scale)
    standard, gain = (x - _by_channel(x, mean)) * scale, scale if weight is None else scale * _by_channel(x, weight)
    own = [load(builder.sum(value, dims).view.reshape(x.shape[1:2])) for value in (grad * standard, grad)]
    return [_input_gradient(builder, grad, standard, gain, dims) if training else grad * gain, *own]
