"""A scene in which a clone plays one of the groups, and any others act at random."""

import contextlib
from collections.abc import Mapping
from functools import cached_property, partial

from tensordict.nn import TensorDictSequential

from canter.data.datasets.unity.demo import Demo
from canter.data.files import State
from canter.envs import EnvBase
from canter.envs.libs.unity.env import codecs_of
from canter.errors import InputError
from canter.modules import RandomPolicy
from canter.training.agents.groups import in_group
from canter.training.agents.policy import Policy
from canter.training.agents.task import Task
from canter.training.loop.base import ALONE
from canter.training.loop.episodes import Episode
from canter.training.loop.evaluation import play_groups
from canter.training.settings.cloning import GroupBCSettings
from canter.training.settings.multi_agent import UnitySettings
from canter.training.sources.envs import EnvSource, evaluated_in
from canter.training.sources.scenes import EDITOR, make_scenes, tasks_in
from canter.training.sources.survey import with_images


class Cast:
    """A recording describes its own task, so with one and no evaluation the scene is never started."""

    def __init__(
        self,
        source: EnvSource,
        settings: GroupBCSettings,
        demo: Demo | None,
        stack: contextlib.ExitStack,
        saved: Task | None,
    ) -> None:
        source, settings = evaluated_in(source, settings)
        self.source, self.settings, self._stack = source, settings, stack
        self._make = partial(make_scenes, source, settings, 1, settings.seed)
        tasks = tasks_in(self._env) if demo is None or settings.eval_episodes else {}
        if demo is not None:
            self.name, self.task = demo.behavior.name, Task.of_codecs(*codecs_of(demo.behavior))
        else:
            self.name = settings.group or (next(iter(tasks)) if len(tasks) == 1 else "")
            if self.name not in tasks:
                raise InputError(f"Say with --group which of {list(tasks)} the dataset is for.")
            if saved is None and not isinstance(settings, UnitySettings):
                tasks = with_images(tasks, self._env, None)
            self.task = tasks[self.name]
        if saved is not None:
            saved.check_same(self.task)
            self.task = saved
        if tasks:  # Before training, not after it.
            _cast(tasks, self.task, self.name, settings.group)

    @cached_property
    def _env(self) -> EnvBase:
        """Started when it is first needed, which may be for a hook."""
        return self._stack.enter_context(contextlib.closing(self._make()))

    def evaluate(self, policies: Mapping[str, Policy], episodes: int, seed: int) -> list[Episode]:
        if self.source != EDITOR:  # Its seed is fixed once it has connected.
            self._env._set_seed(seed)
        return play_cast(self._env, policies[ALONE], self.name, self.settings, episodes, seed)

    def state_dict(self) -> State:
        return {"task": self.task.state(), "name": self.name}

    def load_state_dict(self, state: State, steps: int) -> None:
        """Each evaluation seeds the scene, so there is nothing to restore."""


def _cast(tasks: dict[str, Task], task: Task, name: str, chosen: str) -> list[str]:
    """The groups that the clone plays: the chosen one, or those of its name on any team, or the only one it fits.

    Sensors are matched in order, since old recordings do not name them.
    """

    def form(each: Task) -> object:
        return list(each.observation_specs.values()), each.action_specs

    fitting = [group for group, other in tasks.items() if form(other) == form(task) and chosen in ("", group)]
    named = [group for group in fitting if group.partition("?team=")[0] == name.partition("?team=")[0]]
    if not fitting:
        found = "; ".join(f"{group} has {form(other)}" for group, other in tasks.items())
        raise InputError(f"The data's specs, {form(task)}, do not fit {chosen or 'any group'} in the env: {found}.")
    if not named and len(fitting) > 1:
        raise InputError(f"Say with --group which of {fitting} the dataset is for.")
    return named or fitting


def play_cast(
    env: EnvBase, policy: Policy, name: str, settings: GroupBCSettings, episodes: int, seed: int
) -> list[Episode]:
    tasks, others = tasks_in(env), RandomPolicy(env.full_action_spec)
    cast = _cast(tasks, policy.task, name, settings.group)
    clones = TensorDictSequential(*[in_group(group, policy, list(tasks[group].observation_specs)) for group in cast])
    limit = settings.eval_max_steps
    return play_groups(env, lambda data: clones(others(data).to(policy.device)), cast, episodes, seed, limit)
