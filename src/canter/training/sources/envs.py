"""From what the user names or passes to envs."""

import copy
import importlib
import os
import sys
from collections.abc import Callable

import gymnasium
from gymnasium.vector import VectorEnv

from canter.envs import CompiledEnv, DMControlEnv, EnvBase, GymWrapper, SerialEnv
from canter.envs.libs.atari import AtariFrames, is_atari
from canter.envs.libs.gym import make_gymnasium
from canter.envs.libs.pettingzoo import is_pettingzoo
from canter.errors import InputError, suggest

AnyEnv = EnvBase | gymnasium.Env | VectorEnv
EnvSource = str | os.PathLike[str] | AnyEnv | Callable[[], AnyEnv]  # A name, an env to copy, or what makes one.
Watch = Callable[[EnvBase], EnvBase]  # Is shown each env of a batch as it is made, and hands it back.
COMPILED = "compiled:"


class GroupsError(InputError):
    """What was taken for an env of one agent has turned out to be PettingZoo's."""


def name_of(env: EnvSource) -> str:
    """A name that finds the env again, or "" if there is none."""
    if isinstance(env, str):
        return env
    module, name = getattr(env, "__module__", None), getattr(env, "__qualname__", "")
    findable = module not in (None, "__main__") and getattr(sys.modules.get(module or ""), name, None) is env
    return f"{module}:{name}" if findable else ""


def search_working_folder() -> None:
    # `python -m canter` has it on the path already, and the `canter` script does not.
    if "" not in sys.path and os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())


def import_function(name: str) -> Callable[..., object]:
    """The function that `module:function` names."""
    module_name, _, attribute = name.partition(":")
    if not attribute or not all(part.isidentifier() for part in module_name.split(".")):
        raise InputError(f"{name!r} must have the form module:function.")
    search_working_folder()
    try:
        module = importlib.import_module(module_name)
    except ModuleNotFoundError as error:
        raise InputError(f"Cannot import {name}: there is no module named {error.name!r}.") from error
    function = getattr(module, attribute, None)
    if not callable(function):
        known = [name for name, value in vars(module).items() if callable(value) and not name.startswith("_")]
        raise InputError(f"{module_name} has no function {attribute!r}. {suggest(attribute, known)}".rstrip())
    return function


def _from_name(name: str) -> object:
    if name.startswith(COMPILED):
        return CompiledEnv.make(name.removeprefix(COMPILED))
    if name.startswith(("unity:", "pettingzoo:")):
        raise InputError(f"{name} holds groups of agents, and this needs an env of one agent.")
    if name.startswith("dmc:"):
        domain, dash, task = name.removeprefix("dmc:").partition("-")
        if not dash:
            raise InputError(f"{name!r} must have the form dmc:DOMAIN-TASK, as dmc:cheetah-run does.")
        return DMControlEnv(domain, task)
    # Gymnasium's own `module:Env-v0` has a version where a function has an identifier.
    if ":" in name and name.partition(":")[2].isidentifier():
        return import_function(name)()
    search_working_folder()
    if is_atari(name) and "-ram" not in name:
        return AtariFrames(make_gymnasium(name, frameskip=1, obs_type="grayscale"))
    return make_gymnasium(name)


def make_env(source: EnvSource) -> EnvBase:
    """A new env from a name, a function, or an env to copy."""
    if isinstance(source, str):
        env = _from_name(source)
    elif isinstance(source, AnyEnv):
        try:
            env = copy.deepcopy(source)
        except Exception as error:
            raise InputError(f"The env cannot be copied ({error}). Pass a function that makes one.") from error
    else:
        env = source() if callable(source) and not is_pettingzoo(source) else source
    if isinstance(env, gymnasium.Env | VectorEnv):
        return GymWrapper(env, categorical_action_encoding=True)
    if is_pettingzoo(env):
        raise GroupsError("The env is PettingZoo's, with groups of agents, and this needs an env of one agent.")
    if not isinstance(env, EnvBase):
        raise InputError(f"Expected a Gymnasium or Canter env from {source!r}, but got a {type(env).__name__}.")
    return env


def make_batch(source: EnvSource, count: int, *, watch: Watch = lambda env: env) -> EnvBase:
    """`count` envs side by side. An env that is a batch already keeps its own size."""
    if isinstance(source, str) and source.startswith(COMPILED):
        return CompiledEnv.make(source.removeprefix(COMPILED), count)
    made = [make_env(source)]
    if len(made[0].batch_size) > 1:
        raise InputError(f"Training needs an env with at most one batch dimension, not {list(made[0].batch_size)}.")
    if made[0].batch_size:
        return made[0]
    watch(made[0])
    return SerialEnv(count, lambda: made.pop() if made else watch(make_env(source)))
