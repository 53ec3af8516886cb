"""Functions that a model may call: their descriptions, running them, and their results as tokens."""

import functools
import json
import re
from collections.abc import Callable, Collection, Mapping, Sequence

from canter.errors import InputError, one_line, require
from canter.llm import chat
from canter.llm.calls import Call, Failure, outcomes
from canter.llm.packing import Tokens
from canter.llm.prompts import Message
from canter.llm.rewards import plain
from canter.llm.tool_format import ToolCall, exchange, learn_format
from canter.llm.wrapper import TransformersWrapper

_BREAK = "\ue000"  # No token has this private-use character.
_LAST, _RESULT = "probe_last", "probe_result"


def describe(name: str, function: Callable[..., object]) -> Message:
    """The JSON schema that a chat template shows to the model. It leaves out what a `partial` has fixed."""
    utils = require("transformers.utils.chat_template_utils", "llm")
    fixed: Collection[str] = ()
    if isinstance(function, functools.partial) and not function.args:
        fixed, function = function.keywords, function.func
    try:
        schema = utils.get_json_schema(function)
    except (utils.DocstringParsingException, utils.TypeHintParsingException, AttributeError, NameError) as error:
        raise InputError(
            f"The tool {name} needs type hints, and a docstring with an 'Args:' section that describes each argument, "
            f"from which the model learns of it. ({one_line(error)})"
        ) from error
    parameters = schema["function"]["parameters"]
    for argument in fixed:
        parameters["properties"].pop(argument, None)
        parameters["required"] = [each for each in parameters.get("required", ()) if each != argument]
    schema["function"]["name"] = name
    return schema


class Tools:
    """The `functions` of a `policy`, whose prompts list them from now on. `workers` and `timeout` are for calls."""

    def __init__(
        self,
        functions: Mapping[str, Callable[..., object]],
        policy: TransformersWrapper,
        workers: int = 0,
        timeout: float = 0,
    ) -> None:
        self._functions, self._workers, self._timeout = functions, workers, timeout
        self._tokenizer = tokenizer = policy.tokenizer
        schemas = {name: describe(name, function) for name, function in functions.items()}
        self._types = {
            name: {key: x.get("type") for key, x in schema["function"]["parameters"]["properties"].items()}
            for name, schema in schemas.items()
        }
        options = policy.chat_template_kwargs
        policy.chat_template_kwargs = listing = {**options, "tools": list(schemas.values())}
        asked = [{"role": "user", "content": "a"}]
        if chat.render(tokenizer, asked, **listing) == chat.render(tokenizer, asked, **options):
            raise InputError("The model's chat template has no place for tools. Train one whose template has.")
        self._options = {**listing, "add_generation_prompt": True}
        self._format = learn_format(self._render)
        ends = (tokenizer.decode([stop]) for stop in policy._stops())
        self._ends = re.compile("|".join(map(re.escape, filter(None, ends))) or "(?!)")
        added = (re.escape(token) for token in tokenizer.get_added_vocab() if len(token) > 1)
        self._added = re.compile(f"(?=(?:{'|'.join(added) or '(?!)'}))(.)", re.DOTALL)
        ended = self._ends.split(self._after_calls([ToolCall(next(iter(functions)), {})], [_RESULT]), maxsplit=1)
        if _RESULT not in "".join(ended[1:]):
            raise InputError("The model's chat template puts none of its end tokens between a call and its result.")

    def _render(self, messages: list[Message]) -> str:
        return chat.render(self._tokenizer, messages, **self._options)

    def read(self, text: str) -> tuple[str, list[ToolCall]]:
        """The words of a turn, and the calls that follow them."""
        return self._format.read(text, self._types)

    def run(self, calls: Sequence[ToolCall]) -> list[tuple[str, bool]]:
        """What to tell the model of each call, and whether it failed."""
        results = dict(outcomes([self._bound(call) for call in calls], self._workers, self._timeout))
        return [(self._told(results[n]), isinstance(results[n], Failure)) for n in range(len(calls))]

    def _bound(self, call: ToolCall) -> Call:
        if call.name not in self._functions:
            fault = f"there is no tool named {call.name}. There are: {', '.join(self._functions)}"
        elif call.arguments is None:
            fault = "the arguments are not a JSON object"
        elif unknown := sorted(call.arguments.keys() - self._types[call.name].keys()):
            fault = f"{call.name} has no argument named {unknown[0]}"
        else:
            return functools.partial(self._functions[call.name], **call.arguments)
        return functools.partial(Failure, ValueError(fault))

    def _told(self, result: object) -> str:
        if isinstance(result, Failure):
            error = result.error or TimeoutError(f"no result within {self._timeout:g} seconds")
            text = f"{type(error).__name__}: {error}"
        elif isinstance(result := plain(result), dict | list):
            try:
                text = json.dumps(result, ensure_ascii=False, default=str)
            except (TypeError, ValueError):
                text = str(result)
        else:
            text = str(result)
        return text.encode(errors="replace").decode()  # A tokenizer refuses half of a surrogate pair.

    def tokens_after(self, calls: Sequence[ToolCall], results: Sequence[str]) -> Tokens:
        """What follows the token that ended the calling turn, up to where the assistant goes on.

        The turn itself is not rendered again: a template may rewrite it, and its text may tokenise in another way.
        """
        # A result is text. Were it to spell a control token, it could speak as the user or the assistant.
        broken = [self._added.sub(rf"\1{_BREAK}", result.replace(_BREAK, "")) for result in results]
        after = self._after_calls(calls, broken)
        # From the end token on, or a tokenizer might put a space before the rest.
        pieces = after[len(self._ends.split(after, maxsplit=1)[0]) :].split(_BREAK)
        return tuple(token for piece in pieces for token in chat.encode_rendered(self._tokenizer, piece))[1:]

    def _after_calls(self, calls: Sequence[ToolCall], results: Sequence[str]) -> str:
        stand_ins = [ToolCall(call.name, {"a": _LAST if n == len(calls) else "a"}) for n, call in enumerate(calls, 1)]
        return exchange(self._render, stand_ins, results).partition(_LAST)[2]
