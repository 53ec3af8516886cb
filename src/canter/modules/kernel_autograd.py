"""When a CPU kernel may stand in for torch's operations, and how autograd then sees it."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling

_PLAIN_TYPES = (Tensor, nn.Parameter)
_transforming, _dispatch_modes = torch._C._are_functorch_transforms_active, torch._C._len_torch_dispatch_stack
_tracing, _casting = torch._C._is_tracing, torch._C._is_any_autocast_enabled
_batched = torch._C._functorch.is_legacy_batchedtensor


def is_plain(tensor: Any) -> bool:
    """Whether NumPy can see this tensor as float32."""
    return type(tensor) in _PLAIN_TYPES and tensor.dtype is torch.float32 and tensor.is_cpu


def runs_eagerly() -> bool:
    """Whether nothing is tracing, transforming or casting the operations."""
    return not (
        is_dynamo_compiling()
        or _transforming()
        or _dispatch_modes()
        or _tracing()
        or _casting()
        or forward_ad._current_level >= 0
    )


def needs_reference(grad: Tensor) -> bool:
    """Whether this backward pass is itself differentiated, batched or traced."""
    return (
        type(grad) is not Tensor
        or torch.is_grad_enabled()
        or _transforming()
        or _dispatch_modes() > 0
        or _batched(grad)
    )


def applier(function: type[torch.autograd.Function]) -> Callable[..., Tensor]:
    """`function.apply`, less its Python preamble for transforms, which `runs_eagerly` has ruled out."""
    return super(torch.autograd.Function, function).apply  # type: ignore[misc]


def reference_gradients(
    reference: Callable[..., Tensor], inputs: Sequence[Tensor], needed: Sequence[bool], grad: Tensor
) -> list[Tensor | None]:
    """A backward pass through the plain operations that a kernel stood in for."""
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        # Aliases keep a tensor that is passed twice from being given its total gradient twice.
        aliases = [tensor.view_as(tensor) for tensor in inputs]
        y = reference(*aliases)
    wanted = [tensor for tensor, need in zip(aliases, needed, strict=True) if need]
    found = iter(torch.autograd.grad(y, wanted, grad, create_graph=create_graph))
    return [next(found) if need else None for need in needed]


def through_kernel(kernel: Callable[..., Any], reference: Callable[..., Tensor], x: Tensor, *fixed: Any) -> Tensor:
    """`reference(x, *fixed)` as one autograd node, differentiable by `x`.

    `kernel` takes the same arguments as arrays. It returns y, a scalar or one value for each row
    of a 2-D x, and its derivative by x. The caller checks shapes, and that `x` is plain and runs eagerly.
    """
    if x.requires_grad and torch.is_grad_enabled():
        return _apply(x, (kernel, reference, fixed))
    return torch.from_numpy(kernel(x.numpy(), *_arrays(fixed))[0])


def _arrays(values: Sequence[Any]) -> list[Any]:
    return [value.numpy() if type(value) in _PLAIN_TYPES else value for value in values]


class _Node(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, call: Any) -> Tensor:
        kernel, ctx.reference, ctx.fixed = call
        y, ctx.slopes = kernel(x.numpy(), *_arrays(ctx.fixed))
        ctx.save_for_backward(x)
        return torch.from_numpy(y)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, None]:
        if needs_reference(grad):
            return reference_gradients(lambda x: ctx.reference(x, *ctx.fixed), ctx.saved_tensors, [True], grad)[0], None
        return torch.from_numpy(_pull(ctx.slopes, grad.numpy())), None


def _pull(slopes: np.ndarray, grad: np.ndarray | None) -> np.ndarray:
    return slopes if grad is None else slopes * (grad[:, None] if grad.ndim else grad)


def chain_gradient(loss: Tensor) -> tuple[Tensor, np.ndarray] | None:
    """If `loss` is a chain of kernels from one parameter: that parameter, and the gradient by it.

    Walking such a chain here costs far less than starting autograd's engine for it.
    """
    node: Any = loss.grad_fn
    grad = None
    while type(node) is _Node._backward_cls:
        grad, node = _pull(node.slopes, grad), node.next_functions[0][0]
    finish = None if grad is None else getattr(node, "parameter_gradient", None)
    return None if finish is None else finish(grad)


_apply = applier(_Node)
