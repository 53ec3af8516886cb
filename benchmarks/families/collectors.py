"""Collectors with a random policy, beside the bare simulator in as many processes."""

import functools
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from typing import Any

import numpy as np

from benchmarks.workload import Family, Library, Work, layout

FRAMES, EPISODE = 100, 50
# Each row's collector and the batches timed together: many if it is async, and so has two ready when the clock starts.
KINDS = {"single": ("Collector", 2), "sync of 2": ("MultiSyncCollector", 2), "async of 2": ("MultiAsyncCollector", 12)}


def make_env(library: str, task: str) -> Any:
    lib = Library(library)
    if task == "cheetah":
        env = lib.DMControlEnv("cheetah", "run")
    else:
        import ale_py  # noqa: F401  Registers the games.

        env = lib.GymEnv("ALE/Pong-v5", frame_skip=4)
    return lib.TransformedEnv(env, lib.StepCounter(EPISODE))


@functools.cache
def simulator(task: str) -> tuple[Any, Callable[[int], Any]]:
    """The simulator, and a function that draws so many actions."""
    random = np.random.default_rng(0)
    if task == "cheetah":
        from dm_control import suite

        return suite.load("cheetah", "run"), lambda count: random.uniform(-1, 1, (count, 6))
    import ale_py  # noqa: F401
    import gymnasium

    return gymnasium.make("ALE/Pong-v5", frameskip=4), lambda count: random.integers(6, size=count)


def simulate(task: str, frames: int) -> None:
    env, draw = simulator(task)
    for _ in range(frames // EPISODE):
        env.reset()
        for action in draw(EPISODE):
            env.step(action)


def bare(task: str, processes: int, count: int) -> Work:
    frames = FRAMES * count // processes
    if processes == 1:
        return Work(partial(simulate, task, frames))
    pool = ProcessPoolExecutor(processes)
    return Work(lambda: list(pool.map(simulate, [task] * processes, [frames] * processes)), close=pool.shutdown)


def collect(lib: Library, task: str, kind: str, count: int) -> Work:
    if lib.name == "bare":
        return bare(task, 1 if kind == "Collector" else 2, count)
    make = partial(make_env, lib.name, task)
    collector = getattr(lib, kind)(make if kind == "Collector" else [make] * 2, None, frames_per_batch=FRAMES)
    batches = iter(collector)

    def run() -> Any:
        for _ in range(count):
            batch = next(batches)
        return batch

    def summarise(batch: Any) -> Any:
        return [layout(batch.exclude(("collector", "policy_version"))), batch["next", "step_count"]]

    return Work(run, summarise, collector.shutdown)


def rows(task: str) -> dict[str, Callable[[Library], Work]]:
    return {
        f"{name}, {count} batches": partial(collect, task=task, kind=kind, count=count)
        for name, (kind, count) in KINDS.items()
    }


PEERS = ("torchrl", "bare")
FAMILIES = {
    "collectors": Family(
        "Collectors, cheetah", rows("cheetah"), reach=3, floor=4.06, peers=PEERS, part_of="Collectors"
    ),
    "pixel_collectors": Family(
        "Collectors, Pong pixels", rows("pong"), reach=1.3, floor=1.8, peers=PEERS, part_of="Collectors"
    ),
}
