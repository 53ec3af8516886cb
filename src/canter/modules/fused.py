"""A stack of dense layers as one autograd node on the CPU."""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules import module as torch_module

from canter.kernels import dense
from canter.kernels.dense import IDENTITY, RELU, TANH
from canter.kernels.matmul import matmul
from canter.modules.compiled_tanh import tanh
from canter.modules.kernel_autograd import (
    applier,
    is_plain,
    needs_reference,
    reference_gradients,
    runs_eagerly,
)

ACTIVATIONS: dict[type, int] = {nn.Tanh: TANH, nn.ReLU: RELU}
BLAS_FROM = 1 << 21  # Multiply-adds in a layer from which BLAS, with its threads, is the quicker.


def has_hooks(module: nn.Module) -> bool:
    """Whether calling the module does more than its class's `forward`."""
    state = module.__dict__
    return bool(
        state["_forward_hooks"]
        or state["_forward_pre_hooks"]
        or state["_backward_hooks"]
        or state["_backward_pre_hooks"]
        or "forward" in state
    )


def fused_forward(layers: Iterable[nn.Module], x: Tensor) -> Tensor | None:
    """What the layers give for `x`, or None unless they are Linear, Tanh and ReLU on CPU float32."""
    if not (runs_eagerly() and is_plain(x) and x.layout is torch.strided) or x.is_nested:
        return None
    if torch_module._global_forward_hooks or torch_module._global_forward_pre_hooks or not (x.ndim and x.numel()):
        return None
    params: list[Any] = []
    activations: list[int] = []
    for layer in layers:
        kind = type(layer)
        if has_hooks(layer):
            return None
        if kind is nn.Linear:
            weight, bias = layer._parameters.get("weight"), layer._parameters.get("bias")
            if not (is_plain(weight) and is_plain(bias)):
                return None
            params += weight, bias
            activations.append(IDENTITY)
        elif kind in ACTIVATIONS and activations and activations[-1] == IDENTITY:
            activations[-1] = ACTIVATIONS[kind]
        else:
            return None
    return fused_stack(activations, x, params) if params else None


def fused_stack(activations: list[int], x: Tensor, params: Sequence[Tensor]) -> Tensor:
    """`params` holds each layer's weight and bias. All tensors are plain, and `x` is not empty."""
    if torch.is_grad_enabled():
        return _apply(activations, x, *params)
    return like_batch(x, activities_of(activations, x, [param.numpy() for param in params])[-1])


def like_batch(x: Tensor, rows: np.ndarray) -> Tensor:
    return torch.from_numpy(rows if x.ndim == 2 else rows.reshape(*x.shape[:-1], -1))


def _blas(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    # torch's BLAS rather than NumPy's, so that torch.set_num_threads holds.
    return torch.mm(torch.from_numpy(a), torch.from_numpy(b)).numpy()


def activities_of(activations: Sequence[int], x: Tensor, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
    """The input and each layer's output, as [rows, width] arrays."""
    h = x.contiguous().numpy()
    found = [h := h.reshape(-1, h.shape[-1])]
    for activation, weight, bias in zip(activations, arrays[::2], arrays[1::2], strict=True):
        if weight.shape != (bias.size, h.shape[1]):
            raise RuntimeError(f"A layer with weights of shape {list(weight.shape)} was given {h.shape[1]} features.")
        if len(h) * weight.size < BLAS_FROM:
            dense.layer_forward(h, weight, bias, activation, h := np.empty((len(h), len(weight)), np.float32))
        else:
            dense.bias_activate(h := _blas(h, weight.T), bias, activation)
        found.append(h)
    return found


def plain_stack(activations: Sequence[int], x: Tensor, *params: Tensor) -> Tensor:
    for i, activation in enumerate(activations):
        x = nn.functional.linear(x, params[2 * i], params[2 * i + 1])
        x = tanh(x) if activation == TANH else x.relu() if activation == RELU else x
    return x


class _Stack(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, activations: list[int], x: Tensor, *params: Tensor) -> Tensor:
        arrays = [param.numpy() for param in params]
        activities = activities_of(activations, x, arrays)
        y = like_batch(x, activities[-1])
        ctx.stack = activations, activities, arrays[::2]
        # Saved so that autograd notices changes in place. A linear last layer does not need its output.
        ctx.save_for_backward(None if activations[-1] == IDENTITY else y, x, *params)
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        inputs, needed = ctx.saved_tensors[1:], ctx.needs_input_grad[1:]
        activations, activities, weights = ctx.stack
        if not torch._C._autograd._get_current_graph_task_keep_graph():
            del ctx.stack  # As autograd frees saved tensors, or a kept loss would keep every activity.
        if needs_reference(grad):
            return None, *reference_gradients(partial(plain_stack, activations), inputs, needed, grad)
        grads = [
            np.empty(x.shape, np.float32) if need else None for x, need in zip(inputs[1:], needed[1:], strict=True)
        ]
        x_grad = layers_backward(activations, activities, weights, grad.numpy(), grads, needed[0])
        return (
            None,
            like_batch(inputs[0], x_grad) if needed[0] else None,
            *[None if array is None else torch.from_numpy(array) for array in grads],
        )


def layers_backward(
    activations: Sequence[int],
    activities: Sequence[np.ndarray],
    weights: Sequence[np.ndarray],
    grad: np.ndarray,
    grads: Sequence[np.ndarray | None],
    of_input: bool,
) -> np.ndarray:
    """Fills those of `grads`, the weights' and biases' in turn, that are not None. Returns the input's, if asked."""
    g: Any = grad.reshape(activities[-1].shape)
    rows = len(g)
    # Under the least of several critics, each gets a gradient for only some of the rows.
    live = np.flatnonzero(g) if g.shape[1] == 1 and all(array is None for array in grads) else None
    if live is not None and 0 < len(live) < 0.8 * rows:
        spread, picked = np.zeros_like(activities[0]), [h.take(live, 0) for h in activities]
        spread[live] = layers_backward(activations, picked, weights, g[live], grads, of_input)
        return spread
    g = g.copy()
    for i in reversed(range(len(activations))):
        h, weight, weight_grad, bias_grad = activities[i], weights[i], grads[2 * i], grads[2 * i + 1]
        small = rows * weight.size < BLAS_FROM
        total = np.empty(len(weight), np.float32) if bias_grad is None else bias_grad
        dense.activation_backward(g, activities[i + 1], activations[i], total)
        units: Any = []
        if not small and activations[i] == RELU:  # Often half of a wide layer is off for the whole batch.
            g, units = dense.without_zero_columns(g)
        if len(units):
            weight = weight.take(units, 0)
            if weight_grad is not None:
                weight_grad.fill(0)
                weight_grad[units] = _blas(g.T, h)
        elif weight_grad is not None and small:
            dense.gradient_of_weight(g, h, weight_grad)
        elif weight_grad is not None:
            torch.mm(torch.from_numpy(g.T), torch.from_numpy(h), out=torch.from_numpy(weight_grad))
        if i or of_input:
            g = matmul(g, np.ascontiguousarray(weight), np.empty_like(h)) if small else _blas(g, weight)
    return g


_apply = applier(_Stack)
