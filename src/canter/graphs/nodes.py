"""What operations are lowered to: loops over elements, matrix products, a few fixed routines, and calls of torch."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from canter.graphs.expressions import Expr, nodes_of
from canter.graphs.views import COUNTING, Shape, View

ANYWHERE = 0, 1 << 62


class Access(NamedTuple):
    """`view` is None if the elements are not simply those of a view, taken in the loop's order."""

    buffer: int
    span: tuple[int, int]
    writes: bool
    view: View | None = None


@dataclass
class Statement:
    """target = value, for every element of a loop. `reads` has the view of each load in the loop's own shape.

    With `combine`, values are folded along the loop's inner dimensions: a reduction keeps the last total, and one
    that `scans` keeps each. With `offset`, each value goes further along the target by that many elements, and
    `combine` merges it with what is there.
    """

    target: View
    value: Expr
    reads: dict[Expr, View]
    weight: int  # About how many instructions it takes.
    checks: bool = False
    combine: str | None = None
    scans: bool = False
    offset: Expr | None = None
    stored: bool = True  # If not, the value is only for later statements of its loop.

    @property
    def is_plain(self) -> bool:
        return self.combine is None and self.offset is None

    def indices(self) -> list[Expr]:
        """The loads that decide where its values go."""
        return [] if self.offset is None else [node for node in nodes_of(self.offset) if node in self.reads]

    def viewed(self, change: Callable[[View], View]) -> "Statement":
        reads = {leaf: change(view) for leaf, view in self.reads.items()}
        return replace(self, target=change(self.target), reads=reads)

    def accesses(self) -> Iterator[Access]:
        for leaf, view in self.reads.items():
            if leaf.operation == "take":
                yield Access(view.buffer, ANYWHERE, False)
            elif view.buffer != COUNTING:
                yield Access(view.buffer, view.span, False, view)
        target = self.target
        if self.offset is not None:
            yield from (Access(target.buffer, ANYWHERE, writes) for writes in (False, True))
        elif self.stored:
            yield Access(target.buffer, target.span, True, target if self.is_plain else None)


@dataclass
class Loop:
    """Statements that run together on each element. `folded` says which dimensions reductions run along."""

    shape: Shape
    folded: tuple[bool, ...]
    statements: list[Statement]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def in_order(self) -> bool:
        """Whether one element's work may depend on that of the ones before."""
        return any(statement.scans or statement.offset is not None for statement in self.statements)

    def views(self) -> list[View]:
        return [view for statement in self.statements for view in (statement.target, *statement.reads.values())]

    def viewed(self, shape: Shape, folded: tuple[bool, ...], change: Callable[[View], View]) -> "Loop":
        return Loop(shape, folded, [statement.viewed(change) for statement in self.statements])

    def simplified(self) -> "Loop":
        """Without dimensions of 1, and with neighbours merged wherever every view allows."""
        layouts = {view.strides for view in self.views()}
        sizes: list[int] = []
        dims: list[int] = []
        for dim, size in enumerate(self.shape):
            if size == 1:
                continue
            alike = bool(dims) and self.folded[dims[-1]] == self.folded[dim]
            if alike and all(strides[dims[-1]] == strides[dim] * size for strides in layouts):
                sizes[-1], dims[-1] = sizes[-1] * size, dim
            else:
                sizes.append(size)
                dims.append(dim)
        if len(dims) == len(self.shape):
            return self
        folded = tuple(self.folded[dim] for dim in dims)
        return self.viewed(tuple(sizes), folded, lambda view: view.laid_out(sizes, [view.strides[d] for d in dims]))

    def split_into(self, shape: Shape) -> "Loop | None":
        """The same elements in the same order, if `shape` only cuts this loop's dimensions further."""
        if shape == self.shape:
            return self
        places: list[tuple[int, int]] = []  # For each new dimension: the old one, and the step along that.
        dim, left = -1, 1
        for size in shape:
            if left == 1 and size > 1:
                dim += 1
                left = self.shape[dim]
            if left % size:
                return None
            left //= size
            places.append((dim, left if size > 1 else 0))
        folded = tuple(bool(step) and self.folded[dim] for dim, step in places)
        return self.viewed(
            shape, folded, lambda view: view.laid_out(shape, [step and view.strides[d] * step for d, step in places])
        )

    def accesses(self) -> Iterator[Access]:
        """Those that reach memory: not the reads of what an earlier statement has just worked out."""
        held: set[View] = set()
        for statement in self.statements:
            yield from (access for access in statement.accesses() if access.writes or access.view not in held)
            if statement.is_plain:
                held.add(statement.target)


@dataclass
class Product:
    """[batch, m, k] times [batch, k, n], a tile at a time. `after` works on each tile while it is in cache.

    Its first statement loads the product from `tile`, which stands for no memory of the graph's.
    """

    left: View
    right: View
    tile: View
    after: Loop

    def accesses(self) -> Iterator[Access]:
        yield from (Access(view.buffer, view.span, False) for view in (self.left, self.right))
        yield from (access for access in self.after.accesses() if access.buffer != self.tile.buffer)


@dataclass
class Routine:
    """One of `codegen.routines`, or with `op` the tape's operation of that number, which torch runs."""

    name: str
    reads: list[View]
    writes: list[View]
    op: int | None = None

    kept: bool = False  # Whether it runs even if nothing reads what it writes.

    def accesses(self) -> Iterator[Access]:
        yield from (Access(view.buffer, view.span, False) for view in self.reads)
        yield from (Access(view.buffer, view.span, True) for view in self.writes)


Node = Loop | Product | Routine
