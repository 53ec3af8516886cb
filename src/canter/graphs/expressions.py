"""Arithmetic on one element of each of several tensors, as a tree. Shapes broadcast as they do in torch."""

import math
from collections.abc import Callable, Mapping
from functools import reduce

import torch

from canter.graphs.views import COUNTING, Shape, View, broadcast, put

FLOATS = (torch.float32, torch.float64)
DTYPES = frozenset((*FLOATS, torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.bool))
Number = bool | int | float


def _operator(operation: str, dtype: torch.dtype | None = None) -> Callable[["Expr", "Operand"], "Expr"]:
    return lambda a, b: Expr(operation, dtype or a.dtype, a, a.like(b))


class Expr:
    """`operation` is one that `codegen.values` knows. Both sides of an operator have one dtype."""

    __slots__ = ("args", "dtype", "number", "operation", "shape", "view")
    shape: Shape
    view: View
    number: Number

    def __init__(self, operation: str, dtype: torch.dtype, *args: "Expr", shape: Shape = ()) -> None:
        self.operation, self.dtype, self.args = operation, dtype, args
        for arg in args:
            shape = broadcast(shape, arg.shape)
        self.shape = shape

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def like(self, other: "Operand") -> "Expr":
        return of_dtype(other, self.dtype)

    def to(self, dtype: torch.dtype) -> "Expr":
        return self if dtype is self.dtype else Expr("cast", dtype, self)

    def apply(self, operation: str, *others: "Operand") -> "Expr":
        return Expr(operation, self.dtype, self, *map(self.like, others))

    __add__, __sub__, __truediv__ = _operator("add"), _operator("sub"), _operator("div")
    __and__, __or__, __xor__ = _operator("and"), _operator("or"), _operator("xor")
    __lshift__, __rshift__ = _operator("shl"), _operator("shr")
    __lt__, __le__, __gt__, __ge__, eq, ne = (_operator(x, torch.bool) for x in ("lt", "le", "gt", "ge", "eq", "ne"))

    def __rsub__(self, other: Number) -> "Expr":
        return self.like(other) - self

    def __mul__(self, other: "Operand") -> "Expr":
        return self if not isinstance(other, Expr) and other == 1 else self.apply("mul", other)

    def __rtruediv__(self, other: Number) -> "Expr":
        return self.like(other) / self

    def __neg__(self) -> "Expr":
        return self.apply("neg") if self.dtype in FLOATS else 0 - self

    def __abs__(self) -> "Expr":
        return self.apply("fabs") if self.dtype in FLOATS else where(self < 0, -self, self)

    def __invert__(self) -> "Expr":
        return self ^ -1

    def __bool__(self) -> bool:
        raise TypeError("An expression has no value until its graph runs.")

    __radd__, __rmul__ = __add__, __mul__


Operand = Expr | Number


def of_dtype(value: Operand, dtype: torch.dtype) -> Expr:
    if isinstance(value, Expr):
        return value.to(dtype)
    made = Expr("constant", dtype)
    made.number = value
    return made


def load(view: View, offset: Expr | None = None) -> Expr:
    """Each element of `view`, or the one that lies `offset` elements further along, which is a "take"."""
    operation, args = ("load", []) if offset is None else ("take", [offset])
    made = Expr(operation, view.dtype, *args, shape=view.shape)
    made.view = view
    return made


def positions(shape: Shape, dim: int) -> Expr:
    """Each element's index along `dim`."""
    sizes, strides = put((1,) * len(shape), dim, shape[dim]), put((0,) * len(shape), dim, 1)
    return load(View(COUNTING, 0, sizes, strides, torch.int64))


def where(condition: Expr, chosen: Operand, other: Operand) -> Expr:
    """At least one of the two must be an expression."""
    model = chosen if isinstance(chosen, Expr) else other
    assert isinstance(model, Expr)
    return Expr("select", model.dtype, condition, model.like(chosen), model.like(other))


def checked(value: Expr, condition: Expr) -> Expr:
    """`value`. The graph stops if the condition fails for any element."""
    return Expr("check", value.dtype, value, condition)


def bits_as(value: Expr, dtype: torch.dtype) -> Expr:
    return Expr("bitcast", dtype, value)


def is_nan(x: Expr) -> Expr:
    return x.ne(x)


def maximum(a: Expr, b: Operand) -> Expr:
    """NaN if either is."""
    larger = where(a < b, b, a)
    return where(is_nan(a.like(b)), b, larger) if _may_be_nan(b) else larger


def minimum(a: Expr, b: Operand) -> Expr:
    smaller = where(a > b, b, a)
    return where(is_nan(a.like(b)), b, smaller) if _may_be_nan(b) else smaller


def _may_be_nan(x: Operand) -> bool:
    if isinstance(x, Expr):
        return x.dtype in FLOATS and (x.operation != "constant" or math.isnan(x.number))
    return math.isnan(x)


def clamp(x: Expr, low: Operand | None = None, high: Operand | None = None) -> Expr:
    x = x if low is None else maximum(x, low)
    return x if high is None else minimum(x, high)


def polynomial(x: Expr, *coefficients: float) -> Expr:
    """From the highest power down."""
    return reduce(lambda total, term: total.apply("fmuladd", x, term), coefficients[1:], x.like(coefficients[0]))


def nodes_of(*roots: Expr) -> list[Expr]:
    """Every distinct part of some expressions."""
    found, pending = dict[Expr, None](), list(roots)
    while pending:
        if (node := pending.pop()) not in found:
            found[node] = None
            pending += node.args
    return list(found)


def substituted(root: Expr, replacements: Mapping[Expr, Expr]) -> Expr:
    done = dict(replacements)

    def rebuilt(node: Expr) -> Expr:
        if node not in done and node.args:
            args = [rebuilt(arg) for arg in node.args]
            done[node] = load(node.view, *args) if node.operation == "take" else Expr(node.operation, node.dtype, *args)
        return done.get(node, node)

    return rebuilt(root)
