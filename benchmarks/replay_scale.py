"""How replay scales from a million rows to ten million, in time and memory: python -m benchmarks.replay_scale."""

import gc
import statistics
import time
from typing import Any

import psutil
import torch
from tensordict import TensorDict

from benchmarks.families.replay import BATCH, EPISODE, SAMPLERS
from benchmarks.workload import Library

SIZES = 1_000_000, 10_000_000
_WRITE = 10_000
_MOST_TIME, _MOST_MEMORY = 2, 1.1


def filled(sampler: str, size: int) -> tuple[Any, float]:
    """A full buffer of Pendulum's small transitions, and the memory that it took over that of its data."""
    lib, flags = Library("canter"), torch.zeros(_WRITE, 1, dtype=torch.bool)
    following = {"observation": torch.randn(_WRITE, 3), "reward": torch.randn(_WRITE, 1)}
    following |= dict.fromkeys(("done", "terminated", "truncated"), flags)
    data = TensorDict(
        observation=torch.randn(_WRITE, 3), action=torch.randn(_WRITE, 1), next=following, batch_size=[_WRITE]
    )
    gc.collect()
    before = psutil.Process().memory_info().rss
    parts = {"storage": lib.LazyTensorStorage(size), "sampler": SAMPLERS[sampler](lib, size)}
    buffer = lib.TensorDictReplayBuffer(**parts, batch_size=BATCH)
    for start in range(0, size, _WRITE):
        index = buffer.extend(data.set("episode", torch.arange(start, start + _WRITE) // EPISODE))
        buffer.update_priority(index, torch.rand(_WRITE))
    buffer.sample()
    used = psutil.Process().memory_info().rss - before
    tree = buffer.sampler._tree.nbytes if sampler == "prioritised" else 0
    return buffer, (used - tree) / (data.bytes() * size / _WRITE)


def seconds(buffer: Any, calls: int = 200) -> float:
    start = time.perf_counter()
    for _ in range(calls):
        buffer.sample()
    return (time.perf_counter() - start) / calls


def main() -> None:
    torch.set_num_threads(1)
    print("| Sampler | 1M rows | 10M rows | Ratio | Memory over data at 10M, sum tree aside |\n" + "| --- " * 5 + "|")
    missed = []
    for sampler in SAMPLERS:
        filled(sampler, _WRITE)  # Loading the kernels takes memory too.
        (small, _), (large, memory) = (filled(sampler, size) for size in SIZES)
        rounds = [(seconds(small), seconds(large)) for _ in range(9)]
        short, long = map(statistics.median, zip(*rounds, strict=True))
        print(f"| {sampler} | {short * 1e6:.0f} us | {long * 1e6:.0f} us | {long / short:.2f} | {memory:.3f} |")
        if long > _MOST_TIME * short or memory > _MOST_MEMORY:
            missed.append(sampler)
        del small, large
    if missed:
        raise SystemExit(f"Over {_MOST_TIME} times the time or {_MOST_MEMORY} times the data: {', '.join(missed)}.")


if __name__ == "__main__":
    main()
