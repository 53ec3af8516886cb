"""What counts as a prompt. Nothing here imports torch."""

from collections.abc import Mapping, Sequence, Sized
from typing import Any, TypeGuard

from canter.errors import InputError, suggest

MODES = ("text", "tokens", "history")
# The fields that may hold an item's prompt, best first.
PROMPT_FIELDS = ("prompt", "messages", "history", "question", "query", "problem", "text")
Message = dict[str, Any]


def check_mode(mode: str) -> str:
    if mode not in MODES:
        raise InputError(f"Unknown input_mode {mode!r}. {suggest(mode, MODES)}")
    return mode


def brief(value: object) -> str:
    """A prompt as an error names it. A chat is known by what the user last said."""
    if is_chat(value):
        value = next((message for message in reversed(value) if message["role"] == "user"), value[-1]).get("content")
    text = repr(value.tolist() if hasattr(value, "tolist") else value)
    return text if len(text) <= 120 else f"{text[:80]} ... {text[-35:]}"


def common_start(one: str, other: str) -> str:
    pairs = enumerate(zip(one, other, strict=False))
    return one[: next((index for index, (x, y) in pairs if x != y), len(other))]


def is_message(value: object) -> TypeGuard[Message]:
    return isinstance(value, Mapping) and isinstance(value.get("role"), str)


def is_chat(value: object) -> TypeGuard[Sequence[Message]]:
    return isinstance(value, list | tuple) and len(value) > 0 and all(map(is_message, value))


def as_chat(value: object, role: str = "user") -> list[Message]:
    """A list of messages, from one, from several, or from what `role` says."""
    if isinstance(value, str):
        return [{"role": role, "content": value}]
    messages = [value] if is_message(value) else value
    if not is_chat(messages) or not all(isinstance(m.get("content"), str) or m.get("tool_calls") for m in messages):
        raise InputError(f"Expected text, or messages with a 'role' and text as 'content', not {str(value)[:120]}.")
    return [dict(message) for message in messages]


def is_empty(prompt: object) -> bool:
    if isinstance(prompt, str):
        return not prompt.strip()
    if is_chat(prompt):
        asked = [message for message in prompt if message["role"] == "user"] or prompt
        return not any(str(message.get("content") or "").strip() for message in asked)
    return prompt is None or (isinstance(prompt, Sized) and len(prompt) == 0)


def is_prefilled(chat: list[Message]) -> bool:
    """A chat that ends with the assistant's words is carried on from them."""
    return bool(chat) and chat[-1]["role"] == "assistant"


def with_reply(chat: list[Message], reply: list[Message]) -> list[Message]:
    if is_prefilled(chat) and reply[0]["role"] == "assistant":
        return [*chat[:-1], {**chat[-1], "content": chat[-1]["content"] + reply[0]["content"]}, *reply[1:]]
    return [*chat, *reply]
