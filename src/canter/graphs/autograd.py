"""Replaying a module's forward pass under autograd, and its backward pass when the user comes to ask for one."""

import weakref
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Protocol

import torch
from torch import Tensor, UntypedStorage, nn

from canter.graphs.build import code_for
from canter.graphs.check import disagreement
from canter.graphs.cpu import Replayed, T
from canter.graphs.expressions import FLOATS
from canter.graphs.graph import Disagrees, Gradients, Graph, copy_in, own_copy
from canter.graphs.program import GaveWay, Program
from canter.graphs.recording import Call, Recording, record
from canter.graphs.tape import Tape
from canter.graphs.tracing import runs_eagerly
from canter.graphs.trees import flatten, unflatten

_MOST_PENDING = 4  # Calls whose backward pass may still come. Further ones run eagerly.
_saved_tensor_hooks = torch._C._autograd._top_saved_tensors_default_hooks
_is_batched = torch._C._functorch.is_legacy_batchedtensor


class Differentiable(Replayed[T]):
    """A function of `owner`'s parameters, whose results can be differentiated by them as if it had run itself."""

    differentiable = True

    def __call__(self, *args: object, **kwargs: object) -> T:
        watched = not runs_eagerly() or torch.is_anomaly_enabled() or _saved_tensor_hooks(False)
        return self.function(*args, **kwargs) if watched else super().__call__(*args, **kwargs)

    def _dispatch(self, call: Call, form: Hashable, leaves: list[object]) -> object:
        if any(isinstance(leaf, Tensor) and (leaf.requires_grad or not leaf.is_cpu) for leaf in leaves):
            return call(leaves)
        return super()._dispatch(call, form, leaves)

    def _eagerly(self, call: Call, leaves: list[object]) -> object:
        return call(leaves)

    def _graph(self, call: Call, recording: Recording, gradients: Gradients) -> Graph:
        assert self.owner is not None
        if not any(isinstance(result, Tensor) and result.requires_grad for result in recording.results):
            return super()._graph(call, recording, gradients)
        return _Forward(call, recording, self.owner)


@dataclass
class _Memory:
    """One call's inputs, results and activations. It is free again once autograd has let go of its token."""

    storages: dict[int, UntypedStorage]  # In place of the recording's own, by their ids.
    program: Program
    inputs: list[tuple[int, Tensor]]
    results: list[object]
    token: "weakref.ref[UntypedStorage] | None" = None
    backward: dict[tuple[bool, ...], Program] = field(default_factory=dict)


class _Context(Protocol):
    graph: "_Forward"
    memory: _Memory
    token: "weakref.ref[UntypedStorage]"
    versions: list[int]
    random: Tensor | None

    def set_materialize_grads(self, value: bool) -> None: ...


class _Forward(Graph):
    """It keeps the recorded call's autograd graph. The backward pass of each set of results is recorded from that."""

    def __init__(self, call: Call, recording: Recording, owner: nn.Module) -> None:
        super().__init__(recording, [owner])
        self._call = call
        self.tensors = [tensor for _, tensor in self.tape.tensors]
        self.params = [tensor for tensor in self.tensors if tensor.requires_grad]
        self.live = {i: y for i, y in enumerate(self.results) if isinstance(y, Tensor) and y.requires_grad}
        plain = all(p.is_leaf for p in self.params) and all(y.dtype in FLOATS for y in self.live.values())
        if self.changed or not plain:
            raise Disagrees("it changes its arguments, or has gradients that do not simply end at its parameters")
        self._memories: list[_Memory] = []
        self._backwards: dict[tuple[bool, ...], _Backward | None] = {}

    def _free_memory(self) -> _Memory:
        for memory in self._memories:
            if memory.token is None or memory.token() is None:
                return memory
        if len(self._memories) == _MOST_PENDING:
            raise GaveWay
        own = [x for buffer, x in self.tape.storages.items() if buffer <= self.tape.inputs or buffer in self.tape.made]
        copies = {id(storage): storage.clone() for storage in own} if self._memories else {}

        def moved(tensor: Tensor) -> Tensor:
            storage = copies.get(id(tensor.untyped_storage()), tensor.untyped_storage())
            return tensor.new_empty(0).set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())

        results = [moved(y) if isinstance(y, Tensor) else y for y in self.results]
        program = self.code.bind(self.tape, _replaced(self.tape, copies))
        self._memories.append(_Memory(copies, program, [(i, moved(own)) for i, own in self._read], results))
        return self._memories[-1]

    def __call__(self, leaves: Sequence[object]) -> object:
        memory = self._free_memory()
        copy_in(memory.inputs, leaves)
        random = torch.default_generator.get_state() if memory.program.draws else None
        self.program = memory.program
        self.run()
        # Autograd holds the token, for each result, for just as long as it would hold that result's activations.
        token = torch.ones((), device="cpu")
        memory.token = weakref.ref(token.untyped_storage())
        tracked = iter(_apply((self, memory, random), *self.params))
        results = [next(tracked) * token if i in self.live else own_copy(y) for i, y in enumerate(memory.results)]
        return unflatten(self.structure, iter(results))

    def gradients(self, context: _Context, given: Sequence[Tensor | None]) -> Sequence[Tensor | None]:
        memory, chosen = context.memory, tuple([grad is not None for grad in given])
        grads = [grad for grad in given if grad is not None]
        if memory.token is not context.token:
            raise RuntimeError("A loss was called again during its own backward pass, and its activations are gone.")
        if not grads:
            return [None] * len(self.params)
        if not torch.is_grad_enabled() and runs_eagerly() and not any(map(_is_batched, grads)):
            if chosen not in self._backwards:
                self._backwards[chosen] = self._record_backward(chosen, grads)
            if (backward := self._backwards[chosen]) is not None:
                _check_unchanged([(self.tensors[i], context.versions[i]) for i in backward.reads])
                return backward(memory, chosen, grads)
        return self._recomputed(context, chosen, grads)

    def _record_backward(self, chosen: tuple[bool, ...], grads: list[Tensor]) -> "_Backward | None":
        results = [y for y, wanted in zip(self.live.values(), chosen, strict=True) if wanted]

        def call(leaves: Sequence[object]) -> object:
            # As `torch.autograd.grad` calls it, whose check of the shapes would import SymPy.
            engine = torch.autograd.Variable._execution_engine
            return engine.run_backward(tuple(results), tuple(leaves), True, False, tuple(self.params), True, False)

        recording = record(call, grads)
        if recording.tape.refusal is not None or recording.tape.before:
            return None
        backward = _Backward(recording, self)
        return backward if disagreement(recording.tape, backward.code.bind(recording.tape)) is None else None

    def _recomputed(self, context: _Context, chosen: tuple[bool, ...], grads: list[Tensor]) -> Sequence[Tensor | None]:
        """For a backward pass that is itself differentiated, batched or traced: run the function again, eagerly."""
        written = {id(tensor): tensor.detach().clone() for tensor in self.written}
        pairs = zip(self.tensors, context.versions, strict=True)
        _check_unchanged([pair for pair in pairs if id(pair[0]) not in written])
        leaves, create_graph = list(self.leaves), torch.is_grad_enabled()
        for i, own in context.memory.inputs:
            leaves[i] = own.clone() if isinstance(leaves[i], Tensor) else own.item()
        results: list[object] = []
        with torch.enable_grad(), torch.random.fork_rng(devices=[]):
            if context.random is not None:
                torch.default_generator.set_state(context.random)
            flatten(self._call(leaves), results)
        for tensor in self.written:  # Running statistics have had their update already.
            tensor.data.copy_(written[id(tensor)])
        again = [results[i] for i, wanted in zip(self.live, chosen, strict=True) if wanted]
        tensors = [y for y in again if isinstance(y, Tensor)]
        return torch.autograd.grad(tensors, self.params, grads, create_graph=create_graph, allow_unused=True)


class _Backward:
    def __init__(self, recording: Recording, forward: _Forward) -> None:
        self.tape, self.code, self.results = recording.tape, code_for(recording.tape), recording.results
        self.inputs = [own for own in recording.inputs if own is not None]
        read = {id(storage) for storage in self.tape.storages.values()}
        self.reads = [i for i, tensor in enumerate(forward.tensors) if id(tensor.untyped_storage()) in read]

    def __call__(self, memory: _Memory, chosen: tuple[bool, ...], grads: list[Tensor]) -> list[Tensor | None]:
        if chosen not in memory.backward:
            memory.backward[chosen] = self.code.bind(self.tape, _replaced(self.tape, memory.storages))
        for own, grad in zip(self.inputs, grads, strict=True):
            own.copy_(grad)
        memory.backward[chosen]()
        return [result.clone() if isinstance(result, Tensor) else None for result in self.results]


def _replaced(tape: Tape, copies: dict[int, UntypedStorage]) -> dict[int, UntypedStorage]:
    return {buffer: copies.get(id(storage), storage) for buffer, storage in tape.storages.items()}


def _check_unchanged(versions: list[tuple[Tensor, int]]) -> None:
    for tensor, version in versions:
        if tensor._version != version:
            raise RuntimeError(
                "one of the variables needed for gradient computation has been modified by an inplace operation: "
                f"a tensor of shape {list(tensor.shape)} is at version {tensor._version}, and was at {version}."
            )


class _Node(torch.autograd.Function):
    @staticmethod
    def forward(
        context: _Context, call: tuple[_Forward, _Memory, Tensor | None], *params: Tensor
    ) -> tuple[Tensor, ...]:
        graph, memory, context.random = call
        assert memory.token is not None
        context.graph, context.memory, context.token = graph, memory, memory.token
        context.versions = [tensor._version for tensor in graph.tensors]
        context.set_materialize_grads(False)
        return tuple([y.detach() for i in graph.live if isinstance(y := memory.results[i], Tensor)])

    @staticmethod
    def backward(context: _Context, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, *context.graph.gradients(context, grads)


# Less the Python preamble for torch.func's transforms, which never reach here.
_apply = super(torch.autograd.Function, _Node).apply
