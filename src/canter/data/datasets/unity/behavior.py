"""A Unity behaviour: its specs, its agents' records as rows, and rows as its actions.

Malformed data raises a ValueError whose message is a clause, for the caller to say where it came from.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch

from canter.data.columns import Row
from canter.data.datasets.unity.sensors import Sensor
from canter.data.datasets.unity.wire import Message
from canter.data.keys import Key
from canter.data.specs import Binary, Bounded, Categorical, MultiCategorical, TensorSpec, Unbounded


@dataclass(frozen=True)
class Behavior:
    """What agents of one kind see and do. Specs are those of one agent."""

    name: str
    sensors: tuple[Sensor, ...]
    continuous: int
    branches: tuple[int, ...]

    @classmethod
    def of(cls, parameters: Message, record: Message, package_version: str = "") -> "Behavior":
        """From its BrainParameters and any of its agents' records."""
        spec, legacy = parameters.action_spec, tuple(parameters.legacy_sizes)
        continuous, branches = spec.num_continuous_actions, tuple(spec.discrete_branch_sizes)
        if not (continuous or branches):
            continuous, branches = (sum(legacy[:1]), ()) if parameters.legacy_is_continuous else (0, legacy)
        if continuous < 0 or min(branches, default=1) < 1:
            raise ValueError(f"{parameters.brain_name} has {continuous} actions and the branches {list(branches)}")
        sensors = tuple(Sensor.of(observation, package_version) for observation in record.observations)
        return cls(parameters.brain_name, sensors, continuous, branches)

    @cached_property
    def _sensor_keys(self) -> list[Key]:
        names = [sensor.name for sensor in self.sensors]
        if len(names) == 1:
            return ["observation"]
        usable = all(names) and len(set(names)) == len(names)
        return [("observation", name if usable else str(index)) for index, name in enumerate(names)]

    @property
    def _action_keys(self) -> tuple[str, str]:
        return ("continuous_action", "discrete_action") if self.continuous and self.branches else ("action", "action")

    def observation_specs(self) -> dict[Key, TensorSpec]:
        specs: dict[Key, TensorSpec] = {
            key: Bounded(0, 1, sensor.shape, dtype=torch.float32)
            if len(sensor.shape) == 3
            else Unbounded(sensor.shape, dtype=torch.float32)
            for key, sensor in zip(self._sensor_keys, self.sensors, strict=True)
        }
        return {**specs, "action_mask": Binary(sum(self.branches), dtype=torch.bool)} if self.branches else specs

    def action_specs(self) -> dict[Key, TensorSpec]:
        (continuous, discrete), branches = self._action_keys, self.branches
        specs: dict[Key, TensorSpec] = {}
        if self.continuous:
            specs[continuous] = Bounded(-1, 1, self.continuous, dtype=torch.float32)
        if branches:
            specs[discrete] = Categorical(branches[0]) if len(branches) == 1 else MultiCategorical(branches)
        return specs

    def observations(self, records: Sequence[Message]) -> Row:
        """[records, ...] arrays, which may be read-only. "action_mask" is True where a choice is allowed."""
        seen = [record.observations for record in records]
        if counts := set(map(len, seen)) - {len(self.sensors)}:
            raise ValueError(f"an agent of {self.name} has {counts.pop()} sensors, and others have {len(self.sensors)}")
        row = {
            key: sensor.decode([observations[index] for observations in seen])
            for index, (key, sensor) in enumerate(zip(self._sensor_keys, self.sensors, strict=True))
        }
        if width := sum(self.branches):
            free = bytes(width)
            masks = [mask if (mask := record.action_mask) and not record.done else free for record in records]
            if widths := set(map(len, masks)) - {width}:
                raise ValueError(f"an action mask of {self.name} has {widths.pop()} entries for {width} choices")
            row["action_mask"] = np.frombuffer(b"".join(masks), np.uint8).reshape(-1, width) == 0
        return row

    def outcomes(self, records: Sequence[Message]) -> Row:
        """The rewards and flags that the records report, each [records, 1]."""
        done = np.array([record.done for record in records], bool)
        truncated = np.zeros_like(done)
        for index in np.flatnonzero(done).tolist():
            truncated[index] = records[index].max_step_reached
        row = {
            "reward": np.array([record.reward for record in records], np.float32),
            "group_reward": np.array([record.group_reward for record in records], np.float32),
            "done": done,
            "terminated": done & ~truncated,
            "truncated": truncated,
        }
        return {key: column[:, None] for key, column in row.items()}

    def read_actions(self, actions: Sequence[Message]) -> Row:
        """AgentAction messages as a row."""
        width = self.continuous + len(self.branches)
        values = np.empty((len(actions), width))
        for index, action in enumerate(actions):
            numbers = np.frombuffer(action.continuous, "<f4").tolist() + list(action.discrete)
            numbers = numbers or np.frombuffer(action.legacy, "<f4").tolist()
            if len(numbers) != width:
                raise ValueError(f"an action has {len(numbers)} values, but {self.name} takes {width}")
            values[index] = numbers
        (continuous, discrete), choices = self._action_keys, values[:, self.continuous :]
        self._check(values[:, : self.continuous], choices)
        row: Row = {continuous: values[:, : self.continuous].astype(np.float32)} if self.continuous else {}
        if self.branches:
            row[discrete] = (choices[:, 0] if len(self.branches) == 1 else choices).astype(np.int64)
        return row

    def write_actions(self, row: Row, count: int, into: Any) -> None:
        """Add the actions of `count` agents to a list of AgentAction messages."""
        (continuous, discrete), nothing = self._action_keys, np.empty((count, 0))
        reals = row[continuous] if self.continuous else nothing
        choices = row[discrete].reshape(count, -1) if self.branches else nothing
        self._check(reals, choices)
        # Players before 1.3 read only the legacy field.
        legacy = np.concatenate([reals, choices], 1).astype("<f4").tobytes()
        width, split, add = len(legacy) // count, 4 * self.continuous, into.add
        for index, chosen in enumerate(choices.astype(np.int64).tolist()):
            action, numbers = add(), legacy[index * width : (index + 1) * width]
            action.legacy = numbers
            if split:
                action.continuous = numbers[:split]
            if chosen:
                action.discrete.extend(chosen)

    def idle_actions(self, records: Sequence[Message]) -> Row:
        """Zeros, or the first choice that is allowed."""
        continuous, discrete = self._action_keys
        row: Row = {continuous: np.zeros((len(records), self.continuous), np.float32)}
        if self.branches:
            parts = np.split(self.observations(records)["action_mask"], np.cumsum(self.branches[:-1], dtype=int), 1)
            row[discrete] = np.stack([part.argmax(1) for part in parts], 1)
        return row

    def _check(self, reals: np.ndarray, choices: np.ndarray) -> None:
        if not (np.isfinite(reals).all() and np.isfinite(choices).all()):
            raise ValueError(f"an action of {self.name} is NaN or infinite")
        if (wrong := (choices < 0) | (choices >= self.branches) | (choices % 1 != 0)).any():
            found = choices[wrong.any(1)][0].tolist()
            raise ValueError(f"{found} is not an action of {self.name}, whose branches are {list(self.branches)}")
