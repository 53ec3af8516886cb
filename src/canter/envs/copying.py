"""Copies of an env that are the env as it stands, and play episodes of their own."""

import contextlib
import copy
import functools
import random
import types
import warnings
from collections import Counter, deque
from collections.abc import Callable, Iterator
from typing import Generic, TypeVar

import gymnasium
import numpy as np
import torch
from gymnasium.utils import EzPickle
from gymnasium.vector import VectorEnv

from canter.envs.base import EnvBase
from canter.envs.seeding import derive_seeds
from canter.errors import InputError

T = TypeVar("T")
_Memo = dict[int, object]
_Generator = np.random.BitGenerator | np.random.RandomState | random.Random | torch.Generator
_CONSTANT = str | bytes | int | float | type | types.ModuleType | types.FunctionType | tuple | None
_OPAQUE = str | bytes | int | float | np.ndarray | torch.Tensor | type | types.ModuleType | types.FunctionType
_ADVICE = "Pass a function that makes one."


def _parts(env: object, within: tuple[object, ...] = ()) -> Iterator[object]:
    """What attributes and containers lead to, but not through `within`: each once, in the same order for every copy."""
    seen, waiting = {id(part): part for part in within}, [env]
    while waiting:
        if id(part := waiting.pop()) in seen:
            continue
        seen[id(part)] = part
        yield part
        if isinstance(part, np.random.Generator):
            waiting.append(part.bit_generator)
        elif isinstance(part, list | tuple | deque | dict):
            waiting += part.values() if isinstance(part, dict) else part
        elif isinstance(part, functools.partial):
            waiting += part.func, part.args, part.keywords
        elif isinstance(part, types.MethodType):
            waiting.append(part.__self__)
        elif not isinstance(part, _OPAQUE):
            waiting += getattr(part, "__dict__", {}).values()
            slots = [x for kind in type(part).__mro__ if "__slots__" in vars(kind) for x in vars(kind).values()]
            waiting += [getattr(part, x.__name__, None) for x in slots if isinstance(x, types.MemberDescriptorType)]


def _root(array: np.ndarray) -> np.ndarray:
    return _root(array.base) if isinstance(array.base, np.ndarray) else array


def _is_mujoco(part: object) -> bool:
    return type(part).__name__ in ("MjModel", "MjData") and type(part).__module__.startswith("mujoco")


def _views_mujoco(part: object) -> bool:
    return isinstance(part, np.ndarray) and type(_root(part).base).__name__ == "PyCapsule"


class Copies(Generic[T]):
    """Calling it gives a deep copy of `env`, here or in a process that it is sent to.

    Gymnasium's `EzPickle` builds a copy anew from the constructor's arguments, which would undo every edit since.
    So the attributes travel beside it.
    """

    def __init__(self, env: T) -> None:
        self.env, parts = env, list(_parts(env))
        self._envs = tuple(x for x in parts if isinstance(x, gymnasium.Env | VectorEnv | EnvBase | EzPickle))
        self._functions = [part for part in parts if isinstance(part, types.FunctionType)]
        reached = {id(value) for function in self._functions for value in _reached_by(function)}
        self._reached = [part for part in parts if id(part) in reached and not isinstance(part, _CONSTANT)]
        self._views = _views_among([part for part in parts if isinstance(part, np.ndarray)])
        self._has_mujoco = any(map(_is_mujoco, parts))
        self._attributes = [(part, self._copyable(part)) for part in parts if isinstance(part, EzPickle)]
        if self._has_mujoco and not self._attributes and any(map(_views_mujoco, parts)):
            raise InputError(f"The env holds a view of MuJoCo's memory, which a copy would not follow. {_ADVICE}")

    def _copyable(self, simulator: EzPickle) -> dict[str, object]:
        """A view of MuJoCo's memory is left to the constructor too, and shows the edits that are copied into that."""
        attributes, lost = {}, []
        for name, value in vars(simulator).items():
            if type(value).__module__.startswith("mujoco") and type(value).__name__.endswith("Views"):
                continue
            if self._has_mujoco and any(map(_views_mujoco, _parts(value, self._envs))):
                continue
            try:
                copy.deepcopy(value, {id(env): env for env in self._envs})
                attributes[name] = value
            except Exception:
                lost.append(name)
        if lost:
            warnings.warn(
                f"{type(simulator).__name__}'s {', '.join(lost)} cannot be copied, so copies build theirs anew, "
                "without any edits. To keep edits, pass a function that makes the env and edits it.",
                stacklevel=2,
            )
        return attributes

    def __call__(self) -> T:
        memo: _Memo = {}
        # A function is never copied, so one that reads a part of the env would go on reading the original's.
        finishing = [_rebind(function, self._reached, memo) for function in self._functions]
        try:
            for view, root, offset, strides in self._views:
                memo[id(view)] = np.ndarray(view.shape, view.dtype, copy.deepcopy(root, memo), offset, strides)
            for simulator, values in self._attributes:
                built = vars(copy.deepcopy(simulator, memo))
                memo |= {id(x): built[name] for name, x in values.items() if _overwrite(built.get(name), x)}
            env, attributes = copy.deepcopy((self.env, self._attributes), memo)
        except Exception as error:
            raise InputError(f"The env cannot be copied ({error}). {_ADVICE}") from error
        for simulator, values in attributes:
            vars(simulator).update(values)
        for finish in finishing:
            finish()
        return env


def _views_among(arrays: list[np.ndarray]) -> list[tuple[np.ndarray, np.ndarray, int, tuple[int, ...]]]:
    """Those that share their memory with another, each with the array that owns it and its place there."""
    sharers = Counter(id(_root(array)) for array in arrays)
    return [
        (array, root, array.ctypes.data - root.ctypes.data, array.strides)
        for array in arrays
        if (root := _root(array)) is not array and sharers[id(root)] > 1 and root.flags.c_contiguous
        if not (array.dtype.hasobject or _views_mujoco(array))
    ]


def _overwrite(built: object, edited: object) -> bool:
    """Make a MuJoCo model or its data like `edited`, in place, since views of it are about. Returns whether it did."""
    if not _is_mujoco(edited) or type(built) is not type(edited):
        return False
    holders = [
        (built, edited),
        *((getattr(built, x), getattr(edited, x)) for x in ("opt", "stat") if hasattr(built, x)),
    ]
    fields = [(own, name, getattr(other, name)) for own, other in holders for name in dir(other) if name[0] != "_"]
    arrays = [(getattr(own, name), value) for own, name, value in fields if isinstance(value, np.ndarray)]
    # The data's arrays of contacts come and go, and are worked out anew at each step.
    if type(edited).__name__ == "MjModel" and any(own.shape != value.shape for own, value in arrays):
        return False
    for own, value in arrays:
        if own.shape == value.shape and own.flags.writeable:
            own[...] = value
    for holder, name, value in fields:
        if isinstance(value, float) or (isinstance(value, int) and holder is not built):
            with contextlib.suppress(AttributeError):
                setattr(holder, name, value)
    return True


def _reached_by(function: types.FunctionType) -> list[object]:
    cells = [cell.cell_contents for cell in function.__closure__ or () if cell != types.CellType()]
    named = [function.__globals__.get(name) for name in function.__code__.co_names]
    return [*cells, *named, *(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]


def _rebind(function: types.FunctionType, parts: list[object], memo: _Memo) -> Callable[[], None]:
    """Put a twin of `function` in `memo`. The result points it at the copies of `parts`, once those are in `memo`."""
    ids, cells = {id(part) for part in parts}, list(function.__closure__ or ())
    if ids.isdisjoint(map(id, _reached_by(function))):
        return lambda: None
    held = {at: cell for at, cell in enumerate(cells) if cell != types.CellType() and id(cell.cell_contents) in ids}
    named = [name for name in function.__code__.co_names if id(function.__globals__.get(name)) in ids]
    cells = [types.CellType() if at in held else cell for at, cell in enumerate(cells)]
    scope = dict(function.__globals__) if named else function.__globals__
    twin = memo[id(function)] = types.FunctionType(function.__code__, scope, function.__name__, None, tuple(cells))

    def own(value: object) -> object:
        return copy.deepcopy(value, memo) if id(value) in ids else value

    def finish() -> None:
        for at, cell in held.items():
            cells[at].cell_contents = own(cell.cell_contents)
        scope.update({name: own(scope[name]) for name in named})
        twin.__defaults__ = tuple(map(own, function.__defaults__ or ()))
        twin.__kwdefaults__ = {name: own(value) for name, value in (function.__kwdefaults__ or {}).items()}

    return finish


def with_own_generators(env: EnvBase) -> EnvBase:
    """Let seeds reach the random generators that a copied env holds. They would all draw what the original would."""
    if generators := [part for part in _parts(env) if isinstance(part, _Generator)]:
        vars(env)["_set_seed"] = functools.partial(_seed_all, generators, env._set_seed)
    return env


def _seed_all(generators: list[_Generator], set_seed: Callable[[int | None], object], seed: int | None) -> None:
    for generator, own in zip(generators, derive_seeds(seed, len(generators), 1), strict=True):
        if isinstance(generator, np.random.BitGenerator):
            generator.state = type(generator)(own).state
        elif isinstance(generator, torch.Generator):
            generator.manual_seed(own)
        else:
            generator.seed(own)
    set_seed(seed)
