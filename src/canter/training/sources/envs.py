"""From what the user names or passes to envs."""

import importlib
import os
import sys
from collections.abc import Callable

import gymnasium
from gymnasium.vector import VectorEnv

from canter.envs import CompiledEnv, DMControlEnv, EnvBase, GymWrapper, SerialEnv, TransformedEnv
from canter.envs.copying import Copies, with_own_generators
from canter.envs.libs.atari import AtariFrames, is_atari
from canter.envs.libs.gym import make_gymnasium
from canter.envs.libs.interface import not_an_env
from canter.envs.libs.pettingzoo import is_pettingzoo
from canter.envs.seeding import keeping_generators
from canter.envs.serial import simulators_of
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


def _names_function(name: str) -> bool:
    # Gymnasium's own `module:Env-v0` has a version where a function has an identifier.
    return name.partition(":")[2].isidentifier()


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
    if _names_function(name):
        return import_function(name)()
    search_working_folder()
    if is_atari(name) and "-ram" not in name:
        return AtariFrames(make_gymnasium(name, frameskip=1, obs_type="grayscale"))
    return make_gymnasium(name)


def repeatable(source: EnvSource) -> EnvSource:
    """An env as what makes true copies of it, which survives being sent to a worker. Other sources stay as they are."""
    return Copies(source) if isinstance(source, AnyEnv) or is_pettingzoo(source) else source


def make_env(source: EnvSource) -> EnvBase:
    """A new env from a name, a function, or an env to copy."""
    if isinstance(source := repeatable(source), str):
        env = _from_name(source)
    else:
        env = source() if callable(source) else source
    if isinstance(env, gymnasium.Env | VectorEnv):
        env = GymWrapper(env, categorical_action_encoding=True)
    if is_pettingzoo(env):
        raise GroupsError("The env is PettingZoo's, with groups of agents, and this needs an env of one agent.")
    if not isinstance(env, EnvBase):
        raise not_an_env(env)
    for adapter in _adapters(env):
        adapter.record_scores()
    return with_own_generators(env) if isinstance(source, Copies) else env


def _adapters(env: EnvBase) -> list[GymWrapper]:
    if isinstance(env, SerialEnv | TransformedEnv):
        return [x for inner in (env.envs if isinstance(env, SerialEnv) else [env.base_env]) for x in _adapters(inner)]
    return [env] if isinstance(env, GymWrapper) else []


def make_batch(
    source: EnvSource, count: int, mask_apart: bool | None = None, *, watch: Watch = lambda env: env
) -> EnvBase:
    """`count` envs side by side. An env that is a batch already keeps its own size.

    `mask_apart` says whether they give an action mask beside the observation. Without it, the first is asked.
    """
    if isinstance(source, str) and source.startswith(COMPILED):
        return CompiledEnv.make(source.removeprefix(COMPILED), count)
    made = [make_env(source := repeatable(source))]
    if len(made[0].batch_size) > 1:
        raise InputError(f"Training needs an env with at most one batch dimension, not {list(made[0].batch_size)}.")
    if mask_apart is None and isinstance(made[0], GymWrapper):
        with keeping_generators():
            mask_apart = made[0].offers_mask()

    def member() -> EnvBase:
        env = made.pop() if made else make_env(source)
        if mask_apart and isinstance(env, GymWrapper):
            env.record_mask()
        return env

    if made[0].batch_size:
        return member()
    first = [watch(member())]
    return SerialEnv(count, lambda: first.pop() if first else watch(member()))


def gives_one_env(source: EnvSource, made: EnvBase) -> bool:
    """Whether a function returns what lies behind `made` again, when it is asked for another."""
    function = not isinstance(source, Copies) and (not isinstance(source, str) or _names_function(source))
    if not function or (isinstance(made, SerialEnv) and made.num_workers > 1):
        return False
    with keeping_generators():
        other = make_env(source)
    if not (same := simulators_of(other)[0] is simulators_of(made)[0]):
        other.close()
    return same
