"""Joining neighbouring loops, and dropping what nothing reads."""

import itertools
import math
from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import replace

from canter.graphs.codegen.vectors import choose_lanes
from canter.graphs.nodes import Access, Loop, Node, Product, Routine
from canter.graphs.views import Shape, View, overlap

_MOST_VIEWS = 40  # In one loop. Beyond this its addresses no longer fit in registers.
_MOST_SCALARS = 24  # Statements in a loop of one element, which is only there to save calls.
_CALL_COST = 30  # In the units of `choose_lanes`.


def without_dead(nodes: list[Node], kept: Collection[int]) -> list[Node]:
    """Only the work that leads to a `kept` buffer or to a check. A value needed only within its loop is not stored."""
    read: dict[int, set[tuple[int, int]]] = defaultdict(set)

    def is_read(view: View, anywhere: bool = False) -> bool:
        spans, span = read.get(view.buffer, ()), view.span
        return view.buffer in kept or any(anywhere or overlap(span, other) for other in spans)

    def pruned(loop: Loop) -> Loop:
        statements, wanted, stored = [], set[View](), set[View]()
        for statement in reversed(loop.statements):
            target = statement.target
            stores = statement.stored and target not in stored and is_read(target, statement.offset is not None)
            if stores or statement.checks or target in wanted:
                statements.append(statement if stores == statement.stored else replace(statement, stored=stores))
                wanted.discard(target)
                wanted.update(statement.reads.values())
                stored.add(target)
        return replace(loop, statements=statements[::-1])

    live: list[Node] = []
    for node in reversed(nodes):
        if isinstance(node, Routine):
            needed = node.kept or any(map(is_read, node.writes))
        elif isinstance(node, Loop):
            needed = bool((node := pruned(node)).statements)
        else:
            needed = bool((node := replace(node, after=pruned(node.after))).after.statements)
        if needed:
            live.append(node)
            for access in node.accesses():
                if not access.writes:
                    read[access.buffer].add(access.span)
    return live[::-1]


def fused(nodes: Iterable[Node], lasting: Collection[int], lanes: int) -> list[Node]:
    """Each loop joins the last one that it depends on, if every element there depends only on itself.

    No write to a `lasting` buffer moves before a check, so that a graph which stops early has changed nothing.
    """
    groups: list[Node] = []
    history: dict[tuple[int, bool], dict[tuple[int, int], int]] = defaultdict(dict)  # The last group at each span.
    last_check = last_scalars = -1
    for node in nodes:
        accesses, after = list(node.accesses()), -1
        for buffer, span, writes, _ in accesses:
            for kind in (True, False) if writes else (True,):
                after = max([after, *(at for other, at in history[buffer, kind].items() if overlap(span, other))])
        place = len(groups)
        if isinstance(node, Loop) and not node.in_order:
            earliest = last_check + 1 if any(a.writes and a.buffer in lasting for a in accesses) else 0
            for candidate in (after, last_scalars if node.size == 1 else len(groups) - 1):
                near = candidate == after or node.size == 1 or _shares_input(groups, candidate, accesses)
                if near and candidate >= max(after, earliest) and (both := _joined(groups[candidate], node, lanes)):
                    groups[place := candidate] = both
                    break
        if place == len(groups):
            groups.append(node)
        for buffer, span, writes, _ in accesses:
            history[buffer, writes][span] = max(place, history[buffer, writes].get(span, -1))
        if isinstance(node, Loop):
            last_check = max(last_check, place) if node.statements[0].checks else last_check
            last_scalars = max(last_scalars, place) if node.size == 1 else last_scalars
    return groups


def _shares_input(groups: list[Node], index: int, accesses: list[Access]) -> bool:
    if index < 0 or not isinstance(groups[index], Loop):
        return False
    return not {access[:2] for access in groups[index].accesses()}.isdisjoint(access[:2] for access in accesses)


def _finest(first: Shape, second: Shape) -> Shape | None:
    """The shape that cuts wherever either does, if there is one."""
    cuts = sorted({1, *(math.prod(shape[: dim + 1]) for shape in (first, second) for dim in range(len(shape)))})
    pairs = list(itertools.pairwise(cuts))
    return None if any(b % a for a, b in pairs) else tuple(b // a for a, b in pairs)


def _independent(earlier: Iterable[Access], later: Iterable[Access]) -> bool:
    """Whether each element that both touch, and one writes, is touched at the same point of the loop."""
    later = list(later)
    return not any(
        a.buffer == b.buffer and (a.writes or b.writes) and overlap(a.span, b.span) and (not a.view or a.view != b.view)
        for a in earlier
        for b in later
    )


def _joined(group: Node, loop: Loop, lanes: int) -> Node | None:
    if isinstance(group, Product):
        statement, same = loop.statements[0], loop.size == group.after.size
        simple = statement.is_plain and not statement.checks and all(a.view for a in loop.accesses())
        counted = any(view.buffer < 0 for view in loop.views())
        after = loop.split_into(group.after.shape) if same and simple and not counted else None
        if after is None or not _independent(group.accesses(), after.accesses()):
            return None
        if any(view.strides[2] not in (0, 1) for view in after.views()) or len(group.after.statements) > 16:
            return None
        return replace(group, after=replace(after, statements=group.after.statements + after.statements))
    if isinstance(group, Routine) or group.in_order or group.size != loop.size:
        return None
    if len(group.statements) >= _MOST_SCALARS if loop.size == 1 else len(set(group.views())) >= _MOST_VIEWS:
        return None
    shape = _finest(group.shape, loop.shape)
    first, second = (None, None) if shape is None else (group.split_into(shape), loop.split_into(shape))
    if first is None or second is None or not _independent(first.accesses(), second.accesses()):
        return None
    if any(first.folded) and any(second.folded) and first.folded != second.folded:
        return None
    both = Loop(first.shape, max(first.folded, second.folded), first.statements + second.statements)
    # Loops that want their vectors along different dimensions are better apart.
    if len(both.shape) > 1 and (
        choose_lanes(both, lanes).cost > choose_lanes(group, lanes).cost + choose_lanes(loop, lanes).cost + _CALL_COST
    ):
        return None
    return both
