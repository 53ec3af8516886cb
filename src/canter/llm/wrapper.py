"""A transformers model as a policy."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch
from tensordict import TensorDictBase
from tensordict.nn import InteractionType, TensorDictModuleBase
from tensordict.nn.probabilistic import interaction_type
from tensordict.utils import NestedKey
from torch import Tensor

from canter.data.columns import objects, to_leaf
from canter.data.keys import Key, Leaves, as_key, missing_key
from canter.errors import InputError, require, suggest
from canter.llm import chat, ragged
from canter.llm.generation import Sampling, generate
from canter.llm.loading import load_model, load_tokenizer
from canter.llm.packing import Tokens
from canter.llm.prompts import as_chat, brief, check_mode, is_empty, with_reply
from canter.llm.ragged import ASSISTANT, ATTENTION, TEMPERATURE
from canter.llm.scoring import as_tokens, check_sequence, score
from canter.modules.guarded import Guarded

if TYPE_CHECKING:
    from transformers import PreTrainedModel, PreTrainedTokenizerBase

_GREEDY = (InteractionType.DETERMINISTIC, InteractionType.MODE, InteractionType.MEAN, InteractionType.MEDIAN)
_FINISHED = ("masks", "finished")


class TransformersWrapper(Guarded, TensorDictModuleBase):
    """Generates a reply to `input_key`, by default (`input_mode`, "prompt"), or without `generate` scores its "full".

    `model` and `tokenizer` are objects or names, and `input_mode` is "history", "text" or "tokens". Sequences are 1-D
    tensors, one a row, or with `pad_output` padded tensors: "prompt" and "full" on the left, and "response" on the
    right. Scoring is at the temperature in `generate_kwargs`, or else at the one that the data was sampled at.
    `pad_model_input=False` packs the sequences, and None does where the model allows it. `forward` writes into its
    `tensordict`, and leaves out "log_probs" if `return_log_probs` is False. `chat_template_kwargs` go to the
    chat template.
    """

    def __init__(
        self,
        model: "PreTrainedModel | str",
        *,
        tokenizer: "PreTrainedTokenizerBase | str | None" = None,
        input_mode: str = "history",
        input_key: NestedKey | None = None,
        generate: bool = True,
        generate_kwargs: dict[str, Any] | None = None,
        pad_output: bool = False,
        pad_model_input: bool | None = None,
        return_log_probs: bool | None = None,
        chat_template_kwargs: Mapping[str, object] | None = None,
    ) -> None:
        super().__init__()
        require("transformers", "llm")
        self.input_mode, self.generate = check_mode(input_mode), generate
        self.pad_output, self.pad_model_input = pad_output, pad_model_input
        self.return_log_probs = return_log_probs is not False
        if not (generate or self.return_log_probs):
            raise InputError("With generate=False and return_log_probs=False there is nothing to do.")
        options = dict(generate_kwargs or {})
        known = [field.name for field in dataclasses.fields(Sampling)]
        if unknown := sorted(options.keys() - known):
            raise InputError(f"generate_kwargs cannot hold {unknown[0]!r}. {suggest(unknown[0], known)}")
        self.sampling, self.own_temperature = Sampling(**options), "temperature" in options
        if isinstance(model, str) and tokenizer is None:
            tokenizer = model
        if tokenizer is None and input_mode != "tokens":
            raise InputError(f"input_mode={input_mode!r} needs a tokenizer.")
        self.tokenizer: PreTrainedTokenizerBase = load_tokenizer(tokenizer) if isinstance(tokenizer, str) else tokenizer
        self.chat_template_kwargs = dict(chat_template_kwargs or {})
        if self.chat_template_kwargs:
            if input_mode != "history":
                raise InputError("chat_template_kwargs has no effect on plain text or tokens, which use no template.")
            chat.check_template_arguments(self.tokenizer, self.chat_template_kwargs)
        self.model = load_model(model) if isinstance(model, str) else model
        self.in_keys = [as_key(input_key or (input_mode, "prompt" if generate else "full"))]
        groups = ["tokens", "masks", "log_probs"] if self.return_log_probs else ["tokens", "masks"]
        self.out_keys = list(dict.fromkeys([input_mode, *groups] if generate else groups))
        self._fixed = "generate_kwargs", "input_key"

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        key, size = self.in_keys[0], tensordict.batch_size
        masks: list[Key] = [("masks", "prompt") if self.generate else ATTENTION, "attention_mask"]
        values = ragged.leaves_in(tensordict, [key, *masks, TEMPERATURE])
        if key not in values:
            raise missing_key(key, tensordict.keys(True), type(self).__name__)
        inputs = ragged.read_rows(values, key, size, type(self).__name__, masks)
        written = self._reply(inputs) if self.generate else self._score(inputs, values)
        for name, rows in written.items():
            tensordict.set(name, self._as_entry(name, rows, size))
        return tensordict

    def encode(self, prompt: object, name: str = "The prompt") -> Tokens:
        """The tokens of `prompt`. One that is empty, or leaves no room for a reply, is refused under `name`."""
        if is_empty(prompt):
            tokens: Tokens = ()
        elif self.input_mode == "history":
            tokens = chat.encode_prompt(self.tokenizer, as_chat(prompt), self.chat_template_kwargs)
        else:
            tokens = as_tokens(prompt) if self.input_mode == "tokens" else chat.encode_text(self.tokenizer, prompt)
        check_sequence(self.model, tokens, self.sampling.max_new_tokens, f"{name}, {brief(prompt)},")
        return tokens

    def _stops(self) -> set[int]:
        sources = [self.sampling.eos_token_id]
        if sources == [None]:
            owners = (getattr(self.model, "generation_config", None), self.tokenizer)
            sources = [getattr(owner, "eos_token_id", None) for owner in owners]
        return {token for source in sources for token in ([source] if isinstance(source, int) else source or ())}

    def _reply(self, inputs: list[object]) -> Leaves:
        prompts = [self.encode(prompt, f"The prompt in row {row}") for row, prompt in enumerate(inputs)]
        sampling, stops = self.sampling, self._stops()
        if interaction_type() in _GREEDY:
            sampling = dataclasses.replace(sampling, do_sample=False)
        replies = generate(self.model, prompts, sampling, stops)
        asked, said = [torch.tensor(prompt) for prompt in prompts], [torch.tensor(reply.tokens) for reply in replies]
        full = [torch.cat(pair) for pair in zip(asked, said, strict=True)]
        written: Leaves = {
            ("tokens", "prompt"): asked,
            ("tokens", "response"): said,
            ("tokens", "full"): full,
            ("masks", "prompt"): ragged.ones_like_each(asked),
            ("masks", "response"): ragged.ones_like_each(said),
            ATTENTION: ragged.ones_like_each(full),
            ASSISTANT: [torch.arange(len(row)) >= len(prompt) for row, prompt in zip(full, prompts, strict=True)],
            _FINISHED: torch.tensor([reply.tokens[-1] in stops for reply in replies]),
        }
        if self.return_log_probs:
            written["log_probs", "response"] = [torch.tensor(reply.log_probs) for reply in replies]
            written[TEMPERATURE] = torch.full((len(prompts),), sampling.temperature)
        if self.input_mode == "tokens":
            return written
        spoken = [reply.tokens[:-1] if reply.tokens[-1] in stops else reply.tokens for reply in replies]
        texts = [chat.decode_reply(self.tokenizer, *pair) for pair in zip(prompts, spoken, strict=True)]
        if self.input_mode == "text":
            written["text", "full"] = [f"{prompt}{text}" for prompt, text in zip(inputs, texts, strict=True)]
        else:
            turns = written["history", "response"] = [as_chat(text, "assistant") for text in texts]
            written["history", "full"] = [with_reply(as_chat(p), turn) for p, turn in zip(inputs, turns, strict=True)]
        return {**written, ("text", "response"): texts}

    def _score(self, inputs: list[object], values: Leaves) -> Leaves:
        written: Leaves = {}
        if self.input_mode == "history":
            encoded = [chat.encode_chat(self.tokenizer, as_chat(each), self.chat_template_kwargs) for each in inputs]
            sequences, written[ASSISTANT] = [tokens for tokens, _ in encoded], [torch.tensor(m) for _, m in encoded]
        elif self.input_mode == "text":
            sequences = [chat.encode_text(self.tokenizer, text) for text in inputs]
        else:
            sequences = [as_tokens(tokens) for tokens in inputs]
        for row, (tokens, given) in enumerate(zip(sequences, inputs, strict=True)):
            check_sequence(self.model, tokens, 0, f"The sequence in row {row}, {brief(given)},")
        layout = {None: "auto", True: "padded", False: "packed"}[self.pad_model_input]
        firsts, rests = [tokens[:1] for tokens in sequences], [tokens[1:] for tokens in sequences]
        temperatures = temperatures_for(self, values, len(inputs))
        scores = score(self.model, firsts, rests, layout, temperatures)[0].split([len(rest) for rest in rests])
        full = written["tokens", "full"] = [torch.tensor(tokens) for tokens in sequences]
        written[ATTENTION] = ragged.ones_like_each(full)
        written["log_probs", "full"] = [torch.nn.functional.pad(row, (1, 0)) for row in scores]
        return written

    def _as_entry(self, key: Key, rows: Tensor | list[Tensor], size: Sequence[int]) -> object:
        if isinstance(rows, Tensor):
            return rows.reshape(size)
        if not self.pad_output or key[0] in ("text", "history"):
            return to_leaf(objects(rows, size))
        pad = getattr(self.tokenizer, "pad_token_id", None) or 0 if key[0] == "tokens" else 0
        return ragged.padded(rows, size, pad, "right" if key[1] == "response" else "left").to(self.model.device)


def temperatures_for(policy: TransformersWrapper, values: Leaves, count: int) -> list[float]:
    """What each row of a batch is scored at."""
    if policy.own_temperature or TEMPERATURE not in values:
        return [policy.sampling.temperature] * count
    return values[TEMPERATURE].flatten().tolist()
