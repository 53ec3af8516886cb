"""Implicit Q-learning (Kostrikov et al., 2022)."""

import torch
from tensordict.nn import TensorDictModuleBase
from torch import Tensor

from canter.data.keys import Leaves
from canter.modules.program import BatchShape, flatten, run
from canter.objectives.critics import Critics, Encoded, Networks
from canter.objectives.keyed import per_sample
from canter.objectives.loss import Terms
from canter.objectives.off_policy import ActorCriticLoss, next_step
from canter.objectives.scoring import actor_steps


def expectile_loss(error: Tensor, expectile: float) -> Tensor:
    """|expectile - 1(error < 0)| error^2, for each sample of [*batch]."""
    return torch.where(error > 0, expectile, 1 - expectile) * error.square()


def advantage_weight(advantage: Tensor, temperature: float) -> Tensor:
    """min(exp(temperature A), 100), as a constant, for each sample of [*batch]."""
    return (advantage.detach() * temperature).exp().clamp_max(100.0)


class IQLLoss(ActorCriticLoss):
    """Learns from stored actions alone. With V given by `value_network` and A = min_i Q'_i(s, a) - V(s), outputs
    "loss_value", A's loss at `expectile`, "loss_actor", `-min(exp(temperature A), 100) log pi(a | s)`, "loss_qvalue",
    the critics' summed distances to r + gamma V(s'), and "entropy", the mean of -log pi(a | s).
    """

    default_keys = {**ActorCriticLoss.default_keys, "value": "state_value"}

    def __init__(
        self,
        actor_network: TensorDictModuleBase,
        qvalue_network: Networks,
        value_network: TensorDictModuleBase,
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
        options = num_qvalue_nets, (False, True), loss_function, separate_losses, reduction
        super().__init__(actor_network, qvalue_network, *options, value_network=value_network)
        self.temperature, self.expectile = temperature, expectile

    def _wire(self) -> None:
        actor_steps(self.actor_network)
        super()._wire()
        self._value, keys = flatten(self.value_network), (self._target.action, self._target.value)
        self._target = Critics(None, self._target_of("qvalue_network"), *keys, wide=self._wide)

    def _stored_values(self, networks: Critics, state: Encoded, stored: Tensor) -> Tensor:
        """Each critic's Q(s, a), [critics, *batch]."""
        return networks.values(state, stored)

    def _log_prob(self, state: Encoded, stored: Tensor) -> Tensor:
        return self._distribution(self._online, state).log_prob(stored)

    def terms(self, values: Leaves, batch: BatchShape, diagnose: bool = True, with_actor: bool = True) -> Terms:
        key, stored = self.tensor_keys.value, self._stored_action(values)
        values.pop(key, None)  # A stored value must not pass for the network's.
        with torch.no_grad():
            target_state = self._target.encode(self._online.with_features(values, batch), batch)
            target_q = self._scalar(self._stored_values(self._target, target_state, stored), values).amin(0)
            next_values, next_batch = next_step(values, batch)
            next_values = run(self._value, self._online.with_features(next_values, next_batch), next_batch)
            target = self._td_target(per_sample(self._fetch(next_values, key), target_q.shape, key), values, batch)
        state = self._online.encode(values, batch)
        advantage = target_q - per_sample(self._fetch(state.critics[-1], key), target_q.shape, key)
        td_losses = self._td_losses(self._stored_values(self._online, state, stored), target, values)
        terms = {"loss_qvalue": self._reduce(td_losses.sum(0), values)}
        terms["loss_value"] = self._reduce(expectile_loss(advantage, self.expectile), values)
        if with_actor:
            log_prob = per_sample(self._log_prob(state, stored), target_q.shape, "The log-probability")
            weight = advantage_weight(advantage, self.temperature)
            terms.update(loss_actor=-self._reduce(weight * log_prob, values), entropy=-self._average(log_prob, values))
        return terms
