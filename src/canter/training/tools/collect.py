"""Writing a dataset from a trained policy."""

import dataclasses
import math
import os
import warnings
from pathlib import Path

import torch

from canter.collectors import Collector
from canter.data import LazyTensorStorage, ReplayBuffer, TensorDictReplayBuffer
from canter.data.columns import TRAJ_IDS
from canter.data.files import State
from canter.data.keys import nest
from canter.envs import ExplorationType
from canter.envs.seeding import keeping_torch_generators
from canter.errors import InputError
from canter.training.agents.agent import Agent
from canter.training.agents.task import DONE, Task
from canter.training.api import Saved, as_set
from canter.training.loop.base import check_finite
from canter.training.loop.envs import playing
from canter.training.loop.episodes import RETURN, EpisodeTracker
from canter.training.loop.hardware import set_threads_as_trained
from canter.training.runs.folder import check_unused
from canter.training.settings.base import AgentSettings
from canter.training.sources.envs import EnvSource

_MOST_STEPS = 256  # Of each env in a batch.


def collect(
    run: str | os.PathLike[str],
    out: str | os.PathLike[str] | None = None,
    *,
    steps: int = 100_000,
    random_fraction: float = 0.0,
    deterministic: bool = False,
    seed: int = 0,
    env: EnvSource | None = None,
    best: bool = False,
    **changes: object,
) -> State:
    """Play a run's latest or best policy and save the transitions as a buffer in `out`, by default the run's dataset/.

    About the first `random_fraction` of the steps take random actions. The rest explore as training last did,
    unless `deterministic`. Returns the path, the steps, and the number and mean return of the finished episodes.
    `changes` are as for `evaluate`.
    """
    if steps < 1 or not 0 <= seed < 2**32 or not 0 <= random_fraction <= 1:
        raise InputError("Collecting needs at least one step, a seed of 32 bits, and a random fraction from 0 to 1.")
    if deterministic and random_fraction == 1:
        warnings.warn("deterministic has no effect where every step is random.", stacklevel=2)
    saved = Saved.open(run, best, **changes)
    folder, agent = saved.folder, saved.agent()
    if not isinstance(agent, Agent):
        raise InputError(f"{folder.path} is not a run of one agent in an env, so it has no transitions to collect.")
    target = folder.path / "dataset" if out is None else Path(out)
    check_unused(target)
    learnt, (source, settings) = saved.state["trainer"].get("env", {}), saved.stage(env, evaluating=False)
    assert isinstance(settings, AgentSettings)
    with (
        as_set(saved.config.settings),
        playing(source, settings, 1, agent.task, learnt) as batch,
        keeping_torch_generators(),
    ):
        set_threads_as_trained(saved.config.settings, [agent.task])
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
        # One of TensorDicts gives each row an "index" of its own.
        kind = TensorDictReplayBuffer if agent.task.free_name("index") == "index" else ReplayBuffer
        buffer = kind(storage=LazyTensorStorage(steps))
        returns = _fill(buffer, steps, collector, agent.task)
    buffer.dumps(target)
    mean = sum(returns) / len(returns) if returns else None
    return {"path": str(target), "steps": steps, "episodes": len(returns), "return_mean": mean}


def _fill(buffer: ReplayBuffer, steps: int, collector: Collector, task: Task) -> list[float]:
    task = dataclasses.replace(task, privileged=None)  # A dataset teaches from what the actor sees.
    stored, rows = task.transition_keys(), task.transition_keys(collector.env.reward_key)
    keys = {stored[own]: key for own, key in rows.items()} | {key: key for key in (("next", "truncated"), TRAJ_IDS)}
    episodes, returns = EpisodeTracker(collector.env), []
    while (room := steps - len(buffer)) > 0:
        columns = {key: column[:, : math.ceil(room / len(column))] for key, column in collector.next_columns().items()}
        returns += [episode[RETURN] for episode in episodes.finished(columns)]
        leaves = {
            name: torch.as_tensor(columns[key]).cpu().flatten(0, 1)[:room]
            for name, key in keys.items()
            if key in columns
        }
        check_finite(leaves, len(buffer) + len(leaves[DONE]))
        buffer.extend(nest(leaves, [len(leaves[DONE])]))
    return returns
