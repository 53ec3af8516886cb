"""Trying an env before training on it."""

import contextlib
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import torch

from canter.data.columns import Row
from canter.data.keys import under
from canter.data.specs import Bounded
from canter.envs import EnvBase, SerialEnv
from canter.envs.libs.groups import GroupEnv
from canter.envs.rollout import Rollout
from canter.envs.seeding import keeping_generators
from canter.errors import DivergedError, InputError
from canter.training.agents.task import DONE, Task
from canter.training.loop.base import ALONE, check_finite
from canter.training.loop.checks import StepCheck, check_one_reward
from canter.training.settings.base import AgentSettings, changed
from canter.training.settings.multi_agent import GROUPS, GroupPPOSettings, UnitySettings
from canter.training.sources.envs import EnvSource, GroupsError, gives_one_env, make_batch
from canter.training.sources.recipe import Recipe
from canter.training.sources.scenes import make_scenes, tasks_in
from canter.training.sources.survey import say_text_is_left_out, with_images

_CHUNK = 20


@dataclass(frozen=True)
class Findings:
    """`lines` say what training would see, and `doubts` what may be a mistake though it stops nothing."""

    lines: list[str]
    doubts: list[str]


def check(source: EnvSource, steps: int = 400, seed: int = 0, **changes: object) -> Findings:
    """Take random steps under the checks that training makes. An InputError says what would stop it.

    `changes` are settings that say how envs are made, such as `env_kwargs` and `wrappers`.
    """
    if steps < 1 or not 0 <= seed < 2**32:
        raise InputError("A check needs at least one step, and a seed of 32 bits.")
    kind = UnitySettings if isinstance(source, str) and source.startswith("unity:") else GroupPPOSettings
    settings: AgentSettings = changed(kind(), changes)
    settings.check()
    with keeping_generators(), contextlib.closing(_made(source, settings, seed)) as env:
        tasks, checked = _tasks(source, env, Recipe.of(settings))
        taken, episodes, seconds, strays = 0, 0, 0.0, dict[str, str]()
        say_text_is_left_out(env)
        tasks = with_images(tasks, env, None)
        Rollout(env).run(2)  # Or a normaliser would have nothing to be frozen at.
        opening = [next(_batches(env, _CHUNK, seed))[0] for _ in range(2)]
        for columns, spent in _batches(env, steps, seed):
            taken, seconds = taken + columns[DONE].size, seconds + spent
            episodes += int(columns[DONE].sum())
            try:
                checked(columns, taken)
            except DivergedError as error:
                raise InputError(f"{error} Rewards and observations must be finite.") from error
            strays = _strays(tasks, columns) | strays
    lines = [line for name, task in tasks.items() for line in _described(name, task)]
    lines.append(f"{taken:,} steps at {taken / seconds:,.0f} a second, in which {episodes:,} episodes ended")
    doubts = list(strays.values())
    if any(not np.array_equal(column, opening[1][key]) for key, column in opening[0].items()):
        doubts.append("One seed gave two different episodes. Call super().reset(seed=seed), and use self.np_random.")
    if not episodes:
        doubts.append("No episode ended. If none ever does, add a time limit, or no return will be logged.")
    return Findings(lines, doubts)


def _made(source: EnvSource, settings: AgentSettings, seed: int) -> EnvBase:
    if isinstance(source, str) and source.startswith(GROUPS):
        return make_scenes(source, settings, 1, seed)
    try:
        return make_batch(source, 1, recipe=Recipe.of(settings))
    except GroupsError:
        return make_scenes(source, settings, 1, seed)


def _tasks(source: EnvSource, env: EnvBase, recipe: Recipe) -> tuple[dict[str, Task], Callable[[Row, int], None]]:
    if isinstance(env.envs[0] if isinstance(env, SerialEnv) else env, GroupEnv):
        tasks = tasks_in(env)
        for task in tasks.values():
            task.action_masks()
        return tasks, check_finite
    check_one_reward(env)
    if env.batch_size.numel() == 1 and gives_one_env(source, env, recipe):
        raise InputError("The function returns the same env each time. Each call must make a new one.")
    return {ALONE: Task.of(env)}, StepCheck(Task.of(env), env.reward_key)


def _batches(env: EnvBase, steps: int, seed: int) -> Iterator[tuple[Row, float]]:
    """With the seconds that each took."""
    torch.default_generator.manual_seed(seed)
    env.eval()._set_seed(seed)
    loop = Rollout(env)
    for start in range(0, steps, _CHUNK):
        began = time.perf_counter()
        columns = loop.run(min(_CHUNK, steps - start))
        yield columns, time.perf_counter() - began


def _strays(tasks: dict[str, Task], columns: Row) -> dict[str, str]:
    found = {}
    for name, task in tasks.items():
        for key, spec in task.observation_specs.items():
            at = under(name, key) if name else key
            values = torch.from_numpy(columns[at][columns[name, "mask"]] if name else columns[at])
            if isinstance(spec, Bounded) and (outside := values[(values < spec.low) | (values > spec.high)]).numel():
                found[repr(at)] = f"{at!r} reached {outside[0].item():g}, outside its bounds. It is used as it is."
    return found


def _described(group: str, task: Task) -> Iterator[str]:
    prefix, masked = f"{group}: " * bool(group), task.action_masks().covered
    for part in task.seen.parts:
        role = "image" if part.key in task.images else "mask" if part.key in task.masks else "observation"
        yield f"{prefix}{role} {part.key!r}: {part.spec}"
    for key, spec in task.action_specs.items():
        where = " beside the observation" if task.apart else ""
        yield f"{prefix}action {key!r}: {spec}" + f", under a mask{where}" * (key in masked)
