"""Behaviour cloning for one of a scene's groups. In evaluation, any other groups act at random."""

import contextlib
from pathlib import Path
from typing import Any

from tensordict.nn import TensorDictSequential

from canter.envs import EnvBase
from canter.envs.libs.unity.env import codecs_of
from canter.errors import InputError
from canter.modules import RandomPolicy
from canter.training.agent import Agent
from canter.training.cloning import BCTrainer, Cloner, demo_in, examples
from canter.training.group_agents import group_policy, play
from canter.training.group_sources import make_scenes, reseed, tasks_in
from canter.training.task import Task
from canter.training.trainer import Report, Trainer


class GroupBCTrainer(Trainer):
    """A recording describes its own task, so with one and no evaluation the scene is never started."""

    env: EnvBase | None = None

    def __init__(self, source: Any, settings: Any) -> None:
        super().__init__(source, settings)
        demo = demo_in(settings)
        if demo is None or settings.eval_episodes:
            self.env = make_scenes(source, settings, 1, settings.seed)
        tasks = {} if self.env is None else tasks_in(self.env)
        if demo is not None:
            self.name, self.task = demo.behavior.name, Task(*codecs_of(demo.behavior))
        else:
            self.name = settings.group or (next(iter(tasks)) if len(tasks) == 1 else "")
            if self.name not in tasks:
                raise InputError(f"Say with --group which of {list(tasks)} the dataset is for.")
            self.task = tasks[self.name]
        if tasks:  # Before training, not after it.
            _cast(tasks, self.task, self.name, settings.group)
        self.policy = BCTrainer.make_policy(self.task, settings).to(self.device)
        self.cloner = Cloner(self, self.policy, self.task, examples(settings, self.task, demo))

    def iterate(self) -> Report:
        return self.cloner.iterate()

    def evaluate(self, episodes: int, seed: int) -> list[float]:
        assert self.env is not None
        reseed(self.env, self.source, seed)
        return _play(self.env, self.policy, self.task, self.name, self.settings, episodes, seed)

    def state_dict(self) -> dict[str, Any]:
        return {"task": self.task.state(), "name": self.name, **self.cloner.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.cloner.load_state_dict(state)

    def close(self) -> None:
        if self.env is not None:
            self.env.close()

    @classmethod
    def load_agent(cls, settings: Any, state: dict[str, Any], checkpoint: Path) -> Agent:
        return BCTrainer.load_agent(settings, state, checkpoint)

    @classmethod
    def evaluate_saved(
        cls, source: Any, settings: Any, state: dict[str, Any], checkpoint: Path, episodes: int, seed: int
    ) -> list[float]:
        agent = cls.load_agent(settings, state, checkpoint)
        with contextlib.closing(make_scenes(source, settings, 1, seed)) as env:
            return _play(env, agent.policy, agent.task, state["name"], settings, episodes, seed)


def _cast(tasks: dict[str, Task], task: Task, name: str, chosen: str) -> list[str]:
    """The groups that the clone plays: the chosen one, or those of its name on any team, or the only one it fits.

    Sensors are matched in order, since old recordings do not name them.
    """

    def form(each: Task) -> Any:
        return list(each.observation_specs.values()), each.action_specs

    fitting = [group for group, other in tasks.items() if form(other) == form(task) and chosen in ("", group)]
    named = [group for group in fitting if group.partition("?team=")[0] == name.partition("?team=")[0]]
    if not fitting:
        found = "; ".join(f"{group} has {form(other)}" for group, other in tasks.items())
        raise InputError(f"The data's specs, {form(task)}, do not fit {chosen or 'any group'} in the env: {found}.")
    if not named and len(fitting) > 1:
        raise InputError(f"Say with --group which of {fitting} the dataset is for.")
    return named or fitting


def _play(env: EnvBase, policy: Any, task: Task, name: str, settings: Any, episodes: int, seed: int) -> list[float]:
    tasks = tasks_in(env)
    cast = _cast(tasks, task, name, settings.group)
    clones = TensorDictSequential(
        *[group_policy(g, policy, task, reads=list(tasks[g].observation_specs)) for g in cast]
    )
    others, device = RandomPolicy(env.full_action_spec), next(policy.parameters()).device
    return play(env, lambda data: clones(others(data).to(device)), cast, episodes, seed, settings.eval_max_steps)
