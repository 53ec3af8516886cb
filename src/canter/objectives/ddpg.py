"""Deep deterministic policy gradients (Lillicrap et al., 2016)."""

from typing import Any

import torch

from canter.data.keys import Leaves
from canter.modules.program import Batch
from canter.objectives.loss import Terms
from canter.objectives.off_policy import ActorCriticLoss, following


class DDPGLoss(ActorCriticLoss):
    """Outputs "loss_actor", -Q(s, pi(s)), and "loss_value", the distance from Q(s, a) to r + gamma Q'(s', pi'(s')).

    For logging: "td_error", "pred_value", "target_value", "pred_value_max" and "target_value_max".
    """

    _critics_name = "value_network"

    def __init__(
        self,
        actor_network: Any,
        value_network: Any,
        *,
        loss_function: str = "l2",
        delay_actor: bool = False,
        delay_value: bool = True,
        separate_losses: bool = False,
        reduction: str | None = None,
    ) -> None:
        delays = delay_actor, delay_value
        super().__init__(actor_network, value_network, 1, delays, loss_function, separate_losses, reduction)

    def terms(self, values: Leaves, batch: Batch, diagnose: bool = True, with_actor: bool = True) -> Terms:
        online, slow = self._online, self._slow
        with torch.no_grad():
            after, later = following(values, batch)
            encoded = slow.encode(after, later)
            target = self._bootstrap(slow.values(encoded, self._act(slow, encoded, later), later)[0], values, batch)
        encoded = online.encode(values, batch)
        predicted = online.values(encoded, self._stored_action(values), batch)
        terms = {"loss_value": self._reduce(self._errors(predicted, target, values).squeeze(0), values)}
        if with_actor:
            gain = online.values(encoded, self._act(online, encoded, batch), batch, frozen=True).squeeze(0)
            terms["loss_actor"] = -self._reduce(gain, values)
        if diagnose:
            logged = {"pred_value": predicted.detach()[0], "target_value": target}
            terms.update(logged, td_error=values[self.tensor_keys.priority])
            terms.update({f"{name}_max": value.max() for name, value in logged.items()})
        return terms
