"""Log-probabilities of completions, in three layouts that give the same numbers."""

import itertools
import math
import operator
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from canter.errors import InputError, suggest
from canter.llm import architecture, packing, products
from canter.llm.architecture import CausalLM
from canter.llm.head import Head, find_head
from canter.llm.packing import Tokens
from canter.llm.prompts import brief

LAYOUTS = ("auto", "padded", "packed", "shared")
ROW_TOKENS = 2048
# The share of a pass that may go to evening up its rows. On a GPU, another pass costs more than idle tokens.
_CPU_SLACK, _GPU_SLACK = 0.03, 0.3
# What models raise for inputs of a form that they do not take.
REJECTIONS = (RuntimeError, ValueError, TypeError, AttributeError, LookupError, AssertionError)
# What trying each model out has shown.
_HEADS = weakref.WeakKeyDictionary[CausalLM, Head]()
_REFUSALS = weakref.WeakKeyDictionary[CausalLM, dict[tuple[str, int, str], str | None]]()


def token_log_probs(
    model: CausalLM,
    prompts: Sequence[Sequence[int] | Tensor | np.ndarray],
    completions: Sequence[Sequence[int] | Tensor | np.ndarray],
    layout: str = "auto",
    *,
    temperature: float = 1.0,
    row_tokens: int = ROW_TOKENS,
) -> list[Tensor]:
    """log p(token | prompt, earlier tokens) under `model` at `temperature`: a differentiable 1-D tensor a completion.

    `prompts` and `completions` are token lists that pair up. The `layout` "padded" gives each pair a row, "packed"
    fills rows of up to `row_tokens` with pairs, and "shared" also computes equal prompts once. One that would not
    match the model's own forward pass is refused. "auto" is "shared", or "padded" where that would be refused.
    """
    if len(prompts) != len(completions):
        raise InputError(f"There are {len(prompts)} prompts for {len(completions)} completions. Give one for each.")
    pairs = [as_tokens(prompt) for prompt in prompts], [as_tokens(completion) for completion in completions]
    scores = score(model, *pairs, layout, [temperature] * len(prompts), row_tokens=row_tokens)
    return list(scores[0].split([len(completion) for completion in pairs[1]]))


def as_tokens(sequence: Any) -> Tokens:
    try:
        return tuple(map(operator.index, sequence.tolist() if hasattr(sequence, "tolist") else sequence))
    except TypeError:
        raise InputError(f"Expected a list of token ids, not {brief(sequence)}.") from None


def check_sequence(model: CausalLM, prompt: Tokens, more: int, name: str) -> None:
    """Refuse a prompt that is empty, or that leaves no room for `more` tokens."""
    if not prompt:
        raise InputError(f"{name} is empty, so nothing predicts the first token after it.")
    if (limit := architecture.context_length(model)) and len(prompt) + more > limit:
        raise InputError(
            f"{name} is too long: its {len(prompt)} tokens and {more} more exceed the model's context of {limit}."
        )


def _vocabulary(model: CausalLM) -> int:
    """How many tokens the model both reads and predicts."""
    predicted = _head(model).vocabulary
    return min(predicted, getattr(model.get_input_embeddings(), "num_embeddings", predicted))


def check_vocabulary(model: CausalLM, sequences: Sequence[Tokens]) -> None:
    size = _vocabulary(model)
    for number, tokens in enumerate(sequences):
        if tokens and not 0 <= min(tokens) <= max(tokens) < size:
            wrong = next(token for token in tokens if not 0 <= token < size)
            raise InputError(f"Sequence {number} has the token {wrong}, but the model's run from 0 to {size - 1}.")


def score(
    model: CausalLM,
    prompts: Sequence[Tokens],
    completions: Sequence[Tokens],
    layout: str,
    temperatures: Sequence[float],
    *,
    entropy: bool = False,
    row_tokens: int = ROW_TOKENS,
) -> Tensor:
    """The completions' log-probabilities end to end, [1, tokens], or with their entropies, [2, tokens]."""
    if layout not in LAYOUTS:
        raise InputError(f"Unknown layout {layout!r}. {suggest(layout, LAYOUTS)}")
    if wrong := [value for value in temperatures if not 0 < value < math.inf]:
        raise InputError(f"The temperature must be above 0, not {wrong[0]}.")
    lengths = []
    for number, (prompt, completion) in enumerate(zip(prompts, completions, strict=True)):
        check_sequence(model, prompt, len(completion), f"Prompt {number}, {brief(list(prompt[:20]))},")
        lengths.append(len(prompt) + len(completion))
    check_vocabulary(model, prompts)
    check_vocabulary(model, completions)
    if not any(completions):
        return torch.zeros(1 + entropy, 0, device=model.device, requires_grad=torch.is_grad_enabled())
    if layout == "auto":
        layout = "padded" if refusal(model, "shared", max(lengths)) else "shared"
    reason = refusal(model, layout, max(lengths))
    if (switch := architecture.rope_switch(model)) and min(lengths) - 1 <= switch < max(lengths):
        reason = f"it encodes all positions anew beyond {switch} tokens, so score longer and shorter sequences apart"
    if reason:
        raise InputError(f"The {layout} layout cannot be used with {type(model).__name__}: {reason}.")
    temperature = None
    if any(value != 1 for value in temperatures):
        each = np.repeat(np.array(temperatures, np.float32), [len(completion) for completion in completions])
        temperature = torch.as_tensor(each)
    return _run(
        model, _plan(model, prompts, completions, layout, row_tokens), completions, layout, temperature, entropy
    )


def _run(
    model: CausalLM,
    plans: list[packing.Pass],
    completions: Sequence[Tokens],
    layout: str,
    temperature: Tensor | None = None,
    entropy: bool = False,
) -> Tensor:
    head = _head(model)
    labels = torch.as_tensor(np.fromiter(itertools.chain.from_iterable(completions), np.int64))
    with products.reused(model, plans):
        features = _features(model, plans, layout)
        temperature = None if temperature is None else temperature.to(features.device)
        return head.score(model, features, labels.to(features.device), temperature, entropy)


def _features(model: CausalLM, plans: list[packing.Pass], layout: str) -> Tensor:
    """What the head predicts each token of the completions from."""
    features = []
    for plan in plans:
        tokens, positions, segment, parent = torch.as_tensor(plan.arrays, device=model.device)
        inputs = {"input_ids": tokens, "use_cache": False}
        if layout == "padded":
            inputs["attention_mask"] = (segment > 0).long()
        else:
            mask = architecture.packed_mask(model, positions, segment, parent, int(plan.arrays[1].max()) + 1)
            inputs.update(attention_mask=mask, position_ids=positions)
        features.append(_head(model).features(model, inputs).flatten(0, 1))
    scored = features[0] if len(features) == 1 else torch.cat(features)
    return scored[torch.as_tensor(packing.sources_of(plans)).to(scored.device)]


def _plan(
    model: CausalLM, prompts: Sequence[Tokens], completions: Sequence[Tokens], layout: str, row_tokens: int
) -> list[packing.Pass]:
    if layout == "padded":
        return list(packing.passes([[block] for block in packing.separate_blocks(prompts, completions)], 1))
    # Some models hold a causal mask as wide as their context.
    widest = architecture.context_length(model) or math.inf
    if layout == "shared":
        # A long prompt gets a longer row, or it would be left with nothing to share.
        budget = min(max(row_tokens, 2 * max(map(len, prompts))), widest)
        blocks = packing.shared_blocks(prompts, completions, int(budget))
    else:
        blocks = packing.separate_blocks(prompts, completions)
    rows = packing.bin_pack(blocks, int(min(row_tokens, widest)))
    return list(packing.passes(rows, _CPU_SLACK if model.device.type == "cpu" else _GPU_SLACK))


def _head(model: CausalLM) -> Head:
    if model not in _HEADS:
        with architecture.evaluating(model):
            _HEADS[model] = find_head(model, torch.tensor([[3, 4]], device=model.device))
    return _HEADS[model]


def refusal(model: CausalLM, layout: str, longest: int) -> str | None:
    """Why a layout would not match the model's own forward pass on sequences up to this long, if it would not."""
    if layout != "padded" and (obstacle := architecture.packing_obstacle(model)):
        return obstacle
    window = architecture.narrowest_window(model)
    # Windows come into play only beyond their width, so they have a trial of their own.
    length = int(window) + 2 if layout != "padded" and longest > window else 0
    refusals, key = _REFUSALS.setdefault(model, {}), (layout, length, architecture.attention_of(model))
    if key not in refusals:
        # Without autocast, the model's dtype tells how closely the two should agree.
        with architecture.evaluating(model), torch.autocast(model.device.type, enabled=False):
            refusals[key] = _trial(model, layout, length)
    return refusals[key]


def _trial(model: CausalLM, layout: str, length: int) -> str | None:
    """Hold the layout to the model's own forward pass on a small batch, for what no configuration shows."""
    draws = np.random.default_rng(0)
    sizes = (max(length - 5, 5), 1, 5, 4, 3)
    first, second, *completions = (tuple(draws.integers(3, min(_vocabulary(model), 1000), n).tolist()) for n in sizes)
    prompts, own = [first, second, first], []
    for prompt, completion in zip(prompts, completions, strict=True):
        tokens = torch.tensor([prompt + completion], device=model.device)
        keep = {"logits_to_keep": len(completion) + 1} if "logits_to_keep" in architecture.parameters_of(model) else {}
        logits = model(input_ids=tokens, use_cache=False, **keep).logits[0, -len(completion) - 1 : -1].float()
        own.append(logits.log_softmax(-1).gather(1, tokens[0, len(prompt) :, None].to(logits.device))[:, 0])
    expected = torch.cat(own)
    try:
        found = _run(model, _plan(model, prompts, completions, layout, ROW_TOKENS), completions, layout)[0]
    except torch.OutOfMemoryError:
        raise
    except REJECTIONS as error:
        return f"it does not take such inputs ({type(error).__name__}: {error})"
    return disagreement(model, found, expected)


def disagreement(model: CausalLM, found: Tensor, expected: Tensor) -> str | None:
    """How log-probabilities differ from the model's own, if by more than its precision explains."""
    tf32 = model.device.type == "cuda" and torch.backends.cuda.matmul.fp32_precision == "tf32"
    coarse = tf32 or torch.finfo(model.dtype).bits < 32
    error_size, spread = (found - expected).abs().mean().item(), expected.std().item()
    if error_size > (0.1 if coarse else 2e-4) * spread + 2e-6:
        return f"in a trial it differed from the model's own forward pass by {error_size:.2g} nats a token"
    return None
