"""Twin delayed DDPG (Fujimoto et al., 2018): two critics, noise on the target's action, and a slower actor."""

from typing import TypeVar

from torch import Tensor, nn

from canter.data.keys import Leaves
from canter.objectives import TD3Loss
from canter.training.agents.networks import deterministic_policy, q_critics
from canter.training.agents.policy import Policy
from canter.training.algorithms.learner import Terms
from canter.training.algorithms.replay_learner import ReplayLearner
from canter.training.settings.off_policy import TD3BCSettings, TD3Settings

S = TypeVar("S", TD3Settings, TD3BCSettings)


class TwinDelayed(ReplayLearner[S]):
    """TD3's update, for any of its losses: the targets move only when the actor does."""

    loss: TD3Loss
    make_policy = staticmethod(deterministic_policy)

    def update(self, batch: Leaves, with_actor: bool) -> Terms:
        terms = self.descend(batch, with_actor)
        if with_actor:
            self.targets.step()
        return terms

    def parts(self) -> dict[str, nn.Module | Tensor]:
        return {**super().parts(), "target_actor": self.loss.target_actor_network}


class TD3(TwinDelayed[TD3Settings]):
    def __init__(self, policy: Policy, settings: TD3Settings) -> None:
        super().__init__(policy, settings)
        self.actor_delay = settings.actor_delay
        critics, noise, limit = q_critics(policy, settings, 2), settings.target_noise, settings.target_noise_clip
        self.train_with(
            TD3Loss(policy.actor, critics, bounds=(-1, 1), policy_noise=noise, noise_clip=limit, loss_function="l2")
        )
