"""Between text or chat messages, and tokens."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from canter.errors import InputError
from canter.llm.packing import Tokens
from canter.llm.prompts import Message, brief, is_prefilled

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase as Tokenizer

_MARK = "\ue000mark\ue001"  # No template or message has these private-use characters.


def _render(tokenizer: "Tokenizer", chat: list[Message], **options: object) -> str:
    from jinja2 import TemplateError

    if not tokenizer.chat_template:
        raise InputError("The tokenizer has no chat template, so it cannot take chat messages. Give plain text.")
    try:
        return tokenizer.apply_chat_template(chat, tokenize=False, **options)
    except (TemplateError, ValueError) as error:
        raise InputError(f"The chat template refuses the prompt {brief(chat)}: {error}") from error


def encode_text(tokenizer: "Tokenizer", text: object) -> Tokens:
    if not isinstance(text, str):
        raise InputError(f"Expected text, not {brief(text)}.")
    return tuple(tokenizer(text, truncation=False, verbose=False)["input_ids"])


def encode_prompt(tokenizer: "Tokenizer", chat: list[Message]) -> Tokens:
    """The chat, up to where the assistant goes on."""
    option = "continue_final_message" if is_prefilled(chat) else "add_generation_prompt"
    # The template writes the special tokens itself.
    text = _render(tokenizer, chat, **{option: True})
    return tuple(tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"])


def encode_chat(tokenizer: "Tokenizer", chat: list[Message]) -> tuple[Tokens, list[bool]]:
    """The whole chat, and which tokens are the assistant's: its words, and the token that ends each of its turns."""
    text = _render(tokenizer, chat)
    encoded = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
    tokens, offsets = tuple(encoded["input_ids"]), encoded["offset_mapping"]
    mask, markers = [False] * len(tokens), tokenizer.added_tokens_decoder
    for index, message in enumerate(chat):
        if message["role"] != "assistant":
            continue
        # Few templates mark the assistant's words, but all show where they put them.
        marked = [*chat[:index], {"role": "assistant", "content": _MARK}, *chat[index + 1 :]]
        before, found, after = _render(tokenizer, marked).partition(_MARK)
        if not (found and text.startswith(before) and text.endswith(after)):
            raise InputError(f"Cannot tell where the chat template puts message {index} of the chat {brief(chat)}.")
        start, end = len(before), len(text) - len(after)
        for position, (first, last) in enumerate(offsets):
            if first >= end:
                mask[position] = tokens[position] in markers
                break
            mask[position] |= last > start
    return tokens, mask


def decode_reply(tokenizer: "Tokenizer", prompt: Tokens, reply: Sequence[int]) -> str:
    """Decoded after the prompt's end, since some tokenizers drop a space that starts a text."""
    options = {"skip_special_tokens": True, "clean_up_tokenization_spaces": False}
    tail = list(prompt[-4:])
    before, whole = tokenizer.decode(tail, **options), tokenizer.decode([*tail, *reply], **options)
    return whole[len(before) :] if whole.startswith(before) else tokenizer.decode(list(reply), **options)
