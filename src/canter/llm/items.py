"""Reading a data loader an item at a time, and keeping one's place in it."""

import itertools
from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from typing import TypeGuard

import numpy as np
import torch
from tensordict import TensorDictBase
from torch import Tensor
from torch.utils.data import default_collate

from canter.data.columns import indexable_leaves
from canter.data.files import State
from canter.errors import InputError
from canter.llm.prompts import brief, is_chat


class DataExhausted(InputError):
    """A source of prompts that cannot start again has too few left."""


def _is_sequence(value: object) -> TypeGuard[Sequence[object] | Tensor | np.ndarray]:
    return isinstance(value, list | tuple) or (isinstance(value, Tensor | np.ndarray) and value.ndim > 0)


def _holds_items(value: object) -> bool:
    """Whether this is several prompts. A flat list of numbers is one, and so is a list of messages."""
    if isinstance(value, TensorDictBase):
        return value.ndim > 0
    if isinstance(value, Mapping):
        columns = list(value.values())
        even = all(_is_sequence(column) and not is_chat(column) for column in columns)
        return even and len(set(map(len, columns))) == 1 and any(map(_holds_items, columns))
    if not _is_sequence(value) or is_chat(value) or len(value) == 0:
        return False
    return isinstance(value[0], str | Mapping | TensorDictBase) or _is_sequence(value[0])


def _split(batch: object, collated: bool) -> list[object]:
    """`collated` undoes torch's default collation, which turns a batch of lists into a list of batches."""
    if isinstance(batch, TensorDictBase):
        return list(batch.reshape(-1).unbind(0))
    if isinstance(batch, Mapping):
        columns = {name: _split(column, collated) for name, column in batch.items()}
        if len(lengths := {len(column) for column in columns.values()}) != 1:
            raise InputError(f"The fields of a batch, {list(columns)}, have different lengths: {sorted(lengths)}.")
        return [dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True)]
    if not _is_sequence(batch):
        raise InputError(f"Expected a batch from the loader, not {brief(batch)}. Pass batched=False for single items.")
    if collated and isinstance(batch, list | tuple) and batch and not isinstance(batch[0], str):
        return [list(values) for values in zip(*(_split(part, True) for part in batch), strict=True)]
    return list(batch)


def _plain(item: object) -> object:
    if not isinstance(item, TensorDictBase):
        return item
    return {key: leaf if isinstance(leaf, Tensor) else leaf.item() for key, leaf in indexable_leaves(item).items()}


class ItemQueue:
    """The items of a loader's batches, in order and pass after pass."""

    def __init__(self, loader: Iterable[object], batched: bool | None) -> None:
        if isinstance(loader, str | Mapping) or not (isinstance(loader, Iterable) or hasattr(loader, "__getitem__")):
            raise TypeError(f"Expected a data loader or another iterable of prompts, not a {type(loader).__name__}.")
        self._loader = loader
        self._batched = True if batched is None and getattr(loader, "batch_sampler", None) is not None else batched
        self._collated = getattr(loader, "collate_fn", None) is default_collate
        self._generator = getattr(loader, "generator", None)
        self.items: deque[object] = deque()
        self._start_pass()

    def _start_pass(self) -> None:
        # A shuffling loader draws its order from one of these.
        self._random = [torch.get_rng_state(), None if self._generator is None else self._generator.get_state()]
        self._iterator = iter(self._loader)
        self._batches, self._barren = 0, True

    def fill(self, count: int) -> None:
        """Read on until `count` items wait."""
        while len(self.items) < count:
            try:
                batch = next(self._iterator)
            except StopIteration:
                if self._iterator is self._loader or self._barren:
                    raise DataExhausted(
                        f"The source of prompts has run out, with {len(self.items)} left where {count} are needed. "
                        "A list or a DataLoader that is not empty starts again; an iterator does not."
                    ) from None
                self._start_pass()
                continue
            batched = _holds_items(batch) if self._batched is None else self._batched
            items = _split(batch, self._collated) if batched else [batch]
            self.items.extend(map(_plain, items))
            self._batches += 1
            self._barren &= not items

    def state_dict(self) -> dict[str, object]:
        return {"batches": self._batches, "random": self._random, "items": list(self.items)}

    def load_state_dict(self, state: State) -> None:
        """Read the pass again, in the order it had, up to the same place."""
        with torch.random.fork_rng(devices=[]):
            if self._iterator is not self._loader:
                torch.set_rng_state(state["random"][0])
                if self._generator is not None:
                    self._generator.set_state(state["random"][1])
                self._start_pass()
            elif self._batches > state["batches"]:
                raise InputError("The iterator of prompts is already past the saved position. Give a new one.")
            self._batches += sum(1 for _ in itertools.islice(self._iterator, state["batches"] - self._batches))
        if self._batches < state["batches"]:
            raise InputError(f"The source of prompts ends after {self._batches} of the {state['batches']} saved reads.")
        self.items, self._barren = deque(state["items"]), False
