"""Putting a run together from its algorithm, env and settings, and putting its agent together from a checkpoint."""

import contextlib
import dataclasses
import sys
from collections.abc import Iterator
from functools import partial

import torch

from canter.data.files import State
from canter.envs import EnvBase
from canter.envs.seeding import keeping_generators
from canter.errors import InputError
from canter.graphs.cpu import seal
from canter.training.agents.agent import Agent
from canter.training.agents.groups import GroupAgents
from canter.training.agents.networks import check_encoder
from canter.training.agents.normalizer import Normalizer
from canter.training.agents.policy import Policy
from canter.training.agents.sizes import Sizes
from canter.training.agents.task import Task
from canter.training.agents.values import Critics
from canter.training.agents.weights import load_policy
from canter.training.loop.base import ALONE, Loop
from canter.training.loop.cast import Cast, play_cast
from canter.training.loop.envs import Envs, play_anew
from canter.training.loop.episodes import Episode
from canter.training.loop.groups import Groups, play_scenes
from canter.training.loop.hardware import (
    check_first,
    choose_device,
    choose_threads,
    has_cxx_compiler,
    prepare,
    set_threads_as_trained,
)
from canter.training.loop.heap import keeping_freed_memory
from canter.training.loop.off_policy import OffPolicyLoop
from canter.training.loop.offline import OfflineLoop
from canter.training.loop.on_policy import OnPolicyLoop
from canter.training.loop.transfer import check_alike, donors_for, take_over, warn_of_normalizer
from canter.training.settings.base import AgentSettings, Algorithm, DatasetSettings, Settings, changed, portable
from canter.training.settings.cloning import GroupBCSettings
from canter.training.settings.grpo import GRPOSettings
from canter.training.settings.memory import remembers
from canter.training.settings.multi_agent import GroupPPOSettings
from canter.training.settings.off_policy import OffPolicySettings
from canter.training.settings.on_policy import RolloutSettings
from canter.training.sources.budget import check, evaluation, networks
from canter.training.sources.datasets import demo_in, load_dataset
from canter.training.sources.env_watch import agents_in
from canter.training.sources.envs import EnvSource
from canter.training.sources.scenes import make_scenes


@contextlib.contextmanager
def open_loop(
    algorithm: Algorithm, source: EnvSource, settings: Settings, tasks: dict[str, Task] | None = None
) -> Iterator[Loop]:
    """The settings' class says which loop. Whatever has been started is closed, even if building fails.

    A loop that is to load a state is given its `saved_tasks`, and sees its envs as that one did.
    """
    if isinstance(settings, AgentSettings) and settings.compile and not has_cxx_compiler():
        print("canter: no C++ compiler was found, so the update runs without compiling.", file=sys.stderr)
        settings = dataclasses.replace(settings, compile=False)
    with contextlib.ExitStack() as stack:
        yield _loop(algorithm, source, settings, stack, tasks or {})


def saved_tasks(state: State) -> dict[str, Task]:
    groups = state.get("groups", {ALONE: state})
    return {name: Task.from_state(group["task"]) for name, group in groups.items() if "task" in group}


def _loop(
    algorithm: Algorithm, source: EnvSource, settings: Settings, stack: contextlib.ExitStack, tasks: dict[str, Task]
) -> Loop:
    kind = algorithm.learner_class()
    if isinstance(settings, AgentSettings):
        check_first(settings, source)

    def policy_for(task: Task) -> Policy:
        assert isinstance(settings, AgentSettings)
        check_encoder(policy := kind.make_policy(task, settings), settings)
        if remembers(settings) and not (policy.recurrent and kind.takes_memory):
            raise InputError(f"The setting memory is not available for {algorithm.name}, which does not train one.")
        return policy.to(device)

    if isinstance(settings, GroupPPOSettings):
        groups = Groups(source, settings, stack, tasks)
        device = prepare(
            _beside(settings, groups.pool.env), agents_in(groups.pool.env, settings), groups.pool.size, stack
        )
        policies = {name: policy_for(task) for name, task in groups.tasks.items()}
        width = groups.team_width(policies)
        return OnPolicyLoop(groups, {name: kind(each, settings, width) for name, each in policies.items()}, settings)
    if isinstance(settings, RolloutSettings | OffPolicySettings):
        envs = Envs(source, settings, settings.num_envs, stack, tasks.get(ALONE))
        device = prepare(_beside(settings, envs.pool.env), [(Sizes.of(envs.task), 1)], envs.pool.size, stack)
        learner = kind(policy_for(envs.task), settings)
        if isinstance(settings, OffPolicySettings):
            return OffPolicyLoop(envs, learner, settings)
        return OnPolicyLoop(envs, {ALONE: learner}, settings)
    if isinstance(settings, DatasetSettings):
        demo = demo_in(settings)
        stage: Cast | Envs
        if isinstance(settings, GroupBCSettings):
            stage = Cast(source, settings, demo, stack, tasks.get(ALONE))
        else:
            stage = Envs(source, settings, 1, stack, tasks.get(ALONE))
        device = prepare(settings, [(Sizes.of(stage.task), 1)], 1, stack)
        learner = kind(policy_for(stage.task), settings)
        return OfflineLoop(stage, learner, load_dataset(settings, stage.task, demo), settings)
    assert isinstance(settings, GRPOSettings)
    from canter.training.loop.language import LanguageLoop  # Only it needs Transformers.

    torch.set_num_threads(choose_threads(settings))
    loop = LanguageLoop(kind, source, settings, choose_device(settings))
    if loop.device.type == "cpu":
        stack.enter_context(keeping_freed_memory())
    return loop


def _beside(settings: AgentSettings, env: EnvBase) -> AgentSettings:
    """With an automatic device, the networks go where an env on tensors is."""
    there = env.on_tensors and env.device is not None and env.device.type != "cpu"
    if there and settings.device == "cpu":
        print(f"canter: the env is on {env.device}, and the networks on the CPU. Try --device auto.", file=sys.stderr)
    return dataclasses.replace(settings, device=str(env.device)) if there and settings.device == "auto" else settings


def _policies(algorithm: Algorithm, settings: AgentSettings, state: State) -> dict[str, Policy]:
    policies = {}
    for name, saved in state.get("groups", {ALONE: state}).items():
        check([networks(settings, Sizes.of(task := Task.from_state(saved["task"])))], settings)
        policies[name] = algorithm.learner_class().make_policy(task, settings).eval()
        load_policy(policies[name], saved["weights"])
    return policies


def load_agent(algorithm: Algorithm, settings: Settings, state: State) -> object:
    """What `canter.load` returns, from a checkpoint alone: without an env, and on the CPU."""
    if isinstance(settings, GRPOSettings):
        return algorithm.learner_class().load_policy(state["model"], settings, state["weights"])
    assert isinstance(settings, AgentSettings)
    settings, agents = portable(settings), {}
    make = partial(algorithm.learner_class().make_policy, settings=settings)
    for name, policy in _policies(algorithm, settings, state).items():
        critics = Critics(policy, settings, state.get("groups", {ALONE: state})[name]["weights"])
        agents[name] = Agent(policy, Normalizer.of(state.get("env", {})), make, critics, settings.frame_stack)
    return GroupAgents(agents, state["group_map"]) if "groups" in state else agents[ALONE]


def present_agent(algorithm: Algorithm, loop: Loop) -> object:
    """What `load_agent` would give from a checkpoint of the loop. A language model is too large to copy."""
    if isinstance(loop.settings, GRPOSettings):
        return vars(vars(loop).get("own", loop))["policy"]
    with keeping_generators():
        return load_agent(algorithm, loop.settings, loop.state_dict())


def start_from(loop: Loop, algorithm: Algorithm, theirs: Settings, state: State) -> str:
    """Give a new loop the weights in the `state` of another run, which had that algorithm and `theirs`. Says what."""
    settings = loop.settings
    if isinstance(settings, GRPOSettings) != isinstance(theirs, GRPOSettings):
        raise InputError(f"{settings.init} is a {algorithm.name} run, whose weights are of another kind.")
    if not (isinstance(settings, AgentSettings) and isinstance(theirs, AgentSettings)):
        vars(loop)["learner"].load_state_dict({"weights": state["weights"], "optimizer": None})
        return "the adapters" if vars(theirs)["lora"] else "the model's weights"
    check_alike(settings, theirs)
    theirs = changed(theirs, {"encoder": settings.encoder if theirs.encoder and settings.encoder else theirs.encoder})
    with keeping_generators():
        saved, said = state.get("groups", {ALONE: state}), []
        for name, donor in donors_for(loop.learners, state, settings.init).items():
            policy = algorithm.learner_class().make_policy(Task.from_state(saved[donor]["task"]), theirs)
            taken = ", ".join(take_over(loop.learners[name], policy, saved[donor]["weights"], theirs))
            said.append(f"for {name} {taken}" if name else taken)
    if isinstance(loop.stage, Envs):
        warn_of_normalizer(loop.stage.pool.state_dict(), learnt := state.get("env", {}), settings.init)
        if any(map(bool, learnt.values())) and loop.stage.take_over(learnt):
            said.append("the env's statistics")
    return "; ".join(said)


def evaluate_saved(
    algorithm: Algorithm, source: EnvSource, settings: Settings, state: State, episodes: int, seed: int
) -> list[Episode]:
    """What `canter eval` reports."""
    if isinstance(settings, GRPOSettings):
        from canter.training.loop.language import evaluate_model

        set_threads_as_trained(settings)
        return evaluate_model(algorithm.learner_class(), source, settings, state["weights"], episodes, seed)
    assert isinstance(settings, AgentSettings)
    check([evaluation(episodes)], settings)
    policies = _policies(algorithm, settings, state)
    set_threads_as_trained(settings, [policy.task for policy in policies.values()])
    for policy in policies.values():  # As in training, whose evaluations these then repeat to the last bit.
        seal(policy)
    if isinstance(settings, GroupPPOSettings):
        return play_scenes(source, settings, policies, episodes, seed)
    if isinstance(settings, GroupBCSettings):
        with contextlib.closing(make_scenes(source, settings, 1, seed)) as env:
            return play_cast(env, policies[ALONE], state["name"], settings, episodes, seed)
    return play_anew(source, settings, policies[ALONE], state["env"], episodes, seed)
