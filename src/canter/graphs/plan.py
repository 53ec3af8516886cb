"""From operations to machine code: lower them, fuse them, place their buffers and compile them."""

import json
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from canter.graphs import machine
from canter.graphs.codegen.loops import loop_function
from canter.graphs.codegen.products import product_function
from canter.graphs.codegen.routines import RUN, routine_function
from canter.graphs.codegen.writer import Module
from canter.graphs.fusion import fused, without_dead
from canter.graphs.lowering import Builder
from canter.graphs.memory import place_buffers
from canter.graphs.nodes import Loop, Product
from canter.graphs.tape import Op


class Step(NamedTuple):
    """A function with the buffer and byte that each of its pointers is to, or else the number of an op for torch."""

    work: str | int
    pointers: Sequence[Sequence[int]]
    undoable: bool  # Whether nothing that outlives the graph has been written by its end.


@dataclass(frozen=True)
class Plan:
    """It has no address in it. `places` says where each temporary buffer starts in a block of `size` bytes."""

    steps: list[Step]
    places: dict[int, int]
    size: int
    code: bytes

    def to_bytes(self) -> bytes:
        return json.dumps([self.steps, list(self.places.items()), self.size]).encode() + b"\n" + self.code

    @classmethod
    def from_bytes(cls, content: bytes) -> "Plan":
        header, _, code = content.partition(b"\n")
        steps, places, size = json.loads(header)
        return cls([Step(*step) for step in steps], dict(places), size, code)


def make_plan(
    ops: Sequence[Op],
    sizes: Sequence[int],
    kept: Collection[int],
    lasting: Collection[int],
    target: machine.Target,
    prefers_blas: Callable[[int], bool],
) -> Plan:
    """`kept` buffers have memory of their own. Those that are also `lasting` belong to someone else."""
    builder = Builder(sizes, target.lanes, prefers_blas)
    for number, op in enumerate(ops):
        builder.lower(number, op)
    nodes = without_dead(fused(without_dead(builder.nodes, kept), lasting, target.lanes), kept)
    module, steps, undoable = Module(target.lanes, target.registers, target.threads, {"run": RUN}), [], True
    for node in nodes:
        work: str | int
        if isinstance(node, Loop):
            work, views = loop_function(module, node)
        elif isinstance(node, Product):
            work, views = product_function(module, node)
        else:
            work, views = routine_function(module, node) if node.op is None else (node.op, [])
        undoable = undoable and not any(access.writes and access.buffer in lasting for access in node.accesses())
        steps.append(Step(work, [(view.buffer, view.offset * view.dtype.itemsize) for view in views], undoable))
    return Plan(steps, *place_buffers(nodes, builder.sizes, kept), machine.compile_text(module.text(), target))
