"""Twin delayed DDPG (Fujimoto et al., 2018)."""

import torch
from tensordict.nn import TensorDictModuleBase
from torch import Tensor

from canter.data.keys import Leaves
from canter.modules.actors import Spec, action_leaf, bounds_of
from canter.modules.program import BatchShape, device_of
from canter.objectives.critics import Encoded, Networks
from canter.objectives.loss import Terms, term
from canter.objectives.off_policy import ActorCriticLoss, next_step


def smoothed_action(action: Tensor, noise: Tensor, noise_clip: float, low: Tensor, high: Tensor) -> Tensor:
    """clip(a + clip(noise, -c, c), low, high). `action` and `noise` are [*batch, size], and the bounds broadcast."""
    return (action + noise.clamp(-noise_clip, noise_clip)).clamp(low, high)


class TD3Loss(ActorCriticLoss):
    """Outputs "loss_actor", -Q_1(s, pi(s)), and "loss_qvalue", the critics' summed distances to
    r + gamma min_i Q'_i(s', pi'(s') + noise). The noise is normal, with deviation `policy_noise`, and is clipped to
    `noise_clip`. That action is kept within `action_spec` or `bounds`.
    For logging: "pred_value", "state_action_value_actor", "next_state_value" and "target_value".
    """

    min_action: Tensor
    max_action: Tensor
    value_loss, qvalue_loss = term("_critic_part", "loss_qvalue"), term("_critic_part", "loss_qvalue")
    actor_loss = term("_actor_part", "loss_actor")

    def __init__(
        self,
        actor_network: TensorDictModuleBase,
        qvalue_network: Networks,
        *,
        action_spec: Spec | None = None,
        bounds: tuple[float | Tensor, float | Tensor] | None = None,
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
        self._fixed += "action_spec", "bounds"
        limits = bounds_of(action_leaf(action_spec, "action")) if bounds is None else bounds
        for name, limit in zip(("min_action", "max_action"), limits, strict=True):
            self.register_buffer(name, torch.as_tensor(limit).to(device_of(self), torch.get_default_dtype()))

    def terms(self, values: Leaves, batch: BatchShape, diagnose: bool = True, with_actor: bool = True) -> Terms:
        with torch.no_grad():
            next_state = self._target.encode(*next_step(values, batch))
            next_action = self._act(self._target, next_state)
            noise = torch.randn_like(next_action) * self.policy_noise
            next_action = smoothed_action(next_action, noise, self.noise_clip, self.min_action, self.max_action)
            next_value = self._scalar(self._target.values(next_state, next_action), values).amin(0)
            target = self._td_target(next_value, values, batch)
        state = self._online.encode(values, batch)
        q_values = self._online.values(state, self._stored_action(values))
        terms = {"loss_qvalue": self._reduce(self._td_losses(q_values, target, values).sum(0), values)}
        if with_actor:
            terms.update(self._policy_terms(state, values, diagnose))
        if diagnose:
            terms.update(pred_value=q_values.detach(), next_state_value=next_value, target_value=target)
        return terms

    def _critic_part(self, values: Leaves, batch: BatchShape) -> Terms:
        terms = super()._critic_part(values, batch)
        return terms | {"td_error": (terms["pred_value"] - terms["target_value"]).square()}

    def _policy_terms(self, state: Encoded, values: Leaves, diagnose: bool) -> Terms:
        action = self._act(self._online, state)
        policy_q = self._online.values(state, action, [0], frozen=True)
        terms = self._actor_terms(policy_q.squeeze(0), action, values)
        if diagnose:
            with torch.no_grad():
                rest = [self._online.values(state, action, [i]) for i in range(1, self.num_qvalue_nets)]
                terms["state_action_value_actor"] = torch.cat([policy_q, *rest])
        return terms

    def _actor_terms(self, policy_q: Tensor, action: Tensor, values: Leaves) -> Terms:
        return {"loss_actor": -self._reduce(policy_q, values)}
