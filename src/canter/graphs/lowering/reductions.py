"""Sums, extremes, moments, softmax, running totals and sorting."""

import math
from collections.abc import Sequence
from functools import partial

import torch

from canter.graphs.elementary import exp, log, sqrt
from canter.graphs.expressions import FLOATS, Expr, is_nan, load, positions, where
from canter.graphs.lowering.builder import RULES, Builder, Unsupported, axis, rule
from canter.graphs.views import put

Dims = int | Sequence[int] | None
_LONGEST_SORT = 256  # Counting ranks takes n^2 steps. Beyond this, torch's sort is the quicker.


def _dims(x: Expr, dims: Dims) -> list[int]:
    chosen = [dims] if isinstance(dims, int) else dims or range(x.ndim)
    return [dim % x.ndim for dim in chosen] if x.ndim else []


def _fold(combine: str, builder: Builder, x: Expr, dims: Dims = None, keepdim: bool = False, **_: object) -> Expr:
    value = x.to(builder.out.dtype)
    value = value.to(torch.int64) if value.dtype is torch.bool and combine in ("add", "mul") else value
    return builder.as_output(builder.reduce(combine, value, _dims(x, dims)))


def _truth(combine: str, builder: Builder, x: Expr, dims: Dims = None, keepdim: bool = False) -> Expr:
    return builder.as_output(builder.reduce(combine, x.to(torch.bool), [] if dims == [] else _dims(x, dims)))


for _names, _combine in {"sum": "add", "prod": "mul", "amax max.": "max", "amin min.": "min"}.items():
    RULES.update(dict.fromkeys(_names.split(), partial(_fold, _combine)))
for _names, _combine in {"any is_any_true": "max", "all is_all_true": "min"}.items():
    RULES.update(dict.fromkeys(_names.split(), partial(_truth, _combine)))


@rule("mean")
def _mean(builder: Builder, x: Expr, dims: Dims = None, keepdim: bool = False, **_: object) -> Expr:
    return builder.as_output(builder.mean(x.to(builder.out.dtype), _dims(x, dims)))


def extreme(builder: Builder, combine: str, x: Expr, dim: int) -> tuple[Expr, Expr]:
    """The greatest or least along `dim`, and where it first stands. A NaN beats any number."""
    best = builder.reduce(combine, x, [dim])
    places = where(x.eq(best) | is_nan(x), positions(x.shape, dim).to(torch.int32), x.shape[dim])
    return best, builder.reduce("min", places, [dim])


def _with_index(combine: str, builder: Builder, x: Expr, dim: int, keepdim: bool = False) -> list[Expr]:
    return [builder.as_output(found) for found in extreme(builder, combine, x, axis(dim, x.ndim))]


def _index_of(combine: str, builder: Builder, x: Expr, dim: int | None = None, keepdim: bool = False) -> Expr:
    if dim is None:
        x, dim = load(builder.contiguous(x).reshape([math.prod(x.shape)])), 0
    return _with_index(combine, builder, x, dim)[1]


for _combine in ("max", "min"):
    RULES[f"{_combine}.dim"], RULES[f"arg{_combine}"] = partial(_with_index, _combine), partial(_index_of, _combine)


def moments(builder: Builder, x: Expr, dims: Sequence[int], correction: float = 0) -> tuple[Expr, Expr]:
    """The variance and the mean, in two passes so that a large mean costs no precision."""
    mean, count = builder.mean(x, dims), math.prod(x.shape[dim] for dim in dims)
    return builder.sum((x - mean) * (x - mean), dims) / max(count - correction, 0), mean


def _spread(
    root: bool, builder: Builder, x: Expr, dims: Dims = None, *, correction: float | None = None, keepdim: bool = False
) -> list[Expr]:
    x = x.to(torch.float64)  # As in torch, where the deviation of large numbers does not overflow.
    variance, mean = moments(builder, x, _dims(x, dims), 1 if correction is None else correction)
    return [builder.as_output(sqrt(variance) if root else variance), builder.as_output(mean)]


for _name in ("var", "std", "var_mean", "std_mean"):
    RULES[f"{_name}.correction"] = partial(_spread, _name.startswith("std"))


@rule("linalg_vector_norm")
def _norm(builder: Builder, x: Expr, order: float = 2, dims: Dims = None, keepdim: bool = False, **_: object) -> Expr:
    x, dims = x.to(builder.out.dtype), _dims(x, dims)
    if order == 2:
        return builder.as_output(sqrt(builder.sum(x * x, dims)))
    if order not in (1, math.inf):
        raise Unsupported
    return builder.as_output(builder.reduce("add" if order == 1 else "max", abs(x), dims))


@rule("foreach_norm")
def _norms(builder: Builder, tensors: list[Expr], order: float = 2, *dtype: object, **_: object) -> list[Expr]:
    return [_norm(builder, x, order) for x in tensors]


@rule("logsumexp")
def _logsumexp(builder: Builder, x: Expr, dims: Dims, keepdim: bool = False) -> Expr:
    x, dims = x.to(builder.out.dtype), _dims(x, dims)
    largest = builder.reduce("max", x, dims)
    shift = builder.keep(where(abs(largest).eq(math.inf), 0, largest))
    return builder.as_output(log(builder.sum(exp(x - shift), dims)) + shift)


@rule("softmax")
def _softmax(builder: Builder, x: Expr, dim: int, *options: object) -> Expr:
    dims = _dims(x, dim)
    powers = builder.keep(exp(x - builder.reduce("max", x, dims)))
    return powers * builder.keep(1 / builder.sum(powers, dims))


@rule("log_softmax")
def _log_softmax(builder: Builder, x: Expr, dim: int, half_to_float: bool) -> Expr:
    dims = _dims(x, dim)
    shifted = x - builder.reduce("max", x, dims)
    return shifted - builder.keep(log(builder.sum(exp(shifted), dims)))


@rule("softmax_backward_data")
def _softmax_backward(builder: Builder, grad: Expr, y: Expr, dim: int, dtype: torch.dtype) -> Expr:
    return y * (grad - builder.sum(grad * y, _dims(y, dim)))


@rule("log_softmax_backward_data")
def _log_softmax_backward(builder: Builder, grad: Expr, y: Expr, dim: int, dtype: torch.dtype) -> Expr:
    return grad - exp(y) * builder.sum(grad, _dims(y, dim))


def _running(combine: str, builder: Builder, x: Expr, dim: int, **_: object) -> Expr:
    dtype = builder.out.dtype  # torch keeps a running total of floats in float64.
    return builder.scan(combine, x.to(dtype).to(torch.float64 if dtype in FLOATS else torch.int64), axis(dim, x.ndim))


RULES["cumsum"], RULES["cumprod"] = partial(_running, "add"), partial(_running, "mul")


@rule("sort")
def _sort(builder: Builder, x: Expr, *args: int, dim: int = -1, descending: int = False, **_: object) -> None:
    """Each element's place is the number that come before it. The sort is stable, and NaN is the greatest."""
    dim, descending = (*args, *(dim, descending)[len(args) :])
    dim = axis(dim, x.ndim)
    if x.shape[dim] > _LONGEST_SORT:
        raise Unsupported
    own, other = load(x.view.unsqueeze(dim + 1)), load(x.view.unsqueeze(dim))
    low, high = (own, other) if descending else (other, own)
    tied = own.eq(other) | (is_nan(own) & is_nan(other))
    earlier = positions(other.shape, dim + 1) < positions(own.shape, dim)
    before = (low < high) | (is_nan(high) & ~is_nan(low)) | (tied & earlier)
    place = load(builder.sum(before.to(torch.int32), [dim + 1]).view.select(dim + 1, 0)).to(torch.int64)
    for target, value in zip(builder.outputs, (x, positions(x.shape, dim)), strict=True):
        builder.scatter(target.laid_out(target.shape, put(target.strides, dim, 0)), place * target.strides[dim], value)
