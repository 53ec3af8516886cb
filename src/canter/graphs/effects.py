"""Finding what a call does in Python, which a replay would leave out: hooks, counters, and its own random draws."""

import contextlib
import random
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from operator import length_hint
from types import BuiltinFunctionType, FunctionType, MemberDescriptorType, ModuleType

import numpy as np
from torch import Tensor, nn
from torch.nn.modules import module as torch_module
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm
from torch.optim import Optimizer
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

from canter.graphs.reach import Reach, globals_in, is_library_code
from canter.graphs.tracing import has_hooks

MODULE_HOOKS = "_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks"
GLOBAL_HOOKS = [getattr(torch_module, f"_global{name}") for name in MODULE_HOOKS]
TORCH_FIELDS = frozenset(vars(nn.Module())) - {"_buffers"}
_CODE = FunctionType, BuiltinFunctionType, ModuleType, type, property, staticmethod, classmethod
_LONGEST = 64  # Of a container, only this many items are looked at, besides its length.


def is_understood(module: nn.Module) -> bool:
    """Whether it runs none of the user's Python, so that a graph can stand in for it without being asked for."""

    def known(value: object) -> bool:
        value = getattr(value, "__func__", getattr(value, "func", value))  # Of a method, or a partial.
        if isinstance(value, dict | list | tuple):
            return all(map(known, value.values() if isinstance(value, dict) else value))
        # torch's RNNs hold weak references to their weights.
        return not callable(value) or is_library_code(value) or isinstance(value, BuiltinFunctionType | weakref.ref)

    return all(
        is_library_code(part)
        and not has_hooks(part)
        and all(known(x) for name, x in vars(part).items() if name not in TORCH_FIELDS)
        for part in module.modules()
    )


def derived_weights(module: nn.Module) -> list[str]:
    """The attributes that torch's weight norm and spectral norm work out afresh, in a hook, before each call."""
    return [hook.name for hook in module._forward_pre_hooks.values() if isinstance(hook, WeightNorm | SpectralNorm)]


def step_hooks(optimizer: Optimizer) -> list[object]:
    own = optimizer._optimizer_step_pre_hooks, optimizer._optimizer_step_post_hooks
    return [*own, _global_optimizer_pre_hooks, _global_optimizer_post_hooks]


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
    slots = [slot for kind in type(value).__mro__ if "__slots__" in vars(kind) for slot in vars(kind).values()]
    held = [getattr(value, slot.__name__, None) for slot in slots if isinstance(slot, MemberDescriptorType)]
    if held or hasattr(value, "__dict__"):
        return fingerprint(held, depth), fingerprint(getattr(value, "__dict__", None), depth)
    return repr(value), length_hint(value) if isinstance(value, Iterator) else 0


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
    named += [(f.__globals__, name) for f in functions for name in globals_in(f.__code__) if name in f.__globals__]
    named = [(space, name) for space, name in named if not isinstance(space[name], _CODE)]
    cells = [pair for f in functions for pair in zip(f.__code__.co_freevars, f.__closure__ or (), strict=True)]

    def read() -> dict[str, object]:
        state = {name: fingerprint(space.get(name)) for space, name in named}
        for name, cell in cells:
            with contextlib.suppress(ValueError):  # It has no value yet.
                state[name] = fingerprint(cell.cell_contents)
        for name in (
            vars(module).keys() - {*TORCH_FIELDS, *derived_weights(module)} if attributes is None else attributes
        ):
            state[name] = fingerprint(vars(module).get(name))
        return state

    return read


@contextlib.contextmanager
def python_effects(refuse: Callable[[str], None], reach: Reach) -> Iterator[list[nn.Module]]:
    """Gives the modules that are called within it, and refuses whatever they do that a replay would not.

    The modules in `reach` are held to that too, since a method other than `forward` passes no hook.
    """
    called: dict[int, nn.Module] = {}
    before: dict[int, tuple[nn.Module, Callable[[], dict[str, object]], dict[str, object]]] = {}
    thread, generators = threading.get_ident(), _generators()

    def remember(module: nn.Module) -> None:
        if id(module) not in before:
            before[id(module)] = module, (read := state_reader(module)), read()

    def note(module: nn.Module, _: object) -> None:
        if id(module) not in called and threading.get_ident() == thread:
            called[id(module)] = module
            remember(module)
            hooks = sum(len(vars(module)[name]) for name in MODULE_HOOKS)
            if hooks > len(derived_weights(module)) or "forward" in vars(module):
                refuse(f"a {type(module).__name__} has a hook, which a replay would not call")
            if any("print" in globals_in(f.__code__) for f in own_functions(module) if f.__name__ == "forward"):
                refuse(f"{type(module).__name__}.forward prints, which a replay would not")

    for thing in reach.things.values():
        if isinstance(thing, nn.Module):
            remember(thing)
    if any(GLOBAL_HOOKS):
        refuse("there is a hook on all modules, which a replay would not call")
    modules: list[nn.Module] = []
    with torch_module.register_module_forward_pre_hook(note):
        yield modules
    modules += called.values()
    for module, read, old in before.values():
        for name in (name for name, value in read().items() if name not in old or old[name] != value):
            refuse(f"calling a {type(module).__name__} changes {name!r}, which a replay would not")
    # A count that is only ever added to decides nothing. It stands still, as it would in a CUDA graph.
    for link in (*reach.counters(), *(link for link in reach.settings() if reach.reads[link.name] > 1)):
        if link.is_changed():
            refuse(f"it changes {link.name!r} in Python, which a replay would not")
    if _generators() != generators:
        refuse("it draws random numbers from NumPy or from Python, which a replay would repeat")


def _generators() -> object:
    _, words, *rest = np.random.get_state()
    return random.getstate(), np.asarray(words).tobytes(), rest
