"""Writing a dataset from a trained policy."""

import math
import os
from pathlib import Path
from typing import Any

import torch

from canter.collectors import Collector
from canter.data import LazyTensorStorage, TensorDictReplayBuffer
from canter.data.keys import leaves_of, nest, under
from canter.envs import ExplorationType
from canter.errors import InputError
from canter.training.agent import Agent
from canter.training.api import Saved
from canter.training.env_trainer import playing
from canter.training.episodes import EpisodeTracker
from canter.training.folder import check_unused
from canter.training.memory import transition_keys
from canter.training.task import Task

_MOST_STEPS = 256  # Of each env in a batch.


def collect(
    run: str | os.PathLike[str],
    out: str | os.PathLike[str] | None = None,
    *,
    steps: int = 100_000,
    random_fraction: float = 0.0,
    deterministic: bool = False,
    seed: int = 0,
    env: Any = None,
    best: bool = False,
) -> dict[str, Any]:
    """Play a run's latest or best policy and save the transitions as a buffer in `out`, by default the run's dataset/.

    About the first `random_fraction` of the steps take random actions. The rest explore as training last did,
    unless `deterministic`. Returns the path, the steps, and the number and mean return of the finished episodes.
    """
    if steps < 1 or not 0 <= seed < 2**32 or not 0 <= random_fraction <= 1:
        raise InputError("Collecting needs at least one step, a seed of 32 bits, and a random fraction from 0 to 1.")
    saved = Saved.open(run, best)
    folder, agent = saved.folder, saved.agent()
    if not isinstance(agent, Agent):
        raise InputError(f"{folder.path} is not a run of one agent in an env, so it has no transitions to collect.")
    target = folder.path / "dataset" if out is None else Path(out)
    check_unused(target)
    learnt = saved.state["trainer"].get("env", {})
    with playing(saved.source(env), 1, agent.task, learnt) as batch, torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        batch.eval()._set_seed(seed)
        envs = batch.batch_size.numel()
        collector = Collector(
            batch,
            agent.policy,
            frames_per_batch=envs * min(_MOST_STEPS, math.ceil(steps / envs / 100)),
            init_random_frames=round(steps * random_fraction),
            exploration_type=ExplorationType.DETERMINISTIC if deterministic else ExplorationType.RANDOM,
        )
        buffer = TensorDictReplayBuffer(storage=LazyTensorStorage(steps))
        returns = _fill(buffer, steps, collector, agent.task)
    buffer.dumps(target)
    mean = sum(returns) / len(returns) if returns else None
    return {"path": str(target), "steps": steps, "episodes": len(returns), "return_mean": mean}


def _fill(buffer: TensorDictReplayBuffer, steps: int, collector: Collector, task: Task) -> list[float]:
    keys = [*transition_keys(task), ("next", "truncated"), ("collector", "traj_ids")]
    episodes, returns = EpisodeTracker(), []
    while (room := steps - len(buffer)) > 0:
        data: Any = collector.next()
        data = data[:, : math.ceil(room / len(data))]
        values = leaves_of(data)
        values["next", "reward"] = values.pop(under("next", collector.env.reward_key))
        returns += episodes.finished(*[values["next", key].flatten(1).numpy() for key in ("reward", "done")])
        buffer.extend(
            nest({key: values[key].flatten(0, 1)[:room] for key in keys if key in values}, [min(room, data.numel())])
        )
    return returns
