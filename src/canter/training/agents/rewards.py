"""Scaling rewards by the returns that they add up to."""

import torch
from torch import Tensor, nn

from canter.kernels.scan import reverse_scan
from canter.modules.moments import RunningMoments
from canter.processes import ranks
from canter.training.agents.pooling import learn_moments
from canter.training.settings.base import AgentSettings
from canter.training.settings.off_policy import SoftSettings


class RewardScaler(nn.Module):
    """Divides rewards by the running deviation of the discounted return, so that values stay near 1.

    With a `limit`, it divides by more if any return so far would lie beyond that.
    """

    largest: Tensor

    def __init__(self, gamma: float, limit: float = 0) -> None:
        super().__init__()
        self.gamma, self.limit, self.moments = gamma, limit, RunningMoments()
        if limit:
            self.register_buffer("largest", torch.zeros(()))

    def observe(self, reward: Tensor, done: Tensor, carried: Tensor) -> None:
        """Inputs are [envs, time, 1]. `carried` has each env's return so far, and is brought up to date."""
        decay, returns = self.gamma * ~done[..., 0], reward[..., 0].float().clone()
        returns[:, 0] += carried
        if returns.shape[1] > 1:
            returns = reverse_scan(decay.roll(1, -1).flip(-1), returns.flip(-1))  # Latest step first.
        carried.copy_(returns[:, 0] * decay[:, -1])
        learn_moments(self.moments, returns)
        if self.limit:
            self.largest.copy_(torch.maximum(self.largest, ranks.greatest(returns.abs().amax())))

    def allow_for(self, reward: Tensor) -> None:
        """Keep within the limit what rewards like these would add up to, although no env has paid them."""
        self.largest.copy_(torch.maximum(self.largest, ranks.greatest(reward.abs().amax()) / max(1 - self.gamma, 1e-3)))

    def factor(self) -> Tensor:
        factor = (self.moments.var + 1e-8).rsqrt().float()
        return torch.minimum(factor, self.limit / self.largest.clamp_min(1e-8)) if self.limit else factor

    def forward(self, reward: Tensor, done: Tensor, carried: Tensor) -> Tensor:
        """Observe, and scale."""
        self.observe(reward, done, carried)
        return (reward * self.factor()).clamp(-10, 10)


def reward_scaler(settings: AgentSettings) -> RewardScaler:
    bounded = isinstance(settings, SoftSettings) and (settings.critic_output == "categorical" or settings.her)
    return RewardScaler(settings.gamma, vars(settings)["value_limit"] if bounded else 0)
