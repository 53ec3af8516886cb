"""Randomised ensembled double Q-learning (Chen et al., 2021)."""

from typing import Any

import torch
from torch import Tensor

from canter.data.keys import Leaves
from canter.modules.program import Batch
from canter.objectives.loss import Terms
from canter.objectives.off_policy import following
from canter.objectives.soft import SoftLoss


class REDQLoss(SoftLoss):
    """SAC with many critics. The target takes the least of `sub_sample_len` random ones, and the actor their mean.

    Outputs "loss_actor", "loss_qvalue", which is averaged over the critics, "loss_alpha", "alpha" and "entropy".
    For logging: "state_action_value_actor", "action_log_prob_actor", "next.state_value" and "target_value".
    """

    _older = False

    def __init__(
        self,
        actor_network: Any,
        qvalue_network: Any,
        *,
        num_qvalue_nets: int = 10,
        sub_sample_len: int = 2,
        loss_function: str = "smooth_l1",
        alpha_init: float = 1.0,
        min_alpha: float | None = 0.1,
        max_alpha: float | None = 10.0,
        action_spec: Any = None,
        fixed_alpha: bool = False,
        target_entropy: float | str = "auto",
        delay_qvalue: bool = True,
        separate_losses: bool = False,
        reduction: str | None = None,
    ) -> None:
        if not 1 <= sub_sample_len <= num_qvalue_nets:
            raise ValueError(f"sub_sample_len must be from 1 to {num_qvalue_nets} critics, not {sub_sample_len}.")
        delays = False, delay_qvalue
        super().__init__(
            actor_network, qvalue_network, num_qvalue_nets, delays, loss_function, separate_losses, reduction
        )
        self._regularise(alpha_init, min_alpha, max_alpha, fixed_alpha, target_entropy, action_spec)
        self.sub_sample_len = sub_sample_len

    def _least_of_some(self, encoded: list[Leaves], action: Tensor, batch: Batch) -> Tensor:
        chosen = torch.rand(self.num_qvalue_nets, device=action.device).argsort()[: self.sub_sample_len]
        return self._slow.values_of_some(encoded, action, batch, chosen).amin(0)

    def terms(self, values: Leaves, batch: Batch, diagnose: bool = True, with_actor: bool = True) -> Terms:
        online, slow, alpha = self._online, self._slow, self._alpha()
        with torch.no_grad():
            after, later = following(values, batch)
            encoded = slow.encode(after, later)
            action, next_log_prob = self._draw(self._distribution(slow, encoded, later))
            next_value = self._soft(self._least_of_some(encoded, action, later), next_log_prob, alpha)
            target = self._bootstrap(next_value, values, batch)
        encoded = online.encode(values, batch)
        predicted = online.values(encoded, self._stored_action(values), batch)
        terms = {"loss_qvalue": self._reduce(self._errors(predicted, target, values).mean(0), values)}
        if not with_actor:
            return terms
        action, log_prob = self._draw(self._distribution(online, encoded, batch))
        gains = online.values(encoded, action, batch, frozen=True)
        terms["loss_actor"] = -self._reduce(self._soft(gains.mean(0), log_prob, alpha), values)
        sampled = log_prob.detach()
        if not self._older:  # The observation after a terminated step may be NaN.
            sampled = torch.where(next_log_prob.isnan(), sampled, (sampled + next_log_prob) / 2)
        terms.update(self._alpha_terms(self.log_alpha.exp(), action, sampled, values))
        if diagnose and not self._older:
            terms.update(state_action_value_actor=gains.detach(), action_log_prob_actor=log_prob.detach())
            terms.update({"next.state_value": next_value, "target_value": target})
        return terms


class REDQLoss_deprecated(REDQLoss):
    """REDQ's older formulation. It measures the entropy at s alone, not at s and s', and logs less."""

    _older, squares_td_error = True, False
