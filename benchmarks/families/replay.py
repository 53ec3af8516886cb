"""Replay buffers."""

import itertools
from functools import partial
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict

from benchmarks.workload import Family, Library, Work, layout

BATCH, EPISODE = 256, 123
STORAGES = {"list": "ListStorage", "memmap": "LazyMemmapStorage", "tensor": "LazyTensorStorage"}
SAMPLERS = {
    "random": lambda lib, size: lib.RandomSampler(),
    "without replacement": lambda lib, size: lib.SamplerWithoutReplacement(),
    "slices": lambda lib, size: lib.SliceSampler(num_slices=8, traj_key="episode"),
    "prioritised": lambda lib, size: lib.PrioritizedSampler(size, alpha=0.7, beta=0.5),
}


def transitions(size: int, episodes: bool = False) -> TensorDict:
    pixels = torch.randint(256, (size, 3, 32, 32), dtype=torch.uint8)
    data = TensorDict({"state": torch.randn(size, 5), ("camera", "pixels"): pixels}, [size])
    return data.set("episode", torch.arange(size) // EPISODE) if episodes else data


def empty_buffer(lib: Library, storage: str, sampler: str, size: int) -> Any:
    parts = {"storage": getattr(lib, STORAGES[storage])(size), "sampler": SAMPLERS[sampler](lib, size)}
    return lib.TensorDictReplayBuffer(**parts, batch_size=BATCH)


def sample(lib: Library, storage: str, sampler: str, iterate: bool) -> Work:
    size = 4_000 if storage == "list" else 10_000
    data, buffer = transitions(size, sampler == "slices"), empty_buffer(lib, storage, sampler, size)
    buffer.extend(data)

    def summarise(batch: TensorDict) -> Any:
        rows = batch.select(*data.keys())
        return layout(rows), bool((rows == data[batch["index"].reshape(-1)]).all())

    return Work((lambda: next(iter(buffer))) if iterate else buffer.sample, summarise)


def populate(lib: Library, storage: str, sampler: str) -> Work:
    data = transitions(400)

    def run() -> Any:
        buffer = empty_buffer(lib, storage, sampler, 400)
        buffer.extend(data)
        return buffer

    return Work(run, lambda buffer: [buffer[:][key] for key in data.keys(True, True)])


def extend_and_sample(lib: Library, capacity: int, compiled: bool) -> Work:
    data = torch.randn(10_000, 1)
    storage = lib.LazyTensorStorage(capacity, compilable=compiled)
    buffer = lib.ReplayBuffer(storage=storage, sampler=lib.RandomSampler(), batch_size=3, compilable=compiled)

    def step(rows: torch.Tensor) -> torch.Tensor:
        buffer.extend(rows)
        return buffer.sample()

    torch.compiler.reset()
    called = torch.compile(step) if compiled else step

    def run() -> torch.Tensor:
        for _ in range(100):
            batch = called(data)
        return batch

    return Work(run, lambda batch: (batch.shape, bool(torch.isin(batch, data).all()), len(buffer), buffer[:100]))


def sample_and_update(lib: Library, batch: int) -> Work:
    """Transitions of HalfCheetah's shape. cpprb gives a dict of arrays, and Canter a TensorDict."""
    size, widths = 1_000_000, {"observation": 17, "action": 6, "reward": 1, "next_observation": 17, "done": 1}
    data = {key: torch.randn(size, width) for key, width in widths.items()}
    first, errors = torch.rand(size), itertools.cycle(torch.rand(64, batch).unbind())
    if lib.name == "cpprb":
        import cpprb

        theirs = cpprb.PrioritizedReplayBuffer(size, {key: {"shape": n} for key, n in widths.items()}, alpha=0.6)
        theirs.add(**{key: value.numpy() for key, value in data.items()}, priorities=first.numpy())
        arrays = itertools.cycle([next(errors).numpy() for _ in range(64)])

        def run() -> Any:
            rows = theirs.sample(batch, beta=0.4)
            theirs.update_priorities(rows["indexes"], next(arrays))
            return rows
    else:
        storage = lib.LazyTensorStorage(size)
        ours = lib.TensorDictPrioritizedReplayBuffer(alpha=0.6, beta=0.4, storage=storage, batch_size=batch)
        ours.update_priority(ours.extend(TensorDict(data, [size])), first)

        def run() -> Any:
            rows = ours.sample()
            ours.update_priority(rows["index"], next(errors))
            return rows

    def summarise(rows: Any) -> Any:
        index = np.asarray(rows["indexes" if lib.name == "cpprb" else "index"], np.int64)
        return len(index), [bool(np.array_equal(rows[key], value[index])) for key, value in data.items()]

    return Work(run, summarise)


SAMPLE = {
    f"{verb}, {storage}, {sampler}": partial(sample, storage=storage, sampler=sampler, iterate=verb == "iterate")
    for verb, storage, sampler in itertools.product(("sample", "iterate"), STORAGES, SAMPLERS)
    if (storage, sampler) != ("list", "slices")  # TorchRL cannot find episodes in a list.
}
POPULATE = {
    f"{storage}, {sampler}": partial(populate, storage=storage, sampler=sampler)
    for storage, sampler in itertools.product(STORAGES, SAMPLERS)
    if sampler != "slices"
}
EXTEND = {
    f"capacity {capacity:,}, {mode}": partial(extend_and_sample, capacity=capacity, compiled=mode == "compiled")
    for mode, capacity in itertools.product(("eager", "compiled"), (10_000, 100_000, 1_000_000))
}
UPDATE = {f"a million rows, batch {batch}": partial(sample_and_update, batch=batch) for batch in (32, 256)}

FAMILIES = {
    "replay_sample": Family("Replay sample and iterate", SAMPLE, reach=5, aim=12, floor=9.67),
    "replay_populate": Family("Replay populate", POPULATE, reach=2, aim=10, floor=7.24),
    "replay_extend": Family("Replay extend and sample", EXTEND, reach=3, aim=10, floor=4.44),
    "replay_cpprb": Family(
        "Prioritised sample and update", UPDATE, reach=1, floor=1.43, headline=False, peers=("cpprb",)
    ),
}
