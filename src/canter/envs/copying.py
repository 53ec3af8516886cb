"""Copies of an env that are the env as it stands, and play episodes of their own."""

import copy
import functools
import random
import types
import warnings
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
_Generator = np.random.BitGenerator | np.random.RandomState | random.Random | torch.Generator
_OPAQUE = str | bytes | int | float | np.ndarray | torch.Tensor | type | types.ModuleType | types.FunctionType


def _parts(env: object) -> Iterator[object]:
    """What attributes and containers lead to, each once, and in the same order for every copy."""
    seen, waiting = set(), [env]
    while waiting:
        if id(part := waiting.pop()) in seen:
            continue
        seen.add(id(part))
        yield part
        if isinstance(part, np.random.Generator):
            waiting.append(part.bit_generator)
        elif isinstance(part, list | tuple | dict):
            waiting += part.values() if isinstance(part, dict) else part
        elif not isinstance(part, _OPAQUE):
            waiting += getattr(part, "__dict__", {}).values()


class Copies(Generic[T]):
    """Calling it gives a deep copy of `env`, here or in a process that it is sent to.

    Gymnasium's `EzPickle` builds a copy anew from the constructor's arguments, which would undo every edit since.
    So the attributes travel beside it.
    """

    def __init__(self, env: T) -> None:
        self.env, parts = env, list(_parts(env))
        self._envs = [part for part in parts if isinstance(part, gymnasium.Env | VectorEnv | EnvBase | EzPickle)]
        self._functions = [part for part in parts if isinstance(part, types.FunctionType)]
        self._attributes = [(part, self._copyable(part)) for part in parts if isinstance(part, EzPickle)]

    def _copyable(self, simulator: EzPickle) -> dict[str, object]:
        attributes = {}
        for name, value in vars(simulator).items():
            try:
                copy.deepcopy(value, {id(env): env for env in self._envs})
                attributes[name] = value
            except Exception:
                continue
        if lost := [name for name in vars(simulator) if name not in attributes]:
            warnings.warn(
                f"{type(simulator).__name__}'s {', '.join(lost)} cannot be copied, so copies build theirs anew, "
                "without any edits. To keep edits, pass a function that makes the env and edits it.",
                stacklevel=2,
            )
        return attributes

    def __call__(self) -> T:
        memo: dict[int, object] = {}
        # A function is never copied, so one that reads an env would go on reading the original.
        finishing = [_rebind(function, self._envs, memo) for function in self._functions]
        try:
            env, attributes = copy.deepcopy((self.env, self._attributes), memo)
        except Exception as error:
            raise InputError(f"The env cannot be copied ({error}). Pass a function that makes one.") from error
        for simulator, values in attributes:
            vars(simulator).update(values)
        for finish in finishing:
            finish()
        return env


def _rebind(function: types.FunctionType, envs: list[T], memo: dict[int, object]) -> Callable[[], None]:
    """Put a twin of `function` in `memo`. The result points it at the copies of `envs`, once those are in `memo`."""
    ids, cells = {id(env) for env in envs}, list(function.__closure__ or ())
    held = {at: cell for at, cell in enumerate(cells) if cell != types.CellType() and id(cell.cell_contents) in ids}
    named = [name for name in function.__code__.co_names if id(function.__globals__.get(name)) in ids]
    if not held and not named:
        return lambda: None
    cells = [types.CellType() if at in held else cell for at, cell in enumerate(cells)]
    scope = dict(function.__globals__) if named else function.__globals__
    twin = types.FunctionType(function.__code__, scope, function.__name__, function.__defaults__, tuple(cells))
    twin.__kwdefaults__, memo[id(function)] = function.__kwdefaults__, twin

    def finish() -> None:
        for at, cell in held.items():
            cells[at].cell_contents = copy.deepcopy(cell.cell_contents, memo)
        scope.update({name: copy.deepcopy(scope[name], memo) for name in named})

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
