"""Proximal policy optimisation (Schulman et al., 2017): several epochs of clipped steps on each batch."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor, nn

from canter.data.keys import Leaves
from canter.objectives import ClipPPOLoss, FlatAdam
from canter.processes import ranks
from canter.training.agents.pooling import pooled
from canter.training.algorithms.learner import Terms
from canter.training.algorithms.policy_gradient import OnPolicyLearner
from canter.training.algorithms.rollout_learner import shuffled
from canter.training.settings.on_policy import PPOSettings
from canter.training.settings.schedules import scheduled


class PPO(OnPolicyLearner[PPOSettings]):
    loss: ClipPPOLoss

    def make_loss(self) -> ClipPPOLoss:
        return ClipPPOLoss(
            self.policy.actor,
            self.critic,
            clip_epsilon=scheduled("clip_epsilon", self.settings.clip_epsilon, 1.0),
            clip_value=self.settings.clip_value,
            entropy_coeff=self.entropy_coeff,
            critic_coeff=self.settings.critic_coeff,
            loss_critic_type="l2",
            normalize_advantage=ranks.size() == 1,
        )

    def adaptive_rate(self) -> Callable[[Terms], None] | None:
        if not self.settings.desired_kl:
            return None
        self._rate = torch.tensor(self.optimizer.lr, device=self.device)
        return partial(_adapt, self._rate, self.settings.desired_kl, self.optimizer)

    def parts(self) -> dict[str, nn.Module | Tensor]:
        return {**super().parts(), **({"lr": self._rate} if self.settings.desired_kl else {})}

    def anneal(self, remaining: float) -> None:
        super().anneal(remaining)  # An adaptive rate is set again before each step.
        settings = self.settings
        self.loss.clip_epsilon.fill_(scheduled("clip_epsilon", settings.clip_epsilon, remaining, settings.anneal))

    def latest_terms(self) -> dict[str, float]:
        """With "kl", the mean of r - 1 - log r, which unlike "kl_approx" is never negative."""
        terms = super().latest_terms()
        terms |= {"lr": self._rate.item()} if self.settings.desired_kl else {}
        return terms | {"kl": max(terms["mean_ratio"] - 1 + terms["kl_approx"], 0.0)}

    @property
    def reads_each_step(self) -> bool:
        return self.settings.target_kl > 0

    def has_gone_far(self) -> bool:
        return ranks.total(self.latest_terms()["kl"]) / ranks.size() > 1.5 * self.settings.target_kl

    def minibatches(self, samples: Leaves) -> Iterator[Leaves]:
        parts = shuffled(samples, self.settings.batch_size, self.settings.epochs, self.settings.minibatches)
        return map(self._padded, parts if ranks.size() == 1 else map(_standardised, parts))

    def _padded(self, minibatch: Leaves) -> Leaves:
        """Filled up with rows that do not count, a group's minibatches of any size need only a few graphs."""
        if not self.ragged:
            return minibatch
        count = len(minibatch["advantage"])
        length = minibatch["advantage"][0].numel()  # Of a sequence, if rows are those.
        step = max(min(self.settings.batch_size // length, 8 << count.bit_length()) // 8, 16 // length, 1)
        rows = torch.arange(-(-count // step) * step, device=self.device)
        padded = {key: column.index_select(0, rows.clamp_max(count - 1)) for key, column in minibatch.items()}
        counts = (rows < count).repeat_interleave(length).view(padded["advantage"].shape[:-1])
        return {**padded, ("collector", "mask"): counts}


def _standardised(minibatch: Leaves) -> Leaves:
    """Advantages as the loss would make them, had it the minibatches of all the learners."""
    count, mean, var = pooled((advantage := minibatch["advantage"]).flatten())
    deviation = (var * count / max(count - 1, 1)).sqrt().clamp_min(1e-6)
    return {**minibatch, "advantage": (advantage - mean.item()) / deviation.item()}


@torch.no_grad()
def _adapt(rate: Tensor, desired: float, optimizer: FlatAdam, terms: Terms) -> None:
    """rsl_rl's rule. A round's first step has no KL but for rounding, and changes nothing."""
    kl = ranks.summed(terms["mean_ratio"] - 1 + terms["kl_approx"]) / ranks.size()
    raised = torch.where((kl < desired / 2) & (kl > 1e-6), torch.maximum((rate * 1.5).clamp_max(1e-2), rate), rate)
    rate.copy_(torch.where(kl > 2 * desired, torch.minimum((rate / 1.5).clamp_min(1e-5), rate), raised))
    optimizer.take_rate(rate)
