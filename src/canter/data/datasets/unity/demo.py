"""Reading the `.demo` files of Unity's Demonstration Recorder."""

import os
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from tensordict import TensorDict

from canter.data.columns import TRAJ_IDS, Row, to_tensordict
from canter.data.datasets.unity.behavior import Behavior
from canter.data.datasets.unity.wire import Message, parse
from canter.data.keys import under
from canter.data.room import check_fits
from canter.errors import InputError, suggest

ALIGNMENTS = ("auto", "before", "after")
_META_BYTES = 33


@dataclass(frozen=True)
class Demo:
    """A file's records as they are stored. `actions` is zero where `has_action` is False."""

    meta: Message
    behavior: Behavior
    observations: Row
    outcomes: Row
    actions: Row
    has_action: np.ndarray
    agent_ids: np.ndarray
    legacy_fields: bool

    def alignment(self) -> str:
        """No header says which recorder wrote the file, so go by the habits of each."""
        if "?team=" in self.behavior.name or not self.legacy_fields:
            return "before"
        if not self.has_action[-1]:
            return "after"
        starts = np.concatenate([[True], self.outcomes["done"][:-1, 0]])
        first_actions = np.column_stack([*self.actions.values(), np.zeros(len(starts))])[starts]
        return "after" if first_actions.any(1).all() else "before"

    def transitions(self, alignment: str = "auto") -> TensorDict:
        if alignment not in ALIGNMENTS:
            raise InputError(f"Unknown alignment {alignment!r}. {suggest(alignment, ALIGNMENTS)}")
        before = (self.alignment() if alignment == "auto" else alignment) == "before"
        done = self.outcomes["done"][:, 0]
        # An old recorder's done record opens the next episode. A newer one's shows the last observation.
        usable = self.has_action[1:] & ~done[:-1] if before else self.has_action[:-1]
        starts = np.flatnonzero(usable)
        episodes = np.unique(done.cumsum()[starts], return_inverse=True)[1].astype(np.int64)
        row: Row = {
            **{key: column[starts] for key, column in self.observations.items()},
            **{key: column[starts + before] for key, column in self.actions.items()},
            **{
                under("next", key): column[starts + 1] for key, column in {**self.observations, **self.outcomes}.items()
            },
            TRAJ_IDS: episodes,
        }
        return to_tensordict({key: np.ascontiguousarray(column) for key, column in row.items()}, starts.shape)


def read_unity_demo(path: str | os.PathLike[str], *, alignment: str = "auto") -> TensorDict:
    """The recording at `path` as a flat TensorDict of transitions, with the keys of one agent of a `UnityMLAgentsEnv`.

    A record's action was taken "before" its observation in files from 2020 on, and "after" it in older
    ones. `alignment` overrides the guess.
    """
    return read_demo(path).transitions(alignment)


class _Reader:
    def __init__(self, data: bytes) -> None:
        self.data, self.offset, self.following = data, 0, 0

    def message(self, name: str) -> Message:
        """The next message, which follows its length as a varint. `offset` is left at its start."""
        self.offset, length = self.following, 0
        for count, byte in enumerate(self.data[self.offset : self.offset + 5]):
            length |= (byte & 0x7F) << 7 * count
            if byte < 0x80:
                start = self.offset + count + 1
                self.following = start + length
                if self.following <= len(self.data):
                    return parse(name, self.data[start : self.following])
                break
        raise ValueError(f"a message runs past the end of the file, which has {len(self.data)} bytes")


def read_demo(path: str | os.PathLike[str]) -> Demo:
    try:
        check_fits(2 * Path(path).stat().st_size, f"Reading {path}", "Record fewer steps.")
        reader = _Reader(Path(path).read_bytes())
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    try:
        return _read(reader)
    except ValueError as error:
        raise InputError(f"{path} is not a whole Unity recording: at offset {reader.offset}, {error}.") from error


def _concatenated(rows: list[Row]) -> Row:
    return {key: np.concatenate([row[key] for row in rows]) for key in rows[0]}


def _read(reader: _Reader) -> Demo:
    meta = reader.message("DemonstrationMeta")
    if reader.following > _META_BYTES or meta.number_steps < 1:
        raise ValueError("there is no header that counts any steps")
    if meta.api_version not in (0, 1):
        raise ValueError(f"the format version is {meta.api_version}, where Canter reads 0 and 1")
    reader.following = _META_BYTES
    parameters = reader.message("BrainParameters")
    behavior = None
    records, actions, seen, taken = [], [], [], {}
    # Stray bytes may follow the last record. Each is decoded as it is read, so that a fault has an offset.
    for index in range(meta.number_steps):
        pair = reader.message("AgentInfoActionPair")
        if not pair.agent_info.observations:
            raise ValueError("a record has no observation")
        behavior = behavior or Behavior.of(parameters, pair.agent_info)
        records.append(pair.agent_info)
        actions.append(action := pair.action_info)
        seen.append(behavior.observations([pair.agent_info]))
        if action.legacy or action.continuous or action.discrete:
            taken[index] = behavior.read_actions([action])
    assert behavior is not None
    idle = {key: np.zeros_like(column) for key, column in next(iter(taken.values()), {}).items()}
    return Demo(
        meta,
        behavior,
        _concatenated(seen),
        behavior.outcomes(records),
        _concatenated([taken.get(index, idle) for index in range(len(records))]),
        np.isin(range(len(records)), list(taken)),
        np.array([record.id for record in records]),
        not any(action.continuous or action.discrete for action in actions),
    )
