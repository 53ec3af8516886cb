"""One call of a function, with all that is watched while it runs."""

import contextlib
import sys
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import TypeGuard

import numpy as np
import torch
from torch import Tensor, nn

from canter.graphs.calls import Calls
from canter.graphs.effects import python_effects, step_hooks
from canter.graphs.reach import Reach
from canter.graphs.tape import Recorder, Tape
from canter.graphs.trees import Structure, flatten

Call = Callable[[Sequence[object]], object]  # The function, given its arguments' leaves.
_VALUES = int, float, complex, str, bytes, np.generic, range, torch.device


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
    read: set[int]  # The places of the floats whose values Python needed.

    def difference(self, other: "Recording") -> str | None:
        same = (self.structure, self.layout) == (other.structure, other.layout)
        changes = "it returns a Python value that changes, or tensors in an object that it cannot take apart"
        return self.tape.difference(other.tape) or (None if same else changes)


class NeedsFloats(Exception):
    """The function failed on tensors in these `places` of its floats, or returned them. Nothing has been changed."""

    def __init__(self, places: Iterable[int]) -> None:
        self.places = set(places)


def record(
    call: Call,
    leaves: Sequence[object],
    scalars: Collection[int] = (),
    differentiable: bool = False,
    roots: Sequence[object] = (),
) -> Recording:
    """The floats in the places `scalars` become inputs too. If `differentiable`, results keep their autograd graph.

    Whatever can be reached from `roots` is watched for effects in Python.
    """
    reach = Reach(roots)
    floats = {i: torch.tensor(leaves[i], dtype=torch.float64, device="cpu") for i in scalars}
    inputs = [_copy_of(leaf) if isinstance(leaf, Tensor) else floats.get(i) for i, leaf in enumerate(leaves)]
    recorder = Recorder([own for own in inputs if own is not None])
    calls = Calls(recorder, floats)
    # Saved through a hook, a tensor may change without autograd refusing to use it.
    hooks = torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved)
    results: list[object] = []
    try:
        with (
            _uncompiled(),
            python_effects(recorder.refuse, reach) as modules,
            hooks if differentiable else contextlib.nullcontext(),
            recorder,
            calls,
        ):
            # Aliases, so that a change of shape in place is the function's own affair.
            given = [
                leaf if own is None else own.detach() if isinstance(leaf, Tensor) else own
                for leaf, own in zip(leaves, inputs, strict=True)
            ]
            structure = flatten(call(given), results)
    except Exception as error:
        if not floats:
            raise
        recorder.finish().undo()
        raise NeedsFloats(floats) from error
    if returned := calls.places_in(results):
        recorder.finish().undo()
        raise NeedsFloats(returned)
    if not differentiable:
        results = [result.detach() if isinstance(result, Tensor) else result for result in results]
    layout = [recorder.view(result) if is_plain(result) else _mark_of(result) for result in results]
    read = calls.read
    del calls
    tape = recorder.finish()
    for _, tensor in tape.tensors:
        if tensor._backward_hooks or tensor._post_accumulate_grad_hooks:
            recorder.refuse("a parameter has a hook on its gradient, which a replay would not call")
    written = {id(tensor) for buffer, tensor in tape.tensors if buffer in tape.before}
    if any(any(step_hooks(optimizer)) for optimizer in reach.optimizers_of(written)):
        recorder.refuse("an optimiser has a hook on its step, which a replay would not call")
    kept = [own if isinstance(leaf, Tensor) else leaf for leaf, own in zip(leaves, inputs, strict=True)]
    return Recording(tape, kept, inputs, results, structure, modules, reach, layout, read)


def _mark_of(result: object) -> object:
    """Every replay returns this very object. That will do for a value, or if the function does the same."""
    return repr(result) if isinstance(result, _VALUES) else id(result)


def _uncompiled() -> contextlib.AbstractContextManager[object]:
    """Compiled code would hide its operations. There is none unless Dynamo has been imported, which takes seconds."""
    return torch.compiler.set_stance("force_eager") if "torch._dynamo" in sys.modules else contextlib.nullcontext()


def is_plain(value: object) -> TypeGuard[Tensor]:
    return (
        isinstance(value, Tensor)
        and type(value) in (Tensor, nn.Parameter)
        and value.layout is torch.strided
        and not value.is_nested
    )


def _copy_of(leaf: Tensor) -> Tensor:
    return torch.empty(leaf.shape, dtype=leaf.dtype, device="cpu").copy_(leaf.detach())
