"""The reverse scan on CUDA: one program a row, an associative scan in each block of steps."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor


@triton.jit
def _compose(a_later: Any, b_later: Any, a: Any, b: Any) -> Any:
    return a * a_later, b + tl.where(a != 0, a * b_later, 0.0)


@triton.jit
def _scan_row(a_ptr: Any, x_ptr: Any, steps: Any, BLOCK: tl.constexpr) -> None:
    last = tl.program_id(0).to(tl.int64) * steps + steps - 1
    lane = tl.arange(0, BLOCK)
    carry = tl.zeros([BLOCK], x_ptr.dtype.element_ty)
    start = 0
    while start < steps:
        back = start + lane
        inside = back < steps
        a = tl.load(a_ptr + last - back, mask=inside & (back > 0), other=0.0)
        b = tl.load(x_ptr + last - back, mask=inside, other=0.0)
        a, b = tl.associative_scan((a, b), 0, _compose)
        x = b + tl.where(a != 0, a * carry, 0.0)
        tl.store(x_ptr + last - back, x, mask=inside)
        carry = tl.zeros_like(carry) + tl.sum(tl.where(lane == BLOCK - 1, x, 0.0), 0)
        start += BLOCK


def scan_rows(a: Tensor, x: Tensor, max_block: int = 1024) -> None:
    """Scan each row of the contiguous [rows, time] tensor `x` in place."""
    rows, steps = x.shape
    with torch.cuda.device_of(x):
        _scan_row[(rows,)](a, x, steps, BLOCK=min(max_block, triton.next_power_of_2(max(steps, 2))))
