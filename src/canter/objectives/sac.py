"""Soft actor-critic, with a learnt entropy weight (Haarnoja et al., 2018)."""

from typing import Any

import torch

from canter.data.keys import Leaves
from canter.modules.program import Batch
from canter.objectives.loss import Terms
from canter.objectives.off_policy import following
from canter.objectives.soft import SoftLoss


class SACLoss(SoftLoss):
    """With V(s) = min_i Q_i(s, a) - alpha log pi(a | s) for a fresh a, outputs "loss_actor", -V(s), and "loss_qvalue",
    the critics' summed distances to r + gamma V'(s'). Also "loss_alpha", "alpha" and "entropy".
    """

    squares_td_error = False

    def __init__(
        self,
        actor_network: Any,
        qvalue_network: Any,
        *,
        num_qvalue_nets: int = 2,
        loss_function: str = "smooth_l1",
        alpha_init: float = 1.0,
        min_alpha: float | None = None,
        max_alpha: float | None = None,
        action_spec: Any = None,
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

    def terms(self, values: Leaves, batch: Batch, diagnose: bool = True, with_actor: bool = True) -> Terms:
        online, slow, alpha = self._online, self._slow, self._alpha()
        with torch.no_grad():
            after, later = following(values, batch)
            encoded = slow.encode(after, later)
            action, log_prob = self._draw(self._distribution(slow, encoded, later))
            next_value = self._soft(slow.values(encoded, action, later).amin(0), log_prob, alpha)
            target = self._bootstrap(next_value, values, batch)
        encoded = online.encode(values, batch)
        predicted = online.values(encoded, self._stored_action(values), batch)
        terms = {"loss_qvalue": self._reduce(self._errors(predicted, target, values).sum(0), values)}
        if with_actor:
            action, log_prob = self._draw(self._distribution(online, encoded, batch))
            value = self._soft(online.values(encoded, action, batch, frozen=True).min(0).values, log_prob, alpha)
            terms["loss_actor"] = -self._reduce(value, values)
            terms.update(self._alpha_terms(self.log_alpha, action, log_prob, values))
        return terms
