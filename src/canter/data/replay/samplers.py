"""What every sampler is, and the two that ignore what the rows hold."""

import inspect
from typing import Any

import numpy as np
import torch

from canter.data.keys import Leaves
from canter.data.replay.rows import Array, Form, Rows
from canter.data.replay.storage import CPU, Storage, tensor_length
from canter.errors import InputError
from canter.kernels import draws


class Sampler:
    """A sampler has a random stream of its own, which is saved with the buffer. Its buffer calls the methods."""

    _in_torch = False  # Whether it can work in torch operations alone.
    ran_out = False  # Whether the last draw ended a pass over the rows.
    storage: Storage

    def attach(self, storage: Storage, counter: int, compilable: bool) -> None:
        """Start afresh on `storage`, with the stream at `counter`, for a buffer that may be `compilable`."""
        # Attributes are replaced and never changed in place, so a shallow copy can try first.
        self.storage, self.compilable, self.traceable = storage, compilable, self._in_torch
        self.on_device = self.traceable and storage.on_device
        with torch.inference_mode(False):
            self.counter = torch.full((1,), counter, device=storage.clock.device if self.on_device else CPU)
        self._host_counter = np.empty(0, np.int64) if self.on_device else self.counter.numpy()
        self.clear()

    def clear(self) -> None:
        """Forget every row."""

    def stage(self, rows: Rows) -> object:
        """Check `rows` that are about to be written, and return what `written` needs of them."""

    def written(self, slots: Array, staged: Any) -> None:
        """The storage has new rows in `slots`, of which `stage` returned `staged`."""

    def edited(self) -> None:
        """Rows were changed where they lie."""

    def draw(self, count: int) -> tuple[Leaves, Form, Leaves]:
        """The leaves and form of `count` rows, and what the sample carries beside them."""
        slots, info = self._pick(count)
        leaves, form = self.storage.take(slots)
        info["index"] = slots if isinstance(slots, torch.Tensor) else torch.from_numpy(slots)
        return leaves, form, info

    def _pick(self, count: int) -> tuple[Array, Leaves]:
        raise NotImplementedError

    def snapshot(self) -> object:
        """All but the random stream."""

    def restore(self, state: Any) -> None:
        """Take on a saved `state`, after `attach`. It is None if the rows were saved with another kind of sampler."""

    def __repr__(self) -> str:
        names = [name for name in inspect.signature(type(self)).parameters if hasattr(self, name)]
        return f"{type(self).__name__}({', '.join(f'{name}={getattr(self, name)!r}' for name in names)})"


class RandomSampler(Sampler):
    """Every row is as likely as any other, and may come twice in a sample."""

    _in_torch = True

    def _pick(self, count: int) -> tuple[Array, Leaves]:
        if self.on_device or self.storage.is_traced:
            return draws.tensor_bits(self.counter, count) % tensor_length(self.storage), {}
        slots = np.empty(count, np.int64)
        draws.uniform(self._host_counter, len(self.storage), slots)
        return slots, {}


class SamplerWithoutReplacement(Sampler):
    """Passes over the rows, each row once a pass, in order without `shuffle`. Iterating over the buffer ends with it.

    The last batch of a pass may be short, or is left out with `drop_last`. A new pass starts if the buffer grows.
    """

    def __init__(self, drop_last: bool = False, shuffle: bool = True) -> None:
        self.drop_last, self.shuffle = drop_last, shuffle

    def clear(self) -> None:
        self._key = self._length = self._position = 0

    def _pick(self, count: int) -> tuple[Array, Leaves]:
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

    def snapshot(self) -> object:
        return self._key, self._length, self._position

    def restore(self, state: tuple[int, int, int] | None) -> None:
        if state is not None:
            self._key, self._length, self._position = state
