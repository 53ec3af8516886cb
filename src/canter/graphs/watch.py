"""Noticing, in microseconds, that something a graph was recorded with has since been moved, replaced or changed."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from operator import attrgetter, getitem, is_
from types import CellType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from canter.graphs import effects

_MOST_VISITED, _DEEPEST, _LONGEST = 5000, 6, 512
_MODULE_FIELDS = frozenset(vars(nn.Module()))
_SIMPLE = int, float, str, type(None), Tensor
_gradient_state = attrgetter("requires_grad", "_backward_hooks", "_post_accumulate_grad_hooks")
_contents = attrgetter("cell_contents")
Container = dict[Any, object] | list[object]  # Any key at all.
Holder = Container | CellType


class Watch:
    """Each kind of thing is in a list of its own, so that checking all of them takes no Python loop."""

    def __init__(self, tensors: Iterable[Tensor], modules: Iterable[nn.Module], root: object = None) -> None:
        self._tensors = list(tensors)
        self._addresses = list(map(Tensor.data_ptr, self._tensors))
        self._leaves = [tensor for tensor in self._tensors if tensor.requires_grad or isinstance(tensor, nn.Parameter)]
        self._gradient_states = [(tensor.requires_grad, None, None) for tensor in self._leaves]
        self._shaped = [tensor for tensor in self._tensors if tensor.ndim > 1]
        self._strides = list(map(Tensor.stride, self._shaped))
        self._empty: list[object] = list(effects.GLOBAL_HOOKS)
        self._containers: list[object] = []
        self._copies: list[object] = []
        self._entries: tuple[list[Holder], list[object], list[object]] = [], [], []  # Holders, keys and values.
        self._cells: tuple[list[CellType], list[object]] = [], []
        self._readings: list[tuple[Callable[[], object], object]] = []
        parts = {id(part): part for module in modules for part in module.modules()}
        for part in parts.values():
            self._add_module(part)
        if root is not None:
            self._add_paths(root, {*parts, *map(id, self._tensors)})

    def holds(self) -> bool:
        (holders, keys, values), (cells, contents) = self._entries, self._cells
        try:
            return (
                list(map(Tensor.data_ptr, self._tensors)) == self._addresses
                and all(map(is_, map(getitem, holders, keys), values))  # type: ignore[arg-type]
                and self._containers == self._copies
                and not any(self._empty)
                and list(map(Tensor.stride, self._shaped)) == self._strides
                and self._gradients_hold()
                and (not cells or all(map(is_, map(_contents, cells), contents)))
                and (not self._readings or all(read() == value for read, value in self._readings))
            )
        except (LookupError, ValueError, RuntimeError):  # An entry is gone, or is now an array that has no truth value.
            return False

    def _gradients_hold(self) -> bool:
        states = list(map(_gradient_state, self._leaves))
        # A tensor whose hooks were all removed has an empty dict of them.
        return (
            states == self._gradient_states
            or [(a, b or None, c or None) for a, b, c in states] == self._gradient_states
        )

    def _add_entry(self, holder: Holder, key: object, value: object) -> None:
        if isinstance(holder, CellType):
            self._cells[0].append(holder)
            self._cells[1].append(value)
        else:
            self._entries[0].append(holder)
            self._entries[1].append(key)
            self._entries[2].append(value)

    def _add_container(self, container: Container) -> None:
        self._containers.append(container)
        self._copies.append(dict(container) if isinstance(container, dict) else list(container))
        for key, value in container.items() if isinstance(container, dict) else enumerate(container):
            if isinstance(value, Tensor):  # Another tensor may compare equal.
                self._add_entry(container, key, value)

    def _add_module(self, module: nn.Module) -> None:
        self._add_container(state := vars(module))
        self._empty += [state[name] for name in effects.MODULE_HOOKS if not state[name]]
        for name, value in state.items():
            value = vars(value) if isinstance(value, SimpleNamespace) else value
            if name in ("_parameters", "_buffers"):
                for key, tensor in value.items():
                    self._add_entry(value, key, tensor)
            elif isinstance(value, dict | list) and value and (name == "_modules" or name not in effects.TORCH_FIELDS):
                self._add_container(value)
        if effects.own_functions(module):  # The user's code may read anything that it can reach.
            deep = [name for name in state.keys() - _MODULE_FIELDS if not isinstance(state[name], _SIMPLE)]
            if reading := (read := effects.state_reader(module, deep))():
                self._readings.append((read, reading))

    def _add_optimizer(self, optimizer: Optimizer) -> None:
        for name in ("state", "param_groups"):
            self._add_entry(vars(optimizer), name, getattr(optimizer, name))
        for param, state in optimizer.state.items():
            self._add_entry(optimizer.state, param, state)
            for name, value in state.items():
                self._add_entry(state, name, value)
        # A group may say which of its settings it keeps in tensors, where a graph sees them change.
        self._readings.append((read := partial(_settings, optimizer), read()))

    def _add_paths(self, root: object, used: set[int]) -> None:
        """Watch every link on the way from the function to a tensor, module or optimiser that it used."""
        links: dict[int, list[tuple[object, Holder | None, object, object]]] = {id(root): []}
        pending, ends = deque([(root, 0)]), []
        while pending and len(links) < _MOST_VISITED:
            parent, depth = pending.popleft()
            if isinstance(parent, Optimizer):
                if any(id(param) in used for group in parent.param_groups for param in group["params"]):
                    self._add_optimizer(parent)
                    ends.append(id(parent))
            elif id(parent) in used or (
                isinstance(parent, nn.Module) and used.intersection(map(id, parent.parameters()))
            ):
                ends.append(id(parent))
            for holder, key, child in _links_of(parent) if depth < _DEEPEST and id(parent) not in used else ():
                if isinstance(child, float | bool) and holder is not None and isinstance(parent, FunctionType):
                    self._readings.append((read := partial(_value_at, holder, key), read()))
                elif not isinstance(child, int | float | str | type | ModuleType | None):
                    if id(child) not in links:
                        pending.append((child, depth + 1))
                    links.setdefault(id(child), []).append((parent, holder, key, child))
        while ends:
            for parent, holder, key, child in links.pop(ends.pop(), ()):
                if holder is not None:
                    self._add_entry(holder, key, child)
                ends.append(id(parent))


def _value_at(holder: Holder, key: Any) -> str:
    return repr(holder.cell_contents if isinstance(holder, CellType) else holder[key])


def _settings(optimizer: Optimizer) -> list[object]:
    return [
        getattr(optimizer, "max_grad_norm", None),
        *(
            (key, len(value) if key == "params" else id(value) if isinstance(value, Tensor) else value)
            for group in optimizer.param_groups
            for key, value in group.items()
            if key not in getattr(group, "in_tensors", ())
        ),
    ]


def _links_of(thing: object) -> Iterator[tuple[Holder | None, object, object]]:
    """What an object refers to, each with where that could be replaced."""
    if isinstance(thing, Tensor | Optimizer):
        return
    if isinstance(thing, FunctionType):
        for cell in thing.__closure__ or ():
            if cell != CellType():
                yield cell, None, cell.cell_contents
        space = {} if effects.is_library_code(thing) else thing.__globals__
        yield from ((space, name, space[name]) for name in effects.names_in(thing.__code__) if name in space)
        yield None, None, thing.__defaults__
    elif isinstance(thing, MethodType):
        yield from ((None, None, part) for part in (thing.__self__, thing.__func__))
    elif isinstance(thing, partial):
        yield from ((None, None, part) for part in (thing.func, thing.args, thing.keywords))
    elif isinstance(thing, dict | list | tuple):
        pairs = thing.items() if isinstance(thing, dict) else enumerate(thing)
        if len(thing) <= _LONGEST:
            yield from ((None if isinstance(thing, tuple) else thing, key, value) for key, value in pairs)
    elif isinstance(state := getattr(thing, "__dict__", None), dict):
        yield from ((state, name, value) for name, value in state.items())
