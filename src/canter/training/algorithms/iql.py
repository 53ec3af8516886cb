"""Implicit Q-learning (Kostrikov et al., 2022): cloning the dataset's actions, each by its advantage."""

from functools import partial

from torch import Tensor, nn

from canter.data.keys import Leaves
from canter.objectives import DiscreteIQLLoss, IQLLoss
from canter.training.agents.decoders import is_discrete
from canter.training.agents.networks import categorical_policy, normal_policy, q_critics, state_critic
from canter.training.agents.policy import Policy
from canter.training.agents.task import Task
from canter.training.algorithms.learner import Terms
from canter.training.algorithms.replay_learner import ReplayLearner
from canter.training.settings.off_policy import IQLSettings


class IQL(ReplayLearner[IQLSettings]):
    loss: IQLLoss

    @staticmethod
    def make_policy(task: Task, settings: IQLSettings) -> Policy:
        if is_discrete(task):
            return categorical_policy(task, settings)
        # Stored actions often lie on the bounds, where a squashed normal has no mass.
        return normal_policy(task, settings, squashed=False)

    def __init__(self, policy: Policy, settings: IQLSettings) -> None:
        super().__init__(policy, settings)
        kind = partial(DiscreteIQLLoss, action_space="categorical") if is_discrete(policy.task) else IQLLoss
        self.train_with(
            kind(
                policy.actor,
                q_critics(policy, settings, 2),
                state_critic(policy, settings),
                loss_function="l2",
                temperature=settings.temperature,
                expectile=settings.expectile,
            )
        )

    def update(self, batch: Leaves, with_actor: bool) -> Terms:
        terms = self.descend(batch, with_actor)
        self.targets.step()
        return terms

    def parts(self) -> dict[str, nn.Module | Tensor]:
        return {**super().parts(), "value": self.loss.value_network}
