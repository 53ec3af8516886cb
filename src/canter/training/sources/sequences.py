"""Replay for a policy that remembers: runs of consecutive steps, with the state that the first was taken in."""

import torch
from torch import Tensor

from canter.data.keys import Key, Leaves
from canter.training.agents.memory import STARTS, STATE, Memory
from canter.training.agents.task import DONE, STEPS, Task
from canter.training.settings.off_policy import OffPolicySettings
from canter.training.sources.replay import OnlineReplay


class SequenceReplay(OnlineReplay):
    """Batches are [sequences, window]: the burn-in, the steps to learn from, and the rest that those span.

    They run across the ends of episodes, and `STARTS` says where one begins.
    """

    def __init__(
        self, task: Task, reward_key: Key, settings: OffPolicySettings, device: torch.device, memory: Memory
    ) -> None:
        super().__init__(task, reward_key, settings, device, memory.size)
        self._settings, self._device = settings, device

    @property
    def is_ready(self) -> bool:
        return len(self.buffer.storage) >= self._settings.window * self.buffer.storage.envs

    def sample(self) -> Leaves:
        """Each sequence lies around a row that the sampler drew, and has that row's weight."""
        settings, storage = self._settings, self.buffer.storage
        _, drawn = self.buffer.sample_apart(settings.sequences)
        slots, envs, window = drawn["index"].to(storage.clock.device), storage.envs, settings.window
        now = storage.clock // envs
        times = now - 1 - (storage.clock - 1 - slots) % storage.capacity // envs
        first = times - settings.burn_in - torch.randint(settings.sequence_length, times.shape, device=times.device)
        first = first.clamp((now - storage.capacity // envs).clamp_min(0), now - window)
        times = first[:, None] + torch.arange(window, device=first.device)
        slots = (times * envs + slots[:, None] % envs) % storage.capacity
        rows, _ = storage.take(slots.flatten() if self.in_graph else slots.flatten().numpy())
        batch = {key: x.to(self._device).unflatten(0, slots.shape) for key, x in self._renamed(rows).items()}
        batch[STARTS] = _starts(batch)
        if "priority_weight" in drawn:
            weights = drawn["priority_weight"] / drawn["priority_weight"].mean()
            batch["priority_weight"] = weights.view(-1, 1).expand_as(slots)
        return {**batch, "index": slots}

    def prioritize(self, batch: Leaves, errors: Tensor) -> None:
        if self._sampler is not None:
            learnt = batch["index"].narrow(1, self._settings.burn_in, self._settings.sequence_length)
            self.buffer.update_priority(learnt.flatten(), errors.flatten().nan_to_num())


def _starts(batch: Leaves) -> Tensor:
    ends = batch[DONE] & (batch[STEPS] == 1).unsqueeze(-1) if STEPS in batch else batch[DONE]
    # A resumed run and a new worker start episodes although none has ended. Random steps have no state at all.
    blank = (batch[STATE] == 0).all(-1, keepdim=True)
    return ends.roll(1, 1) | (blank & ~blank.roll(1, 1))
