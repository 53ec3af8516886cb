"""Where a learner's batches are drawn from: a replay buffer that envs add to, or one that holds a dataset."""

from pathlib import Path
from typing import Protocol

import torch
from torch import Tensor

from canter.data import FrameStackStorage, LazyTensorStorage, MultiStep, PrioritizedSampler, ReplayBuffer
from canter.data.columns import Row
from canter.data.keys import Key, Leaves, key_of
from canter.data.replay.journal import Journal
from canter.data.room import check_memory
from canter.training.agents.memory import STATE
from canter.training.agents.task import REWARD, STEPS, Task
from canter.training.agents.vision import Image
from canter.training.settings.off_policy import OffPolicySettings


class BatchSource(Protocol):
    on_device: bool  # Whether it lies in an accelerator's memory.

    @property
    def in_graph(self) -> bool:
        """Whether a graph of the update can hold its work too."""

    def sample(self) -> Leaves: ...

    def prioritize(self, batch: Leaves, errors: Tensor) -> None:
        """Take in the sizes of a batch's TD errors."""


class Replay:
    """The buffer holds rows under the env's names, so that it is a dataset too. Batches have a learner's names."""

    def __init__(self, task: Task, storage: LazyTensorStorage, sampler: PrioritizedSampler | None, batch: int) -> None:
        self.buffer = ReplayBuffer(storage=storage, sampler=sampler, batch_size=batch, compilable=storage.on_device)
        self._sampler, self._keys = sampler, {**task.transition_keys(), STEPS: task.free_name(STEPS)}
        # On the host, the sum tree and stacked frames have kernels of their own.
        self.on_device = storage.on_device
        self.in_graph = self.on_device or (type(storage) is LazyTensorStorage and sampler is None)

    @classmethod
    def holding(cls, task: Task, batch: Leaves, batch_size: int, device: torch.device) -> "Replay":
        replay = cls(task, LazyTensorStorage(len(batch[REWARD]), device=device), None, batch_size)
        replay.extend(batch)
        return replay

    def extend(self, batch: Leaves) -> None:
        self.buffer.extend_leaves(self.as_stored(batch))

    def as_stored(self, batch: Leaves) -> Leaves:
        return {stored: batch[key] for key, stored in self._keys.items() if key in batch}

    def sample(self) -> Leaves:
        rows, batch = self.buffer.sample_apart()
        if self._sampler is not None:
            # The weights are relative to the buffer's least error, and shrink with it faster than Adam adapts.
            batch["priority_weight"] = batch["priority_weight"] / batch["priority_weight"].mean()
        return {**batch, **self._renamed(rows)}

    def _renamed(self, rows: Leaves) -> Leaves:
        return {key: rows[stored] for key, stored in self._keys.items() if stored in rows}

    def prioritize(self, batch: Leaves, errors: Tensor) -> None:
        if self._sampler is not None:  # A NaN is left for the loop to report, with the step and the term.
            self.buffer.update_priority(batch["index"], errors.flatten().nan_to_num(), batch["write_count"])


class OnlineReplay(Replay):
    """It is given the consecutive steps of some envs. Their reward is under `reward_key`.

    With a `state_size` it keeps each step's recurrent state too.
    """

    def __init__(
        self, task: Task, reward_key: Key, settings: OffPolicySettings, device: torch.device, state_size: int = 0
    ) -> None:
        storage, sampler = _storage(task, settings, device, state_size), None
        if settings.prioritized:
            sampler = PrioritizedSampler(settings.buffer_size, settings.priority_alpha, settings.priority_beta)
            if storage.on_device:  # A captured update reads it from a tensor.
                sampler.beta = torch.tensor(settings.priority_beta, device=device)
        super().__init__(task, storage, sampler, settings.batch_size)
        self._journal, self._gamma = Journal(self.buffer), settings.gamma
        self._first_beta, self._clips = settings.priority_beta, settings.clips_rewards
        self._spans = MultiStep(settings.gamma, settings.n_steps) if settings.n_steps > 1 else None
        state: dict[Key, Key] = {STATE: task.free_name(STATE)} if state_size else {}
        self._keys |= state
        rows = (task.transition_keys(reward_key) | state).items()
        self._places = [(key, True, key_of(at[1:])) if key[0] == "next" else (key, False, at) for key, at in rows]

    @property
    def is_ready(self) -> bool:
        """Whether there is enough to draw a batch from."""
        return self.buffer.storage.has_rows

    def for_statistics(self, observations: Row) -> Row:
        """What the normaliser is to learn from, for these of the envs' observations."""
        return observations

    def store(self, batch: Row) -> None:
        """A learner's batch of [envs, time]."""
        leaves: Leaves = {**batch, REWARD: batch[REWARD].clip(-1, 1)} if self._clips else batch
        if self._spans is not None:
            leaves = self._spans.push({key: torch.as_tensor(leaves[key]) for key, *_ in self._places}, 2)
        self.extend(leaves)

    def store_step(self, row: Row, following: Row) -> None:
        """One step of every env, as the rollout loop has it."""
        step = {key: following[at] if is_next else row[at] for key, is_next, at in self._places}
        if self._spans is None and not self._clips:
            self.buffer.add_leaves({self._keys[key]: value for key, value in step.items()})
        else:
            self.store({key: value[:, None] for key, value in step.items()})

    def pending(self) -> Leaves:
        """The steps that await their n-step returns, as `extend` would take them if no more were to come."""
        spanned = {} if self._spans is None else self._spans.peek()
        return {key: spanned[key] for key in self._keys if key in spanned}

    def flush(self) -> None:
        """The envs are starting new episodes, so the steps that await their returns span as far as they can."""
        if self._spans is not None and (spanned := self._spans.flush()):
            self.extend(spanned)

    def save(self, folder: Path, store: Path) -> None:
        """Only the rows that are new since the last save are written, into `store`."""
        self._journal.save(folder, store, {"gamma": self._gamma})

    def load(self, folder: Path) -> None:
        self._journal.load(folder)

    def anneal(self, progress: float) -> None:
        if self._sampler is not None:
            beta, held = self._first_beta + (1 - self._first_beta) * min(progress, 1), self._sampler.beta
            self._sampler.beta = held.fill_(beta) if isinstance(held, Tensor) else beta


def _storage(task: Task, settings: OffPolicySettings, device: torch.device, state_size: int) -> LazyTensorStorage:
    """Images whose planes come first may be stacks of frames, which are held once each, on the host."""
    seen = task.observation_specs
    images = {key: image for key in task.images if (image := Image.of(seen[key])) is not None}
    stacks = [
        key for key, image in images.items() if len(image.shape) > 2 and not (image.channels_last or image.is_board)
    ]
    sizes = {key: spec.shape.numel() * spec.dtype.itemsize for key, spec in {**seen, **task.action_specs}.items()}
    row = sum(
        size // seen[key].shape[0] if key in stacks else size * (1 + (key in seen)) for key, size in sizes.items()
    )
    row += 6 + 8 * (settings.n_steps > 1) + 4 * state_size  # The reward, two flags, and steps spanned.
    rows = settings.buffer_size
    # The storage would refuse too, but only at the first write, when the run has a folder.
    check_memory(
        row * rows, rows, torch.device("cpu") if stacks else device, "shrink the observations. Its size is buffer_size"
    )
    if stacks:
        return FrameStackStorage(rows, keys=stacks, device=device, ndim=2)
    return LazyTensorStorage(rows, device=device, ndim=2)
