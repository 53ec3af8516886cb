"""Stand-ins for a linear layer's forward pass on a CPU."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor, nn

if TYPE_CHECKING:
    from torch.autograd.function import BackwardCFunction

_FEW_ROWS, _LARGE_WEIGHT = 32, 1 << 19
_HAS_BOTH = torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()


@contextlib.contextmanager
def running_as(layers: Iterable[nn.Linear], forward: Callable[[nn.Linear, Tensor], Tensor]) -> Iterator[None]:
    """The layers' hooks are called as ever."""
    layers = list(layers)
    for layer in layers:
        vars(layer)["forward"] = functools.partial(forward, layer)
    try:
        yield
    finally:
        for layer in layers:
            del vars(layer)["forward"]


def for_few_rows(layer: nn.Linear, inputs: Tensor) -> Tensor:
    """Without gradients. MKL copies the weight for each product, which oneDNN does not if the sides are swapped."""
    rows, weight = inputs.shape[:-1].numel(), layer.weight
    if not (_HAS_BOTH and 1 < rows <= _FEW_ROWS and weight.numel() >= _LARGE_WEIGHT and weight.dtype is torch.float32):
        return nn.Linear.forward(layer, inputs)
    swapped = torch.ops.mkldnn._linear_pointwise(weight, inputs.reshape(rows, -1).contiguous(), None, "none", [], "")
    output = swapped.T.contiguous().view(*inputs.shape[:-1], -1)
    return output if layer.bias is None else output.add_(layer.bias)


class Twins(NamedTuple):
    """Rows of a pass that are one function of the weights: the `first` of each kind, and every row's `kind`."""

    first: Tensor
    kind: Tensor


def with_output(layer: nn.Linear, inputs: Tensor, output: Tensor, twins: Twins | None = None) -> Tensor:
    """The layer's `output`, which is at hand. The gradients of `twins` are summed, and go back through the first."""
    return _Known.apply(inputs, layer.weight, layer.bias, lambda: output, twins or (None, None))


class _Known(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: "BackwardCFunction",
        inputs: Tensor,
        weight: Tensor,
        bias: Tensor,
        output: Callable[[], Tensor],
        twins: Twins,
    ) -> Tensor:
        ctx.save_for_backward(weight, *twins, *[inputs] * weight.requires_grad)
        return output()  # Were it an argument itself, the model could not write over it.

    @staticmethod
    def backward(ctx: "BackwardCFunction", grad: Tensor) -> tuple[Tensor | None, ...]:
        saved: Sequence[Tensor] = ctx.saved_tensors
        needed: Sequence[bool] = ctx.needs_input_grad
        (weight, first, kind), rows, of_inputs, of_weight = saved[:3], grad.flatten(0, -2), None, None
        if first is not None:
            rows = rows.new_zeros(len(first), rows.shape[1]).index_add_(0, kind, rows)
        if needed[0]:
            of_inputs = rows @ weight
            if first is not None:
                of_inputs = rows.new_zeros(len(kind), weight.shape[1]).index_add_(0, first, of_inputs)
            of_inputs = of_inputs.view(*grad.shape[:-1], -1)
        if needed[1]:
            inputs = saved[3].flatten(0, -2)
            of_weight = rows.T @ (inputs if first is None else inputs.index_select(0, first))
        return of_inputs, of_weight, rows.sum(0) if needed[2] else None, None, None
