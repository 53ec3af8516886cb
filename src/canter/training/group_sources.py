"""From `unity:PATH`, `unity:editor` and `pettingzoo:MODULE` to envs of groups of agents."""

from pathlib import Path
from typing import Any

from canter.envs import EnvBase, SerialEnv
from canter.envs.libs.groups import Group
from canter.envs.libs.pettingzoo import PettingZooWrapper
from canter.envs.libs.unity.env import UnityMLAgentsEnv
from canter.envs.libs.unity.player import find_executable, is_unity_build
from canter.errors import InputError, require
from canter.training.sources import import_function
from canter.training.task import Task
from canter.training.trust import module_fault, refuse

EDITOR = "unity:editor"


def _function_name(name: str) -> str:
    """`pettingzoo:MODULE` stands for `pettingzoo:MODULE:parallel_env`."""
    rest = name.removeprefix("pettingzoo:")
    return rest if ":" in rest else f"{rest}:parallel_env"


def check_scene_outside(name: str, run: Path) -> None:
    """Opening a run may start the user's own Unity build or a PettingZoo module, but nothing that came with the run."""
    if name.startswith("pettingzoo:"):
        module, _, function = _function_name(name).partition(":")
        refuse(name, module_fault(module, run, calls=function != "parallel_env"), run)
    elif name.startswith("unity:") and name != EDITOR:
        executable = find_executable(name.removeprefix("unity:"))
        # Any step of the path counts: a link in the run folder could lead to any program.
        if any(path.resolve().is_relative_to(run.resolve()) for path in (executable, *executable.parents)):
            refuse(name, "in the run folder", run)
        refuse(name, None if is_unity_build(executable.resolve()) else "not a Unity build", run)


def make_scenes(name: Any, settings: Any, count: int, seed: int) -> EnvBase:
    """`count` seeded envs along a batch dimension."""
    kind, _, place = name.partition(":") if isinstance(name, str) else ("", "", "")
    if kind == "pettingzoo" and place:
        require("pettingzoo", "pettingzoo")
        make = import_function(_function_name(name))
        env = SerialEnv(count, lambda: PettingZooWrapper(make(), seed=seed))
        env._set_seed(seed)
        return env
    if kind != "unity" or not place or not hasattr(settings, "time_scale"):
        forms = "unity:PATH or unity:editor" if hasattr(settings, "time_scale") else "pettingzoo:MODULE"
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


def member_of(env: Any) -> Any:
    return env.envs[0] if isinstance(env, SerialEnv) else env


def groups_in(env: EnvBase) -> dict[str, Group]:
    return member_of(env).group_layouts


def tasks_in(env: EnvBase) -> dict[str, Task]:
    return {name: Task(group.observations, group.actions) for name, group in groups_in(env).items()}


def reseed(env: EnvBase, name: str, seed: int) -> None:
    if name != EDITOR:  # Its seed is fixed once it has connected.
        env._set_seed(seed)
