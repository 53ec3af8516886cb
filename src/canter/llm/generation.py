"""Sampling replies. Each distinct prompt is read once, and rows leave the batch as they finish.

A model's own generation settings, such as a top-k or a repetition penalty, are not applied: they would
sample from another distribution than the one that is scored and trained.
"""

import math
import weakref
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from canter.errors import DivergedError, InputError
from canter.llm import architecture
from canter.llm.architecture import CausalLM
from canter.llm.packing import Tokens
from canter.llm.scoring import REJECTIONS, check_vocabulary, disagreement, refusal


@dataclass(frozen=True)
class Sampling:
    """What `generate_kwargs` may hold."""

    max_new_tokens: int = 256
    temperature: float = 1.0
    do_sample: bool = True
    top_k: int | None = None
    top_p: float | None = None
    eos_token_id: int | Sequence[int] | None = None

    def __post_init__(self) -> None:
        if self.max_new_tokens < 1:
            raise InputError(f"max_new_tokens must be at least 1, not {self.max_new_tokens}.")
        if not 0 < self.temperature < math.inf:
            raise InputError(f"The temperature must be above 0, not {self.temperature}. For greedy, do_sample=False.")
        if (self.top_k or 0) < 0 or not (self.top_p is None or 0 < self.top_p <= 1):
            raise InputError(f"top_k must be at least 0 and top_p in (0, 1], not {self.top_k} and {self.top_p}.")

    def draw(self, log_probs: Tensor) -> Tensor:
        if not self.do_sample:
            return log_probs.argmax(-1)
        probs, order = log_probs.exp(), None
        if self.top_k or (self.top_p or 1) < 1:
            probs, order = probs.topk(min(self.top_k or probs.shape[-1], probs.shape[-1]))
            probs = probs * (probs.cumsum(-1) - probs < (self.top_p or 1) * probs.sum(-1, keepdim=True))
        chosen = torch.multinomial(probs, 1)
        return (chosen if order is None else order.gather(1, chosen))[:, 0]


@dataclass
class Reply:
    """`tokens` end with the stop token, if one came. `log_probs` are at the temperature, before any top-k or top-p."""

    tokens: list[int]
    log_probs: list[float]


def generate(model: CausalLM, prompts: Sequence[Tokens], sampling: Sampling, stops: Collection[int]) -> list[Reply]:
    check_vocabulary(model, prompts)
    if reason := refusal(model, "padded", 0):
        raise InputError(f"{type(model).__name__} does not behave as a causal language model: {reason}.")
    replies: dict[int, Reply] = {}
    reading = _reading_for(model)
    batches: dict[int, list[int]] = {}
    for number, prompt in enumerate(prompts):
        batches.setdefault(0 if reading.pads else len(prompt), []).append(number)
    with architecture.evaluating(model):
        for numbers in batches.values():
            replies.update(zip(numbers, _decode(model, [prompts[n] for n in numbers], sampling, stops), strict=True))
    return [replies[number] for number in sorted(replies)]


@dataclass(frozen=True)
class _Reading:
    """Whether a model is given prompts padded on the left, its positions, and its cache."""

    pads: bool = False
    positions: bool = False
    cache: bool = True


_READINGS = weakref.WeakKeyDictionary[CausalLM, dict[str, _Reading]]()


def _reading_for(model: CausalLM) -> _Reading:
    """The quickest way that gives the model's own logits. Some caches lose their place, or cannot be reordered."""
    known, attention = _READINGS.setdefault(model, {}), architecture.attention_of(model)
    if attention not in known:
        # A model that can be packed honours masks and positions, so it can be padded on the left too.
        pads = refusal(model, "packed", 0) is None and architecture.rope_switch(model) is None
        ways = [_Reading(pads, True)] if "position_ids" in architecture.parameters_of(model) else []
        with architecture.evaluating(model), torch.autocast(model.device.type, enabled=False):
            known[attention] = next((w for w in [*ways, _Reading()] if _is_faithful(model, w)), _Reading(cache=False))
    return known[attention]


def _is_faithful(model: CausalLM, reading: _Reading) -> bool:
    """Repeat a row and drop one, as sampling does, and compare the outcome with the model's own forward pass."""
    prompts: list[Tokens] = [(3, 4, 3, 2, 4), (4, 2) if reading.pads else (4, 2, 2, 3, 3)]
    try:
        reader = _Reader(model, prompts, reading)
        for rows, tokens in [([0, 1, 1], [2, 3, 4]), ([0, 2], [3, 2])]:
            reader.next_logits()
            reader.extend(rows, torch.tensor(tokens))
            prompts = [(*prompts[row], token) for row, token in zip(rows, tokens, strict=True)]
        found = reader.next_logits()
    except torch.OutOfMemoryError:
        raise
    except REJECTIONS:
        return False
    own = torch.cat([_Reader(model, [prompt], _Reading(cache=False)).next_logits() for prompt in prompts])
    return disagreement(model, found.float().log_softmax(-1), own.float().log_softmax(-1)) is None


def _decode(model: CausalLM, prompts: list[Tokens], sampling: Sampling, stops: Collection[int]) -> list[Reply]:
    replies = everything = [Reply([], []) for _ in prompts]
    distinct = {prompt: row for row, prompt in enumerate(dict.fromkeys(prompts))}
    reader = _Reader(model, list(distinct), _reading_for(model))
    rows = [distinct[prompt] for prompt in prompts]
    logits = reader.next_logits()[rows]
    for step in range(sampling.max_new_tokens):
        log_probs = (logits.float() / sampling.temperature).log_softmax(-1)
        if log_probs[:, 0].isnan().any():
            raise DivergedError("The model's logits became NaN while it generated.")
        tokens = sampling.draw(log_probs)
        chosen = log_probs.gather(1, tokens[:, None])[:, 0]
        for reply, token, log_prob in zip(replies, tokens.tolist(), chosen.tolist(), strict=True):
            reply.tokens.append(token)
            reply.log_probs.append(log_prob)
        going = [i for i, reply in enumerate(replies) if reply.tokens[-1] not in stops]
        if not going or step + 1 == sampling.max_new_tokens:
            break
        reader.extend([rows[i] for i in going], tokens[going])
        replies, rows = [replies[i] for i in going], list(range(len(going)))
        logits = reader.next_logits()
    return everything


class _Reader:
    """Sequences that grow a token at a time, with the model's cache of what it has read."""

    def __init__(self, model: CausalLM, prompts: list[Tokens], reading: _Reading) -> None:
        self.model, self.reading, self.parameters = model, reading, architecture.parameters_of(model)
        width = max(map(len, prompts))
        self.tokens = torch.tensor([(0,) * (width - len(p)) + p for p in prompts], device=model.device)
        self.mask = torch.tensor([[0] * (width - len(p)) + [1] * len(p) for p in prompts], device=model.device)
        self.cache = None
        names = ("cache", "past_key_values", "cache_params") if reading.cache else ()
        self.cache_name = next((name for name in names if name in self.parameters), None)

    def next_logits(self) -> Tensor:
        if self.tokens.shape[1] - 1 == architecture.rope_switch(self.model):
            self.cache = None  # Every position is encoded anew from here on.
        unread = slice(None) if self.cache is None else slice(-1, None)
        inputs = {"input_ids": self.tokens[:, unread], "use_cache": self.reading.cache}
        if self.reading.pads:
            inputs["attention_mask"] = self.mask
        if self.reading.positions:
            inputs["position_ids"] = (self.mask.cumsum(1) - 1).clamp_min(0)[:, unread]
        if "logits_to_keep" in self.parameters:
            inputs["logits_to_keep"] = 1
        if self.cache is not None and self.cache_name:
            inputs[self.cache_name] = self.cache
        output = self.model(**inputs)
        # Without a cache whose rows can be chosen, everything is read again for each token.
        caches = (value for value in output.values() if self.cache_name and hasattr(value, "reorder_cache"))
        self.cache = next(caches, None)
        return output.logits[:, -1]

    def extend(self, rows: list[int], tokens: Tensor) -> None:
        """Go on with these rows, which may repeat, each with one more token."""
        if rows != list(range(len(self.tokens))):
            index = torch.tensor(rows, device=self.tokens.device)
            self.tokens, self.mask = self.tokens[index], self.mask[index]
            if self.cache is not None:
                self.cache.reorder_cache(index)
        self.tokens = torch.cat([self.tokens, tokens[:, None].to(self.tokens.device)], 1)
        self.mask = torch.nn.functional.pad(self.mask, (0, 1), value=1)
