"""What every sampler is, and the two that ignore what the rows hold."""

from typing import Any

import numpy as np
import torch

from canter.data.keys import Leaves
from canter.data.replay.rows import Rows
from canter.data.replay.storage import CPU, Slots, Storage
from canter.errors import InputError
from canter.kernels import draws


class Sampler:
    """Picks slots of one storage. It has a random stream of its own, which is saved with the buffer."""

    _traceable = False  # Whether it can work in torch operations alone.
    ran_out = False  # Whether the last draw ended a pass over the rows.
    storage: Storage

    def _attach(self, storage: Storage, counter: int, compilable: bool) -> None:
        """Start afresh. Attributes are replaced and never changed in place, so a shallow copy can try first."""
        self.storage, self.compilable = storage, compilable
        self.on_device = self._traceable and storage.on_device
        with torch.inference_mode(False):
            self._counter = torch.full((1,), counter, device=storage.clock.device if self.on_device else CPU)
        self._host_counter: Any = None if self.on_device else self._counter.numpy()
        self._clear()

    @property
    def _stream_position(self) -> int:
        return int(self._counter)

    def _clear(self) -> None:
        """Forget every row."""

    def _stage(self, rows: Rows) -> Any:
        """Check rows that are about to be written, and return what `_written` needs of them."""

    def _written(self, slots: Slots, staged: Any) -> None:
        """Called before the storage counts the new rows."""

    def _edited(self) -> None:
        """Rows were changed where they lie."""

    def _draw(self, count: int) -> tuple[Slots, Leaves]:
        """Slots, and what the sample should carry beside its rows."""
        raise NotImplementedError

    def _annotate(self, leaves: Leaves, info: Leaves) -> None:
        """Finish `info`, now that the rows have been read."""

    def _settings(self) -> dict[str, Any]:
        """The arguments that make a sampler like this one."""
        return {}

    def _state(self) -> Any:
        """All but the random stream."""

    def _restore(self, state: Any) -> None:
        """Called after `_attach`. The state is None if the rows were saved with another kind of sampler."""

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(f'{name}={value!r}' for name, value in self._settings().items())})"


class RandomSampler(Sampler):
    """Every row is as likely as any other, and may come twice in a sample."""

    _traceable = True

    def _draw(self, count: int) -> tuple[Slots, Leaves]:
        if self.on_device or self.storage.is_traced:
            return draws.tensor_bits(self._counter, count) % self.storage._tensor_length(), {}
        slots = np.empty(count, np.int64)
        draws.uniform(self._host_counter, len(self.storage), slots)
        return slots, {}


class SamplerWithoutReplacement(Sampler):
    """Passes over the rows, each row once a pass. Iterating over the buffer ends with the pass.

    The last batch of a pass may be short, or is left out with `drop_last`. A new pass starts if the buffer grows.
    """

    def __init__(self, drop_last: bool = False, shuffle: bool = True) -> None:
        self.drop_last, self.shuffle = drop_last, shuffle

    def _clear(self) -> None:
        self._key = self._length = self._position = 0

    def _draw(self, count: int) -> tuple[Slots, Leaves]:
        length, needed = len(self.storage), count if self.drop_last else 1
        if length < needed:
            raise InputError(f"With drop_last, a batch of {count} cannot be drawn from {length} rows.")
        if length != self._length or length - self._position < needed:
            self._host_counter += 1
            self._key, self._length, self._position = self._host_counter.item(), length, 0
        start = self._position
        self._position = min(start + count, length)
        self.ran_out = length - self._position < needed
        slots = np.arange(start, self._position, dtype=np.int64)
        if self.shuffle:
            draws.permuted(self._key, length, start, slots)
        return slots, {}

    def _settings(self) -> dict[str, Any]:
        return {"drop_last": self.drop_last, "shuffle": self.shuffle}

    def _state(self) -> Any:
        return self._key, self._length, self._position

    def _restore(self, state: Any) -> None:
        if state is not None:
            self._key, self._length, self._position = state
