"""Group relative policy optimisation of a language model (Shao et al., 2024)."""

import copy
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext

import torch
from tensordict import TensorDict
from torch import Tensor, nn

from canter.data.columns import objects, to_leaf
from canter.data.files import State
from canter.errors import InputError, require
from canter.llm import GRPOLoss, TransformersWrapper
from canter.llm.architecture import CausalLM
from canter.llm.grpo import CISPO_CAP
from canter.llm.loading import load_model, load_tokenizer
from canter.llm.products import Products
from canter.llm.ragged import ASSISTANT
from canter.llm.rollouts import Rollout
from canter.objectives import FlatAdam
from canter.processes import ranks
from canter.training.agents.weights import Weights, adam_state, detached, load_adam_state, load_weights
from canter.training.settings.grpo import GRPOSettings
from canter.training.settings.schedules import scheduled

_MISFIT = "The checkpoint's weights do not fit the model, so it was trained from another one"


class GRPO:
    def __init__(self, policy: TransformersWrapper, settings: GRPOSettings) -> None:
        self.policy, self.settings = policy, settings
        frozen = settings.kl_coeff and not settings.lora
        self.loss = GRPOLoss(
            self.policy,
            kl_to_ref_coeff=settings.kl_coeff or None,
            ref_model=copy.deepcopy(self.policy.model).requires_grad_(False) if frozen else None,
            kl_correction=bool(settings.kl_coeff and settings.kl_correction),
            loss_type=settings.loss_type,
            mask_truncated=settings.mask_truncated,
        )
        self.optimizer = FlatAdam(self.policy.parameters())
        self.anneal(1.0, 0)

    def anneal(self, remaining: float, step: int) -> None:
        """Set what has a schedule, by the share of training that is still to come and the steps taken."""
        settings, loss = self.settings, self.loss
        self.optimizer.lr = scheduled("lr", settings.lr, remaining) * min(
            (step + 1) / (settings.lr_warmup_steps + 1), 1
        )
        low = scheduled("clip_epsilon", settings.clip_epsilon, remaining)
        loss.clip_epsilon = low, settings.clip_epsilon_high or (CISPO_CAP if settings.loss_type == "cispo" else low)
        loss.entropy_coeff = scheduled("entropy_coeff", settings.entropy_coeff, remaining)
        loss.entropy_bonus = loss.entropy_coeff > 0

    @staticmethod
    def load_policy(name: str, settings: GRPOSettings, weights: Weights | None = None) -> TransformersWrapper:
        """The model of that name, with any trained `weights` in it."""
        tokenizer, model = load_tokenizer(name), load_model(name)
        if settings.lora:
            peft = require("peft", "llm")
            transposed = any(type(module).__name__ == "Conv1D" for module in model.modules())  # As in GPT-2.
            rank = settings.lora_rank
            config = peft.LoraConfig(
                r=rank,
                lora_alpha=2 * rank,
                target_modules="all-linear",
                fan_in_fan_out=transposed,
                task_type="CAUSAL_LM",
            )
            try:
                model = peft.get_peft_model(model, config)
            except ValueError as error:
                raise InputError(
                    f"peft cannot adapt every linear layer of {name}. Leave --lora out. ({error})"
                ) from error
        chat = settings.chat and tokenizer.chat_template
        for option in () if chat else ("system_prompt", "chat_template_kwargs", "tools"):
            if getattr(settings, option):
                cause = f"{name} has no chat template" if settings.chat else "--no-chat is set"
                raise InputError(f"The setting {option} needs a chat, but {cause}.")
        policy = TransformersWrapper(
            model.eval(),  # Dropout would make the policy that is trained another than the one that sampled.
            tokenizer=tokenizer,
            input_mode="history" if chat else "text",
            generate_kwargs={"max_new_tokens": settings.max_new_tokens, "temperature": settings.temperature},
            chat_template_kwargs=settings.chat_template_kwargs,
        )
        if weights is not None:
            load_weights(_trained(policy), weights, _MISFIT)
        return policy

    def products(self) -> Products | None:
        """For a step's sampling to fill, where they save time. They take less memory than a micro-batch."""
        worthwhile = self.policy.model.device.type == "cpu" and not self.settings.bf16
        return Products(self.policy.model, self.settings.micro_batch_tokens) if worthwhile else None

    def learn(self, rollouts: list[Rollout], advantages: Tensor, products: Products | None = None) -> dict[str, float]:
        """The gradient steps on this learner's groups of replies. `advantages` is [groups, replies]."""
        settings = self.settings
        counts = [rollout.finished or not settings.mask_truncated for rollout in rollouts]
        tokens = sum(sum(rollout.sampled) for rollout, counted in zip(rollouts, counts, strict=True) if counted)
        # With shares of the totals, the mean of several learners' gradients is that of the whole batch.
        sizes = {"token_count": ranks.total(tokens), "reply_count": ranks.total(len(rollouts))}
        # A group whose rewards are all equal has no gradient, unless from a KL or entropy term.
        needed = (advantages.any(1) | bool(settings.kl_coeff or self.loss.entropy_bonus)).tolist()
        rows = [row for row, counted in enumerate(counts) if counted and needed[row // settings.group_size]]
        parts = [
            _as_batch([rollouts[row] for row in part], advantages.flatten()[part], sizes)
            for part in micro_batches(rollouts, rows, settings.micro_batch_tokens)
        ]
        terms: dict[str, float] = {}
        for epoch in range(settings.epochs if ranks.total(len(rows)) else 0):
            with products.offered() if products and not epoch else nullcontext():
                terms = self.update(parts)
            if not all(map(math.isfinite, terms.values())):
                break
        return terms

    def update(self, parts: list[TensorDict]) -> dict[str, float]:
        """One step on the parts of a batch."""
        totals: dict[str, float] = defaultdict(float)
        with _untied(self.policy.model):
            for part in parts:
                with precision(self.policy, self.settings):
                    terms = self.loss(part)
                torch.autograd.backward([value for name, value in terms.items() if name.startswith("loss_")])
                for name, value in terms.items():
                    totals[name] += value.item()
        params = self.optimizer.params
        if ranks.size() > 1:  # Other learners may have had rows.
            grads = [torch.zeros_like(param) if param.grad is None else param.grad for param in params]
            for param, grad in zip(params, ranks.averaged(grads), strict=True):
                param.grad = grad
        # In place: the optimiser's own clipping would copy every gradient.
        norm = torch.nn.utils.get_total_norm([param.grad for param in params if param.grad is not None])
        if 0 < self.settings.max_grad_norm < norm:
            torch.nn.utils.clip_grads_with_norm_(params, self.settings.max_grad_norm, norm)
        self.optimizer.step()
        self.optimizer.zero_grad()
        return {**totals, "grad_norm": float(norm)}

    def state_dict(self, trained: bool) -> State:
        """Before the first step, the model's own files hold all there is to save."""
        return {
            "weights": detached(_trained(self.policy)) if trained or self.settings.lora else None,
            "optimizer": adam_state(self.optimizer, _trained(self.policy)) if trained else None,
        }

    def load_state_dict(self, state: State) -> None:
        if state["weights"] is not None:
            load_weights(_trained(self.policy), state["weights"], _MISFIT)
        if state["optimizer"] is not None:
            load_adam_state(self.optimizer, _trained(self.policy), state["optimizer"], _MISFIT)


def _trained(policy: TransformersWrapper) -> Weights:
    return {name: parameter for name, parameter in policy.model.named_parameters() if parameter.requires_grad}


@contextmanager
def _untied(model: CausalLM) -> Iterator[None]:
    """Around backward passes. A tied embedding's gradient is added row by row, and not as two more whole tables."""
    embedding, weight = model.get_input_embeddings(), getattr(model.get_output_embeddings(), "weight", None)
    if not (type(embedding) is nn.Embedding and embedding.weight is weight and weight.requires_grad and weight.is_cpu):
        yield
        return
    embedding.weight, embedding.sparse = nn.Parameter(weight.detach()), True
    try:
        yield
        if (rows := embedding.weight.grad) is not None:
            weight.grad = rows.to_dense() if weight.grad is None else weight.grad.add_(rows)
    finally:
        embedding.weight, embedding.sparse = weight, False


def precision(policy: TransformersWrapper, settings: GRPOSettings) -> AbstractContextManager[object]:
    return torch.autocast(policy.model.device.type, torch.bfloat16) if settings.bf16 else nullcontext()


def micro_batches(rollouts: Sequence[Rollout], rows: list[int], budget: int) -> Iterator[list[int]]:
    """Runs of rows within a budget of tokens, where a prompt counts once for all its replies."""
    part: list[int] = []
    used = 0
    for row in rows:
        rollout = rollouts[row]
        alone = len(rollout.prompt) + len(rollout.tokens)
        added = len(rollout.tokens) if part and rollouts[part[-1]].prompt == rollout.prompt else alone
        if part and used + added > budget:
            yield part
            part, used, added = [], 0, alone
        part.append(row)
        used += added
    if part:
        yield part


def _as_batch(rollouts: list[Rollout], advantages: Tensor, sizes: dict[str, float]) -> TensorDict:
    """What the loss reads. `sizes` count over all the learners."""
    size = [len(rollouts)]
    ragged: dict[tuple[str, str], Sequence[Sequence[float]]] = {
        ("tokens", "full"): [rollout.full for rollout in rollouts],
        ASSISTANT: [[False] * len(rollout.prompt) + rollout.sampled for rollout in rollouts],
        ("log_probs", "response"): [rollout.log_probs for rollout in rollouts],
    }
    batch = TensorDict({name: torch.full(size, total / ranks.size()) for name, total in sizes.items()}, size)
    for key, rows in ragged.items():
        batch[key] = to_leaf(objects([torch.tensor(row) for row in rows], size))
    batch["masks", "finished"] = torch.tensor([rollout.finished for rollout in rollouts])
    return batch.set("advantage", advantages.float())
