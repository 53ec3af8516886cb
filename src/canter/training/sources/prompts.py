"""A file of prompts with its reward, as an env for a language model."""

import json
import zlib
from collections.abc import Iterable, Mapping
from pathlib import Path

from torch.utils.data import Dataset

from canter.envs import EnvBase
from canter.errors import InputError
from canter.llm import LLMEnv, TransformersWrapper
from canter.llm.env import RowFunction
from canter.llm.prompt_files import numbered_prompts
from canter.llm.prompts import as_chat, with_reply
from canter.training.settings.code import import_function
from canter.training.settings.grpo import GRPOSettings


class Prompts(Dataset[Mapping[str, object]]):
    """A file's prompts as the policy takes them, all checked before any is used, and their reward."""

    def __init__(self, path: str, settings: GRPOSettings) -> None:
        self.path, self.settings = path, settings
        self.rows = numbered_prompts(Path(path))
        self.reward = RowFunction(import_function(settings.reward), "reward")
        self.fields = dict.fromkeys(name for _, item in self.rows for name in item if name != "prompt")
        self.reward.check(self.fields.keys())
        self.digest = zlib.crc32(json.dumps([item for _, item in self.rows]).encode())

    def bind(self, policy: TransformersWrapper) -> "Prompts":
        self.policy, self.items, prefill = policy, [], self.settings.prefill
        for line, item in self.rows:
            prompt, name = item["prompt"], f"The prompt on line {line} of {self.path}"
            if policy.input_mode == "history":
                prompt = with_reply(as_chat(prompt), as_chat(prefill, "assistant")) if prefill else as_chat(prompt)
            elif isinstance(prompt, str):
                prompt += prefill if prefill[:1].isspace() or not prefill else f" {prefill}"
            else:
                cause = "the model has no chat template" if self.settings.chat else "--no-chat is set"
                raise InputError(f"{name} is a list of chat messages, but {cause}.")
            policy.encode(prompt, name)
            # Held as one object, a file's fields can have any names.
            self.items.append({"prompt": prompt, "row": item})
        return self

    def __len__(self) -> int:
        return len(self.items)

    def __getitem__(self, index: int) -> Mapping[str, object]:
        return self.items[index]

    def _score(self, prompt: object, response: str, row: Mapping[str, object]) -> object:
        """The reward sees each prompt as its file has it, whatever the template and prefill make of it."""
        return self.reward.call(row["prompt"], response, {name: row.get(name) for name in self.fields})

    def env(self, loader: Iterable[object], batch_size: int, repeats: int = 1) -> EnvBase:
        mode = self.policy.input_mode
        return LLMEnv.from_dataloader(
            loader, batch_size=batch_size, repeats=repeats, batched=False, reward_fn=self._score, input_mode=mode
        )
