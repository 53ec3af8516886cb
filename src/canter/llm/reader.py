"""Running a model over sequences that grow a token at a time, in the quickest way that gives its own logits."""

import contextlib
import weakref
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from canter.errors import require
from canter.llm import architecture
from canter.llm.architecture import CausalLM
from canter.llm.packing import Tokens
from canter.llm.products import Products
from canter.llm.scoring import REJECTIONS, disagreement, refusal

if TYPE_CHECKING:
    from transformers import Cache

# What a model has worked out of the start of one sequence: each layer's keys and values, [heads, tokens, features].
Past = Sequence[tuple[Tensor, Tensor]]


@dataclass(frozen=True)
class Reading:
    """Whether a model is given prompts padded on the left, its positions, its cache, and a cache of earlier turns."""

    pads: bool = False
    positions: bool = False
    cache: bool = True
    resumes: bool = False


_READINGS = weakref.WeakKeyDictionary[CausalLM, dict[str, Reading]]()


def reading_for(model: CausalLM) -> Reading:
    """Some caches lose their place, or cannot be reordered."""
    known, attention = _READINGS.setdefault(model, {}), architecture.attention_of(model)
    if attention not in known:
        # A model that can be packed honours masks and positions, so it can be padded on the left too.
        pads = refusal(model, "packed", 0) is None and architecture.rope_switch(model) is None
        ways = [Reading(pads, True)] if "position_ids" in architecture.parameters_of(model) else []
        if pads and architecture.narrowest_window(model) == float("inf"):
            ways.insert(0, replace(ways[0], resumes=True))
        with architecture.evaluating(model), torch.autocast(model.device.type, enabled=False):
            known[attention] = next((w for w in [*ways, Reading()] if _is_faithful(model, w)), Reading(cache=False))
    return known[attention]


def _is_faithful(model: CausalLM, reading: Reading) -> bool:
    """Repeat a row and drop one, as sampling does, and compare the outcome with the model's own forward pass."""
    prompts: list[Tokens] = [(3, 4, 3, 2, 4), (4, 2) if reading.pads else (4, 2, 2, 3, 3)]
    try:
        reader = Reader(model, prompts, reading)
        for rows, tokens in [([0, 1, 1], [2, 3, 4]), ([0, 2], [3, 2])]:
            reader.next_logits()
            reader.extend(rows, torch.tensor(tokens))
            prompts = [(*prompts[row], token) for row, token in zip(rows, tokens, strict=True)]
        found = reader.next_logits()
        if reading.resumes:
            prompts = [(*prompts[0], 2), (*prompts[1], 4, 3)]
            found = Reader(model, prompts, reading, [reader.past_of(0), reader.past_of(1)]).next_logits()
    except torch.OutOfMemoryError:
        raise
    except REJECTIONS:
        return False
    own = torch.cat([Reader(model, [prompt], Reading(cache=False)).next_logits() for prompt in prompts])
    return disagreement(model, found.float().log_softmax(-1), own.float().log_softmax(-1)) is None


class Reader:
    """Sequences with the model's cache of what it has read, which may start from the `pasts` of all of them."""

    def __init__(self, model: CausalLM, prompts: list[Tokens], reading: Reading, pasts: Sequence[Past] = ()) -> None:
        self.model, self.reading, self.parameters = model, reading, architecture.parameters_of(model)
        width = max(map(len, prompts))
        self.tokens = torch.tensor([(0,) * (width - len(p)) + p for p in prompts], device=model.device)
        self.mask = torch.tensor([[0] * (width - len(p)) + [1] * len(p) for p in prompts], device=model.device)
        names = ("cache", "past_key_values", "cache_params") if reading.cache else ()
        self.cache_name = next((name for name in names if name in self.parameters), None)
        self.cache: Cache | None = None
        self.unread = width
        if pasts and all(pasts):
            # Every row reads as many tokens as the one with most to read, so that no padding falls between turns.
            self.unread = max(len(p) - past[0][0].shape[1] for p, past in zip(prompts, pasts, strict=True))
            self.cache = _joined(pasts, [max(len(prompt) - self.unread, 0) for prompt in prompts])

    def next_logits(self, products: Products | None = None) -> Tensor:
        if self.tokens.shape[1] - 1 == architecture.rope_switch(self.model):
            self.cache = None  # Every position is encoded anew from here on.
        unread = slice(None) if self.cache is None else slice(-self.unread, None)
        inputs: dict[str, object] = {"input_ids": self.tokens[:, unread], "use_cache": self.reading.cache}
        if self.reading.pads:
            inputs["attention_mask"] = self.mask
        if self.reading.positions:
            inputs["position_ids"] = (self.mask.cumsum(1) - 1).clamp_min(0)[:, unread]
        if "logits_to_keep" in self.parameters:
            inputs["logits_to_keep"] = 1
        if self.cache is not None and self.cache_name:
            inputs[self.cache_name] = self.cache
        with contextlib.ExitStack() as stack:
            if products is not None and self.reading.pads:  # Then a token's depend only on those before it.
                stack.enter_context(products.keeping(self.tokens, self.mask, self.unread))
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
        self.unread = self.tokens.shape[1] if self.cache is None else 1

    def past_of(self, row: int) -> Past:
        """Of all that the row has read. It is empty if the model cannot go on from one."""
        if not self.reading.resumes or self.cache is None:
            return ()
        own = slice(-int(self.mask[row].sum()), None)
        return [(layer.keys[row, :, own].clone(), layer.values[row, :, own].clone()) for layer in self.cache.layers]


def _joined(pasts: Sequence[Past], lengths: list[int]) -> "Cache":
    """A cache of so many tokens of each past, padded on the left."""
    cache, width = require("transformers", "llm").DynamicCache(), max(lengths)

    def stacked(rows: Sequence[Tensor]) -> Tensor:
        pairs = zip(rows, lengths, strict=True)
        return torch.stack([torch.nn.functional.pad(row[:, :n], (0, 0, width - n, 0)) for row, n in pairs])

    for index, layer in enumerate(zip(*pasts, strict=True)):
        cache.update(*map(stacked, zip(*layer, strict=True)), index)
    return cache
