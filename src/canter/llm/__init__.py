"""Reinforcement learning for language models: prompts, packing, generation and GRPO."""

from canter.llm.env import LLMEnv
from canter.llm.grpo import GRPOLoss
from canter.llm.items import DataExhausted
from canter.llm.primer import DataLoadingPrimer
from canter.llm.prompt_files import read_prompts
from canter.llm.scoring import token_log_probs
from canter.llm.wrapper import TransformersWrapper

__all__ = [
    "DataExhausted",
    "DataLoadingPrimer",
    "GRPOLoss",
    "LLMEnv",
    "TransformersWrapper",
    "read_prompts",
    "token_log_probs",
]
