"""Deep deterministic policy gradients (Lillicrap et al., 2016)."""

from torch import Tensor, nn

from canter.data.keys import Leaves
from canter.objectives import DDPGLoss
from canter.training.agents.networks import deterministic_policy, q_critics
from canter.training.agents.policy import Policy
from canter.training.algorithms.learner import Terms
from canter.training.algorithms.replay_learner import ReplayLearner
from canter.training.settings.off_policy import DDPGSettings


class DDPG(ReplayLearner[DDPGSettings]):
    loss: DDPGLoss
    make_policy = staticmethod(deterministic_policy)

    def __init__(self, policy: Policy, settings: DDPGSettings) -> None:
        super().__init__(policy, settings)
        self.actor_delay = settings.actor_delay
        self.train_with(DDPGLoss(policy.actor, q_critics(policy, settings, 1)[0], delay_actor=True))

    def update(self, batch: Leaves, with_actor: bool) -> Terms:
        terms = self.descend(batch, with_actor)
        if with_actor:
            self.targets.step()
        return terms

    def parts(self) -> dict[str, nn.Module | Tensor]:
        loss = self.loss
        return {
            "critics": loss.value_network,
            "target_critics": loss.target_value_network,
            "target_actor": loss.target_actor_network,
        }
