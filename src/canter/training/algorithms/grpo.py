"""Group relative policy optimisation of a language model (Shao et al., 2024)."""

import copy
from collections import defaultdict
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext

import torch
from tensordict import TensorDictBase

from canter.data.files import State
from canter.errors import InputError, require
from canter.llm import GRPOLoss, TransformersWrapper
from canter.llm.loading import load_model, load_tokenizer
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
        )
        self.optimizer = FlatAdam(self.policy.parameters(), max_grad_norm=settings.max_grad_norm or None)
        self.optimizer.reduce_gradients = ranks.averaged if ranks.size() > 1 else None
        self.anneal(1.0)

    def anneal(self, remaining: float) -> None:
        """Set what has a schedule, by the share of training that is still to come."""
        settings, loss = self.settings, self.loss
        self.optimizer.lr = scheduled("lr", settings.lr, remaining)
        loss.clip_epsilon = (scheduled("clip_epsilon", settings.clip_epsilon, remaining),) * 2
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
        policy = TransformersWrapper(
            model.eval(),  # Dropout would make the policy that is trained another than the one that sampled.
            tokenizer=tokenizer,
            input_mode="history" if settings.chat and tokenizer.chat_template else "text",
            generate_kwargs={"max_new_tokens": settings.max_new_tokens, "temperature": settings.temperature},
        )
        if weights is not None:
            load_weights(_trained(policy), weights, _MISFIT)
        return policy

    def update(self, batch: TensorDictBase, rows: list[int]) -> dict[str, float]:
        """One step on some rows of a prepared batch."""
        totals: dict[str, float] = defaultdict(float)
        for part in micro_batches(batch, rows, self.settings.micro_batch_tokens):
            with precision(self.policy, self.settings):
                terms = self.loss(part)
            torch.autograd.backward([value for name, value in terms.items() if name.startswith("loss_")])
            for name, value in terms.items():
                totals[name] += value.item()
        for parameter in self.optimizer.params if ranks.size() > 1 else ():  # Other learners may have had rows.
            parameter.grad = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
        totals["grad_norm"] = float(self.optimizer.step())
        self.optimizer.zero_grad()
        return dict(totals)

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


def precision(policy: TransformersWrapper, settings: GRPOSettings) -> AbstractContextManager[object]:
    return torch.autocast(policy.model.device.type, torch.bfloat16) if settings.bf16 else nullcontext()


def micro_batches(batch: TensorDictBase, rows: list[int], budget: int) -> Iterator[TensorDictBase]:
    """Runs of rows within a budget of tokens, where a prompt counts once for all its replies."""
    prompts, replies, groups = batch["tokens", "prompt"], batch["tokens", "response"], batch["group_id"].tolist()
    part: list[int] = []
    used = 0
    for row in rows:
        alone = len(prompts[row]) + len(replies[row])
        added = len(replies[row]) if part and groups[part[-1]] == groups[row] else alone
        if part and used + added > budget:
            yield batch[torch.tensor(part)]
            part, used, added = [], 0, alone
        part.append(row)
        used += added
    if part:
        yield batch[torch.tensor(part)]
