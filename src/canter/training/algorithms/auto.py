"""Choosing an algorithm from an env's spaces and the number of steps."""

import contextlib
import math
from collections.abc import Mapping
from dataclasses import dataclass

from canter.envs.libs.simulator import is_simulator
from canter.envs.seeding import keeping_generators
from canter.errors import InputError
from canter.modules.masks import choice_counts
from canter.training.agents.decoders import ContinuousAction, DiscreteAction, is_discrete
from canter.training.agents.task import Task
from canter.training.algorithms.registry import built_in_settings, find_algorithm
from canter.training.settings.base import AgentSettings, canonical, changed
from canter.training.settings.multi_agent import GROUPS
from canter.training.sources.calls import method_of
from canter.training.sources.envs import TORCH, EnvSource, GroupsError, make_env
from canter.training.sources.goals import goal_keys
from canter.training.sources.recipe import Recipe

_FEW_STEPS = 300_000  # Up to here, replay's reuse of each step is worth its time.
_FEW_CHOICES = 32  # Q-learning must try each action in each state.
_SHAPING = "steps", "env_kwargs", "wrappers", "max_episode_steps", "frame_stack"


@dataclass(frozen=True)
class Choice:
    """An `algorithm`, the `reason` for it, and whether it is to learn in hindsight, by `her`."""

    algorithm: str
    reason: str = ""
    her: bool = False


def choose(env: EnvSource, given: Mapping[str, object]) -> Choice:
    """The best that has all the settings that the user has `given`. It may make one env, and closes it unstepped."""
    given = {canonical(name): value for name, value in given.items()}
    best, *others = choices = _ranked(env, given)
    kind = env if isinstance(env, str) else ""
    lacking = [
        (given.keys() & built_in_settings()) - vars(find_algorithm(x.algorithm, kind).settings()).keys()
        for x in choices
    ]
    for other, lacks in zip(others, lacking[1:], strict=True):
        if lacking[0] and not lacks:
            return Choice(other.algorithm, f"{best.algorithm} has no setting {min(lacking[0])}, and it has")
    return best


def _ranked(env: EnvSource, given: Mapping[str, object]) -> list[Choice]:
    """The best, and then those that could train in the env too."""
    groups = isinstance(env, str) and env.startswith(GROUPS)
    if dataset := given.get("dataset"):
        if groups or str(dataset).lower().endswith(".demo"):
            return [Choice("bc", "the dataset is of a group's agents, or a recording, and those are cloned")]
        return [
            Choice("iql", "there is a dataset, and it learns from one with few settings to get right"),
            Choice("bc"),
        ]
    if is_simulator(env) or (isinstance(env, str) and env.startswith(TORCH)):
        return [
            Choice("ppo", "the env is on tensors, and gives steps faster than replay could use them"),
            Choice("sac"),
        ]
    settings = changed(AgentSettings(), {name: given[name] for name in _SHAPING if name in given})
    if not groups:
        recipe, steps = Recipe.of(settings), settings.steps if "steps" in given else None
        with contextlib.suppress(GroupsError), keeping_generators(), contextlib.closing(make_env(env, recipe)) as made:
            task = Task.of(made)
            wanted = given.get("her", True) and given.get("memory") in (None, "none") and settings.frame_stack == 1
            her = bool(wanted and goal_keys(task) and method_of(made, "compute_reward"))
            return _by_spaces(task, her, made.batch_size.numel(), steps)
    return [Choice("ppo", "the env has groups of agents")]


def _by_spaces(task: Task, her: bool, envs: int, steps: int | None) -> list[Choice]:
    discrete = is_discrete(task)
    try:
        (DiscreteAction if discrete else ContinuousAction)(task)
    except InputError:
        return [Choice("ppo", "the actions are of mixed kinds, unbounded or very many, and only it takes those")]
    kind, replaying = ("discrete", "dqn") if discrete else ("continuous", "sac")
    choices = math.prod(math.prod(choice_counts(spec) or ()) for spec in task.action_specs.values())
    if her:
        best = Choice(replaying, f"the env has goals, which are learnt in hindsight, and {kind} actions", her=True)
    elif envs > 1:
        best = Choice("ppo", f"the env is a batch of {envs}, which gives steps faster than replay could use them")
    elif steps is not None and steps > _FEW_STEPS:
        best = Choice("ppo", f"with {steps:,} steps to learn from, it is the quickest")
    elif not discrete:
        best = Choice("sac", "the actions are continuous and bounded, and it needs few steps for those")
    elif steps is not None and choices <= _FEW_CHOICES:
        best = Choice("dqn", f"there are {choices} actions, and replay makes the most of {steps:,} steps")
    else:
        best = Choice("ppo", "the actions are discrete, and it is the steadiest for those")
    return [best, *map(Choice, dict.fromkeys(("ppo", replaying, "sac")))]
