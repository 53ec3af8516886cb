"""Deep Q-learning (Mnih et al., 2015), by default double (van Hasselt et al., 2016)."""

from torch import Tensor, nn

from canter.data.keys import Leaves
from canter.objectives import DQNLoss, QuantileDQNLoss
from canter.training.agents.networks import greedy_policy
from canter.training.agents.policy import Policy
from canter.training.algorithms.learner import Terms
from canter.training.algorithms.replay_learner import ReplayLearner
from canter.training.settings.off_policy import DQNSettings


class DQN(ReplayLearner[DQNSettings]):
    loss: DQNLoss
    make_policy = staticmethod(greedy_policy)

    def __init__(self, policy: Policy, settings: DQNSettings) -> None:
        super().__init__(policy, settings)
        distance = {"huber": "smooth_l1", "squared": "l2"}[settings.loss]
        if settings.quantiles:
            self.train_with(QuantileDQNLoss(policy.actor, double_dqn=settings.double))
        else:
            self.train_with(DQNLoss(policy.actor, loss_function=distance, double_dqn=settings.double))

    def update(self, batch: Leaves, with_actor: bool) -> Terms:
        return self.descend(batch, with_actor)

    def advance(self, before: int, steps: int) -> None:
        """The chance of a random action falls, and the target moves, by env steps."""
        assert self.policy.exploration is not None
        self.policy.exploration.step(steps - before)
        if steps // self.settings.target_interval > before // self.settings.target_interval:
            self.targets.step()

    def parts(self) -> dict[str, nn.Module | Tensor]:
        return {"target_actor": self.loss.target_value_network}
