"""A plan with memory to work on, ready to run."""

import ctypes
from collections.abc import Callable, Mapping
from functools import partial

import numpy as np
import torch
from torch import Tensor, UntypedStorage

from canter.graphs.machine import Library
from canter.graphs.plan import Plan
from canter.graphs.tape import Op, OwnGenerator, Tape, bytes_of, results_of
from canter.graphs.views import GENERATOR, View

_address = UntypedStorage.data_ptr


class GaveWay(Exception):
    """A check failed before anything was changed. The function itself will do what is right, or raise torch's error."""


class FailedCheck(IndexError, ValueError, RuntimeError):
    """A check failed too late to give way. torch raises one of these three, and the caller may be waiting for it."""


def _thawed(value: object, tape: Tape, tensor_of: Callable[[View], Tensor]) -> object:
    if isinstance(value, View):
        return tensor_of(value)
    if isinstance(value, OwnGenerator):
        return tape.generators[value.number]
    return [_thawed(item, tape, tensor_of) for item in value] if isinstance(value, tuple) else value


def call_of(op: Op, tape: Tape, tensor_of: Callable[[View], Tensor]) -> Callable[[], None]:
    """What runs an operation through torch, and puts its results where the tape has them."""
    if op.function is torch.ops.aten._local_scalar_dense.default:  # A branch, which is never left to torch.
        return lambda: None
    args = [_thawed(arg, tape, tensor_of) for arg in op.args]
    kwargs = {name: _thawed(value, tape, tensor_of) for name, value in op.kwargs}
    targets = [(i, tensor_of(view)) for i, view in enumerate(op.results) if view is not None]

    def call() -> None:
        results = results_of(op.function(*args, **kwargs))
        for i, target in targets:
            result = results[i]
            assert isinstance(result, Tensor)
            target.copy_(result)

    return call


class Program:
    """`storages` has memory for each buffer that the tape keeps."""

    def __init__(self, plan: Plan, library: Library, tape: Tape, storages: Mapping[int, UntypedStorage]) -> None:
        self.plan, self._library, self._storages = plan, library, storages
        self._block = torch.empty(plan.size, dtype=torch.uint8, device="cpu").untyped_storage()
        self._state = bytes_of(storages[GENERATOR])
        self._state_at, self._state_size = self._state.data_ptr(), len(self._state)
        self._others = tape.generators[1:]
        self.draws = any(op.draws for op in tape.ops)
        self._sizes = tape.sizes
        # Only this graph can reach its inputs and its generator's state.
        self._outside = [storage for buffer, storage in storages.items() if buffer > tape.inputs]
        self._undoable: dict[int, bool] = {}  # By each step's place in the table.
        self._pointers: list[tuple[int, int, int]] = []  # A place in the table, a buffer, and a byte of that.
        table: list[int] = []
        parts: list[int | Callable[[], None]] = []
        for step in plan.steps:
            if isinstance(step.work, int):
                op = tape.ops[step.work]
                call = call_of(op, tape, self._tensor)
                parts.append(partial(_with_state, self._state, call) if op.draws else call)
                table.append(0)
                continue
            if not table or not isinstance(parts[-1], int):
                parts.append(len(table))
            self._undoable[len(table)] = step.undoable
            table += library.address(step.work), len(step.pointers)
            self._pointers += [(i, buffer, byte) for i, (buffer, byte) in enumerate(step.pointers, len(table))]
            table += [0] * len(step.pointers)
        self._table = np.array([*table, 0], np.uint64)
        self._first = self._table.ctypes.data
        self._parts = [partial(library.run, self._first + 8 * p) if isinstance(p, int) else p for p in parts]
        self._point()

    def _point(self) -> None:
        starts = {buffer: self._block.data_ptr() + place for buffer, place in self.plan.places.items()}
        starts.update({buffer: storage.data_ptr() for buffer, storage in self._storages.items()})
        self._table[[i for i, _, _ in self._pointers]] = [starts[buffer] + byte for _, buffer, byte in self._pointers]
        self._addresses = list(map(_address, self._outside))

    def _tensor(self, view: View) -> Tensor:
        if view.buffer in self._storages:
            return view.on(self._storages[view.buffer])
        return view.on(self._block, self.plan.places[view.buffer])

    def __call__(self) -> None:
        # Sending a tensor to another process moves its storage's memory, and frees the old.
        if list(map(_address, self._outside)) != self._addresses:
            if any(storage.nbytes() < self._sizes[buffer] for buffer, storage in self._storages.items()):
                raise GaveWay
            self._point()
        generator = torch.default_generator
        if self.draws:
            before = generator.get_state()
            ctypes.memmove(self._state_at, before.data_ptr(), self._state_size)
            others = [other.get_state() for other in self._others] if self._others else []
        for part in self._parts:
            if (failed := part()) is None:
                continue
            if not self._undoable[(failed - self._first) // 8]:
                raise FailedCheck(
                    "A captured function met an index out of range, a division by 0, or a value that a distribution "
                    "does not allow, such as NaN. Run it under cpu_graphs(False) to see where."
                )
            if self.draws:
                for each, state in zip((generator, *self._others), (before, *others), strict=True):
                    each.set_state(state)
            raise GaveWay
        if self.draws:
            generator.set_state(self._state)


def _with_state(state: Tensor, call: Callable[[], None]) -> None:
    torch.default_generator.set_state(state)
    call()
    state.copy_(torch.default_generator.get_state())
