import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from canter.kernels.scan import reverse_scan


def loop(a, b):
    out, carried = torch.empty_like(b), 0
    for t in reversed(range(b.shape[-1])):
        out[..., t] = carried = b[..., t] + a[..., t] * carried
    return out


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@given(shape=st.lists(st.integers(0, 9), min_size=1, max_size=3))
def test_scan_equals_a_loop(device, shape):
    a, b = torch.rand(shape) * (torch.rand(shape) > 0.2), torch.randn(shape)
    torch.testing.assert_close(reverse_scan(a.to(device), b.to(device)).cpu(), loop(a, b))


def test_scan_has_first_and_second_derivatives():
    inputs = torch.rand(2, 5, 4, dtype=torch.float64).unbind()
    inputs[0][:, 1] = 0
    inputs = [x.clone().requires_grad_() for x in inputs]
    assert torch.autograd.gradcheck(reverse_scan, inputs)
    assert torch.autograd.gradgradcheck(reverse_scan, inputs)


def test_nan_does_not_cross_a_cut():
    out = reverse_scan(torch.tensor([1.0, 0.0, 1.0]), torch.tensor([1.0, 1.0, torch.nan]))
    assert out[:2].tolist() == [2, 1]


@pytest.mark.parametrize("check, interpret", [("interpreted", "1"), ("built_for_an_h100", "0")])
def test_triton_kernels_without_a_gpu(check, interpret, tmp_path):
    pytest.importorskip("triton")
    environment = {**os.environ, "TRITON_INTERPRET": interpret, "TRITON_CACHE_DIR": str(tmp_path)}
    subprocess.run([sys.executable, Path(__file__).with_name("triton_checks.py"), check], env=environment, check=True)


def test_kernels_work_where_no_cache_can_be_written():
    code = """
import numba.core.caching
numba.core.caching._CacheLocator.ensure_cache_path = lambda self: open("/no/such/folder/x", "w")
import torch
from canter.kernels.scan import _scan_rows, reverse_scan
assert type(_scan_rows.dispatcher._cache).__name__ == "NullCache"
assert reverse_scan(torch.ones(2), torch.ones(2)).tolist() == [2, 1]
"""
    subprocess.run([sys.executable, "-c", code], check=True)
