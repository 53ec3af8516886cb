"""`step_mdp` on eight scalar leaves."""

import itertools
from functools import partial

import torch
from tensordict import TensorDict

from benchmarks.workload import Family, Library, Work

FLAGS = ("keep_other", "exclude_reward", "exclude_done", "exclude_action")


def step(lib: Library, nested: bool, **flags: bool) -> Work:
    def key(name: str) -> tuple[str, ...] | str:
        return ("agent", name) if nested else name

    now = [key(name) for name in ("action", "observation", "done", "other")]
    following = [("next", key(name)) for name in ("observation", "reward", "done", "extra")]
    data = TensorDict({name: torch.randn(()) for name in now + following}, [])
    keys = {f"{kind}_keys": [key(kind)] for kind in ("reward", "done", "action")}
    return Work(partial(lib.step_mdp, data, **flags, **keys), lambda result: dict(result.items(True, True)))


ROWS = {}
for nested, *values in itertools.product((False, True), repeat=5):
    flags = dict(zip(FLAGS, values, strict=True))
    name = ", ".join(["nested" if nested else "flat", *(flag for flag in FLAGS if flags[flag])])
    ROWS[name] = partial(step, nested=nested, **flags)

FAMILIES = {"step_mdp": Family("step_mdp", ROWS, reach=2, aim=4, floor=2.87)}
