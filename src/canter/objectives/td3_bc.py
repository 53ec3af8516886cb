"""TD3 with behaviour cloning (Fujimoto and Gu, 2021)."""

from tensordict.nn import TensorDictModuleBase
from torch import Tensor

from canter.data.keys import Leaves
from canter.modules.actors import Spec
from canter.objectives.critics import Networks
from canter.objectives.loss import Terms
from canter.objectives.td3 import TD3Loss


class TD3BCLoss(TD3Loss):
    """TD3 for a dataset. "loss_actor" is -lambda Q_1(s, pi(s)) + mean (pi(s) - a)^2, where lambda is `alpha` over the
    batch's mean |Q_1|. Also outputs that second term as "bc_loss", and "lmbd".
    """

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
        alpha: float = 2.5,
        loss_function: str = "smooth_l1",
        delay_actor: bool = True,
        delay_qvalue: bool = True,
        separate_losses: bool = False,
        reduction: str | None = None,
    ) -> None:
        if not alpha >= 0:
            raise ValueError(f"alpha must be at least 0, not {alpha}.")
        super().__init__(
            actor_network,
            qvalue_network,
            action_spec=action_spec,
            bounds=bounds,
            num_qvalue_nets=num_qvalue_nets,
            policy_noise=policy_noise,
            noise_clip=noise_clip,
            loss_function=loss_function,
            delay_actor=delay_actor,
            delay_qvalue=delay_qvalue,
            separate_losses=separate_losses,
            reduction=reduction,
        )
        self.alpha = alpha

    def _actor_terms(self, policy_q: Tensor, action: Tensor, values: Leaves) -> Terms:
        cloning = (action - self._stored_action(values)).square().reshape(*policy_q.shape, -1).mean(-1)
        weight = self.alpha / self._average(policy_q.abs(), values).clamp_min(1e-8)
        loss = self._reduce(cloning - weight * policy_q, values)
        return {"loss_actor": loss, "bc_loss": self._average(cloning, values), "lmbd": weight}
