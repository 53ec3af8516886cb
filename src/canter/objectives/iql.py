"""Implicit Q-learning (Kostrikov et al., 2022)."""

import torch
from tensordict.nn import TensorDictModuleBase
from torch import Tensor

from canter.data.keys import Leaves
from canter.modules.program import BatchShape, flatten, run
from canter.objectives.critics import Critics, Encoded, Networks
from canter.objectives.keyed import per_sample
from canter.objectives.loss import Terms, term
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
    qvalue_loss, value_loss = term("_critic_part", "loss_qvalue"), term("_value_part", "loss_value")
    actor_loss = term("_actor_part", "loss_actor")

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

    @torch.no_grad()
    def _target_q(self, values: Leaves, batch: BatchShape) -> Tensor:
        state = self._target.encode(self._online.with_features(values, batch), batch)
        return self._stored_values(self._target, state, self._stored_action(values)).amin(0)

    def _encoded(self, values: Leaves, batch: BatchShape) -> tuple[Encoded, Tensor]:
        """The online networks' state, and the advantage."""
        values.pop(key := self.tensor_keys.value, None)  # A stored value must not pass for the network's.
        target_q, state = self._target_q(values, batch), self._online.encode(values, batch)
        self._check_scalar(target_q.shape, value := self._fetch(state.critics[-1], key))
        return state, target_q - per_sample(value, target_q.shape, key)

    def _critic_terms(self, state: Encoded, values: Leaves, batch: BatchShape) -> tuple[Terms, Tensor]:
        """With each critic's error."""
        key, q_values = self.tensor_keys.value, self._stored_values(self._online, state, self._stored_action(values))
        with torch.no_grad():
            next_values, next_batch = next_step(values, batch)
            next_values = run(self._value, self._online.with_features(next_values, next_batch), next_batch)
            next_value = per_sample(self._fetch(next_values, key), self._scalar(q_values, values).shape[1:], key)
            target = self._td_target(next_value, values, batch)
        loss = self._reduce(self._td_losses(q_values, target, values).sum(0), values)
        return {"loss_qvalue": loss}, q_values.detach() - target

    def _value_terms(self, advantage: Tensor, values: Leaves) -> Terms:
        return {"loss_value": self._reduce(self.loss_value_diff(advantage, self.expectile), values)}

    def _cloning_terms(self, state: Encoded, advantage: Tensor, values: Leaves) -> Terms:
        log_prob = per_sample(
            self._log_prob(state, self._stored_action(values)), advantage.shape, "The log-probability"
        )
        weight = advantage_weight(advantage, self.temperature)
        return {"loss_actor": -self._reduce(weight * log_prob, values), "entropy": -self._average(log_prob, values)}

    def terms(self, values: Leaves, batch: BatchShape, diagnose: bool = True, with_actor: bool = True) -> Terms:
        state, advantage = self._encoded(values, batch)
        terms = self._critic_terms(state, values, batch)[0] | self._value_terms(advantage, values)
        return terms | self._cloning_terms(state, advantage, values) if with_actor else terms

    def _critic_part(self, values: Leaves, batch: BatchShape) -> Terms:
        terms, errors = self._critic_terms(self._online.encode(values, batch), values, batch)
        return terms | {"td_error": errors.square()}

    def _value_part(self, values: Leaves, batch: BatchShape) -> Terms:
        return self._value_terms(self._encoded(values, batch)[1], values)

    def _actor_part(self, values: Leaves, batch: BatchShape) -> Terms:
        return self._cloning_terms(*self._encoded(values, batch), values)

    @staticmethod
    def loss_value_diff(diff: Tensor, expectile: float = 0.8) -> Tensor:
        """Each sample's loss for its advantage, `diff`, at `expectile`."""
        return expectile_loss(diff, expectile)
