"""Scoring stored actions under an actor's present distribution."""

from collections.abc import Sequence
from typing import NamedTuple

from tensordict.nn import CompositeDistribution, ProbabilisticTensorDictModule, TensorDictModuleBase
from torch import Tensor, nn
from torch.distributions import Distribution

from canter.data.keys import Key, Leaves, as_key, as_keys, nest
from canter.modules.program import BatchShape, Draw, Opaque, Step, flatten, log_prob_key


class Choice(NamedTuple):
    """One part of an action: its distribution, and where the action and its log-probability are stored."""

    distribution: Distribution
    action: Key
    log_prob: Key


def actor_steps(actor: TensorDictModuleBase) -> list[Step]:
    steps = flatten(actor)
    if not any(_builds_distribution(step) for step in steps):
        raise TypeError(f"The actor must be probabilistic, such as a ProbabilisticActor, not a {type(actor).__name__}.")
    return steps


def _builds_distribution(step: Step) -> bool:
    return isinstance(step, Draw) or (isinstance(step, Opaque) and hasattr(step.module, "get_dist"))


def choices(steps: Sequence[Step], values: Leaves, batch: BatchShape) -> list[Choice]:
    """Run an actor without drawing. A later part of the action so depends on the stored earlier ones."""
    found: list[Choice] = []
    last = max(i for i, step in enumerate(steps) if _builds_distribution(step))
    for step in steps[: last + 1]:
        if isinstance(step, Draw):
            found.append(Choice(step.distribution(values), step.action, step.log_prob))
        elif isinstance(step, Opaque) and _builds_distribution(step):
            found += _opaque_choices(step.module, values, batch)
        else:
            step(values, batch)
    return found


def _opaque_choices(module: TensorDictModuleBase, values: Leaves, batch: BatchShape) -> list[Choice]:
    dist = module.get_dist(nest(values, batch.size, None, batch.groups))
    members = module.modules() if isinstance(module, nn.Module) else ()
    heads: list[ProbabilisticTensorDictModule] = [
        head for head in members if isinstance(head, ProbabilisticTensorDictModule)
    ]
    # Where each head stores log-probabilities, for those that write one per action.
    stored = {
        action: log_prob
        for head in heads
        if head.return_log_prob and len(head.log_prob_keys) == len(head.dist_sample_keys)
        for action, log_prob in zip(as_keys(head.dist_sample_keys), as_keys(head.log_prob_keys), strict=True)
    }
    if isinstance(dist, CompositeDistribution):
        parts = {as_key(key): part for key, part in dist.dists.items()}
    else:
        parts = {as_key(heads[-1].dist_sample_keys[0]) if heads else "action": dist}
    return [Choice(part, key, stored.get(key, log_prob_key(key))) for key, part in parts.items()]


def entropy_of(distribution: Distribution, samples: int) -> Tensor:
    """The exact entropy where there is a formula, and else an estimate from fresh samples."""
    try:
        return distribution.entropy()
    except NotImplementedError:
        if distribution.has_rsample:
            return -distribution.log_prob(distribution.rsample((samples,))).mean(0)
        # Samples that carry no gradient need the score-function term: d H = -E[log p * d log p].
        log_prob = distribution.log_prob(distribution.sample((samples,)))
        fixed = log_prob.detach()
        return -(fixed * (1 + log_prob - fixed)).mean(0)


def total(parts: Sequence[Tensor]) -> Tensor:
    """The sum over an action's parts, each with one value per sample."""
    result = parts[0]
    for part in parts[1:]:
        if part.shape != result.shape:
            raise ValueError(
                f"The parts of the action give values of shapes {list(result.shape)} and {list(part.shape)}. "
                "Each distribution must give one log-probability per sample: wrap it in Independent."
            )
        result = result + part
    return result
