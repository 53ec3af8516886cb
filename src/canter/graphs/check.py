"""Holding a new graph to the call that it was recorded from."""

import contextlib
from collections.abc import Callable, Iterable, Mapping
from functools import partial

import torch
from torch import Tensor, UntypedStorage

from canter.graphs.build import code_for
from canter.graphs.program import FailedCheck, GaveWay, Program, call_of
from canter.graphs.tape import Op, Tape, bytes_of
from canter.graphs.views import GENERATOR, View, views_in

_TOLERANCE = 1e-3  # Of a tensor's largest value.
_NUDGE = 16  # How many times its rounding error each result is moved by, to see what that does to later ones.
# What gives the same bits here as in torch, and so must not be nudged: equal values have to stay equal.
_EXACT = "add sub rsub mul div neg abs max min amax amin clamp clone copy to where cat stack gather index relu sort"
_EXACT_NAMES = frozenset((*_EXACT.split(), "full", "fill", "ones", "zeros", "masked", "scalar", "minimum", "maximum"))
Values = dict[int, Tensor]


def disagreement(tape: Tape, program: Program) -> str | None:
    """Run the program from the state before the tape's call, and say what is at fault if the results differ.

    The state after the call is put back. Adam's first steps, or a tie, can blow rounding errors up. So a difference
    stands only if it is well beyond what nudging the results of torch's own operations leads to.
    """
    ops = [op for op in tape.ops if not op.name.startswith(("empty", "new_empty"))]
    views = [view for op in ops for view in (*op.results, *op.writes) if view is not None and view.size]
    dtypes = {view.buffer: view.dtype for view in views if view.buffer in tape.storages}
    expected, drawn = _values(tape.storages, dtypes), [generator.get_state() for generator in tape.generators]
    try:
        tape.undo()
        for buffer in tape.made.intersection(dtypes):  # So that a result which is never written shows.
            bytes_of(tape.storages[buffer]).fill_(0xFF)
        with contextlib.suppress(GaveWay, FailedCheck):
            program()
        errors = _errors(_values(tape.storages, dtypes), expected)
        # Beyond the words lies a spare normal number, which may differ in its last bit.
        if not all(
            own.get_state()[:5016].equal(state[:5016]) for own, state in zip(tape.generators, drawn, strict=True)
        ):
            return "it seeds or restores a random generator, or draws otherwise than a graph does"
        for trial in range(4):
            if errors:
                _interpret(tape, partial(_nudge, tape, trial))
                noise = _errors(_values(tape.storages, dtypes), expected, tolerance=0)
                errors = {buffer: error for buffer, error in errors.items() if error > 10 * noise.get(buffer, 0)}
        return f"{_culprit(tape)} gives another result as machine code than in torch" if errors else None
    finally:
        for buffer, values in expected.items():
            _typed(tape.storages[buffer], dtypes[buffer]).copy_(values)
        for generator, state in zip(tape.generators, drawn, strict=True):
            generator.set_state(state)


def _typed(storage: UntypedStorage, dtype: torch.dtype) -> Tensor:
    dtype = torch.uint8 if dtype is torch.bool else dtype.to_real()
    return View(0, 0, (storage.nbytes() // dtype.itemsize,), (1,), dtype).on(storage)


def _values(storages: Mapping[int, UntypedStorage], dtypes: Mapping[int, torch.dtype]) -> Values:
    return {buffer: _typed(storages[buffer], dtype).clone() for buffer, dtype in dtypes.items()}


def _errors(found: Values, expected: Values, tolerance: float = _TOLERANCE) -> dict[int, float]:
    """For each buffer that is off: its largest error, or a huge one if it is not a matter of degree."""
    errors = {}
    for buffer, wanted in expected.items():
        if (got := found[buffer]).equal(wanted):
            continue
        if not wanted.is_floating_point():
            errors[buffer] = 1e300
            continue
        gap, size = (got - wanted).abs_().max().item(), wanted.abs().max().item()
        if not gap < 1e300:
            same = (got == wanted) | (got.isnan() & wanted.isnan())
            gap = torch.where(same, 0, got.double() - wanted).abs_().nan_to_num_(1e300, 1e300).max().item()
            size = wanted.nan_to_num(0, 0, 0).abs().max().item()
        if gap > max(tolerance, torch.finfo(wanted.dtype).eps * 4 * bool(tolerance)) * size:
            errors[buffer] = gap
    return errors


def _interpret(tape: Tape, run: Callable[[Op, Callable[[View], Tensor]], None]) -> None:
    """Go through the tape from the state before its call, with memory of its own for each temporary."""
    tape.undo()
    storages = dict(tape.storages)
    last_use = {view.buffer: number for number, op in enumerate(tape.ops) for view in views_in(op)}

    def tensor_of(view: View) -> Tensor:
        if view.buffer not in storages:
            storages[view.buffer] = torch.zeros(
                tape.sizes[view.buffer], dtype=torch.uint8, device="cpu"
            ).untyped_storage()
        return view.on(storages[view.buffer])

    for number, op in enumerate(tape.ops):
        run(op, tensor_of)
        for view in views_in(op):
            if last_use[view.buffer] == number and view.buffer not in tape.storages:
                storages.pop(view.buffer, None)


def _written(op: Op) -> Iterable[View]:
    return (view for view in (*op.results, *op.writes) if view is not None)


def _nudge(tape: Tape, seed: int, op: Op, tensor_of: Callable[[View], Tensor]) -> None:
    # A nudged index or probability may be refused. Its results then stay as they are.
    with contextlib.suppress(RuntimeError, IndexError):
        call_of(op, tape, tensor_of)()
    if op.name.strip("_").replace(".", "_").partition("_")[0] not in _EXACT_NAMES:
        generator = torch.Generator().manual_seed(seed)
        for view in _written(op):
            if view.dtype.is_floating_point and view.size:
                noise = torch.randn(view.shape, generator=generator, device="cpu", dtype=view.dtype)
                tensor_of(view).mul_(1 + noise * _NUDGE * torch.finfo(view.dtype).eps)


def _culprit(tape: Tape) -> str:
    """The first operation that differs from torch when it is compiled alone, on torch's own inputs."""
    wrong: list[str] = []

    def compare(op: Op, tensor_of: Callable[[View], Tensor]) -> None:
        if wrong or op.name.startswith(("empty", "new_empty")):
            return
        copies = {view.buffer: tensor_of(view).untyped_storage().clone() for view in views_in(op)}
        alone = Tape([op], tape.sizes, {GENERATOR: tape.storages[GENERATOR], **copies}, generators=tape.generators)
        states = [generator.get_state() for generator in tape.generators]
        with contextlib.suppress(GaveWay, FailedCheck):
            code_for(alone).bind(alone)()
        for generator, state in zip(tape.generators, states, strict=True):
            generator.set_state(state)
        call_of(op, tape, tensor_of)()
        dtypes = {view.buffer: view.dtype for view in _written(op) if view.size}
        storages = {view.buffer: tensor_of(view).untyped_storage() for view in _written(op)}
        if _errors(_values(copies, dtypes), _values(storages, dtypes)):
            wrong.append(op.name)

    _interpret(tape, compare)
    return wrong[0] if wrong else "a combination of its operations"
