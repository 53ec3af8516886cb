"""What a function can reach in Python: through its closure and globals, and the objects and methods that it names."""

import dis
from collections import Counter, deque
from collections.abc import Collection, Hashable, Iterable, Iterator
from dataclasses import dataclass
from functools import lru_cache, partial
from types import CodeType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any, NamedTuple, Protocol

import numpy as np
from torch import Tensor, nn
from torch.optim import Optimizer

_MOST_VISITED, _DEEPEST, _LONGEST = 5000, 10, 512
_LIBRARIES = "torch.", "tensordict.", "canter."
_HOLD_USERS_CODE = "torch.jit.", "torch.fx.", "torch._dynamo."
_SETTINGS = int, float, str, np.generic, type(None)
MODULE_FIELDS = frozenset(vars(nn.Module())) - {"training"}
_MISSING = object()
_COMPILED = "_torchdynamo_orig_callable"  # What `torch.compile` was given.


class Holder(Protocol):
    def __getitem__(self, key: Any, /) -> object: ...  # Any key at all.


@dataclass
class _Attributes:
    """Holds what has no dict of its own: a closure's variable, a slot, or an attribute of an object's class."""

    owner: object

    def __getitem__(self, name: str) -> object:
        try:
            return getattr(self.owner, name, _MISSING)
        except ValueError:  # A variable that has no value yet.
            return _MISSING


class Link(NamedTuple):
    """`holder[key]` is `value`, which the code calls `name`. Without a holder it cannot be replaced."""

    holder: Holder | None
    key: Hashable
    value: object
    name: object = None

    def is_changed(self) -> bool:
        try:
            now = self.value if self.holder is None else self.holder[self.key]
        except LookupError:
            return True
        return now is not self.value and not (isinstance(now, _SETTINGS) and repr(now) == repr(self.value))


def is_library_code(thing: object) -> bool:
    """Whether a function or a class, or an object's class, is torch's, tensordict's or Canter's."""
    owner = thing if isinstance(thing, type | FunctionType) else type(thing)
    return (place := f"{owner.__module__}.").startswith(_LIBRARIES) and not place.startswith(_HOLD_USERS_CODE)


@lru_cache(1024)
def _instructions(code: CodeType) -> list[tuple[str, str]]:
    own = [(each.opname, each.argval) for each in dis.get_instructions(code) if isinstance(each.argval, str)]
    return own + [pair for inner in code.co_consts if isinstance(inner, CodeType) for pair in _instructions(inner)]


def globals_in(code: CodeType) -> list[str]:
    return list({name: None for operation, name in _instructions(code) if operation.endswith("_GLOBAL")})


class Reach:
    """`things` has each object by its id, and `links` the ways to it, each with the id of the object that it is from.

    `reads` counts how often the user's code reads each variable, attribute or key.
    """

    def __init__(self, roots: Iterable[object] = ()) -> None:
        self.things: dict[int, object] = {id(root): root for root in roots}
        self.links: dict[int, list[tuple[int, Link]]] = {}
        self.reads = Counter[object]()
        self._values: list[tuple[object, Link]] = []
        self._asked: dict[int, tuple[int, set[object]]] = {}  # Each object's depth, and the names looked up in it.
        self._pending = deque((root, 0) for root in self.things.values())
        while self._pending:
            while self._pending:
                self._visit(*self._pending.popleft())
            for key, (depth, asked) in self._asked.items():  # Code that has just been found may name more of them.
                names = {"__call__", "forward", *self.reads} - asked
                asked |= names
                self._follow(self.things[key], _looked_up(self.things[key], names), depth)

    def settings(self) -> list[Link]:
        """The numbers, flags and strings that the user's code reads."""
        return [link for _, link in self._values if link.name in self.reads]

    def counters(self) -> list[Link]:
        """The counts of the libraries' schedulers and target updaters."""
        stepped = [(x, link) for x, link in self._values if type(link.value) is int and hasattr(type(x), "step")]
        return [link for parent, link in stepped if is_library_code(parent)]

    def optimizers_of(self, tensors: Collection[int]) -> list[Optimizer]:
        """Those that train any of the tensors with these ids."""
        found = [thing for thing in self.things.values() if isinstance(thing, Optimizer)]
        return [x for x in found if any(id(param) in tensors for group in x.param_groups for param in group["params"])]

    def _visit(self, thing: object, depth: int) -> None:
        if depth == _DEEPEST or isinstance(thing, Tensor | Optimizer):
            return
        if isinstance(thing, FunctionType):
            if not is_library_code(thing):
                loads = [pair for pair in _instructions(thing.__code__) if pair[0].startswith("LOAD")]
                self.reads.update(name for operation, name in loads if "FAST" not in operation)
        elif not isinstance(thing, dict | list | tuple | MethodType | partial) and not is_library_code(thing):
            self._asked[id(thing)] = depth, set()
        self._follow(thing, _links_of(thing), depth)

    def _follow(self, parent: object, links: Iterable[Link], depth: int) -> None:
        for link in links:
            try:
                is_setting = isinstance(child := link.value, _SETTINGS)
            except ReferenceError:  # A weak proxy for something that is gone.
                continue
            if is_setting:
                if link.holder is not None:
                    self._values.append((parent, link))
                continue
            if id(child) not in self.things and len(self.things) < _MOST_VISITED:
                self.things[id(child)] = child
                self._pending.append((child, depth + 1))
            self.links.setdefault(id(child), []).append((id(parent), link))


def _links_of(thing: object) -> Iterator[Link]:
    if isinstance(thing, FunctionType) and hasattr(thing, _COMPILED):  # Its wrapper keeps counts of its own.
        yield Link(None, None, getattr(thing, _COMPILED))
    elif isinstance(thing, FunctionType):
        for name, cell in zip(thing.__code__.co_freevars, thing.__closure__ or (), strict=True):
            yield Link(holder := _Attributes(cell), "cell_contents", holder["cell_contents"], name)
        space = {} if is_library_code(thing) else thing.__globals__
        yield from (Link(space, name, space[name], name) for name in globals_in(thing.__code__) if name in space)
        yield from (Link(None, None, part) for part in (thing.__defaults__, thing.__kwdefaults__))
    elif isinstance(thing, MethodType):
        yield from (Link(None, None, part) for part in (thing.__self__, thing.__func__))
    elif isinstance(thing, partial):
        yield from (Link(None, None, part) for part in (thing.func, thing.args, thing.keywords))
    elif isinstance(thing, dict | list | tuple):
        pairs = thing.items() if isinstance(thing, dict) else enumerate(thing)
        holder_of_items = None if isinstance(thing, tuple) else thing
        yield from (Link(holder_of_items, k, value, k) for k, value in (list(pairs) if len(thing) <= _LONGEST else ()))
    elif not isinstance(thing, type | ModuleType) and isinstance(state := getattr(thing, "__dict__", None), dict):
        is_module = isinstance(thing, nn.Module)
        for space in (state, *(state[name] for name in ("_parameters", "_buffers", "_modules") if is_module)):
            items = [(name, value) for name, value in list(space.items()) if not (is_module and name in MODULE_FIELDS)]
            yield from (Link(space, name, value, name) for name, value in items)


def _looked_up(thing: object, names: set[object]) -> Iterator[Link]:
    """Those of a Python module, or of a class. Only what is named is taken, since these lead everywhere."""
    if isinstance(thing, ModuleType):
        space = {} if f"{thing.__name__}.".startswith(_LIBRARIES) else vars(thing)
        for name in space.keys() & names:
            if not callable(value := space[name]) or isinstance(value, nn.Module):
                yield Link(space, name, value, name)
        return
    for kind in (thing if isinstance(thing, type) else type(thing)).__mro__[:-1]:
        for name in () if is_library_code(kind) else vars(kind).keys() & names:
            value = vars(kind)[name]
            code = value.fget if isinstance(value, property) else getattr(value, "__func__", value)
            if isinstance(code, FunctionType):
                yield Link(None, None, code)
            elif isinstance(value, MemberDescriptorType) or not hasattr(value, "__get__"):
                found = (holder := _Attributes(thing))[name]
                if found is holder[name]:  # A slot of a built-in type may give a new object each time.
                    yield Link(holder, name, found, name)
