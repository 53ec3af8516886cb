"""The maths of an LSTM and a GRU: one step, and a sequence whose state may start again at any step."""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.function import FunctionCtx
from torch.nn.functional import linear

State = tuple[Tensor, ...]  # (h, c) of an LSTM, and (h,) of a GRU.


class Gates(NamedTuple):
    """One layer's weights, as torch's own modules lay them out."""

    weight_ih: Tensor
    weight_hh: Tensor
    bias_ih: Tensor | None
    bias_hh: Tensor | None

    @classmethod
    def of(cls, module: nn.RNNBase | nn.RNNCellBase, suffix: str = "") -> "Gates":
        weight_ih, weight_hh = (getattr(module, name + suffix) for name in cls._fields[:2])
        return cls(weight_ih, weight_hh, *(getattr(module, name + suffix, None) for name in cls._fields[2:]))


def _advance(from_input: Tensor, from_hidden: Tensor, state: State) -> State:
    if len(state) == 2:
        written, kept, candidate, shown = (from_input + from_hidden).chunk(4, -1)
        cell = kept.sigmoid() * state[1] + written.sigmoid() * candidate.tanh()
        return shown.sigmoid() * cell.tanh(), cell
    (input_r, input_z, input_n), (hidden_r, hidden_z, hidden_n) = from_input.chunk(3, -1), from_hidden.chunk(3, -1)
    candidate = (input_n + (input_r + hidden_r).sigmoid() * hidden_n).tanh()
    return (candidate + (input_z + hidden_z).sigmoid() * (state[0] - candidate),)


def step(gates: Gates, inputs: Tensor, state: State) -> State:
    """The state after `inputs`, [*batch, features]. Its parts are [*batch, hidden], and the first is the output."""
    from_hidden = linear(state[0], gates.weight_hh, gates.bias_hh)
    return _advance(linear(inputs, gates.weight_ih, gates.bias_ih), from_hidden, state)


class _OneProduct(torch.autograd.Function):
    """Passes `offsets` on. Each step adds its own to `hidden @ weight.T`, and so their gradients give the weight's in
    one product, where autograd would take one at every step.
    """

    @staticmethod
    def forward(ctx: FunctionCtx, offsets: Tensor, weight: Tensor, hiddens: list[Tensor]) -> Tensor:
        vars(ctx)["hiddens"] = hiddens  # Filled as the steps are taken.
        return offsets.view_as(offsets)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: FunctionCtx, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        return grad, grad.flatten(0, 1).T @ torch.stack(vars(ctx)["hiddens"]).flatten(0, 1), None


def unroll(gates: Gates, inputs: Tensor, stored: State, restarts: Tensor, first_order: bool = False) -> State:
    """The state after each of `inputs`, [sequences, time, features].

    `stored` is a state for each step, [sequences, time, hidden]. The first step starts from it, and so does any where
    `restarts`, [sequences, time, 1], is set. With `first_order` it is faster, and has no second derivative.
    """
    from_inputs = linear(inputs.transpose(0, 1), gates.weight_ih, gates.bias_ih)
    offsets = (from_inputs.new_zeros(()) if gates.bias_hh is None else gates.bias_hh).expand_as(from_inputs)
    weight, hiddens = gates.weight_hh, list[Tensor]()
    if first_order and torch.is_grad_enabled() and not torch.compiler.is_compiling():
        offsets, weight = _OneProduct.apply(offsets, weight, hiddens), weight.detach()
    states, weight = list[State](), weight.T
    steps = zip(from_inputs.unbind(), offsets.unbind(), restarts.unbind(1), *(x.unbind(1) for x in stored), strict=True)
    for from_input, offset, restart, *given in steps:
        state = tuple(torch.where(restart, *x) for x in zip(given, states[-1], strict=True)) if states else tuple(given)
        hiddens.append(state[0].detach())
        states.append(_advance(from_input, torch.addmm(offset, state[0], weight), state))
    return tuple(torch.stack(part, 1) for part in zip(*states, strict=True))


@torch.no_grad()
def spread_time_scales(cell: nn.LSTMCell | nn.GRUCell, longest: float) -> None:
    """Start half the units as leaky averages, over times that are log-uniform from an eighth of `longest` steps up to
    it (Tallec and Ollivier, 2018). The others halve their state at every step, as all of torch's do.
    """
    size = cell.hidden_size
    times = torch.linspace(math.log(longest / 8), math.log(longest), size - size // 2).exp()
    bias = torch.cat([torch.zeros(size // 2), (times - 1).log()])
    cell.bias_ih.zero_()
    cell.bias_hh.zero_()
    cell.bias_ih[size : 2 * size] = bias  # The forget gate, or a GRU's update gate.
    if isinstance(cell, nn.LSTMCell):
        cell.bias_ih[:size] = -bias / 2  # A slow unit that took in only 1 / time of a cue would hardly show it.
