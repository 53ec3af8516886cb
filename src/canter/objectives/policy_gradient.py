"""What PPO, A2C and REINFORCE share: running the actor and critic, the entropy bonus, the critic's loss."""

import itertools
from dataclasses import dataclass
from typing import Any

import torch
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import Tensor, nn

from canter.data.keys import Leaves
from canter.modules.program import Batch, Call, Step, borrowed_from, flatten, run, split_trunk
from canter.objectives.keyed import per_sample
from canter.objectives.loss import LossModule, Terms, ValueEstimators, distance
from canter.objectives.scoring import Choice, actor_steps, choices, entropy_of, total
from canter.objectives.value.gae import GAE


@dataclass
class Scores:
    """What the networks make of a batch. `log_prob` and `advantage` have one value per sample."""

    choices: list[Choice]
    log_prob: Tensor
    advantage: Tensor
    value: Tensor | None


class PolicyGradientLoss(LossModule):
    """A trunk that the actor and critic both start with runs once. With `separate_losses`, only the
    actor's terms train it. A critic that reads what the actor's first modules write is taken to start with those.
    A batch without "advantage" gets one from `value_estimator`, along its last dimension.
    """

    default_keys = {
        **LossModule.default_keys,
        "advantage": "advantage",
        "value_target": "value_target",
        "value": "state_value",
        # By default, these two are wherever the actor writes them.
        "action": None,
        "sample_log_prob": None,
    }

    def __init__(
        self,
        actor_network: Any,
        critic_network: Any,
        loss_critic_type: str,
        separate_losses: bool,
        clip_value: float | None,
        reduction: str | None,
    ) -> None:
        super().__init__(reduction)
        self.actor_network, self.critic_network = actor_network, critic_network
        self.separate_losses, self.clip_value = separate_losses, clip_value
        self.loss_critic_type, self._distance = loss_critic_type, distance(loss_critic_type)
        actor = actor_steps(actor_network)
        lending = borrowed_from(actor, critic_network, ["action"])[1]
        critic = [] if critic_network is None else flatten(critic_network)
        # A step that is not a plain call may be the one that builds the distribution, so the actor must keep it.
        calls = list(itertools.takewhile(lambda step: isinstance(step, Call), lending))
        if lending:
            self._trunk, self._actor, self._critic = calls, actor[len(calls) :], lending[len(calls) :] + critic
        else:
            self._trunk, self._actor, self._critic = split_trunk(actor, critic)
        self._lending = lending
        if separate_losses and not _parameters(self._actor + self._trunk).isdisjoint(_parameters(self._critic)):
            raise ValueError(
                "separate_losses needs the shared parameters to be in modules that both the actor and "
                "the critic start with, as ActorValueOperator arranges."
            )
        self.make_value_estimator()

    def make_value_estimator(
        self,
        value_type: ValueEstimators = ValueEstimators.GAE,
        *,
        gamma: float = 0.99,
        lmbda: float = 0.95,
        **options: Any,
    ) -> "PolicyGradientLoss":
        """Choose how advantages are estimated for batches that lack them."""
        lmbda = {ValueEstimators.TD0: 0.0, ValueEstimators.TD1: 1.0}.get(ValueEstimators(value_type), lmbda)
        critic = _after(self._lending, self.critic_network) if self._lending else self.critic_network
        estimator = GAE(gamma=gamma, lmbda=lmbda, value_network=critic, **options)
        # Not a submodule, or the critic would be in the state dict twice.
        object.__setattr__(self, "value_estimator", estimator)
        return self.set_keys()

    def set_keys(self, **keys: Any) -> "PolicyGradientLoss":
        super().set_keys(**keys)
        shared = {name: key for name, key in vars(self.tensor_keys).items() if name in GAE.default_keys}
        self._estimator().set_keys(**shared)
        return self

    def _estimator(self) -> GAE:
        return vars(self)["value_estimator"]

    def _score(self, values: Leaves, batch: Batch) -> Scores:
        keys = self.tensor_keys
        if keys.advantage not in values and self.critic_network is not None:
            estimated = self._estimator().estimate(values, batch, len(batch.size) - 1)
            values.update({**estimated, **values})
        # Each network works on its own dictionary, so that stored entries are never replaced.
        common = run(self._trunk, dict(values), batch)
        found = choices(self._actor, dict(common), batch)
        actions = self._keys_of_parts(keys.action, [choice.action for choice in found])
        pairs = zip(found, actions, strict=True)
        log_prob = total([choice.distribution.log_prob(self._constant(values, key)) for choice, key in pairs])
        advantage = self._constant(values, keys.advantage)
        if log_prob.shape == advantage.shape and log_prob.ndim > len(batch.size) and log_prob.shape[-1] == 1:
            log_prob = log_prob.squeeze(-1)
        value = None
        if self.critic_network is not None:
            if self.separate_losses:
                common = {key: v.detach() if isinstance(v, Tensor) else v for key, v in common.items()}
            if self._critic:  # A stored value must not pass for the critic's.
                common.pop(keys.value, None)
            value = self._fetch(run(self._critic, common, batch), keys.value)
        return Scores(found, log_prob, per_sample(advantage, log_prob.shape, keys.advantage), value)

    def _constant(self, values: Leaves, key: Any) -> Tensor:
        value = self._fetch(values, key)
        return value.detach() if value.requires_grad else value

    @staticmethod
    def _keys_of_parts(chosen: Any, own: list[Any]) -> list[Any]:
        """The user's list of keys, or one key for an action in one part, or else the actor's own."""
        return chosen if isinstance(chosen, list) else [chosen] if chosen is not None and len(own) == 1 else own

    def _entropy_terms(self, scores: Scores, values: Leaves, coeff: Any, samples: int) -> Terms:
        only_logged = isinstance(coeff, int | float) and coeff == 0
        with torch.set_grad_enabled(torch.is_grad_enabled() and not only_logged):
            entropy = total([entropy_of(choice.distribution, samples) for choice in scores.choices])
        entropy = per_sample(entropy, scores.log_prob.shape, "The entropy")
        loss = self._reduce(entropy, values) * -coeff
        return {"entropy": self._average(entropy, values), "loss_entropy": loss}

    def _critic_terms(self, name: str, value: Tensor | None, values: Leaves, coeff: Any = 1.0) -> Terms:
        """The distance to the target. With `clip_value`, no less than that of the value clipped near the stored one."""
        if value is None:
            return {}
        keys, terms = self.tensor_keys, {}
        target = per_sample(self._constant(values, keys.value_target), value.shape, keys.value_target)
        target = target if target.dtype is value.dtype else target.to(value.dtype)
        if self.clip_value is None and self._is_plain_mean(values):
            loss = self._distance(value, target, reduction="mean")
        else:
            losses = self._distance(value, target)
            if self.clip_value is not None:
                old = per_sample(self._constant(values, keys.value), value.shape, keys.value)
                change = value - old
                clipped = old + change.clamp(-self.clip_value, self.clip_value)
                losses = torch.maximum(losses, self._distance(clipped, target))
                terms["value_clip_fraction"] = self._average((change.abs() > self.clip_value).to(value.dtype), values)
            loss = self._reduce(losses.squeeze(-1) if losses.ndim > 1 else losses, values)
        return {name: loss if isinstance(coeff, float) and coeff == 1 else loss * coeff, **terms}


def _after(steps: list[Step], module: nn.Module) -> nn.Module:
    """One module that runs the steps and then `module`."""
    first = [
        TensorDictModule(step.function, list(step.inputs), list(step.outputs))
        if isinstance(step, Call)
        else step.module
        for step in steps
    ]
    return TensorDictSequential(*first, module)


def _parameters(steps: list[Any]) -> set[int]:
    owners = [getattr(step, "function", None) or step.module for step in steps]
    return {id(p) for owner in owners if isinstance(owner, nn.Module) for p in owner.parameters()}
