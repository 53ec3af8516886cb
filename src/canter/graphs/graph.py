"""One checked graph: copying arguments in, running it, and handing its results over."""

from collections.abc import Iterable, Sequence

import numpy as np
import torch
from torch import Tensor, nn

from canter.graphs.build import code_for
from canter.graphs.check import disagreement
from canter.graphs.program import GaveWay
from canter.graphs.recording import Recording
from canter.graphs.trees import unflatten
from canter.graphs.views import views_in
from canter.graphs.watch import Watch

FLOAT_TYPES = float, np.floating
Gradients = Sequence[tuple[Tensor, Tensor | None]]  # Each parameter's `.grad` from before the recorded call.


class Disagrees(Exception):
    """A graph did not give what its function gave."""


class Graph:
    """Besides what the recording used, it watches `modules`, and the way from the function to any of that.

    If `sealed`, it watches nothing, and does not tell autograd what it writes.
    """

    def __init__(
        self,
        recording: Recording,
        modules: Iterable[nn.Module],
        gradients: Gradients = (),
        sealed: bool = False,
    ) -> None:
        tape = self.tape = recording.tape
        self.code = code_for(tape)
        self.program = self.code.bind(tape)
        if (fault := disagreement(tape, self.program)) is not None:
            raise Disagrees(fault)
        self.structure, self.results, self.replays = recording.structure, recording.results, 0
        self.leaves = recording.leaves
        self.inputs = [(i, own) for i, own in enumerate(recording.inputs) if own is not None]
        self.changed = [pair for buffer, pair in enumerate(self.inputs, 1) if buffer in tape.before]
        used = {view.buffer for view in views_in((*tape.ops, *recording.layout))}
        self._read = [pair for buffer, pair in enumerate(self.inputs, 1) if buffer in used]
        self.written = [tensor for buffer, tensor in tape.tensors if buffer in tape.before]
        self._stamped = [] if sealed else tape.stamped
        # A call may leave new gradients behind, or add to ones that it finds.
        read = {id(tensor) for _, tensor in tape.tensors}
        self._gradients = [
            (p, old, p.grad, id(old) in read) for p, old in gradients if old is not p.grad or id(old) in read
        ]
        used_tensors = [tensor for _, tensor in tape.tensors]
        self.watch = None if sealed else Watch(used_tensors, [*recording.modules, *modules], recording.reach)

    def holds(self) -> bool:
        """Whether the function would still do what it did."""
        for param, old, _, is_read in self._gradients:
            if param.grad is not old if is_read else (param.grad is None) != (old is None):
                return False
        return self.watch is None or self.watch.holds()

    def run(self) -> None:
        """With the inputs in place."""
        self.program()
        self.replays += 1
        if self._stamped:  # Autograd must know that graphs which saved the old values are stale.
            torch.autograd.graph.increment_version(self._stamped)
        for param, _, new, _ in self._gradients:
            param.grad = new

    def __call__(self, leaves: Sequence[object]) -> object:
        if self.changed and shares_memory(leaves):
            raise GaveWay
        copy_in(self._read, leaves)
        self.run()
        for i, own in self.changed:
            if isinstance(leaf := leaves[i], Tensor):
                leaf.detach().copy_(own)
        return unflatten(self.structure, map(own_copy, self.results))


def copy_in(inputs: Iterable[tuple[int, Tensor]], leaves: Sequence[object]) -> None:
    for i, own in inputs:
        if isinstance(leaf := leaves[i], Tensor):
            own.copy_(leaf.detach() if leaf.requires_grad else leaf)
        elif isinstance(leaf, FLOAT_TYPES):
            own.fill_(float(leaf))


def own_copy(value: object) -> object:
    return value.clone() if isinstance(value, Tensor) else value


def shares_memory(leaves: Sequence[object]) -> bool:
    starts = [leaf.untyped_storage().data_ptr() for leaf in leaves if isinstance(leaf, Tensor) and leaf.numel()]
    return len(set(starts)) < len(starts)
