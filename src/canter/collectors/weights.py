"""A policy's weights: its parameters and every buffer, which is where exploration keeps its state."""

import copy
from collections.abc import Mapping
from typing import Any, TypeAlias

import numpy as np
import torch
from tensordict import TensorDictBase
from torch import Tensor, nn

from canter.data.columns import Row, to_array
from canter.errors import suggest

Weights: TypeAlias = nn.Module | TensorDictBase | Mapping[str, object]


def weights_of(source: Weights) -> dict[str, Any]:
    """By name, from a module, a TensorDict of its parameters, or a state dict."""
    if isinstance(source, TensorDictBase):
        return dict(source.flatten_keys(".").items())
    if isinstance(source, nn.Module):
        return {**dict(source.named_buffers(remove_duplicate=False)), **source.state_dict()}
    if not isinstance(source, Mapping):
        raise TypeError(f"Weights come from a module, a TensorDict or a state dict, not a {type(source).__name__}.")
    return dict(source)


def check_weights(weights: Mapping[str, Tensor], policy: object) -> None:
    """Refuse weights that do not fit. Buffers that a state dict would leave out may be left out."""
    if not isinstance(policy, nn.Module):
        raise TypeError(f"Only a module takes weights, and the policy is a {type(policy).__name__}.")
    own = weights_of(policy)
    for name, value in weights.items():
        if name not in own:
            raise KeyError(f"The policy has no weight {name!r}. {suggest(name, own)}".rstrip())
        if isinstance(own[name], Tensor) and np.shape(value) != own[name].shape:
            raise ValueError(
                f"{name!r} has shape {list(np.shape(value))}, but the policy's is {list(own[name].shape)}."
            )
    for name, value in policy.state_dict().items():
        if name not in weights and isinstance(value, Tensor):
            raise KeyError(f"The weights lack {name!r}.")


@torch.no_grad()
def load_weights(policy: object, weights: Mapping[str, Tensor]) -> None:
    assert isinstance(policy, nn.Module), "check_weights refuses any other policy"
    policy.load_state_dict(weights, strict=False)
    for name, buffer in policy.named_buffers():
        if name in weights:
            buffer.copy_(weights[name])


def packed(weights: Mapping[str, object]) -> tuple[dict[str, object], Row]:
    """A copy that can be sent: what is not a tensor, and a row of what is."""
    others = {name: value for name, value in weights.items() if not isinstance(value, Tensor)}
    return copy.deepcopy(others), {name: to_array(value) for name, value in weights.items() if name not in others}


def unpacked(others: dict[str, object], arrays: Row) -> dict[str, Any]:
    return {**others, **{str(key): torch.from_numpy(np.require(a, requirements="W")) for key, a in arrays.items()}}
