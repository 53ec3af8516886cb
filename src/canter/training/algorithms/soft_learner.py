"""What SAC, TQC, CrossQ and XQC are: one learner, of which their settings choose the parts.

The maths is in `objectives/sac.py`, and for discrete actions in `objectives/discrete.py`.
"""

from typing import TypeVar

import torch
from torch import Tensor, nn

from canter.data.keys import Leaves
from canter.errors import InputError
from canter.objectives import DiscreteSACLoss, SACLoss
from canter.training.agents.decoders import DiscreteAction, is_discrete
from canter.training.agents.layers import to_unit_rows, weight_matrices
from canter.training.agents.networks import Q_VALUE, categorical_policy, normal_policy, q_critics, returns_of
from canter.training.agents.policy import Policy
from canter.training.agents.rewards import reward_scaler
from canter.training.agents.task import REWARD, Task
from canter.training.algorithms.learner import Terms
from canter.training.algorithms.replay_learner import ReplayLearner
from canter.training.settings.off_policy import SoftSettings

S = TypeVar("S", bound=SoftSettings, covariant=True)
_CONTINUOUS_ONLY = {"critic_output": "scalar", "batch_norm": "off", "joint_batch": False}


class SoftLearner(ReplayLearner[S]):
    loss: SACLoss | DiscreteSACLoss

    @staticmethod
    def make_policy(task: Task, settings: SoftSettings) -> Policy:
        if not is_discrete(task):
            return normal_policy(task, settings)
        for name, plain in _CONTINUOUS_ONLY.items():
            if (value := vars(settings)[name]) != plain:
                raise InputError(f"{name}={value} needs continuous actions, and these are discrete. Try sac or dqn.")
        return categorical_policy(task, settings)

    def __init__(self, policy: Policy, settings: S) -> None:
        super().__init__(policy, settings)
        self.actor_delay, self.watches = settings.actor_delay, settings.normalize_rewards
        self.reward_scaler, self._returns = reward_scaler(settings).to(self.device), torch.zeros(0)
        critics = nn.ModuleList(q_critics(policy, settings, settings.critics)).to(self.device)
        kept, last = settings.unit_weights != "off", settings.unit_weights == "all"
        self._actor_rows = weight_matrices(policy.actor, last) if kept else []
        self._critic_rows = [weight for critic in critics if kept for weight in weight_matrices(critic, last)]
        to_unit_rows([*self._actor_rows, *self._critic_rows])
        self.train_with(_loss(policy, critics, settings))

    def watch(self, reward: Tensor, done: Tensor) -> None:
        if len(self._returns) != len(done):
            self._returns = torch.zeros(len(done), device=self.device)
        self.reward_scaler.observe(reward, done, self._returns)

    def update(self, batch: Leaves, with_actor: bool) -> Terms:
        """One step of Adam on the losses of the critics, the actor and alpha. The target critics then follow."""
        if self.watches:
            if self.settings.her:
                self.reward_scaler.allow_for(batch[REWARD])
            batch = {**batch, REWARD: batch[REWARD] * self.reward_scaler.factor()}
        terms = self.descend(batch, with_actor)
        to_unit_rows(self._critic_rows + self._actor_rows * with_actor)
        if self.settings.target_network:
            self.targets.step()
        return terms

    def parts(self) -> dict[str, nn.Module | Tensor]:
        critics = super().parts() if self.settings.target_network else {"critics": self.loss.qvalue_network}
        scaler = {"reward_scaler": self.reward_scaler} if self.watches else {}
        return {**critics, "log_alpha": self.loss.log_alpha, **scaler}


def _loss(policy: Policy, critics: nn.ModuleList, settings: SoftSettings) -> SACLoss | DiscreteSACLoss:
    if isinstance(policy.decoder, DiscreteAction):
        return DiscreteSACLoss(
            policy.actor,
            critics,
            action_space="categorical",
            num_qvalue_nets=len(critics),
            loss_function="l2",
            alpha_init=settings.alpha,
            fixed_alpha=settings.fixed_alpha,
            target_entropy_weight=settings.target_entropy_weight,
            delay_qvalue=settings.target_network,
        ).set_keys(action_value=Q_VALUE)
    return SACLoss(
        policy.actor,
        critics,
        num_qvalue_nets=len(critics),
        loss_function="l2",
        alpha_init=settings.alpha,
        fixed_alpha=settings.fixed_alpha,
        target_entropy=settings.target_entropy_per_dim * policy.decoder.width,
        delay_qvalue=settings.target_network,
        returns=returns_of(settings)[0],
        joint_batch=settings.joint_batch,
    )
