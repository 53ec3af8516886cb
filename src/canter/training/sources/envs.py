"""From what the user names or passes to envs."""

import dataclasses
import os
from collections.abc import Callable, Mapping
from functools import partial
from typing import TypeVar, cast

import gymnasium
from gymnasium.vector import VectorEnv

from canter.envs import (
    CompiledEnv,
    DMControlEnv,
    EnvBase,
    GymWrapper,
    IsaacLabWrapper,
    SerialEnv,
    TorchEnv,
    TransformedEnv,
)
from canter.envs.copying import Copies, with_own_generators
from canter.envs.libs.atari import AtariFrames, is_atari
from canter.envs.libs.gym import make_gymnasium
from canter.envs.libs.interface import not_an_env
from canter.envs.libs.pettingzoo import is_pettingzoo
from canter.envs.libs.simulator import Simulator, is_simulator
from canter.envs.seeding import keeping_generators
from canter.envs.serial import simulators_of
from canter.errors import InputError
from canter.training.settings.base import AgentSettings, changed
from canter.training.settings.code import import_function, search_working_folder
from canter.training.settings.multi_agent import GROUPS
from canter.training.sources.recipe import Recipe, misfit

AnyEnv = EnvBase | gymnasium.Env | VectorEnv
EnvSource = str | os.PathLike[str] | AnyEnv | Callable[..., AnyEnv]  # A name, an env to copy, or what makes one.
Watch = Callable[[EnvBase], EnvBase]  # Is shown each env of a batch as it is made, and hands it back.
SettingsT = TypeVar("SettingsT", bound=AgentSettings)
_PLAIN = Recipe()
COMPILED, TORCH = "compiled:", "torch:"


class GroupsError(InputError):
    """What was taken for an env of one agent has turned out to be PettingZoo's."""


def _names_function(name: str) -> bool:
    # Gymnasium's own `module:Env-v0` has a version where a function has an identifier.
    return name.partition(":")[2].isidentifier()


def _from_name(name: str, recipe: Recipe) -> object:
    if name.startswith((COMPILED, TORCH)):
        return _own_batch(name, None, recipe)
    if name.startswith(GROUPS):
        raise InputError(f"{name} holds groups of agents, and this needs an env of one agent.")
    if name.startswith("dmc:"):
        domain, _, task = name.removeprefix("dmc:").partition("-")
        if not task:
            raise InputError(f"{name!r} must have the form dmc:DOMAIN-TASK, as dmc:cheetah-run does.")
        return recipe.call(partial(DMControlEnv, domain, task), name)
    if _names_function(name):
        return recipe.call(import_function(name), name)
    search_working_folder()
    try:
        if is_atari(name):
            return AtariFrames(make_gymnasium(name, **{"frameskip": 1, "obs_type": "grayscale", **recipe.env_kwargs}))
        return make_gymnasium(name, **recipe.env_kwargs)
    except TypeError as error:
        if not recipe.env_kwargs:
            raise
        raise InputError(f"env_kwargs do not fit {name}: {str(error).partition(' was raised from')[0]}.") from error


def _own_batch(name: str, count: int | None, recipe: Recipe) -> EnvBase:
    task = name.partition(":")[2]
    if recipe.env_kwargs:
        raise InputError(f"{name} takes no env_kwargs. Gymnasium's own {task} does.")
    if name.startswith(TORCH):
        return TorchEnv.make(task, count, device=recipe.device, max_steps=recipe.max_episode_steps or None)
    return CompiledEnv.make(task, count)


def takes(source: EnvSource, keywords: Mapping[str, object]) -> bool:
    """Whether envs can be made from `source` with these arguments, as far as can be told without making one."""
    if isinstance(source, str):
        function = _names_function(source) and not source.startswith((*GROUPS, "dmc:"))
        return not (function and misfit(import_function(source), keywords)) and not source.startswith((COMPILED, TORCH))
    return callable(made := repeatable(source)) and not isinstance(made, Copies) and not misfit(made, keywords)


def evaluated_in(source: EnvSource, settings: SettingsT) -> tuple[EnvSource, SettingsT]:
    """Where a run on `source` is evaluated, and its settings with that env's arguments."""
    if not (other := settings.eval_env):
        return source, changed(settings, {"env_kwargs": settings.env_kwargs | settings.eval_env_kwargs})
    other.check_named("eval_env")
    given = str(other) if other.given is None else other.given
    if not (isinstance(given, str | AnyEnv) or callable(given) or is_pettingzoo(given)):
        raise InputError(f"eval_env must be an env, its name or what makes it, not a {type(given).__name__}.")
    found = repeatable(given)
    return found, changed(settings, {"env_kwargs": settings.eval_env_kwargs})


def repeatable(source: EnvSource) -> EnvSource:
    """An env as what makes true copies of it, which survives being sent to a worker. Other sources stay as they are.

    A simulator on tensors is never copied.
    """
    if is_simulator(source) or simulator_in(source):
        return source
    return Copies(source) if isinstance(source, AnyEnv) or is_pettingzoo(source) else source


def call_maker(make: Callable[..., object], recipe: Recipe) -> object:
    if isinstance(make, Copies) and recipe.env_kwargs:
        raise InputError("An env that has been made already takes no env_kwargs. Pass its id, class or function.")
    return recipe.call(make, getattr(make, "__name__", "the env's function"))


def make_env(source: EnvSource, recipe: Recipe = _PLAIN) -> EnvBase:
    """A new env from a name, a function, or an env to copy."""
    if isinstance(source := repeatable(source), str):
        env = _from_name(source, recipe)
    else:
        env = call_maker(source, recipe) if callable(source) else source
    if env is source and recipe.env_kwargs:
        raise InputError("An env that has been made already takes no env_kwargs. Pass its id, class or function.")
    if is_simulator(env):
        env = cast(Simulator, recipe.wrapped(env))
        env = IsaacLabWrapper(
            env, borrowed=is_simulator(source), info_keys=tuple(recipe.info_keys), action_limit=recipe.action_limit
        )
        return recipe.transformed(env)
    if is_pettingzoo(env):
        raise GroupsError("The env is PettingZoo's, with groups of agents, and this needs an env of one agent.")
    env = recipe.wrap(env) if isinstance(env, AnyEnv) else env
    if isinstance(env, gymnasium.Env | VectorEnv):
        env = GymWrapper(env, categorical_action_encoding=True)
    if not isinstance(env, EnvBase):
        raise not_an_env(env)
    for adapter in adapters_in(env):
        adapter.record_scores()
        adapter.record_info(recipe.info_keys)
    return with_own_generators(env) if isinstance(source, Copies) else env


def simulator_in(env: object) -> IsaacLabWrapper | None:
    """The one beneath any transforms, of which there cannot be a second."""
    return (
        simulator_in(env.base_env)
        if isinstance(env, TransformedEnv)
        else env
        if isinstance(env, IsaacLabWrapper)
        else None
    )


def adapters_in(env: EnvBase) -> list[GymWrapper]:
    if isinstance(env, SerialEnv | TransformedEnv):
        return [x for inner in (env.envs if isinstance(env, SerialEnv) else [env.base_env]) for x in adapters_in(inner)]
    return [env] if isinstance(env, GymWrapper) else []


def make_batch(
    source: EnvSource,
    count: int,
    mask_apart: bool | None = None,
    *,
    recipe: Recipe = _PLAIN,
    watch: Watch = lambda env: env,
) -> EnvBase:
    """`count` envs side by side. An env that is a batch already keeps its own size.

    `mask_apart` says whether they give an action mask beside the observation. Without it, the first is asked.
    """
    if isinstance(source, str) and source.startswith((COMPILED, TORCH)):
        return make_env(partial(_own_batch, source, count, recipe), dataclasses.replace(recipe, env_kwargs={}))
    made = [make_env(source := repeatable(source), recipe)]
    if len(made[0].batch_size) > 1:
        raise InputError(f"Training needs an env with at most one batch dimension, not {list(made[0].batch_size)}.")
    if mask_apart is None and isinstance(made[0], GymWrapper):
        with keeping_generators():
            mask_apart = made[0].offers_mask()

    def member() -> EnvBase:
        env = made.pop() if made else make_env(source, recipe)
        if mask_apart and isinstance(env, GymWrapper):
            env.record_mask()
        return env

    if made[0].batch_size:
        return member()
    first = [watch(member())]
    return SerialEnv(count, lambda: first.pop() if first else watch(member()))


def gives_one_env(source: EnvSource, made: EnvBase, recipe: Recipe = _PLAIN) -> bool:
    """Whether a function returns what lies behind `made` again, when it is asked for another."""
    function = not isinstance(source, Copies) and (not isinstance(source, str) or _names_function(source))
    if simulator_in(made):  # It may be the only one that a process can have.
        return False
    if not function or (isinstance(made, SerialEnv) and made.num_workers > 1):
        return False
    with keeping_generators():
        other = make_env(source, recipe)
    if not (same := simulators_of(other)[0] is simulators_of(made)[0]):
        other.close()
    return same
