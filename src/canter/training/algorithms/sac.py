"""Soft actor-critic (Haarnoja et al., 2018). Its maths is in `objectives/sac.py`."""

from torch import Tensor, nn

from canter.data.keys import Leaves
from canter.objectives import SACLoss
from canter.training.agents.networks import normal_policy, q_critics
from canter.training.agents.policy import Policy
from canter.training.algorithms.learner import Terms
from canter.training.algorithms.replay_learner import ReplayLearner
from canter.training.settings.off_policy import SACSettings


class SAC(ReplayLearner[SACSettings]):
    loss: SACLoss
    make_policy = staticmethod(normal_policy)

    def __init__(self, policy: Policy, settings: SACSettings) -> None:
        super().__init__(policy, settings)
        self.actor_delay = settings.actor_delay
        critics = q_critics(policy, settings, settings.critics)
        self.train_with(
            SACLoss(
                policy.actor,
                critics,
                num_qvalue_nets=len(critics),
                loss_function="l2",
                alpha_init=settings.alpha,
                fixed_alpha=settings.fixed_alpha,
            )
        )

    def update(self, batch: Leaves, with_actor: bool) -> Terms:
        """One step of Adam on the losses of the critics, the actor and alpha. The target critics then follow."""
        terms = self.descend(batch, with_actor)
        self.targets.step()
        return terms

    def parts(self) -> dict[str, nn.Module | Tensor]:
        return {**super().parts(), "log_alpha": self.loss.log_alpha}
