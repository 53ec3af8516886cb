"""How a chat template writes calls of tools, learnt by having it write some."""

import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from canter.errors import InputError
from canter.llm.prompts import Message, common_start

Render = Callable[[list[Message]], str]  # A chat's text, up to where the assistant goes on.
Arguments = dict[str, object]
Types = Mapping[str, Mapping[str, object]]  # For each tool, the JSON type of each argument.

_NAME, _NEXT, _WORDS = "probe_one", "probe_two", "probe_words"
_PAIRS = {"key_one": "value_one", "key_two": "value_two"}
_ASKED = {"role": "user", "content": "probe_question"}
_JSON = json.JSONDecoder()


@dataclass(frozen=True)
class ToolCall:
    """`arguments` is None if the model wrote them wrongly."""

    name: str
    arguments: Arguments | None


def calling(calls: Sequence[ToolCall], words: str = "") -> Message:
    """The assistant's message, as templates take it. Some want an id of just nine characters."""
    listed = [
        {"type": "function", "id": f"call{n:05}", "function": {"name": call.name, "arguments": call.arguments or {}}}
        for n, call in enumerate(calls)
    ]
    return {"role": "assistant", "content": words, "tool_calls": listed}


def answering(calls: Sequence[ToolCall], results: Sequence[str]) -> list[Message]:
    return [
        {"role": "tool", "name": call.name, "tool_call_id": f"call{n:05}", "content": result}
        for n, (call, result) in enumerate(zip(calls, results, strict=True))
    ]


def exchange(render: Render, calls: Sequence[ToolCall], results: Sequence[str]) -> str:
    """What the template writes after a user's question, for these calls and their results."""
    return render([_ASKED, calling(calls), *answering(calls, results)]).rpartition(_ASKED["content"])[2]


@dataclass(frozen=True)
class CallFormat:
    """A call is its `start`, which holds the name, and then a JSON object or, if there is a `pair`, a run of those."""

    start: re.Pattern[str]
    pair: re.Pattern[str] | None
    takes_several: bool

    def read(self, text: str, types: Types) -> tuple[str, list[ToolCall]]:
        """The words before the first call, and the calls. One that the model only thinks about is not made."""
        found, position = [], len(text) - len(text.rpartition("</think>")[2])
        words = len(text)
        while match := self.start.search(text, position):
            words, name = min(words, match.start()), match[1]
            arguments, position = self._arguments(text, match.end(), types.get(name, {}))
            found.append(ToolCall(name, arguments))
        return text[:words], found if self.takes_several else found[:1]

    def _arguments(self, text: str, position: int, types: Mapping[str, object]) -> tuple[Arguments | None, int]:
        if self.pair is None:
            try:
                value, position = _JSON.raw_decode(text, position)
            except (ValueError, RecursionError):
                return None, position
            return value if isinstance(value, dict) else None, position
        arguments = {}
        while match := self.pair.match(text, position):
            arguments[match[1]], position = _typed(match[2], types.get(match[1])), match.end()
        return arguments, position


def _typed(text: str, kind: object) -> object:
    """Between tags, nothing but the tool's own type tells 7 from "7"."""
    try:
        return text if kind == "string" else json.loads(text.lower() if text in ("True", "False") else text)
    except (ValueError, RecursionError):
        return text


def learn_format(render: Render) -> CallFormat:
    """It must read back what the template writes, or the template is refused."""
    arguments: Arguments = {"text": "2", "count": 3, "items": ["a b", 4]}
    for form in _candidates(render):
        calls = [ToolCall(_NAME, arguments), ToolCall(_NEXT, {})][: 1 + form.takes_several]
        written = exchange(render, calls, [_WORDS] * len(calls)).partition(_WORDS)[0]
        if form.read(written, {_NAME: {"text": "string"}})[1] == calls:
            return form
    raise InputError(
        "The model's chat template does not write a call of a tool as its name, followed by its arguments in JSON or "
        "between tags, so its calls cannot be read. Train a model whose template does, such as Qwen's or Llama's."
    )


def _candidates(render: Render) -> Iterator[CallFormat]:
    first, second = (ToolCall(name, dict(_PAIRS)) for name in (_NAME, _NEXT))
    before, found, after = exchange(render, [first], [_WORDS]).partition(_NAME)
    if not found:
        return
    try:
        ahead, takes_several, _ = exchange(render, [first, second], [_WORDS] * 2).partition(_NEXT)
    except InputError:
        ahead, takes_several = "", ""
    # What opens a call is what comes before each, and not before the assistant's plain words.
    spoken = render([_ASKED, {"role": "assistant", "content": _WORDS}, _ASKED]).split(_ASKED["content"])[1]
    opener = before[len(common_start(before, spoken)) :].rpartition("</think>")[2]
    if takes_several:
        opener = _common_end(before.rpartition("</think>")[2], ahead)
        opener = re.sub(r"^[^<\[{]*(?=[<\[{])", "", opener)  # Whatever came before may have ended alike.
    if not opener.strip():
        return
    named = _loose(opener) + r"([\w.-]+)"
    if brace := re.search(r'\{\s*"key_one"', after):
        yield CallFormat(re.compile(named + _loose(after[: brace.start()])), None, bool(takes_several))
    if parts := re.match(
        "(.*?)".join(["", *(word for pair in _PAIRS.items() for word in pair), "$"]), after, re.DOTALL
    ):
        to_key, to_value, to_next, _, to_end = parts.groups()
        # A value ends with the longest run of whole tags that follows both the first value and the last.
        closer = "".join(common_start(to_next, to_end).rpartition(">")[:2])
        key_opener = to_next[len(closer) :].strip()
        if closer and to_key.strip().endswith(key_opener):
            pair = rf"{_loose(key_opener)}([\w.-]+){re.escape(to_value)}(.*?){re.escape(closer)}"
            start = named + _loose(to_key.strip().removesuffix(key_opener))
            yield CallFormat(re.compile(start), re.compile(pair, re.DOTALL), bool(takes_several))


def _loose(text: str) -> str:
    """A pattern for the text, however it is spaced."""
    return r"\s*" + "".join(re.escape(part) + r"\s*" for part in re.findall(r"\w+|\S", text))


def _common_end(one: str, other: str) -> str:
    return common_start(one[::-1], other[::-1])[::-1]
