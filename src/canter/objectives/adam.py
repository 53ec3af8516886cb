"""Adam and gradient clipping on one flat buffer."""

import itertools
import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from canter.kernels.adam import adam_step
from canter.modules.kernel_autograd import chain_gradient, is_plain


class FlatAdam:
    """What `clip_grad_norm_` followed by `torch.optim.Adam` gives, in one pass.

    The parameters stay the same objects, but their data moves into one buffer: build the optimiser
    after moving the modules to their device. `lr` may be changed between steps.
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
        self.lr, self.betas, self.eps, self.max_grad_norm = lr, betas, eps, max_grad_norm
        # Each parameter starts on a cache line, which matrix products are quicker for.
        self._bounds = np.array([0, *itertools.accumulate(-(-p.numel() // 16) * 16 for p in self.params)])
        self._state = first.new_zeros(4, int(self._bounds[-1]))  # Parameters, gradients, both moments.
        self._steps = np.zeros(len(self.params), np.int64)
        self._grads = self._views(1)
        for param, view in zip(self.params, self._views(0), strict=True):
            param.data = view.copy_(param.detach())
        self._array = self._state.numpy() if is_plain(self._state) else None
        self._positions = {id(param): i for i, param in enumerate(self.params)}
        self._one = first.new_ones(())
        self._address = first.data_ptr()

    def _views(self, row: int) -> list[Tensor]:
        pairs = zip(self.params, self._bounds.tolist(), strict=False)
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
            found = None if self._array is None else chain_gradient(loss)
            chained.append(found) if found else others.append(loss)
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
        active = [grad is not None for grad in grads]
        if not all(active):
            self._state[1].zero_() if self._array is None else self._array[1].fill(0)
        for view, grad in zip(self._grads, grads, strict=True):
            if grad is not None:
                view.copy_(grad.detach() if grad.requires_grad else grad)
        max_norm = math.inf if self.max_grad_norm is None else float(self.max_grad_norm)
        if self._array is None:
            norm = self._step_in_torch(active, max_norm)
        else:
            for param, addition in more:
                if (i := self._positions.get(id(param))) is not None:
                    active[i], start = True, self._bounds[i]
                    self._array[1, start : start + len(addition)] += addition
            state = self._array, self._bounds, self._steps, np.array(active)
            norm = adam_step(*state, float(self.lr), *self.betas, self.eps, max_norm)
        # Autograd must know that graphs which saved the old values are stale.
        torch._C._increment_version(self.params)
        return norm

    def _step_in_torch(self, active: list[bool], max_norm: float) -> Tensor:
        """The same step for any device and dtype."""
        norm = torch.linalg.vector_norm(self._state[1])
        if max_norm != math.inf:
            self._state[1].mul_((max_norm / (norm + 1e-6)).clamp_max(1))
        self._steps += active
        beta1, beta2 = self.betas
        # Neighbours that have taken equally many steps, usually all of them, move together.
        for (moves, step), group in itertools.groupby(range(len(active)), lambda i: (active[i], int(self._steps[i]))):
            if moves:
                members = list(group)
                param, grad, mean, square = self._state[:, self._bounds[members[0]] : self._bounds[members[-1] + 1]]
                mean.lerp_(grad, 1 - beta1)
                square.lerp_(grad * grad, 1 - beta2)
                scale = square.sqrt().div_(math.sqrt(1 - beta2**step)).add_(self.eps)
                param.addcdiv_(mean, scale, value=-self.lr / (1 - beta1**step))
        return norm

    def state_dict(self) -> dict[str, Any]:
        """Step counts and moments, a list entry per parameter."""
        means, squares = ([view.clone() for view in self._views(row)] for row in (2, 3))
        return {"step": self._steps.tolist(), "exp_avg": means, "exp_avg_sq": squares}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        saved, own = [tuple(t.shape) for t in state["exp_avg"]], [tuple(p.shape) for p in self.params]
        if saved != own:
            raise ValueError(f"The saved optimiser has parameters of shapes {saved}, but this one has {own}.")
        self._steps[:] = state["step"]
        for view, value in zip(self._views(2) + self._views(3), state["exp_avg"] + state["exp_avg_sq"], strict=True):
            view.copy_(value)
