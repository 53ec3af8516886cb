"""Starting from the weights of another run."""

import warnings
from collections.abc import Mapping

import torch
from torch import Tensor

from canter.data.files import State
from canter.data.specs import Bounded
from canter.errors import InputError
from canter.objectives import Atoms
from canter.training.agents.networks import returns_of
from canter.training.agents.normalizer import normalizes_observations
from canter.training.agents.policy import Policy
from canter.training.agents.task import Task
from canter.training.agents.weights import Weights, load_weights
from canter.training.algorithms.learner import Learner
from canter.training.settings.base import AgentSettings

# These decide what a network computes, and leave no trace in the shapes of its weights.
_UNSEEN = "activation", "normalize_observations"
_PARTS = {"batch_norm": "off", "memory": "none"}  # And what an algorithm without the setting has.
_CRITICS = ("critic", "critics", "value")


def check_alike(settings: AgentSettings, theirs: AgentSettings) -> None:
    for name in _UNSEEN:
        if (own := getattr(settings, name)) != (other := getattr(theirs, name)):
            raise InputError(f"{settings.init} was trained with {name} = {other!r}, not {own!r}. Leave {name} out.")
    # Weights that were free would be rescaled by the first update, and the policy lost.
    rescales = vars(settings).get("unit_weights", "off") != "off"
    for name, absent in (_PARTS | ({"unit_weights": "off"} if rescales else {})).items():
        if (own := vars(settings).get(name, absent)) != (other := vars(theirs).get(name, absent)):
            raise InputError(f"{settings.init} has a policy with {name} = {other!r}, and this run one with {own!r}.")


def donors_for(learners: Mapping[str, Learner[AgentSettings]], state: State, init: str) -> dict[str, str]:
    """For each group that takes weights, the group that gives them. One without a group may give to any that fits."""
    if "groups" in state:
        if len(learners) == len(state["groups"]) == 1:
            return {next(iter(learners)): next(iter(state["groups"]))}
        found = {name: name for name in learners if name in state["groups"]}
    else:
        named = state.get("name", "").partition("?team=")[0]
        found = {name: "" for name in learners if len(learners) == 1 or name.partition("?team=")[0] == named}
    if not found:
        theirs = list(state.get("groups", [state.get("name", "one agent")]))
        raise InputError(f"{init} has policies for {theirs}, and this run has the groups {list(learners)}.")
    return found


def take_over(
    learner: Learner[AgentSettings], policy: Policy, theirs: Mapping[str, Tensor], trained_by: AgentSettings
) -> list[str]:
    """Copy the weights of another run's `policy`, and what else of `theirs` fits. Returns what was taken, in words."""
    settings, own = learner.settings, learner.weights()
    _check_policies(learner.policy, policy, settings.init)
    acting, given = (_part(weights, "actor", "encoder", "memory.0") for weights in (own, theirs))
    deviations = {name: acting.pop(name) for name in list(acting) if ".log_std." in name}
    given = {name: tensor for name, tensor in given.items() if ".log_std." not in name}
    # Layers first, so that a misfit is told by one of those and not by the normaliser.
    acting = dict(sorted(acting.items(), key=lambda entry: entry[0].startswith("encoder.")))
    load_weights(acting, given, f"The policy of {settings.init} does not fit this run's")
    if _action_bounds(learner.policy.task) != _action_bounds(policy.task):
        told = f"The actions of {settings.init} had other bounds, so its policy's are scaled to these."
        warnings.warn(told, stacklevel=2)
    taken = ["the policy", *["the normaliser of observations"] * learner.policy.encoder.normalize]
    if "log_std" not in settings.init_skip and deviations and deviations.keys() <= theirs.keys():
        taken += _take(deviations, {name: theirs[name] for name in deviations}, "its deviations")
    scaled, were_scaled = (getattr(each, "normalize_rewards", False) for each in (settings, trained_by))
    # Critics must give the same, in the same units, from the same memory.
    alike = scaled == were_scaled and _outputs(settings) == _outputs(trained_by)
    alike &= _part(own, "memory.1").keys() == _part(theirs, "memory.1").keys()
    for name in _CRITICS if "critics" not in settings.init_skip and alike else ():
        taken += _take(_part(own, name), _part(theirs, name), {"value": "the value network"}.get(name, f"the {name}"))
    if criticised := {"the critic", "the critics"} & set(taken):
        taken += _take(_part(own, "critic_encoder"), _part(theirs, "critic_encoder"), "their normaliser")
        taken += _take(_part(own, "memory.1"), _part(theirs, "memory.1"), "the critics' memory")
    if scaled and (
        criticised or (were_scaled and learner.policy.kind == "greedy")
    ):  # Whose values are in the scaler's units.
        taken += _take(_part(own, "reward_scaler"), _part(theirs, "reward_scaler"), "the scale of rewards")
    if "log_alpha" not in settings.init_skip and not getattr(settings, "fixed_alpha", False):
        taken += _take(_part(own, "log_alpha"), _part(theirs, "log_alpha"), "the entropy's weight")
    learner.follow_policy()
    return taken


def _outputs(settings: AgentSettings) -> object:
    returns, _ = returns_of(settings)
    return returns if isinstance(returns, Atoms) else type(returns)


def _check_policies(own: Policy, other: Policy, init: str) -> None:
    if own.kind != other.kind:
        raise InputError(
            f"{init} has a {other.kind or 'custom'} policy, and this algorithm a {own.kind or 'custom'} one. Weights "
            "pass among ppo, a2c, reinforce and bc; among sac, tqc, redq and cql; among ddpg, td3, "
            "td3_bc and iql; and on discrete actions between sac and iql, and among dqn, pqn and cql."
        )
    mine, theirs = _reading(own.task), _reading(other.task)
    for what in mine:
        if mine[what] != theirs[what] and own.encoder.width == other.encoder.width:
            raise InputError(f"{init} read its env otherwise: its {what} were {theirs[what]}, not {mine[what]}.")


def _action_bounds(task: Task) -> list[object]:
    specs = [spec for spec in task.action_specs.values() if spec.dtype.is_floating_point]
    return [(spec.low.tolist(), spec.high.tolist()) if isinstance(spec, Bounded) else None for spec in specs]


def warn_of_normalizer(own: State, theirs: State, init: str) -> None:
    """`own` and `theirs` are the state dicts of the two runs' envs."""
    if (has := normalizes_observations(own)) != normalizes_observations(theirs):
        told = f"{init} was trained {'without' if has else 'under'} NormalizeObservation, unlike this run"
        warnings.warn(f"{told}, so its policy sees other values than it learnt from.", stacklevel=2)


def _reading(task: Task) -> dict[str, object]:
    """What gives a policy's inputs and outputs their meaning."""
    seen = [part for part in task.seen.parts if part.spec.dtype is torch.uint8 and part.key not in task.images]
    return {
        "observations": [part.path for part in task.seen.parts],
        "actions": [
            (part.path, type(part.spec).__name__.replace("Unbounded", "Bounded")) for part in task.actions.parts
        ],
        "images": list(task.images.values()),
        "bytes that were scaled": [part.path for part in seen if task.scale_bytes],
    }


def _part(weights: Mapping[str, Tensor], *names: str) -> Weights:
    return {name: tensor for name, tensor in weights.items() if f"{name}.".startswith(tuple(f"{x}." for x in names))}


def _take(own: Weights, theirs: Weights, words: str) -> list[str]:
    if not own or {name: x.shape for name, x in own.items()} != {name: x.shape for name, x in theirs.items()}:
        return []
    load_weights(own, theirs)
    return [words]
