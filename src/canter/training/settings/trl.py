"""What to say to someone who gives GRPO an argument of TRL's trainer."""

from collections.abc import Callable, Collection

_SETTINGS = {
    "steps": "max_steps",
    "eval_every": "eval_steps",
    "group_size": "num_generations",
    "prompts_per_step": "generation_batch_size per_device_train_batch_size",
    "micro_batch_tokens": "gradient_accumulation_steps gradient_checkpointing",
    "epochs": "num_iterations",
    "max_new_tokens": "max_completion_length",
    "lr": "lr_scheduler_type",
    "lr_warmup_steps": "warmup_steps",
    "clip_epsilon": "epsilon",
    "clip_epsilon_high": "epsilon_high",
    "kl_coeff": "beta",
    "kl_correction": "use_bias_correction_kl",
    "loss_type": "importance_sampling_level",
    "scale_rewards": "multi_objective_aggregation",
    "mask_truncated": "mask_truncated_completions",
    "max_turns": "max_tool_calling_iterations",
    "log_samples": "log_completions",
    "lora": "peft_config",
    "reward": "reward_funcs",
    "prompts": "train_dataset",
    "eval_prompts": "eval_dataset",
}
_NEAREST = {theirs: ours for ours, names in _SETTINGS.items() for theirs in names.split()}


def trl_hint(name: str, known: Collection[str], spelt: Callable[[str], str] = str) -> str:
    """The nearest of the `known` settings, as it is `spelt`, if those are GRPO's and the name is TRL's. Else ""."""
    return f"The nearest to TRL's is {spelt(_NEAREST[name])}." if name in _NEAREST and "group_size" in known else ""
