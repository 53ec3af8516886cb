"""Placing a graph's temporary buffers in one block, where the dead make room for the new."""

from collections import defaultdict
from collections.abc import Collection, Sequence

from canter.graphs.nodes import Node

ALIGNMENT = 64


def place_buffers(nodes: Sequence[Node], sizes: Sequence[int], kept: Collection[int]) -> tuple[dict[int, int], int]:
    """Where each buffer that is not `kept` starts, and the size of the block."""
    used = [dict.fromkeys(a.buffer for a in node.accesses() if a.buffer not in kept) for node in nodes]
    dying = defaultdict(list)
    for buffer, step in {buffer: step for step, buffers in enumerate(used) for buffer in buffers}.items():
        dying[step].append(buffer)
    places: dict[int, int] = {}
    lengths = {buffer: -(-sizes[buffer] // ALIGNMENT) * ALIGNMENT for buffers in used for buffer in buffers}
    free: dict[int, int] = {}  # The length of each gap by its start, the most recently freed last.
    end = 0
    for step, buffers in enumerate(used):
        for buffer in buffers:
            if buffer in places:
                continue
            length = lengths[buffer]
            # The closest fit, and of those the one most likely to be in cache.
            start = min((start for start in reversed(free) if free[start] >= length), key=free.__getitem__, default=end)
            if (left := free.pop(start, length) - length) > 0:
                free[start + length] = left
            places[buffer], end = start, max(end, start + length)
        for buffer in dying[step]:
            if lengths[buffer]:
                _release(free, places[buffer], lengths[buffer])
    return places, end


def _release(free: dict[int, int], start: int, length: int) -> None:
    length += free.pop(start + length, 0)
    before = next((other for other, size in free.items() if other + size == start), None)
    if before is not None:
        start, length = before, free.pop(before) + length
    free[start] = length
