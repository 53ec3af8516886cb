"""Conservative Q-learning (Kumar et al., 2020): SAC on a dataset, with other actions' values held down."""

from torch import Tensor, nn

from canter.data.keys import Leaves
from canter.objectives import CQLLoss, DiscreteCQLLoss
from canter.training.agents.decoders import is_discrete
from canter.training.agents.networks import greedy_policy, normal_policy, q_critics
from canter.training.agents.policy import Policy
from canter.training.agents.task import Task
from canter.training.algorithms.learner import Terms
from canter.training.algorithms.replay_learner import ReplayLearner
from canter.training.settings.off_policy import CQLSettings


class CQL(ReplayLearner[CQLSettings]):
    """With discrete actions it is double DQN, not SAC, that the penalty is added to."""

    loss: CQLLoss | DiscreteCQLLoss

    @staticmethod
    def make_policy(task: Task, settings: CQLSettings) -> Policy:
        return greedy_policy(task, settings) if is_discrete(task) else normal_policy(task, settings)

    def __init__(self, policy: Policy, settings: CQLSettings) -> None:
        super().__init__(policy, settings)
        if is_discrete(policy.task):
            self.train_with(DiscreteCQLLoss(policy.actor, double_dqn=True, min_q_weight=settings.cql_weight))
            return
        self.train_with(
            CQLLoss(
                policy.actor,
                q_critics(policy, settings, 2),
                loss_function="l2",
                alpha_init=settings.alpha,
                min_q_weight=settings.cql_weight,
                num_random=settings.sampled_actions,
            )
        )

    def update(self, batch: Leaves, with_actor: bool) -> Terms:
        terms = self.descend(batch, with_actor, unused="loss_actor_bc")
        self.targets.step()
        return terms

    def parts(self) -> dict[str, nn.Module | Tensor]:
        if isinstance(self.loss, DiscreteCQLLoss):
            return {"target_actor": self.loss.target_value_network}
        return {**super().parts(), "log_alpha": self.loss.log_alpha}
