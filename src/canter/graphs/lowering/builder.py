"""What rules write loops with, and how an operation finds its rule."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import TypeVar

import torch

from canter.graphs.expressions import DTYPES, Expr, Operand, load, nodes_of, of_dtype, substituted
from canter.graphs.nodes import Loop, Node, Routine, Statement
from canter.graphs.tape import Op
from canter.graphs.views import COUNTING, GENERATOR, Shape, View, broadcast, overlap, views_in

# A rule takes the builder and the operation's own arguments, with a load for each tensor. It returns the value of
# each result, or None for one that it has stored itself. An operation in place has the rule of its plain form.
Result = Operand | Sequence[Operand | None] | None
RuleT = TypeVar("RuleT", bound=Callable[..., Result])
RULES: dict[str, Callable[..., Result]] = {}
_TAKE_EMPTY = "cat", "slice_backward", "native_batch_norm_backward"  # Other rules are not given empty tensors.


class Unsupported(Exception):
    """Raised by a rule for a case that is left to torch."""


def rule(*names: str) -> Callable[[RuleT], RuleT]:
    """Register a rule for every overload ("sum"), for one ("max.dim") or for the default one ("max.")."""

    def register(function: RuleT) -> RuleT:
        RULES.update(dict.fromkeys(names, function))
        return function

    return register


def axis(dim: int, rank: int) -> int:
    if not rank:
        raise Unsupported
    return dim % rank


class Builder:
    """A vector holds `lanes` float32. `prefers_blas` is asked about each product, with its number of multiply-adds."""

    def __init__(self, sizes: Iterable[int], lanes: int, prefers_blas: Callable[[int], bool]) -> None:
        self.sizes, self.lanes, self.prefers_blas = list(sizes), lanes, prefers_blas
        self.nodes: list[Node] = []
        self.outputs: list[View] = []  # Of the operation being lowered.
        self.transposes: dict[int, dict[View, View]] = {}  # Copies that stand until their buffer is next written.
        self._fills: dict[int, Expr] = {}  # Buffers that hold one known number throughout.

    @property
    def out(self) -> View:
        return self.outputs[0]

    @property
    def generator(self) -> View:
        return View(GENERATOR, 0, (self.sizes[GENERATOR],), (1,), torch.uint8)

    def lower(self, number: int, op: Op) -> None:
        given, results = views_in((op.args, op.kwargs)), [view for view in op.results if view is not None]
        written = [*results, *op.writes]
        if written and not any(view.size for view in written):
            return
        packet, _, overload = op.name.partition(".")
        packet = packet.strip("_").removeprefix("i") if packet.startswith("__i") else packet.strip("_")
        found = RULES.get(f"{packet}.{overload}") or RULES.get(packet)
        filled = packet in _TAKE_EMPTY or packet.startswith("new") or all(view.size for view in given)
        native = op.function.namespace == "aten" and all(view.dtype in DTYPES for view in given + results)
        if found is not None and native and filled:
            start = len(self.nodes)
            try:
                return self._apply(found, op)
            except (Unsupported, TypeError):  # The second, for an overload whose arguments the rule does not take.
                del self.nodes[start:]
                self.transposes.clear()
                self._fills.clear()
        state = [self.generator] if op.draws else []
        self.add(Routine(op.name, given + state, written + state, number, kept=not written))

    def _apply(self, function: Callable[..., Result], op: Op) -> None:
        kwargs = {name: _loaded(value) for name, value in op.kwargs}
        targets = op.results if any(op.results) else op.writes
        if kwargs.pop("out", None) is None and op.writes and any(a.is_out for a in op.function._schema.arguments):
            raise Unsupported
        self.outputs = [view for view in targets if view is not None]
        values = function(self, *map(_loaded, op.args), **kwargs)
        for target, value in zip(targets, values if isinstance(values, Sequence) else [values], strict=False):
            if target is not None and value is not None:
                self.store(target, value)

    def add(self, node: Node) -> None:
        self.nodes.append(node)
        for access in node.accesses():
            if access.writes:
                self._fills.pop(access.buffer, None)
                self.transposes.pop(access.buffer, None)

    def temporary(self, shape: Sequence[int], dtype: torch.dtype) -> View:
        self.sizes.append(math.prod(shape) * dtype.itemsize)
        return View(len(self.sizes) - 1, 0, (), (), dtype).reshape(shape)

    def keep(self, value: Expr) -> Expr:
        """The value, worked out once here and loaded from then on."""
        self.store(view := self.temporary(value.shape, value.dtype), value)
        return load(view)

    def contiguous(self, value: Expr) -> View:
        return value.view if value.operation == "load" and value.view.is_contiguous else self.keep(value).view

    def as_output(self, value: Expr, number: int = 0) -> Expr:
        """The value in the shape of a result that has the same elements, as without `keepdim`."""
        return load(self.contiguous(value).reshape(self.outputs[number].shape))

    def store(self, target: View, given: Operand) -> None:
        if not target.size:
            return
        value = of_dtype(given, target.dtype)
        statement = self._statement(target, value, target.shape)
        for access in statement.accesses():
            shifted = access.view is None or _essence(access.view) != _essence(target)
            if access.buffer == target.buffer and not access.writes and shifted and overlap(access.span, target.span):
                return self.store(target, self.keep(value))
        self._loop(statement, (), target)
        if not statement.reads and target.size * target.dtype.itemsize == self.sizes[target.buffer]:
            self._fills[target.buffer] = statement.value

    def reduce(self, combine: str, value: Expr, dims: Iterable[int]) -> Expr:
        """Fold by "add", "mul", "max" or "min" along `dims`, which are left with a size of 1."""
        shape = value.shape
        dims = [dim for dim in dims if shape[dim] > 1]
        result = self.temporary([1 if dim in dims else size for dim, size in enumerate(shape)], value.dtype)
        if dims:
            statement = replace(self._statement(result.expand(shape), value, shape), combine=combine)
            # In the order of the largest input, so that it can join the loop that writes that.
            views = [view for view in statement.reads.values() if view.buffer != COUNTING] or [statement.target]
            self._loop(statement, dims, min(views, key=lambda view: view.strides.count(0)))
        else:
            self.store(result, value)
        return load(result)

    def sum(self, value: Expr, dims: Iterable[int]) -> Expr:
        return self.reduce("add", value, dims)

    def mean(self, value: Expr, dims: Sequence[int]) -> Expr:
        return self.keep(self.sum(value, dims) / math.prod(value.shape[dim] for dim in dims))

    def scan(self, combine: str, value: Expr, dim: int) -> Expr:
        """The running total along `dim`."""
        if value.shape[dim] == 1:
            return value
        result = self.temporary(value.shape, value.dtype)
        self._loop(replace(self._statement(result, value, value.shape), combine=combine, scans=True), [dim], result)
        return load(result)

    def scatter(self, target: View, offset: Expr, value: Expr, combine: str | None = None) -> None:
        """Store each value `offset` elements further along `target`, in order."""
        if any(node.view.buffer == target.buffer for node in nodes_of(value, offset) if hasattr(node, "view")):
            value, offset = self.keep(value), self.keep(offset)
        shape = broadcast(broadcast(target.shape, offset.shape), value.shape)
        statement = self._statement(target.expand(shape), value.to(target.dtype), shape, offset)
        self._loop(replace(statement, combine=combine), (), None)

    def _statement(self, target: View, value: Expr, shape: Shape, offset: Expr | None = None) -> Statement:
        parts = nodes_of(value) if offset is None else nodes_of(value, offset)
        fills = {node: self._fills.get(node.view.buffer) for node in parts if node.operation == "load"}
        if known := {node: fill for node, fill in fills.items() if fill is not None and fill.dtype is node.dtype}:
            offset = None if offset is None else substituted(offset, known)
            return self._statement(target, substituted(value, known), shape, offset)
        reads = {node: node.view.expand(shape) for node in parts if node.operation in ("load", "take")}
        weight = sum(bool(node.args) for node in parts)
        return Statement(target, value, reads, weight, any(node.operation == "check" for node in parts), offset=offset)

    def _loop(self, statement: Statement, folded: Sequence[int], model: View | None) -> None:
        """The loop walks `model` in the order of its memory."""
        order = list(range(len(statement.target.shape)))
        if model is not None:
            order.sort(key=lambda dim: -abs(model.strides[dim]) or -math.inf)
        if order != sorted(order):
            statement = statement.viewed(lambda view: view.permute(order))
        self.add(Loop(statement.target.shape, tuple(dim in folded for dim in order), [statement]).simplified())


def _essence(view: View) -> tuple[object, ...]:
    return view.offset, view.dtype, [stride for size, stride in zip(view.shape, view.strides, strict=True) if size > 1]


def _loaded(value: object) -> object:
    if isinstance(value, View):
        return load(value)
    return [_loaded(item) for item in value] if type(value) is tuple else value
