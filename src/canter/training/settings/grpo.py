"""Settings of GRPO, whose source is a language model's name or folder."""

import math
from dataclasses import dataclass

from canter.errors import InputError
from canter.training.settings.base import Settings, setting
from canter.training.settings.given import Functions, Table
from canter.training.settings.keywords import Keywords
from canter.training.settings.schedules import Scheduled

LOSS_TYPES = ("dapo", "grpo", "dr_grpo", "cispo", "gspo")
SCALES = ("group", "batch", "none", "each")


@dataclass(frozen=True)
class GRPOSettings(Settings):
    steps: int = setting(200, "batches of replies to sample and learn from", low=1)
    eval_episodes: int = setting(100, "most prompts in the final, greedy evaluation; 0 skips it")
    checkpoint_seconds: float = setting(600.0, "seconds between checkpoints")
    prompts: Table = setting(Table(), "file of prompts: .jsonl, .json, .csv, .tsv, .parquet or .txt")
    reward: Functions = setting(Functions(), "module:function that scores replies; repeat it for several")
    reward_weights: tuple[float, ...] = setting((), "weight of each reward in their sum; 1 by default", low=-math.inf)
    eval_prompts: Table = setting(Table(), "held-out prompts to evaluate on, in place of the training prompts")
    tools: Functions = setting(Functions(), "module:function that the model may call; repeat it for several")
    max_turns: int = setting(0, "most turns of the model in a reply that calls tools; 0 for no limit")
    call_workers: int = setting(0, "threads that run rewards and tools side by side; async ones need none", high=4096)
    call_timeout: float = setting(0.0, "seconds that a call of a reward or a tool may take; 0 for no limit")
    system_prompt: str = setting("", "the system's message, for prompts that have none")
    chat_template_kwargs: Keywords = setting(Keywords(), "arguments for the chat template, as in enable_thinking=false")
    chat: bool = setting(True, "give text as a user's message, if the model has a chat template")
    prefill: str = setting("", "words that every reply starts with")
    prompts_per_step: int = setting(4, "prompts in a batch", low=1)
    group_size: int = setting(8, "replies to each prompt", low=2)
    dynamic_sampling: bool = setting(False, "replace groups whose rewards are all equal with new prompts")
    dynamic_rounds: int = setting(4, "most rounds of sampling in such a step", low=2)
    max_new_tokens: int = setting(256, "longest reply, with any results of tools", low=1)
    temperature: float = setting(1.0, "of sampling and of scoring", low=0.01)
    lr: Scheduled = setting(1e-5, "Adam's learning rate, or its schedule")
    lr_warmup_steps: int = setting(0, "first steps, over which the learning rate rises to its value")
    max_grad_norm: float = setting(1.0, "longest gradient; 0 for no limit")
    epochs: int = setting(1, "gradient steps on each batch", low=1)
    loss_type: str = setting("dapo", "how tokens are clipped and averaged", choices=LOSS_TYPES)
    scale_rewards: str = setting("group", "whose standard deviation divides the advantages", choices=SCALES)
    mask_truncated: bool = setting(False, "leave replies that were cut short out of the loss")
    clip_epsilon: Scheduled = setting(0.2, "how far the probability ratio may move from 1, or its schedule", high=1)
    clip_epsilon_high: float = setting(0.0, "how far it may rise, or for cispo its cap; 0 for clip_epsilon, or 5")
    kl_coeff: float = setting(0.0, "weight of the KL divergence from the model as it was")
    kl_correction: bool = setting(False, "multiply the KL term by the probability ratio, as TRL does")
    entropy_coeff: Scheduled = setting(0.0, "weight of the entropy bonus, or its schedule")
    micro_batch_tokens: int = setting(4096, "tokens in one backward pass; fewer need less memory", low=1)
    lora: bool = setting(False, "train low-rank adapters on every linear layer, in place of all the weights")
    lora_rank: int = setting(16, "rank of the adapters", low=1)
    bf16: bool = setting(False, "compute in bfloat16, with the weights still in float32")
    log_samples: int = setting(4, "replies of each step that go to samples.jsonl and the loggers")

    def check(self) -> None:
        super().check()
        for name, form in (("prompts", "FILE"), ("reward", "module:function")):
            if not getattr(self, name):
                raise InputError(f"GRPO needs --{name} {form}.")
        if self.loss_type == "cispo" and 0 < self.clip_epsilon_high < 1:
            raise InputError(
                f"For cispo, clip_epsilon_high caps the ratio itself, so {self.clip_epsilon_high} is too low."
            )
        if "tools" in self.chat_template_kwargs:
            raise InputError("chat_template_kwargs cannot hold the tools, or nothing would run them. Give --tools.")
