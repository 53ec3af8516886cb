"""1,000 random steps of dm_control's cheetah, beside the simulator alone."""

from functools import partial
from typing import Any

import numpy as np

from benchmarks.workload import Family, Library, Work, layout

STEPS = 1_000


def cheetah(library: str) -> Any:
    return Library(library).DMControlEnv("cheetah", "run")


def bare(count: int, max_steps: int) -> Work:
    """The same steps and resets, one env after the other, with nothing recorded."""
    from dm_control import suite

    envs, rng = [suite.load("cheetah", "run") for _ in range(count)], np.random.default_rng(0)

    def run() -> None:
        for env in envs:
            for step, action in enumerate(rng.uniform(-1, 1, (STEPS, 6))):
                if step % max_steps == 0:
                    env.reset()
                env.step(action)

    return Work(run)


def rollout(lib: Library, batch: str | None = None, max_steps: int | None = None) -> Work:
    if lib.name == "bare":
        return bare(3 if batch else 1, max_steps or STEPS)
    env = getattr(lib, batch)(3, partial(cheetah, lib.name)) if batch else cheetah(lib.name)
    if max_steps:
        env = lib.TransformedEnv(env, lib.StepCounter(max_steps))
    run = partial(env.rollout, STEPS, break_when_any_done=False)
    return Work(run, lambda data: (layout(data), data["next", "done"].nonzero().tolist()), env.close)


ROWS = {
    "plain": rollout,
    "StepCounter(50)": partial(rollout, max_steps=50),
    "SerialEnv of 3": partial(rollout, batch="SerialEnv"),
    "ParallelEnv of 3": partial(rollout, batch="ParallelEnv"),
}
FAMILIES = {"env_rollouts": Family("Env rollouts", ROWS, reach=4, floor=4.92, peers=("torchrl", "bare"))}
