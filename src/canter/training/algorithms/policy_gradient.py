"""What PPO, A2C and REINFORCE share: a stochastic actor, a critic of its own, and an entropy bonus."""

from typing import TypeVar

import torch
from tensordict.nn import TensorDictModuleBase
from torch import Tensor

from canter.training.agents.networks import stochastic_policy, value_critic
from canter.training.agents.noise import ColoredNoise
from canter.training.agents.policy import Policy
from canter.training.agents.rewards import RewardScaler as RewardScaler
from canter.training.agents.task import Task
from canter.training.algorithms.rollout_learner import RolloutLearner
from canter.training.settings.code import Code
from canter.training.settings.on_policy import OnPolicySettings
from canter.training.settings.schedules import scheduled

S = TypeVar("S", bound=OnPolicySettings, covariant=True)
_COLORED = 0.3  # The share of the steps over which coloured noise turns white.


class OnPolicyLearner(RolloutLearner[S]):
    """It learns from a batch of [envs, time] once. Subclasses write `make_loss`, and may split the batch up."""

    def __init__(self, policy: Policy, settings: S, team_width: int | None = None) -> None:
        # A graph holds a number as it was, and reads a tensor anew.
        coeff = vars(settings).get("entropy_coeff", 0.0)
        changes = isinstance(coeff, Code) or settings.hook
        self.entropy_coeff: float | Tensor = torch.zeros((), device=policy.device) if changes else coeff
        super().__init__(policy, settings, team_width)

    @staticmethod
    def make_policy(task: Task, settings: OnPolicySettings) -> Policy:
        return stochastic_policy(task, settings, settings.log_std_init)

    def make_critic(self, team_width: int) -> TensorDictModuleBase:
        return value_critic(self.policy, self.settings, team_width)

    def anneal(self, remaining: float) -> None:
        super().anneal(remaining)
        # Lasting noise finds far rewards, but biases the gradient: a state then tells of the noise that is to come.
        for noise in self.policy.exploration.modules() if self.policy.exploration is not None else ():
            if isinstance(noise, ColoredNoise):
                noise.fade(max(1 - (1 - remaining) / _COLORED, 0))
        if isinstance(self.entropy_coeff, Tensor):
            self.entropy_coeff.fill_(scheduled("entropy_coeff", vars(self.settings).get("entropy_coeff", 0), remaining))
