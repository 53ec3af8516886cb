"""The replay buffers of several learners in a checkpoint, and dealing their rows out among another number."""

from collections.abc import Sequence
from functools import cache
from pathlib import Path

import numpy as np
import torch

from canter.data import load_buffer
from canter.data.keys import Leaves
from canter.data.replay.storage import Storage
from canter.processes import ranks
from canter.training.sources.replay import OnlineReplay

_BLOCK = 4096  # Rows that are moved at a time, since stacks of frames are large once they are read.


def shard_in(replay: Path, rank: int) -> Path:
    return replay / f"learner-{rank}" if rank else replay


def deal(replay: OnlineReplay, shards: Sequence[Path], pendings: Sequence[Leaves], envs: int) -> None:
    """Fill the buffer of this learner's `envs`. The saved envs' steps are laid end to end, and cut into equal runs.

    What is left over, fewer rows than there are envs, is dropped from the oldest. Priorities start anew.
    """

    @cache
    def storage(shard: int) -> Storage:
        buffer = load_buffer(shards[shard])
        if pendings[shard]:
            buffer.extend_leaves(replay.as_stored(pendings[shard]))
        return buffer.storage

    own = storage(min(ranks.rank(), len(shards) - 1))  # They all have one size.
    steps = len(own) // own.envs
    length, left_over = divmod(len(shards) * len(own), ranks.size() * envs)
    firsts = left_over + (ranks.rank() * envs + np.arange(envs)) * length
    for start in range(0, length, block := max(_BLOCK // envs, 1)):
        shard, row = np.divmod((firsts[:, None] + np.arange(start, min(start + block, length))).ravel(), len(own))
        env, age = np.divmod(row, steps)
        slots = (own.write_count - len(own) + age * own.envs + env) % own.capacity
        parts = [storage(number).take(slots[shard == number])[0] for number in np.unique(shard).tolist()]
        replay.buffer.extend_leaves(
            {key: torch.cat([part[key] for part in parts]).unflatten(0, (envs, -1)) for key in parts[0]}
        )
