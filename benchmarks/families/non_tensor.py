"""Rollouts of a user's env that observes three floats and a string."""

import itertools
from functools import partial
from typing import Any

import torch
from tensordict import TensorDict

from benchmarks.workload import Family, Library, Work, layout

STEPS = 1000


def observe(count: int) -> dict[str, Any]:
    return {"observation": torch.full((3,), float(count)), "text": f"step {count}"}


def outcome(count: int) -> dict[str, Any]:
    return {**observe(count), "reward": torch.ones(1), "done": torch.tensor([count == STEPS])}


def make_env(library: str) -> Any:
    lib = Library(library)

    class Narrated(lib.EnvBase):
        def __init__(self) -> None:
            super().__init__()
            self.observation_spec = lib.Composite(
                observation=lib.Unbounded((3,)), text=lib.NonTensor(shape=(), example_data="step 0")
            )
            self.action_spec, self.reward_spec = lib.Unbounded((1,)), lib.Unbounded((1,))
            self.count = 0

        def _reset(self, tensordict: Any) -> TensorDict:
            self.count = 0
            return TensorDict(observe(0), ())

        def _step(self, tensordict: Any) -> TensorDict:
            self.count += 1
            return TensorDict(outcome(self.count), ())

        def _set_seed(self, seed: int | None) -> None:
            pass

    return Narrated()


def rollout(lib: Library, batch: str | None, use_buffers: bool, break_when_any_done: bool) -> Work:
    if lib.name == "bare":  # What the user's own `_step` costs, for each env in turn.
        return Work(lambda: [len(TensorDict(outcome(i), ()).shape) for i in range(STEPS * (2 if batch else 1))])
    make = partial(make_env, lib.name)
    env = make() if batch is None else getattr(lib, batch)(2, make, use_buffers=use_buffers)

    def summarise(data: Any) -> Any:
        following = data["next"]
        return [layout(data), following["observation"], following.get("text").tolist(), data.get("text").tolist()]

    return Work(partial(env.rollout, STEPS, break_when_any_done=break_when_any_done), summarise, env.close)


ROWS = {}
for (batch, buffers), breaks in itertools.product(
    [(None, False), *itertools.product(("SerialEnv", "ParallelEnv"), (True, False))], (True, False)
):
    name = "single" if batch is None else f"{batch} of 2, use_buffers={buffers}"
    ROWS[f"{name}, break_when_any_done={breaks}"] = partial(
        rollout, batch=batch, use_buffers=buffers, break_when_any_done=breaks
    )

FAMILIES = {"non_tensor": Family("Non-tensor rollouts", ROWS, reach=3, aim=8, floor=4.63, peers=("torchrl", "bare"))}
