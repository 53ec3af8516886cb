"""From `unity:PATH`, `unity:editor` and `pettingzoo:MODULE` to envs of groups of agents."""

from canter.envs import EnvBase, PettingZooWrapper, SerialEnv, UnityMLAgentsEnv
from canter.errors import InputError, require
from canter.training.agents.task import Task
from canter.training.settings.base import AgentSettings
from canter.training.settings.multi_agent import UnitySettings
from canter.training.sources.envs import import_function

EDITOR = "unity:editor"


def function_name(name: str) -> str:
    """`pettingzoo:MODULE` stands for `pettingzoo:MODULE:parallel_env`."""
    rest = name.removeprefix("pettingzoo:")
    return rest if ":" in rest else f"{rest}:parallel_env"


def scene_name(source: object) -> str:
    if not isinstance(source, str):
        raise InputError(f"This run needs an env of the form pettingzoo:MODULE or unity:PATH, not {source!r}.")
    return source


def make_scenes(name: str, settings: AgentSettings, count: int, seed: int) -> EnvBase:
    """`count` seeded envs along a batch dimension."""
    kind, _, place = name.partition(":")
    if kind == "pettingzoo" and place:
        require("pettingzoo", "pettingzoo")
        make = import_function(function_name(name))
        env = SerialEnv(count, lambda: PettingZooWrapper(make(), seed=seed))
        env._set_seed(seed)
        return env
    if kind != "unity" or not place or not isinstance(settings, UnitySettings):
        forms = "unity:PATH or unity:editor" if isinstance(settings, UnitySettings) else "pettingzoo:MODULE"
        raise InputError(f"This run needs an env of the form {forms}, not {name!r}.")
    return UnityMLAgentsEnv(
        None if name == EDITOR else place,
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


def member_of(env: EnvBase) -> PettingZooWrapper | UnityMLAgentsEnv:
    member = env.envs[0] if isinstance(env, SerialEnv) else env
    assert isinstance(member, PettingZooWrapper | UnityMLAgentsEnv)
    return member


def tasks_in(env: EnvBase) -> dict[str, Task]:
    return {name: Task(group.observations, group.actions) for name, group in member_of(env).group_layouts.items()}
