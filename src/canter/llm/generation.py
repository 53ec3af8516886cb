"""Sampling replies. Each distinct prompt is read once, and rows leave the batch as they finish.

A model's own generation settings, such as a top-k or a repetition penalty, are not applied: they would
sample from another distribution than the one that is scored and trained.
"""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from canter.errors import DivergedError, InputError
from canter.llm import architecture
from canter.llm.architecture import CausalLM
from canter.llm.packing import Tokens
from canter.llm.products import Products
from canter.llm.reader import Past, Reader, reading_for
from canter.llm.scoring import check_vocabulary, refusal

_BLOCK = 256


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
        chosen = _choose(probs)
        return (chosen if order is None else order.gather(1, chosen))[:, 0]


def _choose(probs: Tensor) -> Tensor:
    """[rows, 1] draws. `multinomial` takes a random number for every option, so a block is picked first."""
    if probs.shape[1] <= _BLOCK:
        return torch.multinomial(probs, 1)
    blocks = torch.nn.functional.pad(probs, (0, -probs.shape[1] % _BLOCK)).unflatten(1, (-1, _BLOCK))
    block = torch.multinomial(blocks.sum(2), 1)
    return block * _BLOCK + torch.multinomial(blocks.take_along_dim(block[..., None], 1)[:, 0], 1)


@dataclass
class Reply:
    """`tokens` end with the stop token, if one came. `log_probs` are at the temperature, before any top-k or top-p."""

    tokens: list[int]
    log_probs: list[float]
    past: Past = ()


def generate(
    model: CausalLM,
    prompts: Sequence[Tokens],
    sampling: Sampling,
    stops: Collection[int],
    rooms: Sequence[int] | None = None,
    pasts: Mapping[Tokens, Past] | None = None,
    products: Products | None = None,
) -> list[Reply]:
    """`rooms` limit each reply in place of `max_new_tokens`.

    With `pasts`, a prompt that has one is read from where that ends, and a reply that stops keeps its own.
    `products` are added to.
    """
    check_vocabulary(model, prompts)
    if reason := refusal(model, "padded", 0):
        raise InputError(f"{type(model).__name__} does not behave as a causal language model: {reason}.")
    replies: dict[int, Reply] = {}
    pads, rooms = reading_for(model).pads, rooms or [sampling.max_new_tokens] * len(prompts)
    batches: dict[int, list[int]] = {}
    for number, prompt in enumerate(prompts):
        batches.setdefault(0 if pads else len(prompt), []).append(number)
    with architecture.evaluating(model):
        for numbers in batches.values():
            asked, limits = [prompts[n] for n in numbers], [rooms[n] for n in numbers]
            found = _decode(model, asked, sampling, stops, limits, pasts, products)
            replies.update(zip(numbers, found, strict=True))
    return [replies[number] for number in sorted(replies)]


def _decode(
    model: CausalLM,
    prompts: list[Tokens],
    sampling: Sampling,
    stops: Collection[int],
    rooms: list[int],
    pasts: Mapping[Tokens, Past] | None,
    products: Products | None,
) -> list[Reply]:
    replies = [Reply([], []) for _ in prompts]
    distinct = {prompt: row for row, prompt in enumerate(dict.fromkeys(prompts))}
    reader = Reader(model, list(distinct), reading_for(model), [(pasts or {}).get(prompt, ()) for prompt in distinct])
    numbers, rows = list(range(len(prompts))), [distinct[prompt] for prompt in prompts]
    logits = reader.next_logits(products)[rows]
    while True:
        log_probs = (logits.float() / sampling.temperature).log_softmax(-1)
        if log_probs[:, 0].isnan().any():
            raise DivergedError("The model's logits became NaN while it generated.")
        tokens = sampling.draw(log_probs)
        chosen, going = log_probs.gather(1, tokens[:, None])[:, 0].tolist(), []
        for i, (number, token) in enumerate(zip(numbers, tokens.tolist(), strict=True)):
            reply = replies[number]
            reply.tokens.append(token)
            reply.log_probs.append(chosen[i])
            if token not in stops and len(reply.tokens) < rooms[number]:
                going.append(i)
            elif token in stops and pasts is not None:
                reply.past = reader.past_of(rows[i])
        if not going:
            return replies
        reader.extend([rows[i] for i in going], tokens[going])
        numbers, rows = [numbers[i] for i in going], list(range(len(going)))
        logits = reader.next_logits(products)
