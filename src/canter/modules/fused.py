"""A stack of dense layers as one autograd node on the CPU."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.nn.modules import module as torch_module

from canter.kernels.dense import IDENTITY, RELU, TANH, activation_backward, bias_activate, small_layer

_ACTIVATIONS: dict[type, int] = {nn.Tanh: TANH, nn.ReLU: RELU}
_PLAIN_TYPES = (Tensor, nn.Parameter)
_SMALL_PRODUCT = 1 << 16  # Multiply-adds below which a layer is quicker without BLAS.


def has_hooks(module: nn.Module) -> bool:
    """Whether calling the module does more than its class's `forward`."""
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or "forward" in module.__dict__
    )


def is_plain(tensor: Any) -> bool:
    """Whether NumPy can see this tensor as float32."""
    return type(tensor) in _PLAIN_TYPES and tensor.dtype is torch.float32 and tensor.is_cpu


def runs_eagerly() -> bool:
    """Whether nothing is tracing, transforming or casting the operations, so kernels may replace them."""
    return not (
        torch.compiler.is_compiling()
        or torch._C._are_functorch_transforms_active()
        or torch._C._len_torch_dispatch_stack()
        or torch._C._get_tracing_state()
        or torch.is_autocast_enabled("cpu")
        or forward_ad._current_level >= 0
    )


def fused_forward(layers: Iterable[nn.Module], x: Tensor) -> Tensor | None:
    """What the layers give for `x`, or None unless they are Linear, Tanh and ReLU on CPU float32."""
    if not (runs_eagerly() and is_plain(x) and x.layout is torch.strided and x.ndim and x.numel()):
        return None
    if torch_module._global_forward_hooks or torch_module._global_forward_pre_hooks or x.is_nested:
        return None
    params: list[Any] = []
    activations: list[int] = []
    width, largest = x.shape[-1], 0
    for layer in layers:
        if has_hooks(layer):
            return None
        if type(layer) is nn.Linear:
            weight: Any = layer._parameters.get("weight")
            bias: Any = layer._parameters.get("bias")
            if not (is_plain(weight) and is_plain(bias)) or weight.shape != (bias.numel(), width):
                return None
            params += weight, bias
            activations.append(IDENTITY)
            width, largest = bias.numel(), max(largest, weight.numel())
        elif type(layer) in _ACTIVATIONS and activations and activations[-1] == IDENTITY:
            activations[-1] = _ACTIVATIONS[type(layer)]
        else:
            return None
    if not params:
        return None
    if torch.is_grad_enabled():
        rows = x if x.ndim == 2 else x.reshape(-1, x.shape[-1])
        y = _Stack.apply(activations, rows, *params)
        return y if x.ndim == 2 else y.view(*x.shape[:-1], width)
    if x.numel() // x.shape[-1] * largest > _SMALL_PRODUCT:
        return _outputs(activations, x.reshape(-1, x.shape[-1]), params)[-1].view(*x.shape[:-1], width)
    array = x.contiguous().numpy().reshape(-1, x.shape[-1])
    for i, activation in enumerate(activations):
        array = small_layer(array, params[2 * i].numpy(), params[2 * i + 1].numpy(), activation)
    return torch.from_numpy(array.reshape(*x.shape[:-1], width))


def _outputs(activations: Sequence[int], x: Tensor, params: Sequence[Tensor]) -> list[Tensor]:
    outputs = []
    for i, activation in enumerate(activations):
        x = nn.functional.linear(x, params[2 * i])
        bias_activate(x.numpy(), params[2 * i + 1].numpy(), activation)
        outputs.append(x)
    return outputs


def _reference(activations: Sequence[int], x: Tensor, params: Sequence[Tensor]) -> Tensor:
    for i, activation in enumerate(activations):
        x = nn.functional.linear(x, params[2 * i], params[2 * i + 1])
        x = x.tanh() if activation == TANH else x.relu() if activation == RELU else x
    return x


class _Stack(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, activations: list[int], x: Tensor, *params: Tensor) -> Tensor:
        *hidden, y = _outputs(activations, x, params)
        ctx.activations = activations
        # A linear last layer does not need its output, so the caller may change that in place.
        ctx.save_for_backward(x, *hidden, None if activations[-1] == IDENTITY else y, *params)
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        activations, needed = ctx.activations, ctx.needs_input_grad[1:]
        saved, depth = ctx.saved_tensors, len(activations)
        values, params = saved[: depth + 1], saved[depth + 1 :]
        if torch.is_grad_enabled() or not runs_eagerly() or torch._C._functorch.is_legacy_batchedtensor(grad):
            return None, *_reference_gradients(activations, values[0], params, needed, grad)
        grads: list[Tensor | None] = [None] * len(needed)
        grad = grad.clone(memory_format=torch.contiguous_format)
        for i in reversed(range(depth)):
            array = grad.numpy()
            output = array if activations[i] == IDENTITY else values[i + 1].numpy()
            bias_grad = activation_backward(array, output, activations[i])
            if needed[2 * i + 2]:
                grads[2 * i + 2] = torch.from_numpy(bias_grad)
            if needed[2 * i + 1]:
                grads[2 * i + 1] = grad.t().mm(values[i])
            if i or needed[0]:
                grad = grad.mm(params[2 * i])
        grads[0] = grad if needed[0] else None
        return None, *grads


def _reference_gradients(
    activations: Sequence[int], x: Tensor, params: Sequence[Tensor], needed: Sequence[bool], grad: Tensor
) -> list[Tensor | None]:
    """The backward pass in plain operations, which can be differentiated again or batched."""
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        # Aliases keep a parameter that is used twice from being given its total gradient twice.
        inputs = [tensor.view_as(tensor) for tensor in (x, *params)]
        y = _reference(activations, inputs[0], inputs[1:])
    wanted = [tensor for tensor, need in zip(inputs, needed, strict=True) if need]
    found = iter(torch.autograd.grad(y, wanted, grad, create_graph=create_graph))
    return [next(found) if need else None for need in needed]
