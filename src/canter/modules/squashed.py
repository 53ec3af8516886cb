"""A `TanhNormal`'s sample and its log-probability as one autograd node, in place of some forty."""

from typing import Any

import torch
from torch import Tensor

from canter.kernels.squashed import squashed_draw, squashed_draw_backward
from canter.modules.distributions import TanhNormal
from canter.modules.kernel_autograd import applier, is_plain, needs_reference, runs_eagerly


def draw_and_score(distribution: Any, draws: tuple[int, ...] = ()) -> tuple[Tensor, Tensor]:
    """`rsample`, and `log_prob` of that sample."""
    if type(distribution) is TanhNormal and distribution._unit and not draws and runs_eagerly():
        loc, scale = distribution.loc, distribution.scale
        if loc.ndim == 2 and len(distribution._event_shape) == 1 and is_plain(loc) and is_plain(scale):
            return _apply(loc, scale, torch.randn(loc.shape, dtype=loc.dtype, device=loc.device))
    action = distribution.rsample(draws)
    return action, distribution.log_prob(action)


class _Draw(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, loc: Tensor, scale: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
        action, log_prob = map(torch.from_numpy, squashed_draw(*_arrays(loc, scale, noise)))
        ctx.save_for_backward(scale, noise, action)
        return action, log_prob

    @staticmethod
    def backward(ctx: Any, action_grad: Tensor, log_prob_grad: Tensor) -> tuple[Tensor | None, ...]:
        if not (needs_reference(action_grad) or needs_reference(log_prob_grad)):
            found = squashed_draw_backward(*_arrays(*ctx.saved_tensors, action_grad, log_prob_grad))
            return *map(torch.from_numpy, found), None
        (scale, noise, action), each = ctx.saved_tensors, log_prob_grad.unsqueeze(-1)
        loc_grad = action_grad * (1 - action.square()) + 2 * action * each
        return loc_grad, loc_grad * noise - each / scale, None


def _arrays(*tensors: Tensor) -> list[Any]:
    return [tensor.numpy().copy() for tensor in tensors]  # Contiguous, so that each kernel is compiled once.


_apply: Any = applier(_Draw)
