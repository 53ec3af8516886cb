"""REINFORCE with a learnt baseline (Williams, 1992)."""

from tensordict.nn import TensorDictModuleBase

from canter.data.keys import Leaves
from canter.modules.program import BatchShape
from canter.objectives.loss import Terms
from canter.objectives.policy_gradient import PolicyGradientLoss, policy_gradient_loss


class ReinforceLoss(PolicyGradientLoss):
    """Outputs "loss_actor", -A log p(a), and "loss_value" for the baseline."""

    _critic_output = "loss_value"

    def __init__(
        self,
        actor_network: TensorDictModuleBase,
        critic_network: TensorDictModuleBase | None = None,
        *,
        loss_critic_type: str = "smooth_l1",
        separate_losses: bool = False,
        clip_value: float | None = None,
        reduction: str | None = None,
    ) -> None:
        super().__init__(actor_network, critic_network, loss_critic_type, separate_losses, clip_value, reduction)

    def terms(self, values: Leaves, batch: BatchShape, diagnose: bool = True) -> Terms:
        scores = self._score(values, batch)
        actor = self._reduce(policy_gradient_loss(scores.log_prob, scores.advantage), values)
        return {"loss_actor": actor, **self._critic_terms("loss_value", scores.value, values)}
