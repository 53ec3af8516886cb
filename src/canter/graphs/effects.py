"""Finding what a call does in Python, which a replay would leave out: hooks, counters, and its own random draws."""

import contextlib
import random
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType

import numpy as np
from torch import Tensor, nn
from torch.nn.modules import module as torch_module

from canter.graphs.tracing import has_hooks

MODULE_HOOKS = "_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks"
GLOBAL_HOOKS = [getattr(torch_module, f"_global{name}") for name in MODULE_HOOKS]
TORCH_FIELDS = frozenset(vars(nn.Module())) - {"_buffers"}
_LIBRARIES = "torch.", "tensordict.", "canter."
_CODE = FunctionType, BuiltinFunctionType, ModuleType, type, property, staticmethod, classmethod
_HOLD_USERS_CODE = "torch.jit.", "torch.fx.", "torch._dynamo."
_LONGEST = 64  # Of a container, only this many items are looked at, besides its length.


def is_library_code(thing: object) -> bool:
    """Whether a function or a class, or an object's class, is torch's, tensordict's or Canter's."""
    owner = thing if isinstance(thing, type | FunctionType) else type(thing)
    return (place := f"{owner.__module__}.").startswith(_LIBRARIES) and not place.startswith(_HOLD_USERS_CODE)


def is_understood(module: nn.Module) -> bool:
    """Whether it runs none of the user's Python, so that a graph can stand in for it without being asked for."""

    def known(value: object) -> bool:
        value = getattr(value, "__func__", getattr(value, "func", value))  # Of a method, or a partial.
        return not callable(value) or is_library_code(value) or isinstance(value, BuiltinFunctionType)

    return all(
        is_library_code(part) and not has_hooks(part) and all(map(known, vars(part).values()))
        for part in module.modules()
    )


def names_in(code: CodeType) -> list[str]:
    return [
        *code.co_names,
        *(name for inner in code.co_consts if isinstance(inner, CodeType) for name in names_in(inner)),
    ]


def fingerprint(value: object, depth: int = 3) -> object:
    """Something that compares unequal once the value, or what it holds, has been changed."""
    if value is None or isinstance(value, bool | int | str | bytes):
        return value
    if isinstance(value, float | np.generic):
        return repr(value)
    if isinstance(value, np.ndarray):
        return value.shape, value.flat[: 64 * _LONGEST].tobytes()
    if not depth or isinstance(value, Tensor | nn.Module | type | ModuleType | FunctionType):
        return id(value)
    if isinstance(value, dict):
        return len(value), [fingerprint(item, depth - 1) for item in list(value.values())[-_LONGEST:]]
    if isinstance(value, list | tuple | deque):
        return len(value), [fingerprint(item, depth - 1) for item in list(value)[-_LONGEST:]]
    if isinstance(value, set):
        return len(value)
    if isinstance(value, np.random.Generator | random.Random):
        return repr(value.getstate() if isinstance(value, random.Random) else value.bit_generator.state)
    return fingerprint(vars(value), depth) if hasattr(value, "__dict__") else repr(value)


def own_functions(module: nn.Module) -> list[FunctionType]:
    """The user's code in a module: its methods, and functions that it holds."""
    holders = [vars(module), *(vars(kind) for kind in type(module).__mro__[:-1] if not is_library_code(kind))]
    found = [value for holder in holders for name, value in holder.items() if name != "__init__"]
    return [value for value in found if isinstance(value, FunctionType) and not is_library_code(value)]


def state_reader(module: nn.Module, attributes: Iterable[str] | None = None) -> Callable[[], dict[str, object]]:
    """What gives a fingerprint of a module's attributes, and of each variable that the user's code in it names."""
    functions = own_functions(module)
    classes = [kind for kind in type(module).__mro__[:-1] if not is_library_code(kind)]
    named: list[tuple[Mapping[str, object], str]] = []
    named += [(vars(kind), name) for kind in classes for name in vars(kind) if not name.startswith("__")]
    named += [(f.__globals__, name) for f in functions for name in names_in(f.__code__) if name in f.__globals__]
    named = [(space, name) for space, name in named if not isinstance(space[name], _CODE)]
    cells = [pair for f in functions for pair in zip(f.__code__.co_freevars, f.__closure__ or (), strict=True)]

    def read() -> dict[str, object]:
        state = {name: fingerprint(space.get(name)) for space, name in named}
        for name, cell in cells:
            with contextlib.suppress(ValueError):  # It has no value yet.
                state[name] = fingerprint(cell.cell_contents)
        for name in vars(module).keys() - TORCH_FIELDS if attributes is None else attributes:
            state[name] = fingerprint(vars(module).get(name))
        return state

    return read


@contextlib.contextmanager
def python_effects(refuse: Callable[[str], None]) -> Iterator[list[nn.Module]]:
    """Gives the modules that are called within it, and refuses whatever they do that a replay would not."""
    called: list[nn.Module] = []
    before: dict[int, tuple[Callable[[], dict[str, object]], dict[str, object]]] = {}
    thread, generators = threading.get_ident(), _generators()

    def note(module: nn.Module, _: object) -> None:
        if id(module) not in before and threading.get_ident() == thread:
            called.append(module)
            before[id(module)] = (read := state_reader(module)), read()
            if has_hooks(module):
                refuse(f"a {type(module).__name__} has a hook, which a replay would not call")
            if any("print" in names_in(f.__code__) for f in own_functions(module) if f.__name__ == "forward"):
                refuse(f"{type(module).__name__}.forward prints, which a replay would not")

    if any(GLOBAL_HOOKS):
        refuse("there is a hook on all modules, which a replay would not call")
    with torch_module.register_module_forward_pre_hook(note):
        yield called
    for module in called:
        read, old = before[id(module)]
        for name in (name for name, value in read().items() if name not in old or old[name] != value):
            refuse(f"calling a {type(module).__name__} changes {name!r}, which a replay would not")
    if _generators() != generators:
        refuse("it draws random numbers from NumPy or from Python, which a replay would repeat")


def _generators() -> object:
    _, words, *rest = np.random.get_state()
    return random.getstate(), np.asarray(words).tobytes(), rest
