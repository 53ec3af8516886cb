"""Group relative policy optimisation (Shao et al., 2024)."""

import itertools
import math
from collections.abc import Callable, Sequence

import torch
from tensordict import TensorDictBase
from torch import Tensor

from canter.data.keys import Key, Leaves, beside, leaves_of, under
from canter.errors import DivergedError, InputError, suggest
from canter.llm import architecture, ragged
from canter.llm.advantages import SCALES, combined_advantages
from canter.llm.architecture import CausalLM
from canter.llm.primer import GROUP, MEMBER
from canter.llm.scoring import as_tokens, score
from canter.llm.wrapper import TransformersWrapper, temperatures_for
from canter.modules.program import BatchShape
from canter.objectives.keyed import per_sample
from canter.objectives.loss import LossModule, Terms
from canter.objectives.ppo import clipped_surrogate

LOSS_TYPES = ("dapo", "grpo", "dr_grpo", "cispo", "gspo")
CISPO_CAP = 5.0
_EPSILON = 0.2


def capped_surrogate(log_prob: Tensor, log_ratio: Tensor, advantage: Tensor, cap: float) -> Tensor:
    """CISPO's loss per token: -min(r, cap) A log p, with no gradient through r. So no token's gradient is lost."""
    return -log_ratio.detach().exp().clamp_max(cap) * advantage * log_prob


def sequence_means(values: Tensor, lengths: Tensor) -> Tensor:
    """Each token's value replaced by the mean of its sequence's. The sequences lie end to end."""
    rows = torch.arange(len(lengths)).repeat_interleave(lengths).to(values.device)
    return (values.new_zeros(len(lengths)).index_add(0, rows, values) / lengths.clamp_min(1).to(values))[rows]


def kl_estimate(log_prob: Tensor, reference: Tensor) -> Tensor:
    """q / p - log(q / p) - 1 at tokens drawn from p: never negative, and KL(p, q) on average."""
    return (reference - log_prob).expm1() - (reference - log_prob)


def _clip_limits(epsilon: float | tuple[float, float]) -> tuple[float, float]:
    low, high = epsilon if isinstance(epsilon, Sequence) else (epsilon, epsilon)
    if not (0 <= low <= 1 and high >= 0):
        raise InputError(f"clip_epsilon must be from 0 to 1 below and at least 0 above, not {epsilon}.")
    return low, high


class GRPOLoss(LossModule):
    """Outputs "loss_objective", "loss_entropy" and "loss_kl_to_ref", over the assistant's tokens.

    `actor_network` is the policy. To accumulate gradients, call `prepare` on the whole batch and then the loss on its
    parts: their outputs add up to the whole's. `clip_epsilon` may be a pair, below and above 1. With `entropy_bonus`,
    the entropy has the weight `entropy_coeff`. The KL term, there only with a weight `kl_to_ref_coeff`, has as its
    reference `ref_model`, or else the batch's "ref_log_probs", or else a peft model without its adapter.
    `kl_correction` multiplies it by the probability ratio, which makes its gradient that of the KL divergence.

    `loss_type` is "dapo", a mean over tokens; "grpo", a mean of each reply's mean; "dr_grpo", a sum over replies x
    `max_new_tokens`; "gspo", "grpo" with one ratio a reply; or "cispo", "dapo" with the ratio as a weight, capped at 5
    or at the second of a pair of `clip_epsilon`. `scale_rewards` says whose deviation divides the advantages: the
    "group"'s, the "batch"'s, "none", or "each" in turn. `mask_truncated` leaves out replies that did not end.
    """

    default_keys = {
        **LossModule.default_keys,
        "advantage": "advantage",
        "token_count": "token_count",
        "reply_count": "reply_count",
        "finished": ("masks", "finished"),
        "group": GROUP,
        "member": MEMBER,
        "action": ("tokens", "full"),
        "assistant_mask": ragged.ASSISTANT,
        "sample_log_prob": ("log_probs", "full"),
        "ref_log_probs": ("next", "ref_log_probs", "full"),
    }

    def __init__(
        self,
        actor_network: TransformersWrapper,
        *,
        clip_epsilon: float | tuple[float, float] = _EPSILON,
        entropy_bonus: bool = True,
        entropy_coeff: float = 0.01,
        kl_to_ref_coeff: float | None = None,
        ref_model: CausalLM | TransformersWrapper | None = None,
        kl_correction: bool = False,
        loss_type: str = "dapo",
        scale_rewards: str = "group",
        mask_truncated: bool = False,
    ) -> None:
        super().__init__()
        if not isinstance(actor_network, TransformersWrapper):
            raise TypeError(f"GRPOLoss needs a TransformersWrapper, not a {type(actor_network).__name__}.")
        if (ref_model is not None or kl_correction) and kl_to_ref_coeff is None:
            raise InputError(
                f"{'kl_correction' if kl_correction else 'ref_model'} has no effect without kl_to_ref_coeff."
            )
        for name, value, known in (("loss_type", loss_type, LOSS_TYPES), ("scale_rewards", scale_rewards, SCALES)):
            if value not in known:
                raise InputError(f"Unknown {name} {value!r}. {suggest(value, known)}")
        if loss_type == "cispo":
            clip_epsilon = (_EPSILON, CISPO_CAP) if clip_epsilon == _EPSILON else clip_epsilon
            if not isinstance(clip_epsilon, Sequence) or clip_epsilon[1] < 1:
                raise InputError(f"cispo caps the ratio, at 1 or more: give clip_epsilon=(0, cap), not {clip_epsilon}.")
        self._loss_type, self._scale = loss_type, scale_rewards
        self.kl_correction, self.mask_truncated = kl_correction, mask_truncated
        self.actor_network, self.clip_epsilon = actor_network, _clip_limits(clip_epsilon)
        self.entropy_bonus, self.entropy_coeff, self.kl_to_ref_coeff = entropy_bonus, entropy_coeff, kl_to_ref_coeff
        # In a tuple, so that it is not among the parameters to train.
        self._reference = (ref_model.model if isinstance(ref_model, TransformersWrapper) else ref_model,)
        self._fixed = "ref_model", "reduction", "loss_type", "scale_rewards"

    def prepare(self, tensordict: TensorDictBase) -> TensorDictBase:
        """Write what depends on the whole of `tensordict`: two counts, and "advantage" unless it is there."""
        keys, values, size = self.tensor_keys, leaves_of(tensordict), tensordict.batch_size
        count = sum(int(mask.sum()) for mask in self._token_masks(values, size))
        tensordict.set(keys.advantage, self._advantage(values, size).reshape(*size, 1))
        tensordict.set(keys.reply_count, torch.full(size, int(self._valid(values, size).sum())))
        return tensordict.set(keys.token_count, torch.full(size, count))

    def terms(self, values: Leaves, batch: BatchShape, diagnose: bool = True) -> Terms:
        """The outputs, from the flat `values` of a `batch`. The diagnostics come whatever `diagnose` says."""
        keys, size, actor = self.tensor_keys, batch.size, self.actor_network
        sequences = [as_tokens(row) for row in self._rows(values, keys.action, size)]
        masks = self._token_masks(values, size)
        for row, (tokens, mask) in enumerate(zip(sequences, masks, strict=True)):
            if len(mask) != len(tokens) or mask[:1].any():
                raise ValueError(f"{keys.assistant_mask!r} must match the tokens and skip the first, unlike row {row}.")
        # All before the first token that counts is the prompt, which a group shares.
        starts = [int(mask.byte().argmax()) if mask.any() else len(mask) for mask in masks]
        prompts = [tokens[:start] for tokens, start in zip(sequences, starts, strict=True)]
        completions = [tokens[start:] for tokens, start in zip(sequences, starts, strict=True)]
        counted = torch.cat([mask[start:] for mask, start in zip(masks, starts, strict=True)]).nonzero()[:, 0]
        layout = {None: "auto", True: "padded", False: "shared"}[actor.pad_model_input]
        temperatures = temperatures_for(actor, values, len(sequences))

        def score_with(model: CausalLM, entropy: bool = False) -> Tensor:
            return score(model, prompts, completions, layout, temperatures, entropy=entropy)[:, counted]

        scores = score_with(actor.model, self.entropy_bonus)
        log_prob, lengths = scores[0], torch.tensor([int(mask.sum()) for mask in masks])

        def per_token(rows: Tensor) -> Tensor:
            return rows.detach().flatten().cpu().repeat_interleave(lengths).to(log_prob)

        total = per_token(values[keys.token_count]) if keys.token_count in values else len(counted)
        share = torch.ones_like(log_prob) / total
        weight = share
        if self._loss_type not in ("dapo", "cispo"):
            replies = values.get(keys.reply_count, self._valid(values, size).sum().expand(len(lengths)))
            length = actor.sampling.max_new_tokens if self._loss_type == "dr_grpo" else per_token(lengths)
            weight = 1 / (per_token(replies) * length)
        priority: Tensor | float = 1.0
        if keys.priority_weight in values:
            priority = per_token(per_sample(values[keys.priority_weight], size, keys.priority_weight))
        log_ratio = log_prob - self._stored(values, keys.sample_log_prob, size, masks).to(log_prob)
        surrogate, clipped = self._surrogate(log_prob, log_ratio, per_token(self._advantage(values, size)), lengths)
        terms = {"loss_objective": surrogate @ (weight * priority), "clip_fraction": clipped.to(share) @ share}
        if self.entropy_bonus:
            terms["entropy"] = scores[1].detach() @ share
            terms["loss_entropy"] = -self.entropy_coeff * (scores[1] @ (share * priority))
        if self.kl_to_ref_coeff is not None:
            kl = kl_estimate(log_prob, self._reference_log_probs(values, size, masks, score_with).to(log_prob))
            kl = kl * log_ratio.exp() if self.kl_correction else kl
            terms["kl_to_ref"] = kl.detach() @ share
            terms["loss_kl_to_ref"] = self.kl_to_ref_coeff * (kl @ (weight * priority))
        terms["kl_approx"] = -log_ratio.detach() @ share
        return terms

    def _surrogate(
        self, log_prob: Tensor, log_ratio: Tensor, advantage: Tensor, lengths: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Each token's loss, and whether its ratio is beyond a limit."""
        low, high = _clip_limits(self.clip_epsilon)
        if self._loss_type == "cispo":
            return capped_surrogate(log_prob, log_ratio, advantage, high), log_ratio.detach().exp() > high
        if self._loss_type == "gspo":
            log_ratio = sequence_means(log_ratio, lengths)
        ratio = log_ratio.detach().exp()
        surrogate = clipped_surrogate(log_ratio, advantage, torch.where(advantage > 0, high, low))
        return surrogate, (ratio < 1 - low) | (ratio > 1 + high)

    def _rows(self, values: Leaves, key: Key, size: Sequence[int]) -> list[Tensor]:
        padding = ("masks", "response") if key[-1] == "response" else ragged.ATTENTION
        return ragged.read_rows(values, key, size, type(self).__name__, [padding])

    def _valid(self, values: Leaves, size: Sequence[int]) -> Tensor:
        key = self.tensor_keys.mask
        valid = per_sample(values[key], size, key) if key in values else torch.ones(tuple(size))
        return valid.flatten().bool().cpu()

    def _token_masks(self, values: Leaves, size: Sequence[int]) -> list[Tensor]:
        keys, counts = self.tensor_keys, self._valid(values, size)
        if self.mask_truncated:
            counts = counts & per_sample(self._fetch(values, keys.finished), size, keys.finished).flatten().bool().cpu()
        rows = zip(self._rows(values, keys.assistant_mask, size), counts, strict=True)
        return [torch.as_tensor(mask).bool().cpu() & valid for mask, valid in rows]

    def _advantage(self, values: Leaves, size: Sequence[int]) -> Tensor:
        """One a row. The turns of an episode share its return."""
        keys = self.tensor_keys

        def flat(key: Key) -> Tensor:
            return per_sample(self._fetch(values, key), size, key).flatten()

        if keys.advantage in values:
            return flat(keys.advantage)
        valid = self._valid(values, size)
        rewards, groups = flat(under("next", keys.reward)).cpu()[valid].double(), flat(keys.group).cpu()[valid]
        if not rewards.isfinite().all():
            raise DivergedError(f"A reward in group {int(groups[~rewards.isfinite()][0])} is not finite.")
        members = flat(keys.member).cpu()[valid] if keys.member in values else torch.arange(len(groups))
        episodes, index = torch.stack([groups, members], 1).unique(dim=0, return_inverse=True)
        returns = rewards.new_zeros(len(episodes)).index_add(0, index, rewards)
        advantages = combined_advantages(returns[:, None], returns.new_ones(1), episodes[:, 0], self._scale)
        return torch.zeros(math.prod(size)).masked_scatter(valid, advantages[index].float())

    def _stored(self, values: Leaves, key: Key, size: Sequence[int], masks: list[Tensor]) -> Tensor:
        """Stored log-probabilities of the tokens that count, from those of whole sequences or of responses."""
        if key not in values and beside(key, "response") in values:
            key = beside(key, "response")
        picked = []
        for row, stored, mask in zip(itertools.count(), self._rows(values, key, size), masks):
            skipped = len(mask) - len(stored)
            if skipped < 0 or mask[:skipped].any() or (skipped and key[-1] != "response"):
                raise ValueError(f"{key!r} has {len(stored)} entries in row {row}, which has {len(mask)} tokens.")
            picked.append(torch.as_tensor(stored).detach()[mask[skipped:]])
        return torch.cat(picked)

    def _reference_log_probs(
        self, values: Leaves, size: Sequence[int], masks: list[Tensor], score_with: Callable[[CausalLM], Tensor]
    ) -> Tensor:
        (reference,), model, key = self._reference, self.actor_network.model, self.tensor_keys.ref_log_probs
        if reference is not None:
            with architecture.evaluating(reference):
                return score_with(reference)[0]
        if key in values or not hasattr(model, "disable_adapter"):
            return self._stored(values, key, size, masks)
        with architecture.evaluating(model), model.disable_adapter():
            return score_with(model)[0]
