"""Implicit Q-learning (Kostrikov et al., 2022)."""

from typing import Any

import torch
from torch import Tensor

from canter.data.keys import Leaves
from canter.modules.program import Batch, flatten, run
from canter.objectives.critics import Critics
from canter.objectives.keyed import per_sample
from canter.objectives.loss import Terms
from canter.objectives.off_policy import ActorCriticLoss, following
from canter.objectives.scoring import actor_steps

_MAX_WEIGHT = 100.0


def expectile_loss(error: Tensor, expectile: float) -> Tensor:
    """|expectile - 1(error < 0)| error^2, for each sample."""
    return torch.where(error > 0, expectile, 1 - expectile) * error.square()


class IQLLoss(ActorCriticLoss):
    """Learns from stored actions alone. With A = min_i Q'_i(s, a) - V(s), outputs "loss_value", A's expectile loss,
    "loss_actor", -min(exp(temperature A), 100) log pi(a | s), "loss_qvalue", the critics' summed distances to
    r + gamma V(s'), and "entropy", the mean of -log pi(a | s).
    """

    default_keys = {**ActorCriticLoss.default_keys, "value": "state_value"}

    def __init__(
        self,
        actor_network: Any,
        qvalue_network: Any,
        value_network: Any,
        *,
        num_qvalue_nets: int = 2,
        loss_function: str = "smooth_l1",
        temperature: float = 1.0,
        expectile: float = 0.5,
        separate_losses: bool = False,
        reduction: str | None = None,
    ) -> None:
        if not (0 < expectile < 1 and temperature >= 0):
            raise ValueError(f"Need 0 < expectile < 1 and temperature >= 0, not {expectile} and {temperature}.")
        actor_steps(actor_network)
        options = num_qvalue_nets, (False, True), loss_function, separate_losses, reduction
        super().__init__(actor_network, qvalue_network, *options, value_network=value_network)
        self.temperature, self.expectile, self._value = temperature, expectile, flatten(value_network)

    def set_keys(self, **keys: Any) -> Any:
        super().set_keys(**keys)
        self._slow = Critics(None, self._target_of("qvalue_network"), self._slow.action, self._slow.value)
        return self

    def terms(self, values: Leaves, batch: Batch, diagnose: bool = True, with_actor: bool = True) -> Terms:
        online, slow, key, stored = self._online, self._slow, self.tensor_keys.value, self._stored_action(values)
        values.pop(key, None)  # A stored value must not pass for the network's.
        with torch.no_grad():
            worth = slow.values(slow.encode(online.with_features(values, batch), batch), stored, batch).amin(0)
            after, later = following(values, batch)
            after = online.with_features(after, later)
            next_value = per_sample(self._fetch(run(self._value, after, later), key), worth.shape, key)
            target = self._bootstrap(next_value, values, batch)
        encoded = online.encode(values, batch)
        advantage = worth - per_sample(self._fetch(encoded[-1], key), worth.shape, key)
        errors = self._errors(online.values(encoded, stored, batch), target, values)
        terms = {
            "loss_qvalue": self._reduce(errors.sum(0), values),
            "loss_value": self._reduce(expectile_loss(advantage, self.expectile), values),
        }
        if with_actor:
            log_prob = self._distribution(online, encoded, batch).log_prob(stored)
            log_prob = per_sample(log_prob, worth.shape, "The log-probability")
            weight = (advantage.detach() * self.temperature).exp().clamp_max(_MAX_WEIGHT)
            terms.update(loss_actor=-self._reduce(weight * log_prob, values), entropy=-self._average(log_prob, values))
        return terms
