"""What a transformers model's configuration says about how it may be run."""

import contextlib
import inspect
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Protocol

import torch
from torch import Tensor, nn

if TYPE_CHECKING:
    from transformers import PreTrainedConfig
    from transformers.utils import ModelOutput

_FULL, _SLIDING, _CHUNKED = "full_attention", "sliding_attention", "chunked_attention"


class CausalLM(Protocol):
    """A transformers model, or peft's wrapper of one."""

    config: "PreTrainedConfig"
    device: torch.device
    dtype: torch.dtype

    def __call__(self, **inputs: object) -> "ModelOutput": ...
    def forward(self, **inputs: object) -> "ModelOutput": ...
    def modules(self) -> Iterator[nn.Module]: ...
    def get_input_embeddings(self) -> nn.Module: ...
    def get_output_embeddings(self) -> nn.Module: ...


def config_of(model: CausalLM) -> "PreTrainedConfig":
    return model.config.get_text_config()


def attention_of(model: CausalLM) -> str:
    return config_of(model)._attn_implementation  # transformers has no public name for it.


def parameters_of(model: CausalLM) -> Mapping[str, inspect.Parameter]:
    """The named arguments of the forward pass, beneath any peft wrapper."""
    inner = model.get_base_model() if hasattr(model, "get_base_model") else model
    return inspect.signature(inner.forward).parameters


def context_length(model: CausalLM) -> int | None:
    config = config_of(model)
    length = getattr(config, "max_position_embeddings", None) or getattr(config, "max_seq_len", None)
    if not length or length < 0:
        return None
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") in ("linear", "yarn") and rope.get("factor"):
        return max(length, int(rope.get("original_max_position_embeddings", length) * rope["factor"]))
    return length


@contextlib.contextmanager
def evaluating(model: CausalLM) -> Iterator[None]:
    """No dropout and no gradients. Each module gets its own mode back."""
    training = [module for module in model.modules() if module.training]
    for module in training:
        module.training = False
    try:
        with torch.no_grad():
            yield
    finally:
        torch.clear_autocast_cache()  # Its copies of the weights would have no gradients in a later pass.
        for module in training:
            module.training = True


def _layer_kinds(config: "PreTrainedConfig") -> set[str]:
    kinds = getattr(config, "layer_types", None)
    return set(kinds) if kinds else {_SLIDING if getattr(config, "sliding_window", None) else _FULL}


def packing_obstacle(model: CausalLM) -> str | None:
    """Why several sequences cannot share a row, if the configuration shows a reason."""
    config = config_of(model)
    if getattr(model, "_is_stateful", False) or _layer_kinds(config) - {_FULL, _SLIDING, _CHUNKED}:
        return "it has layers other than plain attention, which no mask keeps from mixing the sequences in a row"
    if "position_ids" not in parameters_of(model) or getattr(config, "alibi", False):
        return "it does not go by position_ids, so positions cannot restart within a row"
    if "local" in getattr(config, "attention_layers", ()) or getattr(config, "attn_temperature_tuning", False):
        return "its attention depends on a token's place in the row"
    if attention_of(model) not in ("eager", "sdpa"):
        return f"its attention, {attention_of(model)}, takes no mask. Load it with attn_implementation='sdpa'"
    return None


def rope_switch(model: CausalLM) -> int | None:
    """The length beyond which every position in a pass is encoded in another way."""
    rope = getattr(config_of(model), "rope_parameters", None) or {}
    return rope.get("original_max_position_embeddings") if rope.get("rope_type") == "longrope" else None


def packed_mask(
    model: CausalLM, positions: Tensor, segment: Tensor, parent: Tensor, longest: int
) -> Tensor | dict[str, Tensor]:
    """Additive masks, [rows, 1, width, width]: eager attention would add a boolean one to its scores.

    A model applies no window of its own to such a mask, so the window is applied here, by position.
    """
    config, dtype = config_of(model), model.dtype
    keys = segment[:, None, :]
    visible = ((keys == segment[..., None]) | (keys == parent[..., None])).tril_()

    def additive(kind: str) -> Tensor:
        seen = visible
        if kind == _SLIDING:
            seen = seen & (positions[:, None, :] > positions[..., None] - config.sliding_window)
        elif kind == _CHUNKED:
            chunk = positions // config.attention_chunk_size
            seen = seen & (chunk[:, None, :] == chunk[..., None])
        return torch.zeros_like(seen, dtype=dtype).masked_fill_(~seen, torch.finfo(dtype).min)[:, None]

    kinds = _layer_kinds(config)
    if longest <= narrowest_window(model):
        return additive(_FULL)
    return additive(*kinds) if len(kinds) == 1 else {kind: additive(kind) for kind in kinds}


def narrowest_window(model: CausalLM) -> float:
    config = config_of(model)
    names = {_SLIDING: "sliding_window", _CHUNKED: "attention_chunk_size"}
    sizes = [getattr(config, names[kind], None) for kind in _layer_kinds(config) & names.keys()]
    return min(filter(None, sizes), default=float("inf"))
