"""The convolutional network."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from canter.data.specs import Device
from canter.modules.mlp import MLP


class _Squeeze(nn.Module):
    def forward(self, maps: Tensor) -> Tensor:
        return maps.squeeze((-2, -1)) if maps.ndim > 3 else maps


class ConvNet(nn.Sequential):
    """Convolutions, whose `forward` takes `images` of [*batch, channels, height, width] to [*batch, features].

    `num_cells` lists each layer's channels, or is one number (32 by default) to repeat `depth` times (3 by default).
    `kernel_sizes`, `strides` and `paddings` are likewise one for all layers or a list. Without `in_features`, the first
    call fixes the input's channels. uint8 images are scaled to [0, 1] here, so they can be stored as they are.
    Each layer is followed by `activation_class(**activation_kwargs)` and `norm_class(**norm_kwargs)`, and the last has
    a bias if `bias_last_layer`. `aggregator_class(**aggregator_kwargs)` takes the place of flattening, and None leaves
    the feature maps. `squeeze_output` drops their height and width where those are 1.
    The weights are made on `device`.
    """

    def __init__(
        self,
        in_features: int | None = None,
        depth: int | None = None,
        num_cells: int | Sequence[int] | None = None,
        kernel_sizes: int | Sequence[int | tuple[int, int]] = 3,
        strides: int | Sequence[int | tuple[int, int]] = 1,
        paddings: int | str | Sequence[int | str | tuple[int, int]] = 0,
        activation_class: Callable[..., nn.Module] = nn.ELU,
        activation_kwargs: Mapping[str, object] | None = None,
        norm_class: Callable[..., nn.Module] | None = None,
        norm_kwargs: Mapping[str, object] | None = None,
        bias_last_layer: bool = True,
        aggregator_class: Callable[..., nn.Module] | None = nn.Flatten,
        aggregator_kwargs: Mapping[str, object] | None = None,
        *,
        squeeze_output: bool = False,
        device: Device = None,
    ) -> None:
        given = {"num_cells": num_cells or 32, "kernel_sizes": kernel_sizes, "strides": strides, "paddings": paddings}
        lists = {name: v for name, v in given.items() if isinstance(v, Sequence) and not isinstance(v, str)}
        if depth is None:
            depth = next(map(len, lists.values()), 3)
        if depth < 1 or any(len(values) != depth for values in lists.values()):
            raise ValueError(f"ConvNet needs at least one layer, and one value for each of its {depth}: {lists}.")
        layers: list[nn.Module] = []
        before = in_features
        for i, sizes in enumerate(zip(*[lists.get(name, [v] * depth) for name, v in given.items()], strict=True)):
            options: dict[str, Any] = {"bias": i < depth - 1 or bias_last_layer, "device": device}
            layers.append(nn.LazyConv2d(*sizes, **options) if before is None else nn.Conv2d(before, *sizes, **options))
            layers.append(activation_class(**(activation_kwargs or {})).to(device))
            if norm_class is not None:
                layers.append(norm_class(**(norm_kwargs or {})).to(device))
            before = sizes[0]
        if aggregator_class is not None:
            layers.append(aggregator_class(**(aggregator_kwargs or {})).to(device))
        super().__init__(*layers, *[_Squeeze()] * squeeze_output)

    @classmethod
    def default_atari_dqn(cls, num_actions: int) -> nn.Sequential:
        """The network of Mnih et al. (2015), which gives `num_actions` values."""
        features = cls(None, 3, [32, 64, 64], [8, 4, 3], [4, 2, 1], activation_class=nn.ReLU)
        return nn.Sequential(features, MLP(None, num_actions, num_cells=[512], activation_class=nn.ReLU))

    def __getitem__(self, index: int | slice) -> Any:
        return nn.Sequential(*list(self)[index]) if isinstance(index, slice) else super().__getitem__(index)

    def forward(self, images: Tensor) -> Tensor:
        if images.ndim < 3:
            raise ValueError(f"ConvNet needs [*batch, channels, height, width], not {list(images.shape)}.")
        x = images.reshape(-1, *images.shape[-3:])
        if not x.is_floating_point():
            x = x.to(self[0].weight.dtype).div_(255 if x.dtype is torch.uint8 else 1)
        y = super().forward(x)
        return y.reshape(*images.shape[:-3], *y.shape[1:])
