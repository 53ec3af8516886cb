"""A trainer's replay buffer: what goes into it, and how it is sampled."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from canter.data import FrameStackStorage, LazyTensorStorage, MultiStep, PrioritizedSampler, ReplayBuffer
from canter.data.columns import Row
from canter.data.keys import Key, Leaves, key_of, under
from canter.data.replay.room import check_memory
from canter.training.task import Task
from canter.training.vision import Image

OUTCOME: list[Key] = [("next", "reward"), ("next", "done"), ("next", "terminated")]
STEPS = "steps_to_next_obs"


def transition_keys(task: Task) -> list[Key]:
    return [
        *task.observation_specs,
        *task.action_specs,
        *[under("next", key) for key in task.observation_specs],
        *OUTCOME,
    ]


class Memory:
    prioritized = False

    def __init__(self, buffer: ReplayBuffer) -> None:
        self.buffer = buffer

    @staticmethod
    def holding(values: Leaves, batch_size: int, device: torch.device) -> "Memory":
        buffer = _buffer(LazyTensorStorage(len(values[OUTCOME[0]]), device=device), None, batch_size)
        buffer.extend_leaves(values)
        return Memory(buffer)

    def __len__(self) -> int:
        return len(self.buffer)

    def sample(self) -> Leaves:
        sample = self.buffer.sample_leaves()
        if self.prioritized:
            # The weights are relative to the buffer's least error, and shrink with it faster than Adam adapts.
            sample["priority_weight"] = sample["priority_weight"] / sample["priority_weight"].mean()
        return sample

    def prioritize(self, sample: Leaves, error: Tensor) -> None:
        # A NaN is left for the trainer to report, with the step and the term.
        self.buffer.update_priority(sample["index"], error.flatten().nan_to_num(), sample["write_count"])


class OnlineMemory(Memory):
    """It is given consecutive batches of [envs, time]."""

    def __init__(self, task: Task, settings: Any, device: torch.device) -> None:
        self._keys, self._first_beta, self.prioritized = (
            transition_keys(task),
            settings.priority_beta,
            settings.prioritized,
        )
        later = [key[0] == "next" for key in self._keys]
        self._places = [(k, x, key_of(k[1:]) if x else k) for k, x in zip(self._keys, later, strict=True)]
        self._spans = MultiStep(settings.gamma, settings.n_steps) if settings.n_steps > 1 else None
        storage, self._sampler = _storage(task, settings.buffer_size, device), None
        if self.prioritized:
            self._sampler = PrioritizedSampler(settings.buffer_size, settings.priority_alpha, settings.priority_beta)
            if storage.on_device:  # A captured update reads it from a tensor.
                self._sampler.beta = torch.tensor(settings.priority_beta, device=device)
        super().__init__(_buffer(storage, self._sampler, settings.batch_size))

    def store(self, values: Row) -> None:
        rows: Leaves = {key: values[key] for key in self._keys}
        if self._spans is not None:
            spanned = self._spans.push({key: torch.from_numpy(column) for key, column in rows.items()}, 2)
            rows = {key: spanned[key] for key in (*self._keys, STEPS)}
        self.buffer.extend_leaves(rows)

    def store_step(self, row: Row, following: Row) -> None:
        """One step of every env, as the rollout loop has it."""
        leaves = {key: following[name] if later else row[name] for key, later, name in self._places}
        if self._spans is None:
            self.buffer.add_leaves(leaves)
        else:
            self.store({key: value[:, None] for key, value in leaves.items()})

    def anneal(self, progress: float) -> None:
        if self._sampler is not None:
            beta = self._first_beta + (1 - self._first_beta) * min(progress, 1)
            held = self._sampler.beta
            self._sampler.beta = held.fill_(beta) if isinstance(held, Tensor) else beta

    def save(self, folder: Path) -> None:
        self.buffer.dumps(folder)

    def load(self, folder: Path) -> None:
        self.buffer.loads(folder)


def _buffer(storage: LazyTensorStorage, sampler: PrioritizedSampler | None, batch_size: int) -> ReplayBuffer:
    return ReplayBuffer(storage=storage, sampler=sampler, batch_size=batch_size, compilable=storage.on_device)


def _storage(task: Task, rows: int, device: torch.device) -> LazyTensorStorage:
    """Images whose planes come first may be stacks of frames, which are held once each, on the host."""
    seen = task.observation_specs
    images = {key: image for key, spec in seen.items() if (image := Image.of(spec)) is not None}
    stacks = [key for key, image in images.items() if len(image.shape) > 2 and not image.channels_last]
    sizes = {key: spec.shape.numel() * spec.dtype.itemsize for key, spec in {**seen, **task.action_specs}.items()}
    row = sum(
        size // seen[key].shape[0] if key in stacks else size * (1 + (key in seen)) for key, size in sizes.items()
    )
    # The storage would refuse too, but only at the first write, when the run has a folder.
    check_memory(
        row * rows, rows, torch.device("cpu") if stacks else device, "shrink the observations. Its size is buffer_size"
    )
    if stacks:
        return FrameStackStorage(rows, keys=stacks, device=device, ndim=2)
    return LazyTensorStorage(rows, device=device, ndim=2)
