"""Randomised ensembled double Q-learning (Chen et al., 2021)."""

import torch
from tensordict.nn import TensorDictModuleBase

from canter.data.keys import Leaves
from canter.modules.actors import Spec
from canter.modules.program import BatchShape
from canter.objectives.critics import Networks
from canter.objectives.loss import Terms
from canter.objectives.off_policy import next_step
from canter.objectives.soft import SoftLoss, soft_value


class REDQLoss(SoftLoss):
    """SAC with many critics. The target takes the least of `sub_sample_len` random ones, and the actor their mean.

    Outputs "loss_actor", "loss_qvalue", which is averaged over the critics, "loss_alpha", "alpha" and "entropy".
    For logging: "state_action_value_actor", "action_log_prob_actor", "next.state_value" and "target_value".
    """

    _older = False
    _uncalled = "_loss_alpha", "_actor_loss", "_qvalue_loss"

    def __init__(
        self,
        actor_network: TensorDictModuleBase,
        qvalue_network: Networks,
        *,
        num_qvalue_nets: int = 10,
        sub_sample_len: int = 2,
        loss_function: str = "smooth_l1",
        alpha_init: float = 1.0,
        min_alpha: float | None = 0.1,
        max_alpha: float | None = 10.0,
        action_spec: Spec | None = None,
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

    def terms(self, values: Leaves, batch: BatchShape, diagnose: bool = True, with_actor: bool = True) -> Terms:
        alpha = self._alpha()
        with torch.no_grad():
            next_state = self._target.encode(*next_step(values, batch))
            next_action, next_log_prob = self._draw(self._distribution(self._target, next_state))
            chosen = torch.rand(self.num_qvalue_nets, device=next_action.device).argsort()[: self.sub_sample_len]
            next_q = self._scalar(self._target.values_of_some(next_state, next_action, chosen), values).amin(0)
            next_value = soft_value(next_q, next_log_prob, alpha)
            target = self._td_target(next_value, values, batch)
        state = self._online.encode(values, batch)
        q_values = self._online.values(state, self._stored_action(values))
        terms = {"loss_qvalue": self._reduce(self._td_losses(q_values, target, values).mean(0), values)}
        if not with_actor:
            return terms
        action, log_prob = self._draw(self._distribution(self._online, state))
        policy_q = self._online.values(state, action, frozen=True)
        terms["loss_actor"] = -self._reduce(soft_value(policy_q.mean(0), log_prob, alpha), values)
        sampled = log_prob.detach()
        if not self._older:  # The observation after a terminated step may be NaN.
            sampled = torch.where(next_log_prob.isnan(), sampled, (sampled + next_log_prob) / 2)
        terms.update(self._alpha_terms(self.log_alpha.exp(), action, sampled, values))
        if diagnose and not self._older:
            terms.update(state_action_value_actor=policy_q.detach(), action_log_prob_actor=log_prob.detach())
            terms.update({"next.state_value": next_value, "target_value": target})
        return terms


class REDQLoss_deprecated(REDQLoss):
    """REDQ's older formulation. It measures the entropy at s alone, not at s and s', and logs less."""

    _older, squares_td_error = True, False
