"""Settings of GRPO, whose source is a language model's name or folder."""

from dataclasses import dataclass

from canter.errors import InputError
from canter.training.settings.base import Settings, setting
from canter.training.settings.schedules import Scheduled


@dataclass(frozen=True)
class GRPOSettings(Settings):
    steps: int = setting(200, "batches of replies to sample and learn from", low=1)
    eval_episodes: int = setting(100, "most prompts in the final, greedy evaluation; 0 skips it")
    checkpoint_seconds: float = setting(600.0, "seconds between checkpoints")
    prompts: str = setting("", "file of prompts: .jsonl, .json, .csv, .tsv or .txt")
    reward: str = setting("", "module:function that takes a prompt, a response and any of the file's fields")
    eval_prompts: str = setting("", "file of held-out prompts to evaluate on, in place of the training prompts")
    chat: bool = setting(True, "give text as a user's message, if the model has a chat template")
    prefill: str = setting("", "words that every reply starts with")
    prompts_per_step: int = setting(4, "prompts in a batch", low=1)
    group_size: int = setting(8, "replies to each prompt", low=2)
    max_new_tokens: int = setting(256, "longest reply", low=1)
    temperature: float = setting(1.0, "of sampling and of scoring", low=0.01)
    lr: Scheduled = setting(1e-5, "Adam's learning rate, or its schedule")
    max_grad_norm: float = setting(1.0, "longest gradient; 0 for no limit")
    epochs: int = setting(1, "gradient steps on each batch", low=1)
    clip_epsilon: Scheduled = setting(0.2, "how far the probability ratio may move from 1, or its schedule", high=1)
    kl_coeff: float = setting(0.0, "weight of the KL divergence from the model as it was")
    entropy_coeff: Scheduled = setting(0.0, "weight of the entropy bonus, or its schedule")
    micro_batch_tokens: int = setting(4096, "tokens in one backward pass; fewer need less memory", low=1)
    lora: bool = setting(False, "train low-rank adapters on every linear layer, in place of all the weights")
    lora_rank: int = setting(16, "rank of the adapters", low=1)
    bf16: bool = setting(False, "compute in bfloat16, with the weights still in float32")

    def check(self) -> None:
        super().check()
        for name, form in (("prompts", "FILE"), ("reward", "module:function")):
            if not getattr(self, name):
                raise InputError(f"GRPO needs --{name} {form}.")
