"""Buffers of TensorDicts, whose samples carry their own indices, and loading a buffer of any kind."""

import os
from pathlib import Path
from typing import Any

import torch
from tensordict import TensorDictBase

from canter.data.keys import Key, Leaves, as_key, leaves_of, missing_key
from canter.data.replay import saving
from canter.data.replay.buffer import ReplayBuffer
from canter.data.replay.list_storage import ListStorage
from canter.data.replay.prioritized import PrioritizedSampler
from canter.data.replay.rows import Form, Rows, build
from canter.data.replay.storage import Storage
from canter.errors import InputError

_INFO = ("index", "write_count", "priority_weight")


class TensorDictReplayBuffer(ReplayBuffer):
    """A `ReplayBuffer` of TensorDicts. What is read has "index", and a sample has the rest of its info too.

    With a prioritised sampler, rows that are written with `priority_key` start with that priority. The other
    arguments, `kwargs`, are a `ReplayBuffer`'s.
    """

    def __init__(self, *, priority_key: Key = "td_error", **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.priority_key = as_key(priority_key)
        if isinstance(self.sampler, PrioritizedSampler):
            self.sampler.priority_key = self.priority_key

    def _accept(self, rows: Rows) -> Rows:
        if rows.form.kind != "TensorDict":
            raise InputError(f"A {type(self).__name__} holds TensorDicts. Use a ReplayBuffer for other data.")
        if "index" not in rows.leaves:
            return rows
        # These were read from a buffer, and what it added to them is no part of the data.
        leaves = {key: value for key, value in rows.leaves.items() if key not in _INFO}
        return Rows(leaves, rows.form, rows.size, rows.envs)

    def _present(self, leaves: Leaves, form: Form, batch: tuple[int, ...], info: Leaves) -> object:
        if form.kind != "TensorDict":  # Rows of a list storage that are not alike.
            data = build(leaves, form, batch, self.storage.device)
            return data.update(info) if isinstance(data, TensorDictBase) else data
        if self._tensorclass is not None:  # It has no place for the info.
            return super()._present(leaves, form, batch, info)
        if form.shape:
            ones = (1,) * len(form.shape)
            info = {key: value.view(batch + ones).expand(batch + form.shape) for key, value in info.items()}
        leaves.update(info)
        return build(leaves, form, batch, self.storage.device)

    def update_tensordict_priority(self, data: TensorDictBase) -> None:
        """`update_priority` from a sample, `data`, to which a loss has written `priority_key`."""
        if not self._prioritized:
            return
        index, priority, write_count = (data.get(key, None) for key in ("index", self.priority_key, "write_count"))
        if index is None or priority is None:
            key = "index" if index is None else self.priority_key
            raise missing_key(key, leaves_of(data), "update_tensordict_priority")
        self._update_priority(index, priority, write_count, self.priority_key)

    def _settings(self) -> dict[str, object]:
        return {**super()._settings(), "priority_key": self.priority_key}


class PrioritizedReplayBuffer(ReplayBuffer):
    """A `ReplayBuffer` with a `PrioritizedSampler`, which takes `alpha`, `beta`, `eps` and `reduction`.

    The other arguments, `kwargs`, are the buffer's.
    """

    def __init__(
        self,
        *,
        alpha: float,
        beta: float,
        eps: float = 1e-8,
        reduction: str = "max",
        storage: Storage | None = None,
        **kwargs: Any,
    ) -> None:
        storage = ListStorage(1000) if storage is None else storage() if callable(storage) else storage
        sampler = PrioritizedSampler(storage.max_size, alpha, beta, eps, reduction)
        super().__init__(storage=storage, sampler=sampler, **kwargs)


class TensorDictPrioritizedReplayBuffer(PrioritizedReplayBuffer, TensorDictReplayBuffer):
    """A `PrioritizedReplayBuffer` that is a `TensorDictReplayBuffer`."""


def load_buffer(path: str | os.PathLike[str], *, device: torch.device | str | None = None) -> ReplayBuffer:
    """The buffer that `dumps` saved in `path`, with its storage, sampler and batch size, on the CPU or `device`."""
    state = saving.read(Path(path))
    storage, sampler = saving.empty_parts(state, device)
    kind = TensorDictReplayBuffer if "priority_key" in state["buffer"] else ReplayBuffer
    with torch.random.fork_rng([]):
        buffer = kind(storage=storage, sampler=sampler, **state["buffer"])
    saving.restore(Path(path), state, buffer.storage, buffer.sampler)
    return buffer
