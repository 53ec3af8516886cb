"""Advantage actor-critic (Mnih et al., 2016): one step on each batch."""

from canter.objectives import A2CLoss
from canter.training.algorithms.policy_gradient import OnPolicyLearner
from canter.training.settings.on_policy import A2CSettings


class A2C(OnPolicyLearner[A2CSettings]):
    def make_loss(self) -> A2CLoss:
        return A2CLoss(
            self.policy.actor,
            self.critic,
            entropy_coeff=self.entropy_coeff,
            critic_coeff=self.settings.critic_coeff,
            loss_critic_type="l2",
        )
