import platform

import pytest
import torch

from canter.training.loop.heap import keeping_freed_memory


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc")
def test_freed_memory_is_kept_during_a_run_and_no_longer():
    process, size = pytest.importorskip("psutil").Process(), 160 << 20
    with keeping_freed_memory():
        blocks = [torch.ones(size // 8, dtype=torch.uint8) for _ in range(8)]
        held = process.memory_info().rss
        blocks.clear()
        assert held - process.memory_info().rss < size / 8
    assert held - process.memory_info().rss > size / 2
