"""Gymnasium's spaces as specs, and their values as rows."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from types import EllipsisType
from typing import Any

import numpy as np
import torch
from gymnasium import spaces

from canter.data.columns import Row, root_of
from canter.data.composite import Composite
from canter.data.keys import Key, key_of
from canter.data.specs import Binary, Bounded, Categorical, MultiCategorical, OneHot, TensorSpec, Unbounded
from canter.errors import InputError

Index = int | EllipsisType
_Path = tuple[str | int, ...]  # An int indexes a tuple, and a string a dict.


@dataclass(frozen=True)
class Part:
    """One leaf of a space: its key in a row, and its path in the simulator's own value."""

    key: Key
    path: _Path
    spec: TensorSpec
    start: int | np.ndarray | None = None  # What the simulator calls choice 0.
    dtype: str | None = None  # Of the simulator's array. None for a Python int.


class Codec:
    """Moves values between a simulator's form and a row's. `index` picks a member of a batch, or is `...`."""

    def __init__(self, parts: Sequence[Part]) -> None:
        self.parts = list(parts)
        # Most spaces are one Box or one Discrete, and are moved without a walk.
        first = self.parts[0]
        bare = not first.path and first.start is None and type(first.spec) is not OneHot
        self._bare_array = (first.key, tuple(first.spec.shape)) if bare else None
        self._bare_index = first.key if bare and first.dtype is None else None

    @classmethod
    def of_space(cls, space: spaces.Space, name: str, categorical: bool, taken: Sequence[str] = ()) -> "Codec":
        """A Dict's entries sit at the root, unless a name there is taken. All else sits under `name`."""
        root = root_of(name, space.keys(), taken) if isinstance(space, spaces.Dict) else (name,)
        return cls(list(_parts(space, root, (), categorical)))

    @property
    def spec(self) -> Composite:
        return Composite({part.key: part.spec for part in self.parts})

    def write(self, value: Any, out: Row, index: Index) -> None:
        if self._bare_array and type(value) is np.ndarray and value.shape == self._bare_array[1]:
            out[self._bare_array[0]][index] = value
            return
        for part in self.parts:
            leaf = value
            for step in part.path:
                leaf = leaf[step]
            if part.start is not None:
                leaf = leaf - part.start
            if type(part.spec) is OneHot:
                leaf = np.equal.outer(leaf, np.arange(part.spec.n))
            column = out[part.key]
            expected = column.shape if index is ... else column.shape[1:]
            if np.shape(leaf) != expected:
                raise InputError(f"{part.key!r} has shape {list(np.shape(leaf))}, but its space has {list(expected)}.")
            column[index] = leaf

    def read(self, row: Row, index: Index) -> Any:
        if self._bare_index is not None and type(index) is int:
            return np.int64(row[self._bare_index].item(index))  # As a space samples, and checks soonest.
        if len(self.parts) == 1 and not self.parts[0].path:
            return _native(self.parts[0], row, index)
        return _assemble([(part.path, _native(part, row, index)) for part in self.parts])


def _native(part: Part, row: Row, index: Index) -> int | np.ndarray:
    value = row[part.key][index]
    if type(part.spec) is OneHot:
        value = value.argmax(-1)
    if part.start is not None:
        value = value + part.start
    return int(value) if part.dtype is None and not value.ndim else np.array(value, part.dtype)


def _assemble(leaves: list[tuple[_Path, object]]) -> object:
    if not leaves[0][0]:
        return leaves[0][1]
    branches: dict[str | int, list[tuple[_Path, object]]] = {}
    for (head, *rest), value in leaves:
        branches.setdefault(head, []).append((tuple(rest), value))
    built = {head: _assemble(branch) for head, branch in branches.items()}
    return tuple(built.values()) if isinstance(leaves[0][0][0], int) else built


def _parts(space: spaces.Space, key: tuple[str, ...], path: _Path, categorical: bool) -> Iterator[Part]:
    if isinstance(space, spaces.Dict | spaces.Tuple):
        for name, inner in space.items() if isinstance(space, spaces.Dict) else enumerate(space):
            if isinstance(space, spaces.Dict) and not isinstance(name, str):
                raise InputError(f"The keys of a Dict space must be strings, and {name!r} is not.")
            yield from _parts(inner, (*key, str(name)), (*path, name), categorical)
    elif isinstance(space, spaces.Discrete):
        spec = Categorical(int(space.n)) if categorical else OneHot(int(space.n), dtype=torch.int64)
        yield Part(key_of(key), path, spec, int(space.start) or None)
    elif isinstance(space, spaces.MultiDiscrete):
        start = space.start.astype(np.int64) if space.start.any() else None
        yield Part(key_of(key), path, MultiCategorical(space.nvec.astype(np.int64)), start, str(space.dtype))
    elif isinstance(space, spaces.MultiBinary):
        yield Part(key_of(key), path, Binary(shape=space.shape), None, str(space.dtype))
    elif isinstance(space, spaces.Box):
        yield Part(key_of(key), path, _box_spec(space), None, str(space.dtype))
    else:
        raise InputError(
            f"The space {space} is not supported. "
            "Use Box, Discrete, MultiDiscrete or MultiBinary, alone or in a Dict or Tuple."
        )


def _box_spec(space: spaces.Box) -> TensorSpec:
    # torch can do little with unsigned integers wider than a byte.
    dtype = np.int64 if space.dtype.kind == "u" and space.dtype.itemsize > 1 else space.dtype
    low, high = (torch.from_numpy(np.array(bound, dtype)) for bound in (space.low, space.high))
    if low.isinf().all() and high.isinf().all():
        return Unbounded(space.shape, dtype=low.dtype)
    return Bounded(low, high, space.shape, dtype=low.dtype)
