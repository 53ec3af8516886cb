"""What PPO, A2C and REINFORCE share: running the actor and critic, the entropy bonus, the critic's loss."""

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from tensordict import TensorDictBase
from tensordict.nn import TensorDictModule, TensorDictModuleBase, TensorDictSequential
from torch import Tensor

from canter.data.keys import Key, Leaves
from canter.modules.program import BatchShape, Call, Step, borrowed_from, flatten, networks_of, run, shared_steps
from canter.objectives.keyed import detached, per_sample
from canter.objectives.loss import LossModule, Terms, ValueEstimators, distance_of
from canter.objectives.scoring import Choice, actor_steps, choices, entropy_of, total
from canter.objectives.value.gae import GAE


def policy_gradient_loss(log_prob: Tensor, advantage: Tensor) -> Tensor:
    """-A log pi(a | s), for each sample of [*batch]."""
    return log_prob * -advantage


def clipped_value_loss(
    value: Tensor, old: Tensor, target: Tensor, clip: float, distance: Callable[..., Tensor]
) -> Tensor:
    """max(d(V, y), d(V_old + clip(V - V_old, -c, c), y)), for each sample of [*batch]."""
    return torch.maximum(distance(value, target), distance(old + (value - old).clamp(-clip, clip), target))


class Scores(NamedTuple):
    """What the networks make of a batch. `log_prob` and `advantage` have one value per sample."""

    choices: list[Choice]
    log_prob: Tensor
    advantage: Tensor
    value: Tensor | None


class PolicyGradientLoss(LossModule):
    """`actor_network` is probabilistic. `critic_network`, if there is one, learns "value_target" by the distance
    `loss_critic_type`: "l1", "l2" or "smooth_l1". With `clip_value`, it gains nothing by moving further than that from
    the stored value. Where a loss has them, `critic_coeff` weighs that term, and `entropy_bonus` adds the entropy
    weighed by `entropy_coeff`, which is estimated from `samples_mc_entropy` draws if it has no formula.

    A trunk that the actor and critic both start with runs once. With `separate_losses`, only the
    actor's terms train it. A critic that reads what the actor's first modules write is taken to start with those.
    A batch without "advantage" gets one from `value_estimator`, along its last dimension.
    """

    value_estimator: GAE
    default_keys = {
        **LossModule.default_keys,
        "advantage": "advantage",
        "value_target": "value_target",
        "value": "state_value",
        # By default, these two are wherever the actor writes them.
        "action": None,
        "sample_log_prob": None,
    }
    _fixed = "gamma", "lmbda", "entropy_coef", "critic_coef"  # The last two are TorchRL's older names.
    _uncalled: tuple[str, ...] = "_log_weight", "_log_probs", "_get_cur_log_prob", "_get_entropy", "get_entropy_bonus"
    _uncalled += "_weighted_loss_entropy", "_critic_loss_inputs", "_scale_advantage", "_standardize_advantage"
    _uncalled += ("_maybe_normalize_advantage",)
    _critic_output = "loss_critic"
    critic_coeff: float | Tensor = 1.0

    def __init__(
        self,
        actor_network: TensorDictModuleBase,
        critic_network: TensorDictModuleBase | None,
        loss_critic_type: str,
        separate_losses: bool,
        clip_value: float | None,
        reduction: str | None,
    ) -> None:
        super().__init__(reduction)
        self.actor_network, self.critic_network = actor_network, critic_network
        self.separate_losses, self.clip_value = separate_losses, clip_value
        self.loss_critic_type = loss_critic_type
        distance_of(loss_critic_type)
        self._valued: tuple[object, ...] = ()  # What the estimator's network was made from.
        # Not a submodule, or the critic would be in the state dict twice.
        vars(self)["value_estimator"] = GAE(gamma=0.99, lmbda=0.95, value_network=None)
        self._follow()

    def _wire(self) -> None:
        actor = actor_steps(self.actor_network)
        lending = borrowed_from(actor, self.critic_network, ["action"])[1]
        critic = [] if self.critic_network is None else flatten(self.critic_network)
        # A step that is not a plain call may be the one that builds the distribution, so the actor must keep it.
        calls = list(itertools.takewhile(lambda step: isinstance(step, Call), lending))
        cut = len(calls) if lending else shared_steps(actor, critic)
        self._trunk, self._actor, self._critic = actor[:cut], actor[cut:], (lending + critic)[cut:]
        if self.separate_losses and set(networks_of(actor).parameters()) & set(networks_of(self._critic).parameters()):
            raise ValueError(
                "separate_losses needs the shared parameters to be in modules that both the actor and "
                "the critic start with, as ActorValueOperator arranges."
            )
        if (self.critic_network, lending) != self._valued:
            self._valued = self.critic_network, lending
            self.value_estimator.value_network = _preceded_by(lending, self.critic_network)
        self.value_estimator.set_keys(**{n: key for n, key in vars(self.tensor_keys).items() if n in GAE.default_keys})

    def make_value_estimator(
        self,
        value_type: ValueEstimators = ValueEstimators.GAE,
        *,
        gamma: float = 0.99,
        lmbda: float = 0.95,
        **options: Any,
    ) -> "PolicyGradientLoss":
        """For batches without advantages: `value_type` is how to estimate them, by `GAE(gamma, lmbda, **options)`."""
        lmbda = {ValueEstimators.TD0: 0.0, ValueEstimators.TD1: 1.0}.get(ValueEstimators(value_type), lmbda)
        estimator = GAE(gamma=gamma, lmbda=lmbda, value_network=None, **options)
        self._modules.pop("value_estimator", None)  # One that the user assigned.
        vars(self).update(value_estimator=estimator, _valued=())
        self._wire()
        return self

    def _score(self, values: Leaves, batch: BatchShape) -> Scores:
        keys = self.tensor_keys
        if keys.advantage not in values and self.critic_network is not None:
            estimated = self.value_estimator.estimate(values, batch, len(batch.size) - 1)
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
        value = None if self.critic_network is None else self._value(common, batch)
        return Scores(found, log_prob, per_sample(advantage, log_prob.shape, keys.advantage), value)

    def loss_critic(self, tensordict: TensorDictBase) -> tuple[Tensor | None, ...]:
        """The critic's weighted loss for each sample of `tensordict`, and the share of values that were clipped."""
        found = self._run(tensordict, "_critic_part")
        return found["losses"], found.get("value_clip_fraction")

    vars(loss_critic)["output"] = "loss_critic"

    def _from_method(self, name: str, tensordict: TensorDictBase) -> Terms:
        return {self._critic_output: super()._from_method(name, tensordict)["loss_critic"]}

    def _critic_part(self, values: Leaves, batch: BatchShape) -> Terms:
        keys = self.tensor_keys
        if self.critic_network is None:
            raise ValueError(f"This {type(self).__name__} has no critic.")
        if keys.value_target not in values:
            values.update({**self.value_estimator.estimate(values, batch, len(batch.size) - 1), **values})
        value = self._value(run(self._trunk, dict(values), batch), batch)
        losses, terms = self._critic_losses(value, self._target(value, values), values)
        return {"losses": losses * self.critic_coeff, **terms, **self._fit(value, values)}

    def _fit(self, value: Tensor, values: Leaves) -> Terms:
        target = values[self.tensor_keys.value_target].detach().reshape(value.shape)
        centred = (x - self._average(x, values) for x in (target - value.detach(), target))
        error, spread = (self._average(x.square(), values) for x in centred)
        return {"explained_variance": (1 - error / (spread + 1e-8)).unsqueeze(0)}

    def _value(self, common: Leaves, batch: BatchShape) -> Tensor:
        common = detached(common) if self.separate_losses else common
        if self._critic:  # A stored value must not pass for the critic's.
            common.pop(self.tensor_keys.value, None)
        return self._fetch(run(self._critic, common, batch), self.tensor_keys.value)

    def _constant(self, values: Leaves, key: Key) -> Tensor:
        value = self._fetch(values, key)
        return value.detach() if value.requires_grad else value

    @staticmethod
    def _keys_of_parts(chosen: Key | list[Key] | None, own: list[Key]) -> list[Key]:
        """The user's list of keys, or one key for an action in one part, or else the actor's own."""
        return chosen if isinstance(chosen, list) else [chosen] if chosen is not None and len(own) == 1 else own

    def _entropy_terms(self, scores: Scores, values: Leaves, coeff: float | Tensor, samples: int) -> Terms:
        only_logged = isinstance(coeff, int | float) and coeff == 0
        with torch.set_grad_enabled(torch.is_grad_enabled() and not only_logged):
            entropy = total([entropy_of(choice.distribution, samples) for choice in scores.choices])
        entropy = per_sample(entropy, scores.log_prob.shape, "The entropy")
        loss = self._reduce(entropy, values) * -coeff
        return {"entropy": self._average(entropy, values), "loss_entropy": loss}

    def _target(self, value: Tensor, values: Leaves) -> Tensor:
        self._check_scalar(value.shape, target := self._constant(values, self.tensor_keys.value_target))
        return per_sample(target, value.shape, self.tensor_keys.value_target).to(value.dtype)

    def _critic_losses(self, value: Tensor, target: Tensor, values: Leaves) -> tuple[Tensor, Terms]:
        key, distance = self.tensor_keys.value, distance_of(self.loss_critic_type)
        if self.clip_value is None:
            return distance(value, target), {}
        old = per_sample(self._constant(values, key), value.shape, key)
        losses = clipped_value_loss(value, old, target, self.clip_value, distance)
        clipped = (value.detach() - old).abs() > self.clip_value
        return losses, {"value_clip_fraction": self._average(clipped.to(value.dtype), values)}

    def _critic_terms(self, name: str, value: Tensor | None, values: Leaves, coeff: float | Tensor = 1.0) -> Terms:
        if value is None:
            return {}
        keys, target = self.tensor_keys, self._target(value, values)
        terms: Terms = {}
        weighted = keys.mask in values or keys.priority_weight in values
        if self.clip_value is None and self.reduction == "mean" and not weighted:
            loss = distance_of(self.loss_critic_type)(value, target, reduction="mean")
        else:
            losses, terms = self._critic_losses(value, target, values)
            loss = self._reduce(losses.squeeze(-1) if losses.ndim > 1 else losses, values)
        return {name: loss if isinstance(coeff, float) and coeff == 1 else loss * coeff, **terms}


def _preceded_by(steps: list[Step], module: TensorDictModuleBase) -> TensorDictModuleBase:
    """One module that runs the steps and then `module`."""
    first = [
        TensorDictModule(step.function, list(step.inputs), list(step.outputs))
        if isinstance(step, Call)
        else step.module
        for step in steps
    ]
    return TensorDictSequential(*first, module) if first else module
