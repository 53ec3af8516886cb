import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from canter.kernels.dense import TANH, bias_activate
from canter.kernels.matmul import matmul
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


@given(st.integers(1, 40), st.integers(1, 40), st.integers(1, 40), st.booleans())
def test_matmul_equals_numpy(rows, depth, width, transposed):
    a, b = torch.randn(rows, depth).numpy(), torch.randn(depth, width).numpy()
    out = np.full((rows + 1, width), 7, np.float32)
    matmul(np.asfortranarray(a) if transposed else a, b, out[:-1])
    np.testing.assert_allclose(out[:-1], a @ b, atol=1e-4)
    assert (out[-1] == 7).all()


def test_tanh_is_accurate_bounded_and_keeps_nan():
    x = np.concatenate([np.linspace(-12, 12, 200_001), np.geomspace(1e-30, 1, 999), [np.inf, -np.inf, np.nan]])
    z = x.astype(np.float32)[None].copy()
    bias_activate(z, np.zeros(len(x), np.float32), TANH)
    np.testing.assert_allclose(z[0], np.tanh(x), rtol=5e-7)
    assert np.abs(z[0, :-1]).max() <= 1


def test_kernels_work_where_no_cache_can_be_written():
    code = """
import numba.core.caching
numba.core.caching._CacheLocator.ensure_cache_path = lambda self: open("/no/such/folder/x", "w")
import torch
from canter.kernels.scan import _scan_rows, reverse_scan
assert type(_scan_rows._cache).__name__ == "NullCache"
assert reverse_scan(torch.ones(2), torch.ones(2)).tolist() == [2, 1]
"""
    subprocess.run([sys.executable, "-c", code], check=True)
