"""Adam and gradient clipping on one flat buffer."""

import itertools
import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from canter.kernels.adam import adam_step
from canter.modules.kernel_autograd import chain_gradient, is_plain, runs_eagerly


class FlatAdam:
    """What `clip_grad_norm_` followed by `torch.optim.Adam` gives, in one pass.

    The parameters stay the same objects, but their data moves into one buffer: build the optimiser
    after moving the modules to their device. `lr` may be set between steps, captured ones included.
    """

    def __init__(
        self,
        params: Iterable[Tensor],
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        max_grad_norm: float | None = None,
    ) -> None:
        self.params = list({id(p): p for p in params if p.requires_grad}.values())
        if not self.params:
            raise ValueError("FlatAdam was given no parameter that requires gradients.")
        if any(isinstance(p, nn.UninitializedParameter) for p in self.params):
            raise ValueError("Some parameters have no shape yet. Call each lazy module once first.")
        first = self.params[0]
        if any((p.dtype, p.device) != (first.dtype, first.device) for p in self.params):
            raise ValueError("FlatAdam needs all parameters on one device and of one dtype.")
        self.betas, self.eps = betas, eps
        self._max_norm = math.inf if max_grad_norm is None else float(max_grad_norm)
        # Each parameter starts on a cache line, which matrix products are quicker for.
        self._bounds = [0, *itertools.accumulate(-(-p.numel() // 16) * 16 for p in self.params)]
        self._state = first.new_zeros(4, self._bounds[-1])  # Parameters, gradients, both moments.
        self._steps = first.new_zeros(len(self.params), dtype=torch.int64)
        self._in_step = True  # Whether all parameters have taken equally many steps.
        self._rate = first.new_zeros((), dtype=torch.promote_types(first.dtype, torch.float32))
        self.lr = lr
        self._grads = self._views(1)
        for param, view in zip(self.params, self._views(0), strict=True):
            param.data = view.copy_(param.detach())
        self._arrays = (self._state.numpy(), np.array(self._bounds), self._steps.numpy()) if is_plain(first) else None
        self._positions = {id(param): i for i, param in enumerate(self.params)}
        self._one = first.new_ones(())
        self._address = first.data_ptr()
        self._torch_step = _step_in_torch

    @property
    def lr(self) -> float:
        return self._lr

    @lr.setter
    def lr(self, value: float) -> None:
        self._lr = float(value)
        self._rate.fill_(self._lr)

    def compile(self) -> None:
        """Fuse the step with `torch.compile`. Float32 on the CPU has a kernel of its own, and keeps it."""
        self._torch_step = torch.compile(_step_in_torch, dynamic=False)

    def _views(self, row: int) -> list[Tensor]:
        pairs = zip(self.params, self._bounds, strict=False)
        return [self._state[row, start : start + p.numel()].view(p.shape) for p, start in pairs]

    def zero_grad(self) -> None:
        for param in self.params:
            param.grad = None

    def minimize(self, *losses: Tensor) -> float | Tensor:
        """`zero_grad`, `backward` on the sum of scalar losses, and `step`. No other tensor gets a gradient."""
        chained, others = [], []
        for loss in losses:
            if loss.ndim:
                raise ValueError(f"A loss must be a scalar, but one has shape {list(loss.shape)}.")
            if self._arrays is not None and (found := chain_gradient(loss)):
                chained.append(found)
            elif loss.requires_grad:
                others.append(loss)
        if not (chained or others):
            raise ValueError("No loss depends on a tensor that requires gradients.")
        grads: Sequence[Tensor | None] = [None] * len(self.params)
        if others:
            # As `torch.autograd.grad` calls it, less checks that cost a twentieth of a small update.
            ones = tuple(self._one if loss.dtype is self._one.dtype else torch.ones_like(loss) for loss in others)
            engine = torch.autograd.Variable._execution_engine
            grads = engine.run_backward(tuple(others), ones, False, False, tuple(self.params), True, False)
        return self._step(grads, chained)

    def step(self) -> float | Tensor:
        """Step the parameters that have a gradient. Returns the gradients' norm before clipping."""
        return self._step([param.grad for param in self.params])

    def _step(self, grads: Sequence[Tensor | None], more: Sequence[tuple[Tensor, np.ndarray]] = ()) -> float | Tensor:
        if self.params[0].data_ptr() != self._address:
            raise RuntimeError("The parameters were moved or replaced after FlatAdam was built. Build a new one.")
        arrays = self._arrays if more or runs_eagerly() else None
        active = [grad is not None for grad in grads]
        if not all(active) and arrays is None:
            self._state[1].zero_()
        elif not all(active) and arrays is not None:
            arrays[0][1].fill(0)
        for view, grad in zip(self._grads, grads, strict=True):
            if grad is not None:
                view.copy_(grad.detach() if grad.requires_grad else grad)
        if arrays is None:
            together = self._in_step and all(active)
            spans = [(0, len(active))] if together else [(i, i + 1) for i, moves in enumerate(active) if moves]
            settings = self._rate, *self.betas, self.eps, self._max_norm
            norm = self._torch_step(self._state, self._steps, self._bounds, spans, *settings)
        else:
            for param, addition in more:
                if (i := self._positions.get(id(param))) is not None:
                    active[i], start = True, self._bounds[i]
                    arrays[0][1, start : start + len(addition)] += addition
            norm = adam_step(*arrays, np.array(active), self._lr, *self.betas, self.eps, self._max_norm)
        self._in_step = self._in_step and all(active)
        # Autograd must know that graphs which saved the old values are stale.
        torch.autograd.graph.increment_version(self.params)
        return norm

    def state_dict(self) -> dict[str, Any]:
        """Step counts and moments, a list entry per parameter."""
        means, squares = ([view.clone() for view in self._views(row)] for row in (2, 3))
        return {"step": self._steps.tolist(), "exp_avg": means, "exp_avg_sq": squares}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        saved, own = [tuple(t.shape) for t in state["exp_avg"]], [tuple(p.shape) for p in self.params]
        if saved != own:
            raise ValueError(f"The saved optimiser has parameters of shapes {saved}, but this one has {own}.")
        self._steps.copy_(torch.tensor(state["step"]))
        self._in_step = len(set(state["step"])) == 1
        for view, value in zip(self._views(2) + self._views(3), state["exp_avg"] + state["exp_avg_sq"], strict=True):
            view.copy_(value)


def _step_in_torch(
    state: Tensor,
    steps: Tensor,
    bounds: list[int],
    spans: list[tuple[int, int]],
    rate: Tensor,
    beta1: float,
    beta2: float,
    eps: float,
    max_norm: float,
) -> Tensor:
    """The kernel's step for any device and dtype, with nothing read on the host. A span's parameters are in step."""
    norm = torch.linalg.vector_norm(state[1])
    clipped = state[1] if max_norm == math.inf else state[1] * (max_norm / (norm + 1e-6)).clamp_max(1)
    for first, end in spans:
        step, part = steps[first:end].add_(1)[0].to(rate.dtype), slice(bounds[first], bounds[end])
        param, grad, mean, square = state[0, part], clipped[part], state[2, part], state[3, part]
        mean.lerp_(grad, 1 - beta1)
        square.mul_(beta2).addcmul_(grad, grad, value=1 - beta2)
        scale = (square / _unbiased(beta2, step)).sqrt_().add_(eps)
        param.addcdiv_(mean * (rate / _unbiased(beta1, step)), scale, value=-1)
    return norm


def _unbiased(beta: float, step: Tensor) -> Tensor | float:
    """1 - beta^step, without the rounding of subtracting two numbers near 1."""
    return -(step * math.log(beta)).expm1() if beta else 1.0
