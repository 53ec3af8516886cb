"""Conversations as an env."""

import math
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch

from canter.data.columns import Row, objects
from canter.data.composite import Composite
from canter.data.keys import missing_key
from canter.data.non_tensor import NonTensor
from canter.data.specs import Shape, Unbounded
from canter.envs.base import ArrayEnv
from canter.envs.spec_set import flag_spec
from canter.envs.transforms.transformed import TransformedEnv
from canter.errors import InputError
from canter.llm.calls import Failure, outcomes
from canter.llm.primer import DataLoadingPrimer
from canter.llm.prompts import Message, as_chat, brief, check_mode, with_reply
from canter.llm.rewards import failed, plain, rewards_for
from canter.llm.scoring import as_tokens
from canter.llm.signatures import Shown, UserFunction
from canter.modules.guarded import Guarded

_FLAGS = ("done", "terminated", "truncated")
_TOKENS = ("tokens", "response")
Prompt = str | torch.Tensor | list[Message]  # As text, tokens or history.


class LLMEnv(Guarded, ArrayEnv):
    """Observes (input_mode, "prompt"), and appends the action, (input_mode, "response"), to it.

    `reward_fn(prompt, response, ...)` returns a number, and `feedback_fn(prompt, response, ...)` what to append
    after the response, or None to end the episode. Each also gets, by name, the item's fields that it asks for,
    and "turn", from 0. A chat's response comes as text, and tokens as lists. As in TRL, `reward_fn` may instead
    take `completions` and other lists, and return a list. An episode lasts at most `max_turns`, by default one
    turn without `feedback_fn`. Prompts come from a `DataLoadingPrimer`, or are given to `reset`, one for each
    element of `batch_size`. `from_text=False` means `input_mode="tokens"`.
    """

    def __init__(
        self,
        *,
        reward_fn: Callable[..., object] | None = None,
        feedback_fn: Callable[..., object] | None = None,
        max_turns: int | None = None,
        input_mode: str | None = None,
        from_text: bool = True,
        batch_size: Shape | None = None,
    ) -> None:
        super().__init__(batch_size=[batch_size] if isinstance(batch_size, int) else batch_size)
        self.input_mode = mode = check_mode(input_mode or ("text" if from_text else "tokens"))
        if not from_text and mode != "tokens":
            raise InputError(f"from_text=False contradicts input_mode={mode!r}.")
        if max_turns is not None and max_turns < 1:
            raise InputError(f"max_turns must be at least 1, not {max_turns}.")
        self.max_turns = max_turns or (math.inf if feedback_fn else 1)
        self._reward = reward_fn and UserFunction(reward_fn, "reward")
        self._feedback = feedback_fn and UserFunction(feedback_fn, "feedback")
        self._prompt, self._response, size = (mode, "prompt"), (mode, "response"), self.batch_size
        example = self._converted([0] if mode == "tokens" else "...", "assistant")
        self.observation_spec = Composite(
            {self._prompt: NonTensor(size, example_data=example), "turn": Unbounded(size, dtype=torch.int64)},
            shape=size,
        )
        self.action_spec = Composite({self._response: NonTensor(size, example_data=example)}, shape=size)
        self.done_spec = Composite({name: flag_spec(size) for name in _FLAGS}, shape=size)
        # Each row's first prompt, and what that has grown into.
        self._first = self._latest = [self._converted([] if mode == "tokens" else "", "user")] * size.numel()
        self._fixed = "reward_fn", "feedback_fn", "input_mode", "from_text"

    @classmethod
    def from_dataloader(
        cls,
        dataloader: Iterable[object],
        *,
        batch_size: Shape | None = None,
        repeats: int | None = None,
        group_repeats: bool = True,
        primers: Composite | None = None,
        batched: bool | None = None,
        **options: Any,
    ) -> TransformedEnv:
        """An env under a `DataLoadingPrimer`, whose batch size it takes. `options` are the env's.

        `dataloader`, `batch_size`, `repeats`, `group_repeats`, `primers` and `batched` are the primer's.
        """
        primer = DataLoadingPrimer(
            dataloader,
            batch_size=batch_size,
            repeats=repeats,
            group_repeats=group_repeats,
            primers=primers,
            batched=batched,
        )
        base = cls(batch_size=primer.batch_size, **options)
        env = TransformedEnv(base, primer)
        for function in filter(None, (base._reward, base._feedback)):
            function.check([key for key in env.observation_keys if isinstance(key, str)])
        return env

    def _set_seed(self, seed: int | None) -> None:
        """Nothing here is random."""

    def _converted(self, value: object, role: str) -> Prompt:
        if self.input_mode == "history":
            return as_chat(value, role)
        if self.input_mode == "tokens":
            return torch.tensor(as_tokens(value), dtype=torch.int64)
        if not isinstance(value, str):
            raise InputError(f"Expected text, not {brief(value)}. For tokens or chat messages, set input_mode.")
        return value

    @staticmethod
    def _joined(prompt: Prompt, more: Prompt) -> Prompt:
        if isinstance(prompt, list) and isinstance(more, list):
            return with_reply(prompt, more)
        return (
            torch.cat([prompt, more])
            if isinstance(prompt, torch.Tensor) and isinstance(more, torch.Tensor)
            else f"{prompt}{more}"
        )

    def _entries(self, row: Row, key: tuple[str, str]) -> list[object]:
        """An entry's rows in a flat list, without any padding."""
        if key not in row:
            raise missing_key(key, row, "LLMEnv")
        if row[key].dtype.hasobject:
            return list(row[key].flat)
        table = row[key].reshape(self.batch_size.numel(), -1)
        mask = row.get(("masks", key[1]), row.get("attention_mask") if key == self._prompt else None)
        if mask is None or mask.dtype.hasobject:
            return list(table)
        return [tokens[real] for tokens, real in zip(table, mask.reshape(table.shape).astype(bool), strict=True)]

    def _reset_arrays(self, row: Row, mask: np.ndarray) -> Row:
        first = list(self._first)
        if self._prompt in row:
            for index, prompt in enumerate(self._entries(row, self._prompt)):
                # A rollout hands back the finished conversation, which starts again from its first prompt.
                if mask.flat[index] and prompt is not self._latest[index]:
                    first[index] = self._converted(prompt, "user")
        self._first, size = first, self.batch_size
        flags: Row = {name: np.zeros((*size, 1), bool) for name in _FLAGS}
        return {self._prompt: objects(first, size), "turn": np.zeros(size, np.int64), **flags}

    def _step_arrays(self, row: Row) -> Row:
        size, count = self.batch_size, self.batch_size.numel()
        row = {"turn": np.zeros(size, np.int64), **row}
        columns = {
            key: array.reshape(count, *array.shape[len(size) :])
            for key, array in row.items()
            if isinstance(key, str) and key not in (*_FLAGS, "reward")
        }
        prompts = [self._converted(prompt, "user") for prompt in self._entries(row, self._prompt)]
        responses = [self._converted(response, "assistant") for response in self._entries(row, self._response)]
        tokens = map(plain, self._entries(row, _TOKENS)) if _TOKENS in row else [None] * count
        shown = [
            _shown(prompt, response, ids, {name: plain(column[index]) for name, column in columns.items()})
            for index, (prompt, response, ids) in enumerate(zip(prompts, responses, tokens, strict=True))
        ]
        rewards, feedback = self._rewards(shown), self._feedback_on(shown)
        prompts = [self._joined(*pair) for pair in zip(prompts, responses, strict=True)]
        for index, more in enumerate(feedback):
            if more is not None:
                prompts[index] = self._joined(prompts[index], self._converted(more, "user"))
        ended = [more is None for more in feedback]
        self._latest, turn = list(prompts), np.asarray(row["turn"] + 1)
        terminated, last = np.reshape(ended, (*size, 1)), turn[..., None] >= self.max_turns
        if not self._feedback:
            terminated = last
        return {
            self._prompt: objects(prompts, size),
            "turn": turn,
            "reward": np.array(rewards, np.float32).reshape(*size, 1),
            "done": terminated | last,
            "terminated": terminated,
            "truncated": last & ~terminated,
        }

    def _rewards(self, replies: list[Shown]) -> np.ndarray:
        if not self._reward:
            return np.zeros(len(replies))
        self._reward.check(replies[0].fields)
        rewards = rewards_for([self._reward], replies)[:, 0]
        if (absent := np.isnan(rewards)).any():
            raise InputError(f"The reward must be a number, but is None for {replies[int(absent.argmax())]}.")
        return rewards

    def _feedback_on(self, replies: list[Shown]) -> list[object]:
        feedback: list[object] = [None] * len(replies)
        if self._feedback:
            self._feedback.check(replies[0].fields)
            for index, result in outcomes([self._feedback.for_one(reply) for reply in replies]):
                if isinstance(result, Failure):
                    raise failed("feedback", result, str(replies[index])) from result.error
                feedback[index] = result
        return feedback


def _shown(prompt: Prompt, response: Prompt, tokens: object, fields: dict[str, object]) -> Shown:
    if isinstance(response, list):
        words = "".join(message.get("content") or "" for message in response)
        return Shown(as_chat(prompt), words, as_chat(response), tokens, fields)
    return Shown(plain(prompt), plain(response), plain(response), tokens, fields)
