"""Between text or chat messages, and tokens."""

import inspect
import re
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from canter.errors import InputError, suggest
from canter.llm.packing import Tokens
from canter.llm.prompts import Message, brief, common_start, is_prefilled

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase as Tokenizer

_THINK = "<think>"
_MARK = "\ue000mark\ue001"  # No template or message has these private-use characters.


def render(tokenizer: "Tokenizer", chat: list[Message], **options: object) -> str:
    from jinja2 import TemplateError

    if not tokenizer.chat_template:
        raise InputError("The tokenizer has no chat template, so it cannot take chat messages. Give plain text.")
    try:
        return tokenizer.apply_chat_template(chat, tokenize=False, **options)
    except (TemplateError, ValueError) as error:
        raise InputError(f"The chat template refuses the prompt {brief(chat)}: {error}") from error


def check_template_arguments(tokenizer: "Tokenizer", arguments: Mapping[str, object]) -> None:
    """A template ignores what it does not name, so a misspelt argument would do nothing."""
    own = inspect.signature(tokenizer.apply_chat_template).parameters.keys() - {"tools", "documents"}
    words = set(re.findall(r"\w+", str(tokenizer.chat_template or ""))) - own - {"messages"}
    if unknown := sorted(arguments.keys() - words):
        hint = suggest(unknown[0], words).partition("Choose")[0]
        raise InputError(
            f"The model's chat template takes no {unknown[0]!r} from chat_template_kwargs. {hint}".rstrip()
        )


def encode_rendered(tokenizer: "Tokenizer", text: str) -> Tokens:
    """The template writes the special tokens itself."""
    return tuple(tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"])


def encode_text(tokenizer: "Tokenizer", text: object) -> Tokens:
    if not isinstance(text, str):
        raise InputError(f"Expected text, not {brief(text)}.")
    return tuple(tokenizer(text, truncation=False, verbose=False)["input_ids"])


def encode_prompt(tokenizer: "Tokenizer", chat: list[Message], arguments: Mapping[str, object]) -> Tokens:
    """The chat, up to where the assistant goes on."""
    option = "continue_final_message" if is_prefilled(chat) else "add_generation_prompt"
    return encode_rendered(tokenizer, render(tokenizer, chat, **arguments, **{option: True}))


def encode_chat(
    tokenizer: "Tokenizer", chat: list[Message], arguments: Mapping[str, object]
) -> tuple[Tokens, list[bool]]:
    """The whole chat, and which tokens are the assistant's: its words, and the token that ends each of its turns."""
    text = render(tokenizer, chat, **arguments)
    encoded = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
    tokens, offsets = tuple(encoded["input_ids"]), encoded["offset_mapping"]
    mask, markers = [False] * len(tokens), tokenizer.added_tokens_decoder
    for index, message in enumerate(chat):
        if message["role"] != "assistant":
            continue
        # Few templates mark the assistant's words, but all show where they put them.
        marked = [*chat[:index], {"role": "assistant", "content": _MARK}, *chat[index + 1 :]]
        before, found, after = render(tokenizer, marked, **arguments).partition(_MARK)
        start, end = len(common_start(before, text)), len(text) - len(after)
        # Before plain words a template may write an empty block of reasoning, where this turn has its own.
        if start < len(before) and (opened := before.rfind(_THINK)) >= 0 and start >= opened + len(_THINK):
            before = before[: opened + len(_THINK)]
        if not (found and text.startswith(before) and text.endswith(after)):
            raise InputError(f"Cannot tell where the chat template puts message {index} of the chat {brief(chat)}.")
        start = len(before)
        for position, (first, last) in enumerate(offsets):
            if first >= end:
                mask[position] = tokens[position] in markers
                break
            mask[position] |= last > start
    return tokens, mask


def decode_reply(tokenizer: "Tokenizer", prompt: Tokens, reply: Sequence[int]) -> str:
    """With special tokens such as <think>, but not those that start, end or pad a text.

    It is decoded after the prompt's end, since some tokenizers drop a space that starts a text.
    """
    options = {"skip_special_tokens": False, "clean_up_tokenization_spaces": False}
    framing = {tokenizer.bos_token_id, tokenizer.eos_token_id, tokenizer.pad_token_id}
    tail, said = list(prompt[-4:]), [token for token in reply if token not in framing]
    before, whole = tokenizer.decode(tail, **options), tokenizer.decode([*tail, *said], **options)
    return whole[len(before) :] if whole.startswith(before) else tokenizer.decode(said, **options)
