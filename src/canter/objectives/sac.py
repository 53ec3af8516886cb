"""Soft actor-critic, with a learnt entropy weight (Haarnoja et al., 2018)."""

import torch
from tensordict.nn import TensorDictModuleBase

from canter.data.keys import Leaves
from canter.modules.actors import Spec
from canter.modules.program import BatchShape
from canter.objectives.critics import Networks
from canter.objectives.loss import Terms
from canter.objectives.off_policy import next_step
from canter.objectives.soft import SoftLoss, soft_value


class SACLoss(SoftLoss):
    """With V(s) = min_i Q_i(s, a) - alpha log pi(a | s) for a fresh a, outputs "loss_actor", -V(s), and "loss_qvalue",
    the critics' summed distances to r + gamma V'(s'). Also "loss_alpha", "alpha" and "entropy".
    """

    squares_td_error = False

    def __init__(
        self,
        actor_network: TensorDictModuleBase,
        qvalue_network: Networks,
        *,
        num_qvalue_nets: int = 2,
        loss_function: str = "smooth_l1",
        alpha_init: float = 1.0,
        min_alpha: float | None = None,
        max_alpha: float | None = None,
        action_spec: Spec | None = None,
        fixed_alpha: bool = False,
        target_entropy: float | str = "auto",
        delay_qvalue: bool = True,
        separate_losses: bool = False,
        reduction: str | None = None,
    ) -> None:
        delays = False, delay_qvalue
        super().__init__(
            actor_network, qvalue_network, num_qvalue_nets, delays, loss_function, separate_losses, reduction
        )
        self._regularise(alpha_init, min_alpha, max_alpha, fixed_alpha, target_entropy, action_spec)

    def terms(self, values: Leaves, batch: BatchShape, diagnose: bool = True, with_actor: bool = True) -> Terms:
        alpha = self._alpha()
        with torch.no_grad():
            next_state = self._target.encode(*next_step(values, batch))
            next_action, next_log_prob = self._draw(self._distribution(self._target, next_state))
            next_q = self._scalar(self._target.values(next_state, next_action), values).amin(0)
            target = self._td_target(soft_value(next_q, next_log_prob, alpha), values, batch)
        state = self._online.encode(values, batch)
        q_values = self._online.values(state, self._stored_action(values))
        terms = {"loss_qvalue": self._reduce(self._td_losses(q_values, target, values).sum(0), values)}
        if with_actor:
            action, log_prob = self._draw(self._distribution(self._online, state))
            policy_q = self._online.values(state, action, frozen=True).min(0).values
            terms["loss_actor"] = -self._reduce(soft_value(policy_q, log_prob, alpha), values)
            terms.update(self._alpha_terms(self.log_alpha, action, log_prob, values))
        return terms
