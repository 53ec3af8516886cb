"""Randomised ensembled double Q-learning (Chen et al., 2021): many critics, and many updates for each step."""

from torch import Tensor, nn

from canter.data.keys import Leaves
from canter.objectives import REDQLoss
from canter.training.agents.networks import normal_policy, q_critics
from canter.training.agents.policy import Policy
from canter.training.algorithms.learner import Terms
from canter.training.algorithms.replay_learner import ReplayLearner
from canter.training.settings.off_policy import REDQSettings


class REDQ(ReplayLearner[REDQSettings]):
    loss: REDQLoss
    make_policy = staticmethod(normal_policy)

    def __init__(self, policy: Policy, settings: REDQSettings) -> None:
        super().__init__(policy, settings)
        self.actor_delay = settings.actor_delay
        self.train_with(
            REDQLoss(
                policy.actor,
                q_critics(policy, settings, settings.critics),
                num_qvalue_nets=settings.critics,
                sub_sample_len=settings.target_critics,
                loss_function="l2",
                alpha_init=settings.alpha,
                min_alpha=None,
                max_alpha=None,
                fixed_alpha=settings.fixed_alpha,
            )
        )

    def update(self, batch: Leaves, with_actor: bool) -> Terms:
        terms = self.descend(batch, with_actor)
        self.targets.step()
        return terms

    def parts(self) -> dict[str, nn.Module | Tensor]:
        return {**super().parts(), "log_alpha": self.loss.log_alpha}
