"""A run's prompts, as the policy takes them, and the order in which they come."""

import json
import zlib
from functools import partial
from pathlib import Path
from typing import cast

import torch
from torch.utils.data import DataLoader, Dataset

from canter.data.files import State
from canter.errors import InputError
from canter.llm import TransformersWrapper
from canter.llm.items import ItemQueue
from canter.llm.packing import Tokens
from canter.llm.prompt_files import given_prompts, numbered_prompts, unit_of
from canter.llm.prompts import as_chat, with_reply
from canter.processes import ranks
from canter.training.settings.given import Table
from canter.training.settings.grpo import GRPOSettings
from canter.training.sources.rewards import Rewards


class Prompts:
    """The rows that a `setting` names or holds, with every field that the `rewards` ask for."""

    def __init__(self, setting: str, settings: GRPOSettings, rewards: Rewards) -> None:
        table: Table = getattr(settings, setting)
        table.check_named(setting)
        if table.given is None:
            self.name, self._unit, self._rows = str(table), f"on {unit_of(Path(table))}", numbered_prompts(Path(table))
        else:
            self.name, self._unit, self._rows = setting, "in item", given_prompts(table.given, setting)
        self._settings = settings
        self._fields = dict.fromkeys(name for _, item in self._rows for name in item if name != "prompt")
        rewards.check(self._fields.keys())
        items = [item for _, item in self._rows]
        self.digest = zlib.crc32(json.dumps(items, skipkeys=True, default=_comparable).encode())

    def __len__(self) -> int:
        return len(self._rows)

    def row(self, index: int) -> tuple[object, dict[str, object]]:
        """The prompt as it was given, whatever the template and the prefill make of it, and its other fields."""
        item = self._rows[index][1]
        return item["prompt"], {name: item.get(name) for name in self._fields}

    def encode(self, index: int, policy: TransformersWrapper) -> Tokens:
        (number, item), settings = self._rows[index], self._settings
        prompt, prefill, name = item["prompt"], settings.prefill, f"The prompt {self._unit} {number} of {self.name}"
        if policy.input_mode == "history":
            chat = as_chat(prompt)
            if settings.system_prompt and chat[0]["role"] != "system":
                chat = [*as_chat(settings.system_prompt, "system"), *chat]
            return policy.encode(with_reply(chat, as_chat(prefill, "assistant")) if prefill else chat, name)
        if not isinstance(prompt, str):
            cause = "the model has no chat template" if settings.chat else "--no-chat is set"
            raise InputError(f"{name} is a list of chat messages, but {cause}.")
        return policy.encode(prompt + (prefill if prefill[:1].isspace() or not prefill else f" {prefill}"), name)

    def check(self, policy: TransformersWrapper) -> None:
        """All of them, before any is used."""
        for index in range(len(self)):
            self.encode(index, policy)
        chats = (item["prompt"] for _, item in self._rows)
        if self._settings.system_prompt and all(as_chat(chat)[0]["role"] == "system" for chat in chats):
            raise InputError(f"Every prompt of {self.name} has a system message, so system_prompt would go unused.")


def _comparable(value: object) -> object:
    """For what JSON cannot hold. Its text may show an address, which would differ in the next process."""
    return value.tolist() if hasattr(value, "tolist") else type(value).__name__


class PromptOrder:
    """Numbers of prompts, shuffled anew for each pass. Several learners each take their own of every so many."""

    def __init__(self, count: int, seed: int) -> None:
        self._count, order = count, torch.Generator().manual_seed(seed)
        numbers, own = cast("Dataset[int]", range(count)), partial(_own, ranks.rank())
        self._queue = ItemQueue(DataLoader(numbers, ranks.size(), True, generator=order, collate_fn=own), False)

    def take(self, count: int) -> list[int]:
        self._queue.fill(count)
        return [cast("int", self._queue.items.popleft()) for _ in range(count)]

    def state_dict(self) -> State:
        return self._queue.state_dict()

    def load_state_dict(self, state: State, readers: int) -> None:
        """The place that `readers` learners saved."""
        # Earlier releases kept it in an env's state, and read the first prompt ahead.
        place = state["transform"]["_extra_state"]["queue"] if "transform" in state else state
        read = min((place["batches"] - len(place["items"])) * readers, self._count)  # A pass's last read may be short.
        self._queue.load_state_dict({**place, "batches": -(-read // ranks.size()), "items": []})


def _own(rank: int, numbers: list[int]) -> int:
    return numbers[rank % len(numbers)]
