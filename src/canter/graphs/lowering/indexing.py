"""Joining, rearranging, gathering and scattering. Every index is checked before it is used."""

from functools import partial, reduce

import torch

from canter.graphs.expressions import Expr, Operand, checked, load, positions, where
from canter.graphs.lowering.builder import RULES, Builder, Unsupported, axis, rule
from canter.graphs.views import View, broadcast, put


@rule("cat")
def _cat(builder: Builder, parts: list[Expr], dim: int = 0) -> None:
    dim, start = dim % len(builder.out.shape), 0
    for part in parts:
        if part.view.size:
            builder.store(builder.out.narrow(dim, start, part.shape[dim]), part)
            start += part.shape[dim]


@rule("stack")
def _stack(builder: Builder, parts: list[Expr], dim: int = 0) -> None:
    for index, part in enumerate(parts):
        builder.store(builder.out.select(dim % len(builder.out.shape), index), part)


@rule("flip")
def _flip(builder: Builder, x: Expr, dims: list[int]) -> Expr:
    view = x.view
    for dim in (axis(dim, x.ndim) for dim in dims):
        view = view.narrow(dim, view.shape[dim] - 1, view.shape[dim], -1)
    return load(view)


@rule("roll")
def _roll(builder: Builder, x: Expr, shifts: list[int], dims: list[int] | None = None) -> Expr:
    if not dims:
        raise Unsupported
    for shift, dim in zip(shifts, (axis(dim, x.ndim) for dim in dims), strict=True):
        rolled, size = builder.temporary(x.shape, x.dtype), x.shape[dim]
        shift %= size
        builder.store(rolled.narrow(dim, shift, size - shift), load(x.view.narrow(dim, 0, size - shift)))
        builder.store(rolled.narrow(dim, 0, shift), load(x.view.narrow(dim, size - shift, shift)))
        x = load(rolled)
    return x


@rule("repeat")
def _repeat(builder: Builder, x: Expr, counts: list[int]) -> Expr:
    view = x.view.unsqueeze(*range(len(counts) - x.ndim))
    tiled = builder.temporary([size for pair in zip(counts, view.shape, strict=True) for size in pair], x.dtype)
    builder.store(tiled, load(view.unsqueeze(*range(0, 2 * len(counts), 2))))
    return builder.as_output(load(tiled))


@rule("constant_pad_nd")
def _pad(builder: Builder, x: Expr, pads: list[int], value: float = 0) -> None:
    builder.store(inner := builder.out, value)
    source = x.view
    for dim, before, after in zip(range(x.ndim - 1, -1, -1), pads[::2], pads[1::2], strict=False):
        length = max(x.shape[dim] + min(before, 0) + min(after, 0), 0)  # A negative pad cuts.
        source, inner = source.narrow(dim, max(-before, 0), length), inner.narrow(dim, max(before, 0), length)
    builder.store(inner, load(source))


@rule("select_backward")
def _select_backward(builder: Builder, grad: Expr, shape: list[int], dim: int, index: int) -> None:
    builder.store(builder.out, 0)
    builder.store(builder.out.select(dim % len(shape), index % shape[dim]), grad)


@rule("slice_backward")
def _slice_backward(builder: Builder, grad: Expr, shape: list[int], dim: int, start: int, end: int, step: int) -> None:
    first = slice(start, end).indices(shape[dim])[0]
    builder.store(builder.out, 0)
    builder.store(builder.out.narrow(dim % len(shape), first, grad.shape[dim], step), grad)


def _triangle(upper: bool, builder: Builder, x: Expr, diagonal: int = 0) -> Expr:
    above = positions(x.shape, x.ndim - 1) - positions(x.shape, x.ndim - 2)
    return where(above >= diagonal if upper else above <= diagonal, x, 0)


RULES["triu"], RULES["tril"] = partial(_triangle, True), partial(_triangle, False)


def _offset(view: View, dim: int, index: Expr, wraps: bool = False) -> Expr:
    index, size = index.to(torch.int64), view.shape[dim]
    index = where(index < 0, index + size, index) if wraps else index
    return checked(index, (index >= 0) & (index < size)) * view.strides[dim]


def _along(view: View, dim: int, index: Expr) -> tuple[View, Expr]:
    """For an index that has an entry for each element, as `gather` takes: where they start, and how far they go."""
    return view.laid_out(index.shape, put(view.strides, dim, 0)), _offset(view, dim, index)


def _rows(view: View, dim: int, index: Expr) -> tuple[View, Expr]:
    """The same for a list of whole slices, as `index_select` takes."""
    listed = index.view if index.ndim else index.view.unsqueeze(0)
    spread = listed.unsqueeze(*[other for other in range(len(view.shape)) if other != dim])
    return view.narrow(dim, 0, 1), _offset(view, dim, load(spread))


def _advanced(view: View, indices: list[Expr | None]) -> tuple[View, Expr]:
    """The same for `x[indices]`. The indices' dimensions stand where theirs did, or first if those lay apart."""
    given = {dim: index for dim, index in enumerate(indices) if index is not None}
    if any(index.dtype in (torch.bool, torch.uint8) for index in given.values()):
        raise Unsupported
    shape = reduce(broadcast, [index.shape for index in given.values()])
    first = min(given) if max(given) - min(given) < len(given) else 0
    rest = view.permute([dim for dim in range(len(view.shape)) if dim not in given])
    after = range(len(shape), len(shape) + len(rest.shape) - first)
    offsets = [_offset(view, dim, load(x.view.expand(shape).unsqueeze(*after)), True) for dim, x in given.items()]
    return rest.unsqueeze(*range(first, first + len(shape))), reduce(Expr.__add__, offsets)


@rule("gather")
def _gather(builder: Builder, x: Expr, dim: int, index: Expr, sparse_grad: bool = False) -> Expr:
    return load(*_along(x.view, axis(dim, index.ndim and x.ndim), index))


@rule("index_select")
def _index_select(builder: Builder, x: Expr, dim: int, index: Expr) -> Expr:
    return load(*_rows(x.view, axis(dim, x.ndim), index))


@rule("index.Tensor")
def _index(builder: Builder, x: Expr, indices: list[Expr | None]) -> Expr:
    return load(*_advanced(x.view, indices))


@rule("embedding")
def _embedding(builder: Builder, weight: Expr, index: Expr, *options: object) -> Expr:
    return load(weight.view.select(0, 0), _offset(weight.view, 0, load(index.view.unsqueeze(index.ndim))))


@rule("embedding_dense_backward")
def _embedding_backward(builder: Builder, grad: Expr, index: Expr, count: int, padding: int, by_count: bool) -> None:
    if by_count:
        raise Unsupported
    out, index = builder.out, load(index.view.unsqueeze(index.ndim))
    builder.store(out, 0)
    builder.scatter(out.select(0, 0), _offset(out, 0, index), where(index.eq(padding), 0, grad), "add")


def _copied(builder: Builder, x: Expr) -> View:
    """The result, holding `x`. In place, it does already."""
    if builder.out != x.view:
        builder.store(builder.out, x)
    return builder.out


def _scatter(combine: str | None, builder: Builder, x: Expr, dim: int, index: Expr, source: Operand) -> None:
    dim = axis(dim, min(x.ndim, index.ndim, source.ndim if isinstance(source, Expr) else 1) and x.ndim)
    value = load(source.view.laid_out(index.shape, source.view.strides)) if isinstance(source, Expr) else x.like(source)
    builder.scatter(*_along(_copied(builder, x), dim, index), value, combine)


def _into_rows(
    combine: str | None, builder: Builder, x: Expr, dim: int, index: Expr, source: Expr, alpha: float = 1
) -> None:
    dim = axis(dim, source.ndim and x.ndim)
    builder.scatter(*_rows(_copied(builder, x), dim, index), source * alpha, combine)


RULES["scatter.src"] = RULES["scatter.value"] = partial(_scatter, None)
RULES["scatter_add"] = partial(_scatter, "add")
RULES["index_copy"], RULES["index_add"] = partial(_into_rows, None), partial(_into_rows, "add")


@rule("index_put", "index_put_impl")
def _index_put(
    builder: Builder, x: Expr, indices: list[Expr | None], value: Expr, accumulate: bool = False, *unsafe: bool
) -> Expr | None:
    mask = indices[0]
    if len(indices) == 1 and mask is not None and mask.dtype is torch.bool and not (value.ndim or accumulate):
        return where(load(mask.view.unsqueeze(*range(mask.ndim, x.ndim))), x.like(value), x)
    target, offset = _advanced(_copied(builder, x), indices)
    builder.scatter(target, offset, value, "add" if accumulate else None)
    return None


@rule("nll_loss_forward")
def _nll_loss(
    builder: Builder, x: Expr, target: Expr, weight: Expr | None, reduction: int, ignored: int
) -> list[Operand]:
    if weight is not None or x.ndim != 2:
        raise Unsupported
    counts = target.to(torch.int64).ne(ignored)
    losses = where(counts, -load(x.view.select(1, 0), _offset(x.view, 1, where(counts, target, 0))), 0)
    if not reduction:
        return [losses, 0]
    total, count = builder.sum(losses, [0]), builder.sum(counts.to(x.dtype), [0])
    return [builder.as_output(total / count if reduction == 1 else total), builder.as_output(count)]


@rule("nll_loss_backward")
def _nll_loss_backward(
    builder: Builder, grad: Expr, x: Expr, target: Expr, weight: Expr | None, reduction: int, ignored: int, count: Expr
) -> Expr:
    if weight is not None or x.ndim != 2:
        raise Unsupported
    chosen, grad = load(target.view.unsqueeze(1)).to(torch.int64), load(grad.view.unsqueeze(grad.ndim))
    return where(positions(x.shape, 1).eq(chosen) & chosen.ne(ignored), -(grad / count if reduction == 1 else grad), 0)
