"""Advantage actor-critic (Mnih et al., 2016)."""

from tensordict.nn import TensorDictModuleBase
from torch import Tensor

from canter.data.keys import Leaves
from canter.modules.program import BatchShape
from canter.objectives.loss import Terms
from canter.objectives.policy_gradient import PolicyGradientLoss, policy_gradient_loss


class A2CLoss(PolicyGradientLoss):
    """Outputs "loss_objective", -A log p(a), with "loss_critic", "loss_entropy" and "entropy"."""

    def __init__(
        self,
        actor_network: TensorDictModuleBase,
        critic_network: TensorDictModuleBase | None = None,
        *,
        entropy_bonus: bool = True,
        samples_mc_entropy: int = 1,
        entropy_coeff: float | Tensor = 0.01,
        critic_coeff: float = 1.0,
        loss_critic_type: str = "smooth_l1",
        separate_losses: bool = False,
        clip_value: float | None = None,
        reduction: str | None = None,
    ) -> None:
        super().__init__(actor_network, critic_network, loss_critic_type, separate_losses, clip_value, reduction)
        self.entropy_bonus, self.samples_mc_entropy = entropy_bonus, samples_mc_entropy
        self.entropy_coeff, self.critic_coeff = entropy_coeff, critic_coeff

    def terms(self, values: Leaves, batch: BatchShape, diagnose: bool = True) -> Terms:
        scores = self._score(values, batch)
        terms = {"loss_objective": self._reduce(policy_gradient_loss(scores.log_prob, scores.advantage), values)}
        if self.entropy_bonus and (diagnose or isinstance(self.entropy_coeff, Tensor) or self.entropy_coeff):
            terms.update(self._entropy_terms(scores, values, self.entropy_coeff, self.samples_mc_entropy))
        return {**terms, **self._critic_terms("loss_critic", scores.value, values, self.critic_coeff)}
