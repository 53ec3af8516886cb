"""From `unity:PATH`, `unity:editor` and PettingZoo's envs, named or passed, to envs of groups of agents."""

import dataclasses
import warnings
from collections.abc import Callable
from functools import partial

import torch

from canter.envs import EnvBase, PettingZooWrapper, SerialEnv, UnityMLAgentsEnv, VmasEnv
from canter.envs.copying import Copies, with_own_generators
from canter.envs.libs.groups import GroupEnv
from canter.envs.libs.pettingzoo import is_pettingzoo
from canter.errors import InputError, require
from canter.training.agents.task import Task
from canter.training.settings.base import AgentSettings, refuse
from canter.training.settings.code import import_function
from canter.training.settings.multi_agent import VMAS, ZOO, UnitySettings
from canter.training.sources.envs import EnvSource, Watch, call_maker
from canter.training.sources.recipe import Recipe

EDITOR = "unity:editor"
_VMAS_STEPS = 100  # Of an episode. Most scenarios have no limit of their own.


def function_name(name: str) -> str:
    """`pettingzoo:MODULE` stands for `pettingzoo:MODULE:parallel_env`."""
    rest = name.removeprefix(ZOO)
    return rest if ":" in rest else f"{rest}:parallel_env"


def _game_maker(source: object) -> Callable[..., object]:
    require("pettingzoo", "pettingzoo")
    if is_pettingzoo(source):
        return Copies(source)
    if isinstance(source, str) and ":" in source and source != ZOO and not source.startswith("unity:"):
        return import_function(function_name(source))
    if not callable(source):
        raise InputError(f"This run needs a PettingZoo env, its function or pettingzoo:MODULE, not {source!r}.")
    return source


def _games(source: object, count: int, seed: int, recipe: Recipe, watch: Watch) -> EnvBase:
    make = _game_maker(source)

    def member() -> EnvBase:
        env = PettingZooWrapper(recipe.wrap(call_maker(make, recipe)), seed=seed)
        env.record_info(recipe.info_keys)
        return with_own_generators(env) if isinstance(make, Copies) else env

    first = [watch(member())]
    env = SerialEnv(count, lambda: first.pop() if first else watch(member()))
    env._set_seed(seed)
    return env


def _scenario(name: str, count: int, seed: int, device: torch.device | None, options: dict[str, object]) -> EnvBase:
    make: Callable[..., EnvBase] = partial(VmasEnv, name, count, seed=seed, device=device, agent_flags=True)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*passed but not used")
        try:
            return make(**options)
        except UserWarning as error:
            raise InputError(f"env_kwargs do not fit vmas:{name}: {str(error).partition(' passed')[0]}.") from None


def make_scenes(
    source: EnvSource,
    settings: AgentSettings,
    count: int,
    seed: int,
    *,
    watch: Watch = lambda env: env,
    device: torch.device | None = None,
) -> EnvBase:
    """`count` seeded envs along a batch dimension."""
    if isinstance(source, str) and source.startswith(VMAS):
        refuse(settings, ("wrappers", "info_keys"), "VMAS")
        dataclasses.replace(Recipe.of(settings), max_episode_steps=0).refuse_transforms("groups of agents")
        options = {"max_steps": settings.max_episode_steps or _VMAS_STEPS, **settings.env_kwargs}
        return watch(_scenario(source.removeprefix(VMAS), count, seed, device, options))
    (recipe := Recipe.of(settings)).refuse_transforms("groups of agents. Use the env's own arguments, or a wrapper")
    if not isinstance(settings, UnitySettings):
        return _games(source, count, seed, recipe, watch)
    kind, _, place = str(source).partition(":")
    if kind != "unity" or not place:
        raise InputError(f"This run needs an env of the form unity:PATH or unity:editor, not {source!r}.")
    return UnityMLAgentsEnv(
        None if source == EDITOR else place,
        seed=seed,
        no_graphics=settings.no_graphics,
        time_scale=settings.time_scale,
        environment_parameters=settings.environment_parameters(),
        num_workers=count,
        num_areas=settings.num_areas,
        max_agents=settings.max_agents,
        probe_steps=settings.probe_steps,
        base_port=settings.port or None,
        timeout_wait=settings.timeout,
    )


def member_of(env: EnvBase) -> GroupEnv:
    member = env.envs[0] if isinstance(env, SerialEnv) else env
    assert isinstance(member, GroupEnv)
    return member


def tasks_in(env: EnvBase) -> dict[str, Task]:
    return {
        name: Task.of_codecs(group.observations, group.actions) for name, group in member_of(env).group_layouts.items()
    }
