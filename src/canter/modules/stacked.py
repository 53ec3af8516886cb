"""Several MLPs of one shape, run on one input as batched matrix products."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from canter.kernels.dense import IDENTITY, RELU, TANH
from canter.modules.compiled_tanh import tanh
from canter.modules.fused import ACTIVATIONS, has_hooks
from canter.modules.mlp import MLP
from canter.modules.packed import PackedMLP


def layout_of(network: Any) -> tuple[list[int], list[tuple[int, ...]]] | None:
    """Each layer's activation and each parameter's shape, if calling the network does no more than they say."""
    if type(network) not in (MLP, PackedMLP) or any(has_hooks(module) for module in network.modules()):
        return None
    if type(network) is PackedMLP:
        return network.activations, network.shapes
    linears, between = list(network)[::2], [ACTIVATIONS.get(type(layer), IDENTITY) for layer in list(network)[1::2]]
    plain = all(type(layer) is nn.Linear and layer.bias is not None for layer in linears) and IDENTITY not in between
    if not plain or len(linears) == len(between) or isinstance(network.out_features, Sequence):
        return None
    return [*between, IDENTITY], [tuple(parameter.shape) for parameter in network.parameters()]


def run_stacked(networks: Sequence[Any], activations: Sequence[int], x: Tensor, frozen: bool) -> Tensor:
    """[networks, *batch, outputs], for networks of one layout. If `frozen`, their parameters get no gradient."""
    with torch.set_grad_enabled(torch.is_grad_enabled() and not frozen):
        if type(networks[0]) is PackedMLP:
            shapes, flats = networks[0].shapes, torch.stack([network.flat for network in networks])
            parts = flats.split([math.prod(shape) for shape in shapes], 1)
            stacks = [part.unflatten(1, shape) for part, shape in zip(parts, shapes, strict=True)]
        else:
            layers = zip(*[list(network)[::2] for network in networks], strict=True)
            stacks = [torch.stack([getattr(x, name) for x in row]) for row in layers for name in ("weight", "bias")]
    h = x.reshape(-1, x.shape[-1]).expand(len(networks), -1, -1)
    for activation, weight, bias in zip(activations, stacks[::2], stacks[1::2], strict=True):
        h = torch.baddbmm(bias.unsqueeze(1), h, weight.mT)
        h = tanh(h) if activation == TANH else h.relu_() if activation == RELU else h
    return h.unflatten(1, x.shape[:-1])
