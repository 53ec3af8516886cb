"""REINFORCE (Williams, 1992). Returns are sums of real rewards: the baseline stands in only beyond the batch."""

from canter.objectives import ReinforceLoss
from canter.training.algorithms.policy_gradient import OnPolicyLearner
from canter.training.settings.on_policy import ReinforceSettings


class Reinforce(OnPolicyLearner[ReinforceSettings]):
    def make_loss(self) -> ReinforceLoss:
        return ReinforceLoss(self.policy.actor, self.critic, loss_critic_type="l2")
