"""TD3+BC (Fujimoto and Gu, 2021): TD3 on a dataset, with an actor that is also pulled towards the stored actions."""

from torch import Tensor, nn

from canter.data.keys import Leaves
from canter.objectives import TD3BCLoss
from canter.training.agents.networks import deterministic_policy, q_critics
from canter.training.agents.policy import Policy
from canter.training.algorithms.learner import Terms
from canter.training.algorithms.replay_learner import ReplayLearner
from canter.training.settings.off_policy import TD3BCSettings


class TD3BC(ReplayLearner[TD3BCSettings]):
    loss: TD3BCLoss
    make_policy = staticmethod(deterministic_policy)

    def __init__(self, policy: Policy, settings: TD3BCSettings) -> None:
        super().__init__(policy, settings)
        self.actor_delay = settings.actor_delay
        self.train_with(
            TD3BCLoss(
                policy.actor,
                q_critics(policy, settings, 2),
                bounds=(-1, 1),
                policy_noise=settings.target_noise,
                noise_clip=settings.target_noise_clip,
                alpha=settings.alpha,
                loss_function="l2",
            )
        )

    def update(self, batch: Leaves, with_actor: bool) -> Terms:
        terms = self.descend(batch, with_actor)
        if with_actor:
            self.targets.step()
        return terms

    def parts(self) -> dict[str, nn.Module | Tensor]:
        return {**super().parts(), "target_actor": self.loss.target_actor_network}
