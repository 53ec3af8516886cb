"""Recording the operations of one call, while they really run."""

import itertools
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property
from operator import attrgetter
from typing import NamedTuple

import torch
from torch import Tensor, UntypedStorage, nn
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode

from canter.graphs.views import GENERATOR, View, views_in

aten = torch.ops.aten
_identity = attrgetter("_cdata")  # Of a generator, which reaches the dispatcher in a new Python object each time.
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd


class Op(NamedTuple):
    """Tensors are views here, and lists are tuples. `results` has None for all that is not a new tensor."""

    function: OpOverload
    args: tuple[object, ...]
    kwargs: tuple[tuple[str, object], ...]
    results: tuple[View | None, ...]
    writes: tuple[View, ...]  # The arguments that it changes in place.

    @property
    def name(self) -> str:
        return self.function.__name__.removesuffix(".default")

    @property
    def draws(self) -> bool:
        return torch.Tag.nondeterministic_seeded in self.function.tags


class OwnGenerator(NamedTuple):
    """An argument that is the tape's generator of this number."""

    number: int


@dataclass
class Tape:
    """`storages` holds the buffers that outlive the call. Those in `made` did not exist before it."""

    ops: list[Op] = field(default_factory=list)
    sizes: list[int] = field(default_factory=list)  # Of every buffer, in bytes.
    storages: dict[int, UntypedStorage] = field(default_factory=dict)
    made: set[int] = field(default_factory=set)
    constants: set[int] = field(default_factory=set)
    tensors: list[tuple[int, Tensor]] = field(default_factory=list)  # Others' tensors that it used, and their buffers.
    generators: list[torch.Generator] = field(default_factory=lambda: [torch.default_generator])
    generators_before: list[Tensor] = field(default_factory=list)
    stamped: list[Tensor] = field(default_factory=list)  # Those of them that autograd was told had changed.
    inputs: int = 0  # They are the buffers that follow the generator's.
    before: dict[int, UntypedStorage] = field(default_factory=dict)  # What the call overwrote.
    refusal: str | None = None  # Why it cannot be replayed.

    @cached_property
    def text(self) -> str:
        return "\n".join([f"{op.function}{op[1:]}" for op in self.ops])

    def undo(self) -> None:
        """Put back the tensors and generators that the call changed."""
        for buffer, saved in self.before.items():
            bytes_of(self.storages[buffer])[: saved.nbytes()].copy_(bytes_of(saved))
        for generator, state in zip(self.generators, self.generators_before, strict=True):
            generator.set_state(state)

    def difference(self, other: "Tape") -> str | None:
        """How two calls differed, apart from the values in their tensors."""
        if self.text != other.text:
            pairs = zip(self.ops, other.ops, strict=False)
            name = next((mine.name for mine, theirs in pairs if repr(mine) != repr(theirs)), "its last operation")
            return f"{name} is not the same in every call, so it depends on something that changes in Python"
        for buffer, storage in self.storages.items():
            if buffer <= self.inputs or buffer in self.made:
                continue
            theirs = other.storages.get(buffer)
            if theirs is None or not (
                bytes_of(storage).equal(bytes_of(theirs))
                if buffer in self.constants
                else storage.data_ptr() == theirs.data_ptr()
            ):
                name = next((op.name for op in self.ops if f"({buffer}, " in repr(op[1:3])), "its result")
                return f"{name} reads a tensor that Python makes or replaces at each call"
        same = list(map(_identity, self.generators)) == list(map(_identity, other.generators))
        return None if same else "it makes a random generator at each call"


def _version(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def bytes_of(storage: UntypedStorage) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage)


@cache
def _changed_arguments(function: OpOverload) -> list[tuple[int, str]]:
    arguments = function._schema.arguments
    return [(i, each.name) for i, each in enumerate(arguments) if each.alias_info and each.alias_info.is_write]


@cache
def _is_composite(function: OpOverload) -> bool:
    return torch._C._dispatch_has_kernel_for_dispatch_key(function.name(), _COMPOSITE)


@cache
def _reads_values(function: OpOverload) -> bool:
    """Whether a number that it returns may depend on more than its arguments' shapes and dtypes."""
    return function.namespace != "aten" or torch.Tag.data_dependent_output in function.tags


def tensors_in(value: object) -> list[Tensor]:
    return [part for part in results_of(value) if isinstance(part, Tensor)]


def results_of(value: object) -> list[object]:
    return [part for item in value for part in results_of(item)] if isinstance(value, list | tuple) else [value]


class Recorder(TorchDispatchMode):
    """Writes a tape. It holds no tensor that the call makes, so those that are alive afterwards are the ones kept.

    What cannot be replayed is noted as the tape's refusal, and the call goes on.
    """

    def __init__(self, inputs: Sequence[Tensor]) -> None:
        super().__init__()
        self.tape, self.refusals = Tape(), 0
        self._validations: set[int] = set()  # Buffers with the verdict of one of torch's checks of its arguments.
        self._buffers: dict[int, tuple[int, weakref.ref[UntypedStorage]]] = {}
        self._made: dict[int, weakref.ref[UntypedStorage]] = {}
        self._tensors: dict[int, tuple[int, weakref.ref[Tensor], int]] = {}
        self.tape.generators_before.append(state := torch.default_generator.get_state())
        assert self.view(state.clone()).buffer == GENERATOR
        for tensor in inputs:
            self.view(tensor)
        self.tape.inputs = len(self.tape.sizes) - 1

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Or torch would import its compiler here, which takes seconds.

    def refuse(self, reason: str) -> None:
        self.tape.refusal = self.tape.refusal or reason
        self.refusals += 1

    def _buffer_of(self, storage: UntypedStorage) -> int | None:
        known = self._buffers.get(id(storage))
        return known[0] if known is not None and known[1]() is storage else None

    def view(self, tensor: Tensor, made: bool = False) -> View:
        storage, tape = tensor.untyped_storage(), self.tape
        buffer = self._buffer_of(storage)
        if buffer is None:
            buffer, reference = len(tape.sizes), weakref.ref(storage)
            self._buffers[id(storage)] = buffer, reference
            tape.sizes.append(storage.nbytes())
            if made:
                self._made[buffer] = reference
            else:
                tape.storages[buffer] = storage
        if buffer not in self._made and ((known := self._tensors.get(id(tensor))) is None or known[1]() is not tensor):
            self._tensors[id(tensor)] = buffer, weakref.ref(tensor), _version(tensor)
        return View(buffer, int(tensor.storage_offset()), tuple(tensor.shape), tensor.stride(), tensor.dtype)

    def _frozen(self, value: object) -> object:
        if isinstance(value, Tensor):
            return self.view(value)
        if isinstance(value, list | tuple):
            return tuple([self._frozen(item) for item in value])
        if isinstance(value, torch.Generator):
            known = list(map(_identity, self.tape.generators))
            if _identity(value) not in known:
                self.tape.generators.append(value)
                self.tape.generators_before.append(value.get_state())
                known.append(_identity(value))
            number = known.index(_identity(value))
            return OwnGenerator(number) if number else None
        return value

    def __torch_dispatch__(
        self,
        function: OpOverload,
        types: Sequence[type],
        args: tuple[object, ...] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        kwargs = kwargs or {}
        if torch.is_inference_mode_enabled() and _is_composite(function):  # In other modes, autograd takes these apart.
            with self:
                return function._op_dk(_COMPOSITE, *args, **kwargs)
        if function is aten.lift_fresh.default:
            return self._constant(*tensors_in(args))
        given = tensors_in((args, tuple(kwargs.values())))
        if not self._are_plain(given, function) or function.namespace == "profiler":
            return function(*args, **kwargs)
        if function.is_view:
            self.view(given[0])
            return function(*args, **kwargs)
        changed = self._before_writing(function, args, kwargs)
        frozen = tuple([self._frozen(arg) for arg in args])
        named = {name: self._frozen(value) for name, value in kwargs.items()}
        result = function(*args, **kwargs)
        self._note(function, frozen, named, changed, result)
        return result

    def _are_plain(self, tensors: list[Tensor], function: OpOverload) -> bool:
        for tensor in tensors:
            if type(tensor) not in (Tensor, nn.Parameter) or tensor.layout is not torch.strided or tensor.is_nested:
                self.refuse(f"{function.__name__} works on a tensor that is sparse, nested or of a subclass")
            elif not tensor.is_cpu or tensor.is_conj() or tensor.is_neg() or tensor._is_zerotensor():
                self.refuse(f"{function.__name__} works on a tensor whose values are not plainly in the CPU's memory")
            else:
                continue
            return False
        return True

    def _before_writing(
        self, function: OpOverload, args: tuple[object, ...], kwargs: Mapping[str, object]
    ) -> list[Tensor]:
        places = _changed_arguments(function)
        if function is aten.native_batch_norm.default and args[5]:  # Its schema hides the running statistics.
            places = [(3, "running_mean"), (4, "running_var")]
        elif function.__name__.startswith("_fused_") and kwargs.get("grad_scale") is None:
            places = [place for place in places if place[1] != "grads"]  # An optimiser writes them only to unscale.
        if not places or torch.Tag.inplace_view in function.tags:
            return []
        changed = tensors_in([args[i] if i < len(args) else kwargs.get(name) for i, name in places])
        for tensor in changed:
            if (buffer := self.view(tensor).buffer) not in self._made and buffer not in self.tape.before:
                self.tape.before[buffer] = tensor.untyped_storage().clone()
        return changed

    def _note(
        self,
        function: OpOverload,
        args: tuple[object, ...],
        kwargs: dict[str, object],
        changed: list[Tensor],
        result: object,
    ) -> None:
        tape, parts = self.tape, results_of(result)
        if not self._are_plain(tensors_in(parts), function):
            return
        # While nothing has been changed, a replay that finds a branch's other answer can give way to the function.
        # Later it can only raise, which is also what a failed validation does.
        branches = function is aten._local_scalar_dense.default and isinstance(result, bool)
        if branches and (not tape.before or (result and views_in(args)[0].buffer in self._validations)):
            tape.ops.append(Op(function, (*args, result), (), (), ()))
            return
        name = function.__name__.removesuffix(".default")
        if _reads_values(function) and any(isinstance(part, bool | int | float | complex) for part in parts):
            self.refuse(f"{name} reads a tensor's value in Python, as .item() does")
        elif _shape_follows_values(function, args, kwargs):
            self.refuse(f"{name} gives a shape that depends on a tensor's values")
        new = [isinstance(part, Tensor) and self._buffer_of(part.untyped_storage()) is None for part in parts]
        results = [self.view(p, True) if n and isinstance(p, Tensor) else None for p, n in zip(parts, new, strict=True)]
        writes = tuple([self.view(tensor) for tensor in changed])
        if function is aten._is_all_true.default:
            self._validations.update(view.buffer for view in results if view is not None)
        for tensor in tensors_in(parts) if function._schema.is_mutable else ():  # It may have been resized.
            tape.sizes[self.view(tensor).buffer] = tensor.untyped_storage().nbytes()
        if "out" in kwargs and len(writes) == 1:
            kwargs["out"] = writes[0]
        if writes or any(new) or not function._schema.returns:
            tape.ops.append(Op(function, args, tuple(kwargs.items()), tuple(results), writes))

    def _constant(self, tensor: Tensor) -> Tensor:
        """A tensor from Python's numbers, which the call may go on to change. One from NumPy shares its memory."""
        if not (self._are_plain([tensor], aten.lift_fresh.default) and tensor.untyped_storage().resizable()):
            return tensor
        if tensor.numel() == 1:
            value: tuple[object, ...] = tuple(tensor.shape), tensor.item()
            op = Op(aten.full.default, value, (("dtype", tensor.dtype),), (self.view(tensor, True),), ())
        else:
            source = self.view(tensor.clone())
            self.tape.constants.add(source.buffer)
            op = Op(aten.clone.default, (source,), (), (self.view(tensor, True),), ())
        self.tape.ops.append(op)
        return tensor

    def finish(self) -> Tape:
        """Call this once only the tensors to keep are still held."""
        tape = self.tape
        spans = sorted((s.data_ptr(), s.data_ptr() + s.nbytes(), buffer) for buffer, s in tape.storages.items())
        for (_, end, first), (start, _, second) in itertools.pairwise(spans):
            if start < end and (first in tape.before or second in tape.before):
                self.refuse("it changes memory that two unrelated tensors share")
        for buffer, reference in self._made.items():
            if (storage := reference()) is not None:
                tape.storages[buffer] = storage
                tape.made.add(buffer)
        for buffer, held, version in self._tensors.values():
            if buffer > tape.inputs and (tensor := held()) is not None:
                tape.tensors.append((buffer, tensor))
                tape.stamped += [tensor] * (_version(tensor) != version)
        return tape


def _shape_follows_values(function: OpOverload, args: tuple[object, ...], kwargs: Mapping[str, object]) -> bool:
    if function is aten.index.Tensor:
        assert isinstance(args[1], tuple)
        return any(index is not None and index.dtype in (torch.bool, torch.uint8) for index in args[1])
    return torch.Tag.dynamic_output_shape in function.tags and kwargs.get("output_size") is None
