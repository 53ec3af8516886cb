"""One running Unity scene: its agents in fixed slots, and its messages as steps."""

from collections.abc import Sequence

import numpy as np

from canter.data.columns import Row
from canter.data.datasets.unity.behavior import Behavior
from canter.data.datasets.unity.wire import Message
from canter.envs.libs.unity.channels import Statistics
from canter.envs.libs.unity.link import Link
from canter.errors import InputError

_STEP, _RESET = 0, 1
_SIGNALS = {"reward": np.float32, "group_reward": np.float32, "done": bool, "terminated": bool, "truncated": bool}


class Scene:
    """The latest message's records, by behaviour, and the reply to it."""

    def __init__(self, link: Link, statistics: Statistics, frames: bytes) -> None:
        self.link, self._statistics = link, statistics
        self.frames = frames  # Side-channel data for the next reply.
        self.behaviors: dict[str, Behavior] = {}
        self.records: dict[str, list[Message]] = {}
        self.calls = 0  # Since the last reset.
        self._parameters: dict[str, Message] = {}

    def send_reset(self) -> None:
        if not self.link.waiting:  # The wait for the last step was interrupted.
            self.receive()
        self.calls = 0
        self.send(self.link.message(), _RESET)

    def step_message(self, actions: dict[str, tuple[Row, int]]) -> Message:
        """`actions` has a row for each behaviour, and the number of agents in it."""
        message = self.link.message()
        for name, (row, count) in actions.items():
            if count:
                entry = message.unity_input.rl_input.agent_actions.add(key=name)
                try:
                    self.behaviors[name].write_actions(row, count, entry.value.value)
                except ValueError as error:
                    raise InputError(f"The step was not taken: {error}.") from None
        return message

    def send(self, message: Message, command: int = _STEP) -> None:
        order = message.unity_input.rl_input
        order.SetInParent()  # Unity needs it even when it is empty.
        order.command, order.side_channel = command, self.frames
        self.link.send(message)
        self.frames = b""

    def receive(self) -> None:
        output = self.link.receive()
        self.calls += 1
        for parameters in output.rl_initialization_output.brain_parameters:
            self._parameters[parameters.brain_name] = parameters
        entries = output.rl_output.agent_infos
        self.records = {entry.key: records for entry in entries if (records := list(entry.value.value))}
        try:
            self._statistics.read(output.rl_output.side_channel)
            for name, records in self.records.items():
                if name not in self.behaviors:
                    if name not in self._parameters:
                        raise ValueError(f"the behaviour {name} was never described")
                    self.behaviors[name] = Behavior.of(self._parameters[name], records[0], self.link.package_version)
        except ValueError as error:
            self.link.reject(error)

    def idle_message(self) -> Message:
        asking = {name: [record for record in records if not record.done] for name, records in self.records.items()}
        try:
            actions = {name: (self.behaviors[name].idle_actions(some), len(some)) for name, some in asking.items()}
        except ValueError as error:
            self.link.reject(error)
        return self.step_message(actions)


class NoSlotLeft(Exception):
    pass


class Slots:
    """A behaviour's agents. Each keeps its slot for an episode, and gets it back if nobody has taken it."""

    def __init__(self, behavior: Behavior, count: int) -> None:
        self.behavior, self._count = behavior, count
        self._slot_of: dict[int, int] = {}
        self._playing: set[int] = set()
        self._late: list[Message] = []
        self._latest: Row = {
            **{key: spec.zero([count]).numpy() for key, spec in behavior.observation_specs().items()},
            **{key: np.zeros(count, np.int64) for key in ("agent_id", "group_id")},
        }
        if behavior.branches:
            self._latest["action_mask"][:] = True
        self._present = np.zeros(count, bool)
        self._ended: tuple[list[Message], list[int]] = [], []
        self._asking: tuple[list[Message], list[int]] = [], []
        self.acting = np.empty(0, np.intp)  # The slots whose actions Unity waits for, in its order.

    def take(self, records: Sequence[Message]) -> bool:
        """Seat a message's agents. Returns whether some slot has both an end and a new decision to show."""
        asking = [record for record in records if not record.done]
        ids = [record.id for record in asking]
        ended, freed = [], []
        for record in self._ends(records) if self._late or len(asking) < len(records) else ():
            # An agent that ends without having decided has no transition to finish.
            if record.id in self._playing:
                self._playing.remove(record.id)
                ended.append(record)
                freed.append(self._slot_of[record.id])
        self._playing.update(ids)
        if not self._playing <= self._slot_of.keys():
            self._seat([agent for agent in dict.fromkeys(ids) if agent not in self._slot_of], set(freed))
        slots = [self._slot_of[agent] for agent in ids]
        self._ended, self._asking, self.acting = (ended, freed), (asking, slots), np.array(slots, np.intp)
        return bool(freed) and not set(freed).isdisjoint(slots)

    def _ends(self, records: Sequence[Message]) -> list[Message]:
        """Terminal records. One that follows its agent's request for a decision is kept until that is answered."""
        ends, self._late, asked = self._late, [], set()
        for record in records:
            if record.done:
                (self._late if record.id in asked else ends).append(record)
            else:
                asked.add(record.id)
        return ends

    def _seat(self, newcomers: list[int], just_freed: set[int]) -> None:
        holders = {slot: agent for agent, slot in self._slot_of.items()}
        free = [slot for slot in range(self._count) if holders.get(slot) not in self._playing]
        if len(free) < len(newcomers):
            raise NoSlotLeft(len(self._playing))
        free.sort(key=lambda slot: (slot in just_freed, slot in holders))
        for agent, slot in zip(newcomers, free, strict=False):
            if slot in holders:
                del self._slot_of[holders[slot]]
            self._slot_of[agent] = slot

    def show(self, ends: bool, decisions: bool) -> Row:
        """The next step's entries, [slots, ...]. Slots without a record keep their last observation."""
        (ended, freed), (asking, slots) = self._ended if ends else ([], []), self._asking if decisions else ([], [])
        records, where = ended + asking, np.array(freed + slots, np.intp)
        row: Row = {name: np.zeros((self._count, 1), dtype) for name, dtype in _SIGNALS.items()}
        row["mask"] = np.zeros(self._count, bool)
        if records:
            fresh = self.behavior.observations(records)
            fresh["agent_id"] = np.array([record.id for record in records])
            fresh["group_id"] = np.array([record.group_id for record in records])
            self._latest = {key: column.copy() for key, column in self._latest.items()}
            for key, column in {**fresh, **self.behavior.outcomes(records)}.items():
                (row if key in row else self._latest)[key][where] = column
            row["mask"][where[len(freed) :]] = True
        row["present"] = self._present | row["mask"]
        self._present = row["present"] & ~row["done"][:, 0]
        return {**self._latest, **row}
