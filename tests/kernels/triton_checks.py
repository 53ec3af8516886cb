"""Checks of the CUDA kernels that need no GPU. Triton reads its mode at import, so each runs in a new process."""

import sys
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from canter.kernels import scan_triton
from canter.kernels.scan import reverse_scan
from canter.objectives import generalized_advantage_estimate, td_lambda_return_estimate


def interpreted():
    torch.manual_seed(0)
    scan_triton._MAX_BLOCK = 8
    for steps, dtype in [(1, torch.float32), (8, torch.float64), (21, torch.float32)]:
        a, b = (torch.rand(3, steps) * (torch.rand(3, steps) > 0.2)).to(dtype), torch.randn(3, steps, dtype=dtype)
        a[0, steps // 2], b[0, -1] = 0, torch.nan
        expected = reverse_scan(a, b)
        scan_triton.scan_rows(a, b)
        torch.testing.assert_close(b, expected, equal_nan=True)
    for shape, dim in [((2, 19, 1), -2), ((9, 2, 2), 0), ((2, 1, 3), 1), ((8,), -1)]:
        value, next_value, reward = torch.randn(*shape, 3).unbind(-1)
        done = torch.rand(shape) < 0.3
        terminated = done & (torch.rand(shape) < 0.5)
        inputs = next_value.masked_fill(terminated, torch.nan), reward, done, terminated
        torch.testing.assert_close(
            [scan_triton.lambda_returns(0.9, 0.8, given, *inputs, dim) for given in (value, None)],
            [
                generalized_advantage_estimate(0.9, 0.8, value, *inputs, time_dim=dim),
                (td_lambda_return_estimate(0.9, 0.8, *inputs, time_dim=dim), None),
            ],
        )


def built_for_an_h100():
    """Each launch goes as far as machine code, from its real arguments."""
    target, built, run = GPUTarget("cuda", 90, 32), [], triton.JITFunction.run
    answers = {"get_current_device": lambda: 0, "get_current_stream": lambda _: 0, "get_current_target": lambda: target}
    triton.runtime.driver.set_active(SimpleNamespace(**answers))
    triton.JITFunction.run = lambda *args, **kwargs: built.append(run(*args, **{**kwargs, "warmup": True}))
    x, flags = torch.zeros(3, 500, 1), torch.zeros(3, 500, 1, dtype=torch.bool)
    scan_triton.scan_rows(*torch.zeros(2, 3, 1, dtype=torch.float64))
    scan_triton.lambda_returns(0.9, 0.8, x, x, x, flags, flags, 1)
    scan_triton.lambda_returns(0.9, 1.0, None, x, x, flags, flags, 0)
    assert [bool(kernel.asm["cubin"]) for kernel in built] == [True] * 3


if __name__ == "__main__":
    globals()[sys.argv[1]]()
