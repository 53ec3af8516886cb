"""Conversations as an env."""

import inspect
import math
import numbers
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch

from canter.data.columns import Row, objects
from canter.data.composite import Composite
from canter.data.keys import Key, missing_key
from canter.data.non_tensor import NonTensor
from canter.data.specs import Shape, Unbounded
from canter.envs.base import ArrayEnv
from canter.envs.spec_set import flag_spec
from canter.envs.transforms.transformed import TransformedEnv
from canter.errors import CanterError, DivergedError, InputError, suggest
from canter.llm.primer import DataLoadingPrimer
from canter.llm.prompts import Message, as_chat, brief, check_mode, with_reply
from canter.llm.scoring import as_tokens
from canter.modules.guarded import Guarded

_FLAGS = ("done", "terminated", "truncated")
Prompt = str | torch.Tensor | list[Message]  # As text, tokens or history.


class RowFunction:
    """A function of the prompt and the response, which also gets the fields that it names."""

    def __init__(self, function: Callable[..., object], role: str) -> None:
        self.function, self.role = function, role
        try:
            signature = inspect.signature(function)
            given = signature.bind_partial(None, None).arguments
        except (TypeError, ValueError):
            raise InputError(f"The {role} function must take the prompt and the response first.") from None
        rest = [p for p in signature.parameters.values() if p.name not in given and p.kind is not p.VAR_POSITIONAL]
        self.given, self.takes_all = set(given), any(p.kind is p.VAR_KEYWORD for p in rest)
        self.required = {p.name: p.default is p.empty for p in rest if p.kind is not p.VAR_KEYWORD}

    def check(self, fields: Iterable[Key]) -> None:
        names = [name for name in fields if isinstance(name, str)]
        if absent := [name for name, required in self.required.items() if required and name not in names]:
            raise InputError(
                f"The {self.role} function takes {absent[0]!r}, which the prompts lack. {suggest(absent[0], names)}"
            )

    def call(self, prompt: object, response: object, fields: dict[str, object]) -> object:
        wanted = fields.keys() - self.given if self.takes_all else fields.keys() & self.required.keys()
        return self.function(prompt, response, **{name: fields[name] for name in wanted})

    def __call__(self, prompt: object, response: object, fields: dict[str, object]) -> object:
        """`call`, with errors that name the prompt."""
        self.check(fields)
        try:
            return self.call(prompt, response, fields)
        except Exception as error:
            raise CanterError(
                f"The {self.role} function raised {type(error).__name__} ({error}) for {_named(prompt, response)}."
            ) from error


def _named(prompt: object, response: object) -> str:
    return f"the prompt {brief(prompt)} and the response {brief(response)}"


class LLMEnv(Guarded, ArrayEnv):
    """Observes (input_mode, "prompt"), and appends the action, (input_mode, "response"), to it.

    `reward_fn(prompt, response, ...)` returns a number, and `feedback_fn(prompt, response, ...)` what to append
    after the response, or None to end the episode. Each also gets, by name, the item's fields that it asks for,
    and "turn", from 0. A chat's response comes as text, and tokens as lists. An episode lasts at most
    `max_turns`, by default one turn without `feedback_fn`. Prompts come from a `DataLoadingPrimer`, or are
    given to `reset`, one for each element of `batch_size`. `from_text=False` means `input_mode="tokens"`.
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
        self._reward = reward_fn and RowFunction(reward_fn, "reward")
        self._feedback = feedback_fn and RowFunction(feedback_fn, "feedback")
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
            function.check(env.observation_keys)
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
        pairs = zip(self._entries(row, self._prompt), self._entries(row, self._response), strict=True)
        outcomes = [
            self._turn(prompt, response, {name: _python(column[index]) for name, column in columns.items()})
            for index, (prompt, response) in enumerate(pairs)
        ]
        prompts, rewards, ended = zip(*outcomes, strict=True)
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

    def _turn(self, prompt: object, response: object, fields: dict[str, object]) -> tuple[Prompt, float, bool]:
        """One row's next prompt, its reward, and whether the feedback ends it."""
        prompt, response = self._converted(prompt, "user"), self._converted(response, "assistant")
        following = self._joined(prompt, response)
        shown = _python(prompt), _python(response)
        if isinstance(response, list):
            shown = as_chat(prompt), "".join(message.get("content") or "" for message in response)
        reward = _python(self._reward(*shown, fields)) if self._reward else 0.0
        if not isinstance(reward, numbers.Real):
            raise InputError(f"The reward must be a number, but is {brief(reward)} for {_named(*shown)}.")
        if not abs(float(reward)) <= float(np.finfo(np.float32).max):
            raise DivergedError(f"The reward is {str(reward).replace('nan', 'NaN')} for {_named(*shown)}.")
        feedback = self._feedback(*shown, fields) if self._feedback else None
        if feedback is not None:
            following = self._joined(following, self._converted(feedback, "user"))
        return following, float(reward), feedback is None


def _python(value: object) -> object:
    return value.tolist() if isinstance(value, torch.Tensor | np.ndarray | np.generic) else value
