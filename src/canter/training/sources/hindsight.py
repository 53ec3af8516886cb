"""Hindsight replay (Andrychowicz et al., 2017): steps are replayed as if what was reached had been the goal."""

import numpy as np
import torch

from canter.data.columns import Row, joined
from canter.data.keys import Key, Leaves, under
from canter.training.agents.task import DONE, REWARD, STEPS, TERMINATED, Task
from canter.training.settings.off_policy import OffPolicySettings
from canter.training.sources.goals import Judge
from canter.training.sources.replay import OnlineReplay


class HindsightReplay(OnlineReplay):
    """The buffer holds the steps as they were. Goals, rewards, ends and n-step returns are made as they are drawn.

    What a reward or an end does not owe to the goal, such as a crash, stays.
    """

    def __init__(
        self, task: Task, reward_key: Key, settings: OffPolicySettings, device: torch.device, judge: Judge
    ) -> None:
        super().__init__(task, reward_key, settings, device)
        self._settings, self._device, self._judge = settings, device, judge
        self.on_device = self.in_graph = False  # The env's methods take arrays.
        self._spans = None
        self._reached, self._wanted = under("next", judge.achieved), under("next", judge.desired)
        # For each slot, when its episode began and ended. Time counts each env's steps, and -1 is not yet.
        self._first, self._last = np.empty((2, settings.buffer_size), np.int64)
        self._now = 0
        self._began: np.ndarray | None = None  # When each env's latest episode did.

    def for_statistics(self, observations: Row) -> Row:
        """Whatever is achieved may become a goal."""
        swapped = {**observations, self._judge.desired: observations[self._judge.achieved]}
        return {key: joined([x, swapped[key]], 0) for key, x in observations.items()}

    def _slots(self, times: np.ndarray, envs: np.ndarray | int) -> np.ndarray:
        storage = self.buffer.storage
        return (times * storage.envs + envs) % storage.capacity

    def _read(self, slots: np.ndarray, *keys: Key) -> list[np.ndarray]:
        rows, _ = self.buffer.storage.take(slots.ravel(), [self._keys[key] for key in keys])
        columns = [rows[self._keys[key]].cpu().numpy() for key in keys]
        return [x[:, 0] if key in (REWARD, DONE, TERMINATED) else x for key, x in zip(keys, columns, strict=True)]

    @property
    def _oldest(self) -> int:
        return max(self._now - self.buffer.storage.capacity // self.buffer.storage.envs, 0)

    def _catch_up(self) -> None:
        """Find the episodes among the rows that are new."""
        count, noted = self.buffer.storage.envs, self._now
        self._now = self.buffer.storage.write_count // count
        if noted == self._now:
            return
        # From the last row that is known, if it is still there, since the first new one may go on from it.
        known = self._began is not None and noted > self._oldest
        times = np.arange(noted - 1 if known else self._oldest, self._now)
        slots = self._slots(times[:, None], np.arange(count))
        at, reached, wanted, paid, done, terminated = self._read(
            slots, self._judge.achieved, self._reached, self._wanted, REWARD, DONE, TERMINATED
        )
        self._judge.note(*(x[count * known :] for x in (reached, wanted, paid, terminated)))
        if self._began is None or not known:
            self._began = np.full(count, times[0])
        # A resumed run and a new worker start episodes although none has ended.
        jumps = (at[count:] != reached[:-count]).any(tuple(range(1, at.ndim)))
        starts = (done[:-count] | jumps).reshape(-1, count)
        self._first[slots] = np.maximum.accumulate(np.vstack([self._began, np.where(starts, times[1:, None], 0)]))
        self._last[slots] = -1
        for step, env in zip(*starts.nonzero(), strict=True):
            self._last[self._slots(np.arange(max(self._began[env], self._oldest), times[step] + 1), env)] = times[step]
            self._began[env] = times[step] + 1

    def sample(self) -> Leaves:
        self._catch_up()
        settings, storage, judge = self._settings, self.buffer.storage, self._judge
        batch = super().sample()
        slots = batch["index"].cpu().numpy()
        envs, times = (
            slots % storage.envs,
            self._now - 1 - (storage.write_count - 1 - slots) % storage.capacity // storage.envs,
        )
        last = np.where(self._last[slots] < 0, self._now - 1, self._last[slots])
        chance, place = torch.rand(2, len(slots), dtype=torch.float64).numpy()
        changed = chance < settings.her_goals / (settings.her_goals + 1)
        earliest = {"future": times, "final": last, "episode": np.maximum(self._first[slots], self._oldest)}
        first = earliest[settings.her_strategy]
        (goals,) = self._read(self._slots(first + (place * (last + 1 - first)).astype(np.int64), envs), self._reached)

        ahead = times[:, None] + np.arange(settings.n_steps)
        spanned = self._slots(np.minimum(ahead, last[:, None]), envs[:, None])
        rewards, ended = self._outcomes(spanned, goals, changed)
        counts = (ahead <= last[:, None]) & (np.cumsum(ended, 1) - ended == 0)  # Up to the first end.
        steps = counts.sum(1)
        made: Row = {
            REWARD: (rewards * counts)
            @ np.float32(settings.gamma) ** np.arange(settings.n_steps, dtype=np.float32)[:, None],
            TERMINATED: (ended & counts).any(1, keepdims=True),
        }
        if settings.n_steps > 1:
            following = [stored for key, stored in self._keys.items() if key[0] == "next"]
            rows, _ = storage.take(spanned[np.arange(len(slots)), steps - 1], following)
            batch |= {key: x.to(self._device) for key, x in self._renamed(rows).items()}
            made[STEPS] = steps
        batch |= {key: torch.from_numpy(x).to(self._device) for key, x in made.items()}
        batch[DONE] = batch[DONE] | batch[TERMINATED]
        chosen, new = torch.from_numpy(changed).to(self._device), torch.from_numpy(goals[changed])
        for key in (judge.desired, self._wanted):
            batch[key][chosen] = new.to(batch[key])
        return batch

    def _outcomes(self, slots: np.ndarray, goals: np.ndarray, changed: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The rewards and terminations of [samples, steps], under new `goals` for the samples that are `changed`."""
        reached, wanted, rewards, ended = self._read(slots, self._reached, self._wanted, REWARD, TERMINATED)
        judge, rows = self._judge, np.repeat(changed, slots.shape[1])
        if rows.any():
            reached, wanted, goals = reached[rows], wanted[rows], np.repeat(goals[changed], slots.shape[1], 0)
            own, new = np.split(judge.rewards(np.concatenate([reached, reached]), np.concatenate([wanted, goals])), 2)
            limit = 1 if self._clips else np.inf
            rewards[rows] = (rewards[rows] - own.clip(-limit, limit) + new).clip(-limit, limit)
            if (fell := ended[rows]).any():
                fell[fell] = ~judge.ends(reached[fell], wanted[fell], own[fell])
            ended[rows] = fell | judge.ends(reached, goals, new)
        return rewards.reshape(slots.shape), ended.reshape(slots.shape)
