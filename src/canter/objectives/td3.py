"""Twin delayed DDPG (Fujimoto et al., 2018)."""

from typing import Any

import torch
from torch import Tensor

from canter.data.keys import Leaves
from canter.modules.actors import action_leaf, bounds_of
from canter.modules.program import Batch
from canter.objectives.loss import Terms
from canter.objectives.off_policy import ActorCriticLoss, following


class TD3Loss(ActorCriticLoss):
    """Outputs "loss_actor", -Q_1(s, pi(s)), and "loss_qvalue", the critics' summed distances to
    r + gamma min_i Q'_i(s', pi'(s') + clipped noise). That action is kept within `action_spec` or `bounds`.

    For logging: "pred_value", "state_action_value_actor", "next_state_value" and "target_value".
    """

    min_action: Tensor
    max_action: Tensor

    def __init__(
        self,
        actor_network: Any,
        qvalue_network: Any,
        *,
        action_spec: Any = None,
        bounds: tuple[Any, Any] | None = None,
        num_qvalue_nets: int = 2,
        policy_noise: float = 0.2,
        noise_clip: float = 0.5,
        loss_function: str = "smooth_l1",
        delay_actor: bool = True,
        delay_qvalue: bool = True,
        separate_losses: bool = False,
        reduction: str | None = None,
    ) -> None:
        if (action_spec is None) == (bounds is None):
            raise ValueError("TD3Loss needs either action_spec or bounds.")
        delays = delay_actor, delay_qvalue
        super().__init__(
            actor_network, qvalue_network, num_qvalue_nets, delays, loss_function, separate_losses, reduction
        )
        self.policy_noise, self.noise_clip = policy_noise, noise_clip
        limits = bounds_of(action_leaf(action_spec, "action")) if bounds is None else bounds
        for name, limit in zip(("min_action", "max_action"), limits, strict=True):
            self.register_buffer(name, torch.as_tensor(limit).to(self._device, torch.get_default_dtype()))

    def terms(self, values: Leaves, batch: Batch, diagnose: bool = True, with_actor: bool = True) -> Terms:
        online, slow = self._online, self._slow
        with torch.no_grad():
            after, later = following(values, batch)
            encoded = slow.encode(after, later)
            action = self._act(slow, encoded, later)
            noise = (torch.randn_like(action) * self.policy_noise).clamp(-self.noise_clip, self.noise_clip)
            action = (action + noise).clamp(self.min_action, self.max_action)
            next_value = slow.values(encoded, action, later).amin(0)
            target = self._bootstrap(next_value, values, batch)
        encoded = online.encode(values, batch)
        predicted = online.values(encoded, self._stored_action(values), batch)
        terms = {"loss_qvalue": self._reduce(self._errors(predicted, target, values).sum(0), values)}
        if with_actor:
            action = self._act(online, encoded, batch)
            gain = online.values(encoded, action, batch, [0], frozen=True)
            terms["loss_actor"] = -self._reduce(gain.squeeze(0), values)
            if diagnose:
                with torch.no_grad():
                    rest = [online.values(encoded, action, batch, [i]) for i in range(1, self.num_qvalue_nets)]
                    terms["state_action_value_actor"] = torch.cat([gain, *rest])
        if diagnose:
            terms.update(pred_value=predicted.detach(), next_state_value=next_value, target_value=target)
        return terms
