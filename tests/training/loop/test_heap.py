import platform

import pytest
import torch

from canter.training.loop.heap import keeping_freed_memory


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc")
def test_freed_memory_is_kept_during_a_run_and_no_longer():
    process, size = pytest.importorskip("psutil").Process(), 64 << 20

    def given_back():
        block = torch.ones(size, dtype=torch.uint8)
        held = process.memory_info().rss
        del block
        return held - process.memory_info().rss

    with keeping_freed_memory():
        assert given_back() < size / 2
    size *= 4  # More than any hole that other tests have left.
    assert given_back() > size / 2
