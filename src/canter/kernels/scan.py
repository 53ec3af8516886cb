"""The reverse scan beneath every value estimator: x[t] = b[t] + a[t] x[t + 1]."""

import functools
import importlib.util
import os
import shutil
from typing import Any

import numpy as np
import torch
from torch import Tensor

from canter.graphs.tracing import is_recording
from canter.kernels.jit import kernel

LANES = 4


@kernel
def _scan_rows(a: np.ndarray, x: np.ndarray) -> None:
    """Scan each row of `x` in place. Where a is 0 the future is dropped, even if it is NaN."""
    rows, steps = x.shape
    zero = x.dtype.type(0)
    full = rows - rows % LANES
    # Each step waits for the one after it, so several rows advance together to fill the pipeline.
    for i in range(0, full, LANES):
        x0 = x1 = x2 = x3 = zero
        for back in range(steps):
            t = np.uint64(steps - 1 - back)
            x0 = x[i, t] = x[i, t] + a[i, t] * (x0 if a[i, t] != zero else zero)
            x1 = x[i + 1, t] = x[i + 1, t] + a[i + 1, t] * (x1 if a[i + 1, t] != zero else zero)
            x2 = x[i + 2, t] = x[i + 2, t] + a[i + 2, t] * (x2 if a[i + 2, t] != zero else zero)
            x3 = x[i + 3, t] = x[i + 3, t] + a[i + 3, t] * (x3 if a[i + 3, t] != zero else zero)
    for i in range(full, rows):
        x0 = zero
        for back in range(steps):
            t = np.uint64(steps - 1 - back)
            x0 = x[i, t] = x[i, t] + a[i, t] * (x0 if a[i, t] != zero else zero)


@kernel
def one_step_returns(
    gamma: float, next_value: np.ndarray, reward: np.ndarray, terminated: np.ndarray, out: np.ndarray
) -> None:
    """out = r + gamma V', or r alone where terminated. Arrays are 1-D; flags are bytes."""
    discount, zero = out.dtype.type(gamma), out.dtype.type(0)
    for t in range(len(out)):
        future = next_value[t]
        out[t] = reward[t] + discount * (zero if terminated[t] else future)


@kernel
def lambda_returns(
    gamma: float,
    lmbda: float,
    next_value: np.ndarray,
    reward: np.ndarray,
    done: np.ndarray,
    terminated: np.ndarray,
    out: np.ndarray,
    value: np.ndarray | None,
    target: np.ndarray | None,
) -> None:
    """Build the scan's inputs a few rows at a time, while they are in cache, and scan them.

    Arrays are [rows, time]; flags are bytes. With `value`, `out` is GAE and `target` is out + value.
    Without, `out` is the TD(lambda) return.
    """
    rows, steps = out.shape
    discount, trace, zero = out.dtype.type(gamma), out.dtype.type(gamma * lmbda), out.dtype.type(0)
    a = np.empty((LANES, steps), out.dtype)
    for start in range(0, rows, LANES):
        stop = min(start + LANES, rows)
        for i in range(start, stop):
            decay, b, v, r, cut, dead = a[i - start], out[i], next_value[i], reward[i], done[i], terminated[i]
            for t in range(steps):
                decay[t] = zero if cut[t] | dead[t] else trace
            decay[steps - 1] = zero
            for t in range(steps):
                future = v[t]
                future = zero if dead[t] else future
                if value is None:
                    b[t] = r[t] + (discount - decay[t]) * future
                else:
                    b[t] = r[t] + discount * future - value[i, t]
        _scan_rows(a, out[start:stop])
        if value is not None and target is not None:
            for i in range(start, stop):
                for t in range(steps):
                    target[i, t] = out[i, t] + value[i, t]


@functools.cache
def triton_kernels() -> Any:
    """The module of CUDA kernels, or None where torch comes without Triton, as on Windows.

    It is None too without a C compiler, since Triton builds a module before its first launch.
    """
    compilers = [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"]
    usable = importlib.util.find_spec("triton") and any(map(shutil.which, compilers))
    return importlib.import_module("canter.kernels.scan_triton") if usable else None


def _scan(a: Tensor, b: Tensor) -> Tensor:
    out = b.detach().clone(memory_format=torch.contiguous_format)
    if out.numel() == 0:
        return out
    rows, decay = out.view(-1, out.shape[-1]), a.detach().contiguous().view(-1, out.shape[-1])
    if out.is_cuda and triton_kernels():
        triton_kernels().scan_rows(decay, rows)
    else:
        on_host = rows.cpu()
        _scan_rows(decay.cpu().numpy(), on_host.numpy())
        rows.copy_(on_host)
    return out


def _save(ctx: torch.autograd.function.FunctionCtx, inputs: tuple[Tensor, Tensor], output: Tensor) -> None:
    ctx.save_for_backward(inputs[0], output)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor]:
    # The adjoint is the same scan run the other way: g[t] = grad[t] + a[t - 1] g[t - 1].
    a, x = ctx.saved_tensors
    # Always the operator: torch 2.11 traces a backward pass without saying that it is compiling.
    grad_b = _scan_op(a.roll(1, -1).flip(-1), grad.flip(-1)).flip(-1)
    if not ctx.needs_input_grad[0]:
        return None, grad_b
    following = torch.nn.functional.pad(x[..., 1:], (0, 1))
    return grad_b * torch.where((a == 0) & ~following.isfinite(), 0, following), grad_b


_scan_op = torch.library.custom_op("canter::reverse_scan", _scan, mutates_args=())
_scan_op.register_fake(lambda a, b: b.new_empty(b.shape))
_scan_op.register_autograd(_backward, setup_context=_save)


def _by_doubling(a: Tensor, b: Tensor) -> Tensor:
    """The scan in a few operations on whole rows, which a graph can hold. Each round looks twice as far ahead."""
    a, b, reach = a.clone(), b.clone(), 1
    while reach < b.shape[-1]:
        near = a[..., :-reach].clone()
        b[..., :-reach] += torch.where(near == 0, 0, near * b[..., reach:])
        a[..., :-reach] = near * a[..., reach:]
        reach *= 2
    return b


def reverse_scan(a: Tensor, b: Tensor) -> Tensor:
    """x[t] = b[t] + a[t] x[t + 1] along the last dimension, with 0 beyond its end. Differentiable.

    `a` and `b` share a shape, a device and a dtype, float32 or float64.
    """
    if is_recording() and not (torch.is_grad_enabled() and a.requires_grad):
        return _by_doubling(a, b)
    tracked = torch.is_grad_enabled() and (a.requires_grad or b.requires_grad)
    return _scan_op(a, b) if tracked or torch.compiler.is_compiling() else _scan(a, b)
