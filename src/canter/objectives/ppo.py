"""Proximal policy optimisation (Schulman et al., 2017)."""

from collections.abc import Sequence

import torch
from tensordict import TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torch import Tensor

from canter.data.keys import Leaves
from canter.modules.program import BatchShape
from canter.objectives.keyed import per_sample
from canter.objectives.loss import Terms
from canter.objectives.policy_gradient import PolicyGradientLoss, Scores
from canter.objectives.scoring import total


def clipped_surrogate(log_ratio: Tensor, advantage: Tensor, epsilon: float | Tensor) -> Tensor:
    """PPO's loss per sample: -min(r A, clip(r, 1 - eps, 1 + eps) A). Inputs are [*batch].

    That is -A r, with r held below 1 + eps where A > 0 and above 1 - eps elsewhere. Holding it
    before the exponential keeps a huge, clipped ratio from giving a NaN gradient.
    """
    side = advantage.sign()
    limit = (side * epsilon).clamp_min(-1).log1p() * side
    return ((log_ratio * side).clamp_max(limit) * side).exp() * -advantage


def standardised(advantage: Tensor, mask: Tensor | None, exclude_dims: Sequence[int]) -> Tensor:
    """(A - mean) / std over the samples that count, separately along `exclude_dims`."""
    if mask is None and not exclude_dims:
        if advantage.numel() < 2:
            return advantage
        std, mean = torch.std_mean(advantage)
        return (advantage - mean) / std.clamp_min(1e-6)
    dims = [dim for dim in range(advantage.ndim) if dim not in exclude_dims]
    mask = torch.ones_like(advantage, dtype=torch.bool) if mask is None else mask
    count = mask.sum(dims, keepdim=True)
    centred = advantage - torch.where(mask, advantage, 0).sum(dims, keepdim=True) / count.clamp_min(1)
    variance = torch.where(mask, centred, 0).square().sum(dims, keepdim=True) / (count - 1).clamp_min(1)
    return torch.where(count > 1, centred / variance.sqrt().clamp_min(1e-6), advantage)


class ClipPPOLoss(PolicyGradientLoss):
    """Outputs "loss_objective", "loss_critic" and "loss_entropy", and statistics for logging.

    `clip_epsilon` is a buffer, so it can be annealed in place. `clip_value=True` clips the value by it too.
    `normalize_advantage` standardises each batch's advantages, separately along `normalize_advantage_exclude_dims`.
    """

    clip_epsilon: Tensor

    def __init__(
        self,
        actor_network: TensorDictModuleBase,
        critic_network: TensorDictModuleBase | None = None,
        *,
        clip_epsilon: float = 0.2,
        entropy_bonus: bool = True,
        samples_mc_entropy: int = 1,
        entropy_coeff: float | Tensor = 0.01,
        critic_coeff: float = 1.0,
        loss_critic_type: str = "smooth_l1",
        normalize_advantage: bool = False,
        normalize_advantage_exclude_dims: Sequence[int] = (),
        separate_losses: bool = False,
        clip_value: bool | float | None = None,
        reduction: str | None = None,
    ) -> None:
        if not clip_epsilon >= 0:
            raise ValueError(f"clip_epsilon must not be negative, but is {clip_epsilon}.")
        clip_value = clip_epsilon if clip_value is True else clip_value or None
        super().__init__(actor_network, critic_network, loss_critic_type, separate_losses, clip_value, reduction)
        self.register_buffer("clip_epsilon", torch.tensor(float(clip_epsilon)))
        self.entropy_bonus, self.samples_mc_entropy = entropy_bonus, samples_mc_entropy
        self.entropy_coeff, self.critic_coeff = entropy_coeff, critic_coeff
        self.normalize_advantage = normalize_advantage
        self.normalize_advantage_exclude_dims = tuple(normalize_advantage_exclude_dims)

    def __setattr__(self, name: str, value: object) -> None:
        if name == "clip_value" and isinstance(value, bool):
            value = float(self.clip_epsilon) if value else None
        super().__setattr__(name, value)

    def terms(self, values: Leaves, batch: BatchShape, diagnose: bool = True) -> Terms:
        scores = self._score(values, batch)
        stored = self._stored_log_prob(scores, values)
        mask, advantage = self._mask(values, scores.log_prob), scores.advantage
        if self.normalize_advantage:
            # The dimensions are counted on the stored advantage, which ends in a 1.
            kept = [dim % (advantage.ndim + 1) for dim in self.normalize_advantage_exclude_dims]
            advantage = standardised(advantage, mask, kept)
        log_ratio = scores.log_prob - stored if mask is None else torch.where(mask, scores.log_prob - stored, 0)
        terms = {"loss_objective": self._reduce(clipped_surrogate(log_ratio, advantage, self.clip_epsilon), values)}
        if self.entropy_bonus and (diagnose or isinstance(self.entropy_coeff, Tensor) or self.entropy_coeff):
            terms.update(self._entropy_terms(scores, values, self.entropy_coeff, self.samples_mc_entropy))
        terms.update(self._critic_terms("loss_critic", scores.value, values, self.critic_coeff))
        if diagnose:
            terms.update(self._statistics(log_ratio.detach(), scores.value, values))
        return terms

    def loss_critic(self, tensordict: TensorDictBase) -> tuple[Tensor | None, ...]:
        """The critic's weighted loss for each sample of `tensordict`, the share clipped, and the explained variance."""
        found = self._run(tensordict, "_critic_part")
        return found["losses"], found.get("value_clip_fraction"), found["explained_variance"]

    def _stored_log_prob(self, scores: Scores, values: Leaves) -> Tensor:
        own = [choice.log_prob for choice in scores.choices]
        keys = self._keys_of_parts(self.tensor_keys.sample_log_prob, own)
        if len(keys) > 1 and not all(key in values for key in keys):  # The parts may be stored summed.
            summed = (self.tensor_keys.sample_log_prob, "sample_log_prob")
            keys = [key for key in summed if isinstance(key, str | tuple) and key in values][:1] or keys
        return total([per_sample(self._constant(values, key), scores.log_prob.shape, key) for key in keys])

    def _statistics(self, log_ratio: Tensor, value: Tensor | None, values: Leaves) -> Terms:
        ratio = log_ratio.exp()
        mean_ratio, scaled = self._average(ratio, values), (log_ratio - log_ratio.max()).exp()
        terms = {
            "clip_fraction": self._average(((ratio - 1).abs() > self.clip_epsilon).to(ratio.dtype), values),
            "kl_approx": -self._average(log_ratio, values),
            "ESS": self._average(scaled, values).square() / self._average(scaled.square(), values),
            "max_ratio": ratio.max(),
            "mean_ratio": mean_ratio,
        }
        return terms if value is None else terms | self._fit(value, values)
