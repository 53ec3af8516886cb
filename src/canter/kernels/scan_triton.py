"""The reverse scan on CUDA: one program a row, an associative scan in each block of steps."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

_MAX_BLOCK = 1024


# Triton evaluates a kernel's annotations, and refuses names from outside its language, such as Any.
@triton.jit
def _compose(a_later: tl.tensor, b_later: tl.tensor, a: tl.tensor, b: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    return a * a_later, b + tl.where(a != 0, a * b_later, 0.0)


@triton.jit
def _scan_block(a: tl.tensor, b: tl.tensor, carry: tl.tensor, BLOCK: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """A block of x, latest step first, and what it hands to the block before it."""
    a, b = tl.associative_scan((a, b), 0, _compose)
    x = b + tl.where(a != 0, a * carry, 0.0)
    return x, tl.zeros_like(carry) + tl.sum(tl.where(tl.arange(0, BLOCK) == BLOCK - 1, x, 0.0), 0)


# Triton would make a constant of a length of 1, and compile again for it.
@triton.jit(do_not_specialize=["steps"])
def _scan_row(a_ptr: tl.tensor, x_ptr: tl.tensor, steps: tl.tensor, BLOCK: tl.constexpr) -> None:
    last = tl.program_id(0).to(tl.int64) * steps + steps - 1
    carry = tl.zeros([BLOCK], x_ptr.dtype.element_ty)
    start = 0
    while start < steps:
        back = start + tl.arange(0, BLOCK)
        inside = back < steps
        a = tl.load(a_ptr + last - back, mask=inside & (back > 0), other=0.0)
        x, carry = _scan_block(a, tl.load(x_ptr + last - back, mask=inside, other=0.0), carry, BLOCK)
        tl.store(x_ptr + last - back, x, mask=inside)
        start += BLOCK


@triton.jit(do_not_specialize=["steps"])
def _returns_row(
    next_value_ptr: tl.tensor,
    reward_ptr: tl.tensor,
    done_ptr: tl.tensor,
    terminated_ptr: tl.tensor,
    out_ptr: tl.tensor,
    value_ptr: tl.tensor,
    target_ptr: tl.tensor,
    gamma: tl.tensor,
    trace: tl.tensor,
    steps: tl.tensor,
    stride: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    first = row // stride * stride * steps + row % stride
    carry = tl.zeros([BLOCK], tl.float32)
    start = 0
    while start < steps:
        back = start + tl.arange(0, BLOCK)
        inside = back < steps
        at = first + (steps - 1 - back).to(tl.int64) * stride
        dead = tl.load(terminated_ptr + at, mask=inside, other=1) != 0
        cut = tl.load(done_ptr + at, mask=inside, other=1) != 0
        decay = tl.where(dead | cut | (back == 0), 0.0, trace)
        future = tl.where(dead, 0.0, tl.load(next_value_ptr + at, mask=inside, other=0.0))
        step = tl.load(reward_ptr + at, mask=inside, other=0.0)
        if value_ptr is None:
            x, carry = _scan_block(decay, step + (gamma - decay) * future, carry, BLOCK)
        else:
            value = tl.load(value_ptr + at, mask=inside, other=0.0)
            x, carry = _scan_block(decay, step + gamma * future - value, carry, BLOCK)
            tl.store(target_ptr + at, x + value, mask=inside)
        tl.store(out_ptr + at, x, mask=inside)
        start += BLOCK


def _block(steps: int) -> int:
    return min(_MAX_BLOCK, 1 << max(steps - 1, 1).bit_length())


def scan_rows(a: Tensor, x: Tensor) -> None:
    """Scan each row of the contiguous [rows, time] tensor `x` in place."""
    rows, steps = x.shape
    with torch.cuda.device_of(x):
        _scan_row[(rows,)](a, x, steps, BLOCK=_block(steps))


def lambda_returns(
    gamma: float,
    lmbda: float,
    value: Tensor | None,
    next_value: Tensor,
    reward: Tensor,
    done: Tensor,
    terminated: Tensor,
    dim: int,
) -> tuple[Tensor, Tensor | None]:
    """GAE and its target, or without `value` the TD(lambda) return and None, for float32 along `dim`.

    It is one launch. Building the scan's inputs in torch takes a dozen, each as long as the scan.
    """
    reward, dim = reward.contiguous(), dim % reward.ndim
    steps, stride = reward.shape[dim], math.prod(reward.shape[dim + 1 :])
    out = torch.empty_like(reward)
    inputs = next_value.contiguous(), reward, done.contiguous(), terminated.contiguous()
    value, target = (None, None) if value is None else (value.contiguous(), torch.empty_like(reward))
    with torch.cuda.device_of(reward):
        _returns_row[(reward.numel() // steps,)](
            *inputs, out, value, target, gamma, gamma * lmbda, steps, stride, BLOCK=_block(steps)
        )
    return out, target
