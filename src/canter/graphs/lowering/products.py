"""Matrix products: which of three forms each takes, or BLAS."""

import math

from canter.graphs.expressions import FLOATS, Expr, load
from canter.graphs.lowering.builder import Builder, Unsupported, rule
from canter.graphs.nodes import Loop, Product, Routine, Statement
from canter.graphs.views import View


def _transposed(view: View) -> View:
    return view.permute((0, 2, 1))


def _runs_along_rows(view: View) -> bool:
    return view.strides[2] == 1 or view.shape[2] == 1


def _with_rows(builder: Builder, view: View) -> View:
    """The same matrices with each row contiguous, which is what the tiles load."""
    if _runs_along_rows(view):
        return view
    if view not in builder.transposes.get(view.buffer, ()):
        batch, rows, columns = view.shape
        lanes = builder.lanes * 4 // view.dtype.itemsize
        # Rows start on a vector, and not a multiple of 512 bytes apart, which would crowd a few of the cache's sets.
        pitch = math.ceil(columns / lanes) * lanes
        copy = builder.temporary((batch, rows, pitch + lanes * (pitch % 128 == 0)), view.dtype).narrow(2, 0, columns)
        if view.strides[1] == 1:
            builder.add(Routine("transpose", [view], [copy]))
        else:
            builder.store(copy, load(view))
        builder.transposes.setdefault(view.buffer, {})[view] = copy
    return builder.transposes[view.buffer][view]


def _tiled(builder: Builder, left: View, right: View, result: View) -> None:
    # As the loops that may follow a product see them.
    tile, result = (view.broadcasting() for view in (builder.temporary(result.shape, result.dtype), result))
    loaded = load(tile)
    after = Loop(result.shape, (False,) * 3, [Statement(result, loaded, {loaded: tile}, 0)])
    builder.add(Product(left, _with_rows(builder, right), tile, after))


@rule("mm.", "bmm.", "mm.out", "bmm.out")
def _product(builder: Builder, a: Expr, b: Expr) -> Expr:
    """Of matrices, or of batches of them."""
    left, right = (x.view if x.ndim == 3 else x.view.unsqueeze(0) for x in (a, b))
    (batch, m, k), n = left.shape, right.shape[2]
    lanes = builder.lanes * 4 // a.dtype.itemsize

    def tiles(rows: int, columns: int, loaded: View) -> float:
        return rows * math.ceil(columns / lanes) * (k + 2) + (0 if _runs_along_rows(loaded) else k * columns / 3)

    # In cycles, roughly.
    straight, flipped = tiles(m, n, right), tiles(n, m, _transposed(left)) + (n > 1) * m * n * 1.5
    dots = m * n * (1.5 * math.ceil(k / lanes) + 8) if left.strides[2] == right.strides[1] == 1 else math.inf
    if k == 1:
        return load(_unbatched(a, left.narrow(2, 0, 1))) * load(_unbatched(a, right.narrow(1, 0, 1)))
    if dots < min(straight, flipped) or a.dtype not in FLOATS:
        terms = load(left.unsqueeze(2)) * load(_transposed(right).unsqueeze(1))
        return load(_unbatched(a, builder.sum(terms, [3]).view.select(3, 0)))
    if builder.prefers_blas(batch * m * n * k):
        raise Unsupported
    result = builder.temporary((batch, m, n), a.dtype)
    if straight <= flipped:
        _tiled(builder, left, right, result)
    else:
        _tiled(builder, _transposed(right), _transposed(left), _transposed(result))
    return load(_unbatched(a, result))


def _unbatched(model: Expr, view: View) -> View:
    return view if model.ndim == 3 else view.select(0, 0)


@rule("addmm.", "baddbmm.", "addmm.out", "baddbmm.out")
def _addmm(builder: Builder, bias: Expr, a: Expr, b: Expr, beta: float = 1, alpha: float = 1) -> Expr:
    product = _product(builder, a, b) * alpha
    return product + bias * beta if beta else product


@rule("mv", "dot")
def _mv(builder: Builder, a: Expr, b: Expr) -> Expr:
    return builder.as_output(builder.sum(a * b, [a.ndim - 1]))
