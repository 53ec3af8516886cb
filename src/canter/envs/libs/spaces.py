"""Gymnasium's spaces as specs, and their values as rows."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from types import EllipsisType
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from numpy.typing import ArrayLike

from canter.data.columns import Row, objects, root_of
from canter.data.composite import Composite
from canter.data.keys import Key, key_of
from canter.data.non_tensor import NonTensor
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
        self._counts = [_counts(part.spec) for part in parts]
        # Most spaces are one Box or one Discrete, and are moved without a walk.
        first = self.parts[0]
        bare = not first.path and first.start is None and type(first.spec) not in (OneHot, NonTensor)
        self._bare_array = (first.key, tuple(first.spec.shape)) if bare and self._counts[0] is None else None
        self._bare_index = first.key if bare and first.dtype is None else None

    @classmethod
    def of_space(cls, space: spaces.Space, name: str, categorical: bool, taken: Sequence[str] = ()) -> "Codec":
        """A Dict's entries sit at the root, unless a name there is taken. All else sits under `name`."""
        root = root_of(name, space.keys(), taken) if isinstance(space, spaces.Dict) else (name,)
        if not (parts := list(_parts(space, root, (), categorical))):
            raise InputError(f"The {name} space, {space}, is empty.")
        if name == "action" and (texts := [part.key for part in parts if type(part.spec) is NonTensor]):
            raise InputError(f"The action {texts[0]!r} is text, which is not supported.")
        return cls(parts)

    @property
    def spec(self) -> Composite:
        return Composite({part.key: part.spec for part in self.parts})

    def leaves(self, value: object) -> list[ArrayLike]:
        """Each part of a `value`, as it stands."""
        return [_leaf(value, part) for part in self.parts]

    def joined(self, leaves: Sequence[object]) -> object:
        """The way back."""
        return _assemble([(part.path, leaf) for part, leaf in zip(self.parts, leaves, strict=True)])

    def check_whole(self, value: object) -> object:
        """`value` itself, if it would lose nothing in the dtypes of its space."""
        for part in self.parts:
            if type(part.spec) is not NonTensor and not part.spec.dtype.is_floating_point:
                _as_array(_leaf(value, part), part, tuple(part.spec.shape), np.dtype(part.dtype or "int64"))
        return value

    def write(self, value: object, out: Row, index: Index, terminal: bool | np.ndarray = False) -> None:
        """Refuses an observation that would not arrive as it is. Only a `terminal` one may leave its discrete space."""
        if self._bare_array and type(value) is np.ndarray and value.shape == self._bare_array[1]:
            column = out[self._bare_array[0]]
            if value.dtype is column.dtype and (index is not ... or value.ndim == column.ndim):
                column[index] = value
                return
        elif self._bare_index is not None and isinstance(value, int | np.integer) and 0 <= value < self._counts[0]:
            out[self._bare_index][index] = value
            return
        for part, counts in zip(self.parts, self._counts, strict=True):
            leaf, column = _leaf(value, part), out[part.key]
            if type(part.spec) is NonTensor:
                column[index] = objects(list(leaf)) if index is ... and column.ndim else leaf
                continue
            shape = column.shape if index is ... else column.shape[1:]
            array = _as_array(leaf, part, shape[: len(shape) - (type(part.spec) is OneHot)], column.dtype)
            if counts is not None:
                array = _chosen(array, part, counts, terminal)
            column[index] = np.equal.outer(array, np.arange(part.spec.n)) if type(part.spec) is OneHot else array

    def read(self, row: Row, index: Index) -> Any:
        if self._bare_index is not None and type(index) is int:
            choice = row[self._bare_index][index]  # An int64 is what a space samples, and checks soonest.
            return choice if type(choice) is np.int64 else np.int64(choice.item())
        if len(self.parts) == 1 and not self.parts[0].path:
            return _native(self.parts[0], row, index)
        return _assemble([(part.path, _native(part, row, index)) for part in self.parts])


def _counts(spec: TensorSpec) -> Any:
    """How many values each element of a discrete spec can take."""
    if isinstance(spec, Categorical | OneHot):
        return spec.n
    return spec.nvec.numpy(force=True) if isinstance(spec, MultiCategorical) else 2 if type(spec) is Binary else None


def _named(part: Part) -> str:
    return "The observation" + "".join(f"[{step!r}]" for step in part.path)


def _leaf(value: Any, part: Part) -> Any:
    for depth, step in enumerate(part.path):
        try:
            value = value[step]
        except (KeyError, IndexError, TypeError):
            holder = "The observation" + "".join(f"[{step!r}]" for step in part.path[:depth])
            if isinstance(value, Mapping) and isinstance(step, str):
                raise InputError(f"{holder} lacks the entry {step!r} of its space. It has {list(value)}.") from None
            if isinstance(value, tuple | list) and isinstance(step, int):
                raise InputError(f"{holder} has {len(value)} items, fewer than its space.") from None
            form = f"a dict with the entry {step!r}" if isinstance(step, str) else f"a tuple with an item {step}"
            raise InputError(f"{holder} must be {form}, as its space is, not a {type(value).__name__}.") from None
    return value


def _as_array(leaf: object, part: Part, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    try:
        array = np.asarray(leaf.numpy(force=True) if isinstance(leaf, torch.Tensor) else leaf)
        array = array.astype(float) if array.dtype.hasobject and None not in array else array
    except (TypeError, ValueError):
        array = np.asarray(None)
    if array.dtype.kind not in "biuf":
        raise InputError(f"{_named(part)} must hold numbers, as its space does, but is {leaf!r:.80}.")
    if array.shape != shape:
        raise InputError(f"{_named(part)} has shape {list(array.shape)}, but its space has {list(shape)}.")
    if dtype.kind != "f" and not np.can_cast(array.dtype, dtype):
        # A one-hot or shifted choice is held to its space, and here only to being whole.
        dtype = np.dtype(np.int64) if type(part.spec) is OneHot or part.start is not None else dtype
        with np.errstate(invalid="ignore"):
            cast = array.astype(dtype)
        if (lost := array[cast != array]).size:
            raise InputError(
                f"{_named(part)} holds {lost[0]}, which its space's {dtype} cannot. Declare the dtype that it has."
            )
        return cast
    return array


def _chosen(array: np.ndarray, part: Part, counts: int | np.ndarray, terminal: bool | np.ndarray) -> np.ndarray:
    """Counted from 0."""
    chosen = array if part.start is None else array.astype(np.int64) - part.start
    if np.count_nonzero(outside := (chosen < 0) | (chosen >= counts)):
        problem = f"{_named(part)} holds {array[outside][0]}, which is outside its discrete space"
        if not np.all(outside.reshape(*np.shape(terminal), -1).any(-1) <= terminal):
            raise InputError(f"{problem}. Declare a space that holds every value.")
        warnings.warn(f"{problem}, as an episode terminates. Nothing is learnt from it.", stacklevel=2)
    return chosen


def _native(part: Part, row: Row, index: Index) -> int | np.ndarray:
    value = row[part.key][index]
    if type(part.spec) is OneHot:
        value = value.argmax(-1)
    if part.start is not None:
        value = value + part.start
    if part.dtype is None and not value.ndim:
        return int(value)
    # A narrow Discrete samples scalars, which unlike arrays can be keys of a dict.
    narrow = isinstance(part.spec, Categorical | OneHot) and part.dtype not in (None, "int64")
    return np.array(value, part.dtype)[() if narrow else ...]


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
        yield Part(
            key_of(key), path, spec, int(space.start) or None, None if space.dtype == np.int64 else str(space.dtype)
        )
    elif isinstance(space, spaces.MultiDiscrete):
        start = space.start.astype(np.int64) if space.start.any() else None
        yield Part(key_of(key), path, MultiCategorical(space.nvec.astype(np.int64)), start, str(space.dtype))
    elif isinstance(space, spaces.MultiBinary):
        yield Part(key_of(key), path, Binary(shape=space.shape), None, str(space.dtype))
    elif isinstance(space, spaces.Box):
        yield Part(key_of(key), path, _box_spec(space), None, str(space.dtype))
    elif isinstance(space, spaces.Space) and np.dtype(space.dtype).kind == "U":  # Text, or MiniGrid's missions.
        yield Part(key_of(key), path, NonTensor((), example_data=""), None, "object")
    else:
        raise InputError(
            f"The space {space} is not supported. "
            "Use Box, Discrete, MultiDiscrete, MultiBinary or Text, alone or in a Dict or Tuple."
        )


def _box_spec(space: spaces.Box) -> TensorSpec:
    # torch can do little with unsigned integers wider than a byte.
    dtype = np.int64 if space.dtype.kind == "u" and space.dtype.itemsize > 1 else space.dtype
    top = np.minimum(space.high, np.uint64(2**63 - 1)) if space.dtype == np.uint64 else space.high
    low, high = (torch.from_numpy(np.array(bound, dtype)) for bound in (space.low, top))
    if low.isinf().all() and high.isinf().all():
        return Unbounded(space.shape, dtype=low.dtype)
    return Bounded(low, high, space.shape, dtype=low.dtype)
