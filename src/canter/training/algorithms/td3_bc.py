"""TD3+BC (Fujimoto and Gu, 2021): TD3 on a dataset, with an actor that is also pulled towards the stored actions."""

from canter.objectives import TD3BCLoss
from canter.training.agents.networks import q_critics
from canter.training.agents.policy import Policy
from canter.training.algorithms.td3 import TwinDelayed
from canter.training.settings.off_policy import TD3BCSettings


class TD3BC(TwinDelayed[TD3BCSettings]):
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
