"""Which of a loop's dimensions fills the vector registers."""

import math
from typing import NamedTuple

from canter.graphs.nodes import Loop
from canter.graphs.views import COUNTING, View

SHUFFLED = 4  # Up to this stride, elements are loaded in whole vectors and then picked out.


class Lanes(NamedTuple):
    """`width` elements along `dim` at a time, or one if that is None. `cost` is about the number of instructions."""

    cost: float
    dim: int | None
    width: int


def choose_lanes(loop: Loop, lanes: int) -> Lanes:
    weight = 1 + sum(statement.weight for statement in loop.statements)
    direct = {access.view for access in loop.accesses() if access.view is not None}
    folding = [statement for statement in loop.statements if statement.combine and statement.offset is None]
    direct.update(statement.target for statement in folding if statement.scans)
    indirect = [
        (view, [other for other in statement.reads.values() if other is not view])
        for statement in loop.statements
        for leaf, view in statement.reads.items()
        if leaf.operation == "take"
    ]
    best = Lanes(loop.size * (weight + len(direct) + len(indirect)), None, 1)
    totals = loop.size // math.prod(size for size, folded in zip(loop.shape, loop.folded, strict=True) if folded)
    for dim, size in enumerate(loop.shape):
        if not _may_go_together(loop, dim):
            continue
        count = min(lanes, 1 << (size - 1).bit_length())
        each = weight + sum(_access_cost(view, dim, count) for view in direct)
        for view, others in indirect:
            each += 2 * count if any(other.strides[dim] for other in others) else _access_cost(view, dim, count)
        cost: float = loop.size // size * math.ceil(size / count) * each
        if loop.folded[dim]:
            cost += totals * len(folding) * 2 * count.bit_length()
        elif folding:
            cost += totals / count * sum(_access_cost(statement.target, dim, count) for statement in folding)
        if cost <= best.cost:
            # A total waits for the addition before it, so short bodies keep several going.
            several = 4 if size >= 4 * count else 2 if size >= 2 * count else 1
            best = Lanes(cost, dim, count * (several if folding and each * several <= 32 else 1))
    return best


def _may_go_together(loop: Loop, dim: int) -> bool:
    for statement in loop.statements:
        if statement.scans and loop.folded[dim]:
            return False
        # Scattered elements may land on each other, unless they keep their order within a row.
        if statement.offset is not None and (
            not statement.target.strides[dim] or any(statement.reads[x].strides[dim] for x in statement.indices())
        ):
            return False
    return True


def _access_cost(view: View, dim: int, count: int) -> int:
    stride = view.strides[dim]
    if stride in (0, 1) or view.buffer == COUNTING:
        return 1
    return 2 * stride if 0 < stride <= SHUFFLED else 2 * count
