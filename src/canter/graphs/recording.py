"""One call of a function, with all that is watched while it runs."""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeGuard

import torch
from torch import Tensor, nn

from canter.graphs.calls import Calls
from canter.graphs.effects import python_effects, step_hooks
from canter.graphs.reach import Reach
from canter.graphs.tape import Recorder, Tape
from canter.graphs.trees import Structure, flatten

Call = Callable[[Sequence[object]], object]  # The function, given its arguments' leaves.


@dataclass
class Recording:
    """`inputs` has the graph's own tensor for each leaf of the arguments, or None for one that is a constant."""

    tape: Tape
    leaves: list[object]  # Of the arguments, with each tensor's copy in its place.
    inputs: list[Tensor | None]
    results: list[object]
    structure: Structure
    modules: list[nn.Module]
    reach: Reach
    layout: list[object]  # Of the results, in the tape's terms.

    def difference(self, other: "Recording") -> str | None:
        same = (self.structure, self.layout) == (other.structure, other.layout)
        return self.tape.difference(other.tape) or (None if same else "it returns a Python value that changes")


class NeedsFloats(Exception):
    """The function failed on tensors in the place of its floats. Nothing has been changed."""


def record(
    call: Call, leaves: Sequence[object], scalars: bool, differentiable: bool = False, roots: Sequence[object] = ()
) -> Recording:
    """With `scalars`, floats become inputs too. If `differentiable`, the results keep their autograd graph.

    Whatever can be reached from `roots` is watched for effects in Python.
    """
    reach = Reach(roots)
    inputs = [_input_for(leaf, scalars) for leaf in leaves]
    floats = [own for own, leaf in zip(inputs, leaves, strict=True) if own is not None and isinstance(leaf, float)]
    recorder = Recorder([own for own in inputs if own is not None])
    calls = Calls(recorder, floats)
    # Saved through a hook, a tensor may change without autograd refusing to use it.
    hooks = torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved)
    results: list[object] = []
    try:
        with (
            python_effects(recorder.refuse, reach) as modules,
            hooks if differentiable else contextlib.nullcontext(),
            recorder,
            calls,
        ):
            # Aliases, so that a change of shape in place is the function's own affair.
            given = [
                leaf if own is None else own if isinstance(leaf, float) else own.detach()
                for leaf, own in zip(leaves, inputs, strict=True)
            ]
            structure = flatten(call(given), results)
    except Exception as error:
        if not floats:
            raise
        recorder.finish().undo()
        raise NeedsFloats from error
    if not calls.scalars.keys().isdisjoint(map(id, results)):
        recorder.finish().undo()
        raise NeedsFloats
    if not differentiable:
        results = [result.detach() if isinstance(result, Tensor) else result for result in results]
    layout: list[object] = [recorder.view(result) if is_plain(result) else repr(result) for result in results]
    del calls
    tape = recorder.finish()
    for _, tensor in tape.tensors:
        if tensor._backward_hooks or tensor._post_accumulate_grad_hooks:
            recorder.refuse("a parameter has a hook on its gradient, which a replay would not call")
    if any(
        any(step_hooks(each))
        for each in reach.optimizers_of({id(tensor) for buffer, tensor in tape.tensors if buffer in tape.before})
    ):
        recorder.refuse("an optimiser has a hook on its step, which a replay would not call")
    kept = [own if isinstance(leaf, Tensor) else leaf for leaf, own in zip(leaves, inputs, strict=True)]
    return Recording(tape, kept, inputs, results, structure, modules, reach, layout)


def is_plain(value: object) -> TypeGuard[Tensor]:
    return (
        isinstance(value, Tensor)
        and type(value) in (Tensor, nn.Parameter)
        and value.layout is torch.strided
        and not value.is_nested
    )


def _input_for(leaf: object, scalars: bool) -> Tensor | None:
    if isinstance(leaf, Tensor):
        return torch.empty(leaf.shape, dtype=leaf.dtype, device="cpu").copy_(leaf.detach())
    return torch.tensor(leaf, dtype=torch.float64, device="cpu") if scalars and isinstance(leaf, float) else None
