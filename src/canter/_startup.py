"""Importing the trainers quickly. Imported plainly, TensorDict takes longer than torch does."""

import contextlib
import functools
import gc
import importlib
import sys
from collections.abc import Callable, Iterator, Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType

_DYNAMO = "torch._dynamo"
# Each marks a function for `torch.compile` and returns it, but first imports Dynamo, SymPy and Triton.
_MARKS = ("allow_in_graph", "assume_constant_result")


def import_trainers(freeze: bool = False) -> ModuleType:
    return import_quickly("canter.training.front", freeze)


def import_quickly(name: str, freeze: bool = False) -> ModuleType:
    """With `freeze`, what is alive by then is never again searched for garbage."""
    if "tensordict" in sys.modules:
        return importlib.import_module(name)
    with _without_collecting():
        with _deferred_marks():
            importlib.import_module("tensordict")
        module = importlib.import_module(name)
        if freeze:
            gc.freeze()
    return module


@contextlib.contextmanager
def _without_collecting() -> Iterator[None]:
    """Imports make hundreds of thousands of objects that all stay, and the collector would visit them many times."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


@contextlib.contextmanager
def _deferred_marks() -> Iterator[None]:
    """Hold back the block's marks until something else imports Dynamo, which most runs never do."""
    import torch

    finder = _DynamoFinder()
    marks = {name: getattr(torch.compiler, name) for name in _MARKS}

    def defer(mark: Callable[[object], object], function: object) -> object:
        if _DYNAMO in sys.modules:
            return mark(function)
        finder.waiting.append(functools.partial(mark, function))
        return function

    if _DYNAMO not in sys.modules:
        sys.meta_path.insert(0, finder)
    vars(torch.compiler).update({name: functools.partial(defer, mark) for name, mark in marks.items()})
    try:
        yield
    finally:
        vars(torch.compiler).update(marks)


class _DynamoFinder:
    """Finds Dynamo as Python would, and has `waiting` called once it has loaded."""

    def __init__(self) -> None:
        self.waiting: list[Callable[[], object]] = []

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name != _DYNAMO or (spec := PathFinder.find_spec(name, path)) is None or spec.origin is None:
            return None
        spec.loader = _DynamoLoader(spec.origin, self.waiting)
        return spec


class _DynamoLoader(SourceFileLoader):
    def __init__(self, path: str, waiting: list[Callable[[], object]]) -> None:
        super().__init__(_DYNAMO, path)
        self._waiting = waiting

    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        while self._waiting:
            self._waiting.pop(0)()
