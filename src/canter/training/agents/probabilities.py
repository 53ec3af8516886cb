"""How likely a policy is to take each option of its discrete actions."""

import torch
from torch import Tensor

from canter.data.keys import Leaves
from canter.errors import InputError
from canter.modules.masks import choice_counts
from canter.training.agents.decoders import ACTION, MASK, DiscreteAction
from canter.training.agents.policy import Policy


def probabilities_of(policy: Policy, values: Leaves) -> object:
    """In the form of the action, from what the actor has read and written for one observation."""
    counts = [choice_counts(spec) for spec in policy.task.action_specs.values()]
    if not any(counts):
        raise InputError("Only discrete actions have probabilities, and this agent's are continuous.")
    if isinstance(policy.decoder, DiscreteAction):
        choices = iter(_shares(_joint(policy, values), policy.decoder.counts))
        parts = [[next(choices) for _ in own or ()] for own in counts]
    else:
        parts = [_softmax(values[f"_output_{i}"], values.get(f"{MASK}_{i}"), own) for i, own in enumerate(counts)]
    arrays = [[choice.numpy() for choice in part] for part in parts]
    return policy.task.actions.joined([part[0] if len(part) == 1 else part or None for part in arrays])


def _softmax(logits: Tensor, mask: Tensor | None, counts: list[int] | None) -> list[Tensor]:
    if counts is None:
        return []
    allowed = torch.ones_like(logits, dtype=torch.bool) if mask is None else mask.bool()
    pairs = zip(logits.split(counts), allowed.split(counts), strict=True)
    return [own.masked_fill(~free & free.any(), -torch.inf).softmax(-1) for own, free in pairs]


def _joint(policy: Policy, values: Leaves) -> Tensor:
    """The chance of each combination of choices: by its logit, or else epsilon-greedy."""
    if "logits" in values:
        return _softmax(values["logits"], values.get(MASK), [policy.decoder.width])[0]
    epsilon = 0.0 if policy.exploration is None else float(policy.exploration.eps)
    allowed = values.get(MASK, torch.ones(policy.decoder.width)).float()
    joint = epsilon * allowed / allowed.sum()
    joint[values[ACTION]] += 1 - epsilon
    return joint


def _shares(joint: Tensor, counts: list[int]) -> list[Tensor]:
    """Each choice's share of the chances of all combinations."""
    return [joint.reshape(counts).movedim(at, 0).reshape(count, -1).sum(1) for at, count in enumerate(counts)]
