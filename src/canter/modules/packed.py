"""An MLP with all its weights in one parameter."""

import itertools
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from canter.kernels import dense
from canter.modules.fused import ACTIVATIONS, BLAS_FROM, activities_of, layers_backward, like_batch, plain_stack
from canter.modules.kernel_autograd import (
    applier,
    is_plain,
    needs_reference,
    reference_gradients,
    runs_eagerly,
)


class PackedMLP(nn.Module):
    """A copy of an MLP of Linear, Tanh and ReLU layers that ends in a Linear one.

    Around a 64 x 64 network, what autograd and Python do for each parameter and layer costs more than
    the arithmetic. With one parameter, and no layers to hook into, each pass is a single kernel call.
    """

    def __init__(self, mlp: nn.Sequential) -> None:
        super().__init__()
        layers: list[Any] = list(mlp)
        if not (all(type(x) is nn.Linear for x in layers[::2]) and len(layers) % 2):
            raise ValueError(f"Only Linear layers with one activation between them can be packed, not {mlp}.")
        self.activations = [*(ACTIVATIONS[type(layer)] for layer in layers[1::2]), dense.IDENTITY]
        self.shapes = [tuple(param.shape) for param in mlp.parameters()]
        self.flat = nn.Parameter(torch.cat([param.detach().flatten() for param in mlp.parameters()]))
        self._layers = np.array(
            [(*shape[::-1], act) for shape, act in zip(self.shapes[::2], self.activations, strict=True)]
        )
        self._sizes = [param.numel() for param in mlp.parameters()]
        bounds = itertools.pairwise(itertools.accumulate(self._sizes, initial=0))
        self._spans = [(slice(*pair), shape) for pair, shape in zip(bounds, self.shapes, strict=True)]
        self._largest, self._hidden = max(self._sizes), sum(self._sizes[1:-1:2])
        self.in_features, self.out_features = self.shapes[0][1], self.shapes[-1][0]

    def unpacked(self, flat: Tensor) -> list[Tensor]:
        """Each layer's weight and bias, as views."""
        return [part.view(shape) for part, shape in zip(flat.split(self._sizes), self.shapes, strict=True)]

    def _pieces(self, flat: np.ndarray) -> list[np.ndarray]:
        return [flat[span].reshape(shape) for span, shape in self._spans]

    def forward(self, *inputs: Tensor) -> Tensor:
        x, flat = inputs[0] if len(inputs) == 1 else torch.cat(inputs, -1), self.flat
        if not (runs_eagerly() and is_plain(x) and is_plain(flat)) or x.shape[-1] != self.in_features or not x.numel():
            return self._plain(x, flat)
        if x.numel() // self.in_features * self._largest >= BLAS_FROM:
            return _apply_wide(x, flat, self)
        return _apply(x, flat, self) if torch.is_grad_enabled() else self._run(x, flat)[0]

    def _plain(self, x: Tensor, flat: Tensor) -> Tensor:
        return plain_stack(self.activations, x, *self.unpacked(flat))

    def on_array(self, x: np.ndarray) -> np.ndarray | None:
        flat: Any = self._parameters.get("flat")
        fits = x.ndim == 2 and x.dtype == np.float32 and x.shape[1] == self.in_features
        return self._on_rows(x, flat)[0] if fits and len(x) * self._largest < BLAS_FROM and is_plain(flat) else None

    def _run(self, x: Tensor, flat: Tensor) -> tuple[Tensor, tuple[np.ndarray, ...]]:
        y, arrays = self._on_rows(x.numpy().reshape(-1, self.in_features), flat)
        return like_batch(x, y), arrays

    def _on_rows(self, x: np.ndarray, flat: Tensor) -> tuple[np.ndarray, tuple[np.ndarray, ...]]:
        arrays = np.ascontiguousarray(x), flat.numpy(), self._layers, np.empty(len(x) * self._hidden, np.float32)
        dense.stack_forward(*arrays, y := np.empty((len(x), self.out_features), np.float32))
        return y, arrays


def _gradients(arrays: Any, grad: np.ndarray, of_input: bool, of_weights: bool) -> tuple[np.ndarray, np.ndarray]:
    rows, flat = arrays[:2]
    x_grad, flat_grad = np.empty_like(rows if of_input else rows[:0]), np.empty_like(flat if of_weights else flat[:0])
    dense.stack_backward(*arrays, np.ascontiguousarray(grad).reshape(len(rows), -1), flat_grad, x_grad)
    return x_grad, flat_grad


class _Packed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, flat: Tensor, network: PackedMLP) -> Tensor:
        y, arrays = network._run(x, flat)
        ctx.arrays, ctx.network = arrays, network
        ctx.save_for_backward(x, flat)
        if not ctx.needs_input_grad[0]:
            ctx.parameter_gradient = lambda grad: (flat, _gradients(arrays, grad, False, True)[1])
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        inputs, needed = ctx.saved_tensors, ctx.needs_input_grad[:2]
        if needs_reference(grad):
            return *reference_gradients(ctx.network._plain, inputs, needed, grad), None
        x_grad, flat_grad = _gradients(ctx.arrays, grad.numpy(), *needed)
        return (
            like_batch(inputs[0], x_grad) if needed[0] else None,
            torch.from_numpy(flat_grad) if needed[1] else None,
            None,
        )


class _Wide(torch.autograd.Function):
    """Layer by layer, through BLAS, with the gradients written straight into one array."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, flat: Tensor, network: PackedMLP) -> Tensor:
        arrays = network._pieces(flat.numpy())
        ctx.network, ctx.stack = network, (activities_of(network.activations, x, arrays), arrays[::2])
        ctx.save_for_backward(x, flat)
        return like_batch(x, ctx.stack[0][-1])

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, flat), needed, network, stack = ctx.saved_tensors, ctx.needs_input_grad[:2], ctx.network, ctx.stack
        if not torch._C._autograd._get_current_graph_task_keep_graph():
            del ctx.stack
        if needs_reference(grad):
            return *reference_gradients(network._plain, (x, flat), needed, grad), None
        flat_grad = np.empty(len(flat) if needed[1] else 0, np.float32)
        grads = network._pieces(flat_grad) if needed[1] else [None] * len(network.shapes)
        x_grad = layers_backward(network.activations, stack[0], stack[1], grad.numpy(), grads, needed[0])
        return like_batch(x, x_grad) if needed[0] else None, torch.from_numpy(flat_grad) if needed[1] else None, None


_apply, _apply_wide = applier(_Packed), applier(_Wide)
