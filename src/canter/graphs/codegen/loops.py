"""The function for a loop."""

import math
from collections.abc import Callable

import torch

from canter.graphs.codegen import values
from canter.graphs.codegen.vectors import choose_lanes
from canter.graphs.codegen.writer import TYPES, Module, Value, Writer, integer, integers
from canter.graphs.expressions import Expr
from canter.graphs.nodes import Loop, Statement
from canter.graphs.views import COUNTING, View

_LONGEST_SINGLE_SUM = 1024  # Terms in one lane, beyond which float32 is added up in float64.
Indices = dict[int, Value]


def views_of(loop: Loop) -> list[View]:
    """The views whose first elements the loop's function needs the addresses of, in order."""
    found: dict[View, None] = {}
    held: set[View] = set()
    for statement in loop.statements:
        loads = statement.reads.items()
        found.update({v: None for leaf, v in loads if v.buffer != COUNTING and (v not in held or leaf.args)})
        if statement.stored:
            found[statement.target] = None
        if statement.is_plain:
            held.add(statement.target)
    return list(found)


def loop_function(module: Module, loop: Loop) -> tuple[str, list[View]]:
    writer, loop = Writer(module), loop.simplified()
    views = views_of(loop)
    Nest(writer, loop, {view: writer.pointer(number) for number, view in enumerate(views)}).write()
    return writer.finish(), views


class Nest:
    """Folded dimensions go innermost, so that totals stay in registers."""

    def __init__(self, writer: Writer, loop: Loop, pointers: dict[View, Value]) -> None:
        self.writer, self.loop, self.pointers = writer, loop, pointers
        _, self.dim, count = choose_lanes(loop, writer.module.lanes)
        self.lanes = self.active = 0 if self.dim is None else count
        order = sorted(range(len(loop.shape)), key=lambda dim: dim == self.dim)
        self.outer, self.inner = ([dim for dim in order if loop.folded[dim] == side] for side in (False, True))
        self.across = self.dim in self.inner  # Whether the lanes hold parts of one total.
        self.folding = [statement for statement in loop.statements if statement.combine and statement.offset is None]
        self.terms = math.prod(loop.shape[dim] for dim in self.inner) // (self.lanes if self.across else 1)

    def write(self) -> None:
        self._nest(self.outer, {}, [], self._fold)

    def _nest(
        self, dims: list[int], at: Indices, carried: list[Value], body: Callable[[Indices, list[Value]], list[Value]]
    ) -> list[Value]:
        if not dims:
            return body(at, carried)
        dim, size = dims[0], self.loop.shape[dims[0]]

        def inside(index: Value, totals: list[Value]) -> list[Value]:
            return self._nest(dims[1:], {**at, dim: index}, totals, body)

        step = self.lanes if dim == self.dim else 1
        whole = size - size % step
        for start, end in ((0, whole), (whole, size)):
            if start < end:
                self.active = min(step, end - start) if dim == self.dim else self.active
                carried = self.writer.loop(start, end, step, inside, carried)
        return carried

    def _total_dtype(self, statement: Statement) -> torch.dtype:
        dtype = statement.value.dtype
        long = dtype is torch.float32 and statement.combine == "add" and self.terms > _LONGEST_SINGLE_SUM
        return torch.float64 if long else dtype

    def _neutral(self, statement: Statement) -> Value:
        return self.writer.spread(values.neutral(str(statement.combine), self._total_dtype(statement)), self.lanes)

    def _fold(self, at: Indices, _: list[Value]) -> list[Value]:
        totals = self._nest(self.inner, at, [self._neutral(statement) for statement in self.folding], self._element)
        writer = self.writer
        for statement, total in zip(self.folding, totals, strict=True):
            if statement.scans or not statement.stored:
                continue
            dtype = self._total_dtype(statement)
            while self.across and total.lanes > 1:
                half = total.lanes // 2
                low, high = (writer.shuffle(total, range(start, start + half)) for start in (0, half))
                total = values.combined(writer, str(statement.combine), dtype, low, high)
            if self.across:
                total = writer.lane(total, 0)
            if dtype is not statement.value.dtype:
                total = values.cast(writer, total, dtype, statement.value.dtype)
            self._store(statement.target, self._address(statement.target, at), total, not self.across)
        return []

    def _element(self, at: Indices, totals: list[Value]) -> list[Value]:
        writer, following = self.writer, []
        held: dict[View, Value] = {}
        stores: list[tuple[View, Value, Value]] = []
        for statement in self.loop.statements:
            known: dict[Expr, Value] = {}
            value, target = self._value(statement.value, statement, at, held, known), statement.target
            if statement.offset is not None:
                offset = self._value(statement.offset, statement, at, held, known)
                if not statement.stored:  # Only its indices are checked.
                    continue
                where = writer.offset(self._address(target, at), offset, values.stored_as(target.dtype))
                if statement.combine:  # What is there may have changed since any earlier element.
                    old = self._read(target, where._replace(depth=writer.depth))
                    value = values.combined(writer, statement.combine, target.dtype, old, value)
                stores.append((target, where, value))
                continue
            if statement.combine:
                dtype = self._total_dtype(statement)
                value = value if dtype is target.dtype else values.cast(writer, value, target.dtype, dtype)
                if self.across and self.active < self.lanes:
                    value = writer.select(values.first_lanes(self.active, self.lanes), value, self._neutral(statement))
                following.append(value := values.combined(writer, statement.combine, dtype, totals.pop(0), value))
            else:
                held[target] = value
            if statement.stored and (statement.scans or not statement.combine):
                stores.append((target, self._address(target, at), value))
        for store in stores:
            self._store(*store)
        return following

    def _address(self, view: View, at: Indices) -> Value:
        steps = [(index, view.strides[dim]) for dim, index in at.items()]
        return self.writer.address(self.pointers[view], steps, values.stored_as(view.dtype))

    def _stride(self, view: View) -> int:
        return 0 if self.dim is None else view.strides[self.dim]

    def _read(self, view: View, address: Value) -> Value:
        return values.read(self.writer, address, view.dtype, self._stride(view), self.lanes, self.active)

    def _store(self, view: View, address: Value, value: Value, in_lanes: bool = True) -> None:
        values.write(self.writer, address, value, view.dtype, self._stride(view), self.lanes * in_lanes, self.active)

    def _position(self, view: View, at: Indices) -> Value:
        writer, position = self.writer, integer(view.offset)
        for dim, index in at.items():
            if view.strides[dim]:
                position = writer.binary("add", position, writer.binary("mul", index, integer(view.strides[dim])))
        if stride := self._stride(view):
            return writer.binary("add", position, integers([lane * stride for lane in range(self.lanes)], "i64"))
        return position

    def _value(
        self, node: Expr, statement: Statement, at: Indices, held: dict[View, Value], known: dict[Expr, Value]
    ) -> Value:
        if node in known:
            return known[node]
        writer, operation = self.writer, node.operation
        args = [self._value(arg, statement, at, held, known) for arg in node.args]
        if operation == "constant":
            value = values.literal(node.number, node.dtype)
        elif operation == "load":
            view = statement.reads[node]
            if view.buffer == COUNTING:
                value = self._position(view, at)
            else:
                value = held.get(view) or self._read(view, self._address(view, at))
        elif operation == "take":
            view = statement.reads[node]
            value = self._read(view, writer.offset(self._address(view, at), args[0], values.stored_as(view.dtype)))
        elif operation == "check":
            value = self._checked(*args)
        elif operation == "cast":
            value = values.cast(writer, args[0], node.args[0].dtype, node.dtype)
        elif operation == "bitcast":
            value = writer.convert("bitcast", args[0], TYPES[node.dtype])
        elif operation == "select":
            value = writer.select(*args)
        else:
            value = values.operate(writer, operation, node.args[0].dtype, args)
        known[node] = value
        return value

    def _checked(self, value: Value, holds: Value) -> Value:
        writer = self.writer
        failed = writer.binary("xor", holds, Value("true", "i1"))
        if failed.lanes:
            lanes = writer.binary("and", failed, values.first_lanes(self.active, self.lanes))
            bits = writer.pure(f"bitcast {lanes} to i{lanes.lanes}", f"i{lanes.lanes}", 0, lanes)
            failed = writer.binary("icmp ne", bits, integer(0, bits.element), "i1")
        writer.stop_if(failed)
        return value._replace(depth=max(value.depth, failed.depth))
