"""The multi-layer perceptron."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from canter.data.specs import Device
from canter.modules.compiled_tanh import apply_layer
from canter.modules.guarded import Guarded


class MLP(Guarded, nn.Sequential):
    """Dense layers. Several `inputs` to `forward` are joined along their last dimension.

    `num_cells` lists the hidden widths, or is one width (32 by default) to repeat `depth` times. Without `in_features`,
    the first call fixes it. `out_features` may be a shape. Each hidden layer, and with `activate_last_layer` the last,
    is followed by `dropout` at that rate, `norm_class(**norm_kwargs)` and `activation_class(**activation_kwargs)`.
    `bias_last_layer` gives the last layer a bias, as the others have. The weights are made on `device`.
    """

    def __init__(
        self,
        in_features: int | None = None,
        out_features: int | Sequence[int] | None = None,
        depth: int | None = None,
        num_cells: int | Sequence[int] | None = None,
        activation_class: Callable[..., nn.Module] = nn.Tanh,
        activation_kwargs: Mapping[str, object] | None = None,
        norm_class: Callable[..., nn.Module] | None = None,
        norm_kwargs: Mapping[str, object] | None = None,
        dropout: float | None = None,
        bias_last_layer: bool = True,
        *,
        activate_last_layer: bool = False,
        device: Device = None,
    ) -> None:
        if out_features is None:
            raise ValueError("MLP needs out_features.")
        self.out_features = out_features
        self._out_shape = tuple(out_features) if isinstance(out_features, Sequence) else None
        last = int(out_features) if not isinstance(out_features, Sequence) else math.prod(out_features)
        widths = [*_hidden_widths(depth, num_cells), last]
        layers: list[nn.Module] = []
        for i, (before, width) in enumerate(zip([in_features, *widths], widths, strict=False)):
            hidden = i < len(widths) - 1
            bias = hidden or bias_last_layer
            layers.append(
                nn.LazyLinear(width, bias, device) if before is None else nn.Linear(before, width, bias, device)
            )
            if hidden or activate_last_layer:
                if dropout is not None:
                    layers.append(nn.Dropout(dropout))
                if norm_class is not None:
                    layers.append(norm_class(**(norm_kwargs or {})).to(device))
                layers.append(activation_class(**(activation_kwargs or {})).to(device))
        super().__init__(*layers)
        self._fixed = "in_features", "out_features", "depth", "num_cells", "activation_class", "norm_class", "dropout"

    def __getitem__(self, index: int | slice) -> Any:
        return nn.Sequential(*list(self)[index]) if isinstance(index, slice) else super().__getitem__(index)

    def forward(self, *inputs: Tensor) -> Tensor:
        x = inputs[0] if len(inputs) == 1 else torch.cat(inputs, -1)
        for layer in self:
            try:
                x = apply_layer(layer, x)
            except RuntimeError as error:
                if isinstance(layer, nn.Linear) and x.ndim and x.shape[-1] != layer.in_features:
                    message = (
                        f"A layer with weights of shape {list(layer.weight.shape)} was given {x.shape[-1]} features."
                    )
                    raise RuntimeError(message) from error
                raise
        return x if self._out_shape is None else x.unflatten(-1, self._out_shape)


def _hidden_widths(depth: int | None, num_cells: int | Sequence[int] | None) -> list[int]:
    if isinstance(num_cells, Sequence):
        if depth not in (None, len(num_cells)):
            raise ValueError(f"depth={depth}, but num_cells lists {len(num_cells)} layers.")
        return list(num_cells)
    if num_cells is not None and depth is None:
        raise ValueError(f"num_cells={num_cells} needs a depth. For one hidden layer, pass [{num_cells}].")
    return [num_cells or 32] * (depth or 0)
