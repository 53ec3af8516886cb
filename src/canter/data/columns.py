"""Rows and columns: the flat NumPy form that data has inside the hot loops.

A row maps each leaf's key to an array that starts with the batch's shape. Its arrays are values:
once a row is handed on, nobody writes to them. Python objects sit in arrays of dtype object.
For an env on tensors the arrays are tensors on its device, and the functions here take either form.
"""

from collections.abc import Iterable, Sequence
from typing import TypeVar, cast

import numpy as np
import torch
from numpy.typing import DTypeLike
from tensordict import NonTensorData, NonTensorStack, TensorDict, TensorDictBase

from canter.data.keys import Groups, Key, Leaves, leaves_of, nest

Row = dict[Key, np.ndarray]
Array = np.ndarray | torch.Tensor
ArrayT = TypeVar("ArrayT", np.ndarray, torch.Tensor)
_Column = tuple[np.ndarray, tuple[int, ...], np.dtype]  # A view with time in front, and one step's shape and dtype.

TRAJ_IDS = ("collector", "traj_ids")
SCORE = ("collector", "score")  # An episode's return so far in the game's own units, where its rewards are scaled.
_TAKEN = {"action", "reward", "done", "terminated", "truncated", "next", "observation", "collector", "_reset"}


def root_of(name: str, entries: Iterable[str], taken: Iterable[str] = ()) -> tuple[str, ...]:
    """Where the entries of a dictionary of observations or actions go: the root, or under `name` if any would clash."""
    return () if (_TAKEN - {name}).union(taken).isdisjoint(entries) else (name,)


def objects(items: Sequence[object], shape: Sequence[int] = (-1,)) -> np.ndarray:
    """An array that holds each item whole, where `np.array` would look inside those that are lists or arrays."""
    return np.fromiter(items, object, len(items)).reshape(shape)


def to_array(value: torch.Tensor | NonTensorData | NonTensorStack) -> np.ndarray:
    """A TensorDict's leaf as a new array. NumPy has no bfloat16, which becomes float32."""
    if isinstance(value, torch.Tensor):
        if value.is_cpu and value.dtype is not torch.bfloat16 and not value.requires_grad:
            return value.numpy().copy()
        return (value.float() if value.dtype is torch.bfloat16 else value).numpy(force=True).copy()
    size = value.batch_size
    if not size or not isinstance(value, NonTensorStack):
        items = [value.data] * size.numel()
    else:
        items = value.tolist()
        for _ in size[1:]:
            items = [item for inner in items for item in inner]
    return objects(items, size)


def to_leaf(array: Array, time_dim: int = -1) -> torch.Tensor | NonTensorData | NonTensorStack:
    """An array as a TensorDict's leaf, sharing its memory. Objects have their `time_dim` named, if they have one."""
    if isinstance(array, torch.Tensor):
        return array
    array = np.asarray(array)  # Arithmetic on a 0-d array gives a NumPy scalar.
    if not array.dtype.hasobject:
        return torch.from_numpy(array)
    if array.ndim == 0:
        item = array.item()
        # A stack has a shortcut for wrapping strings.
        return NonTensorStack(item).tensordicts[0] if type(item) is str else NonTensorData(item)
    if array.size == 0:
        return NonTensorData(None, batch_size=array.shape)
    if array.ndim == 1:
        parts = [item if type(item) is str else NonTensorData(item) for item in array]
    else:
        parts = [to_leaf(part, time_dim - 1) for part in array]
    return NonTensorStack(*parts, stack_dim_name="time" if time_dim == 0 else None)


def to_row(data: TensorDictBase) -> Row:
    return {key: to_array(value) for key, value in leaves_of(data).items()}


def indexable_leaves(data: TensorDictBase) -> Leaves:
    """`to_row`, but tensors stay as they are."""
    return {
        key: value if isinstance(value, torch.Tensor) else to_array(value) for key, value in leaves_of(data).items()
    }


def to_tensordict(
    row: Leaves, batch_size: Sequence[int], device: torch.device | None = None, groups: Groups | None = None
) -> TensorDict:
    """The inverse of `to_row`, and of `indexable_leaves`."""
    leaves = {key: to_leaf(value) for key, value in row.items()}
    return nest(leaves, batch_size, device, groups)


def to_trajectories(columns: Row, batch_size: Sequence[int], device: torch.device | None, groups: Groups) -> TensorDict:
    """`to_tensordict`, with the last batch dimension named "time"."""
    # Objects go in afterwards, since renaming their stack visits each of them several times.
    boxed = {key: column for key, column in columns.items() if has_objects(column)}
    places = {key: np.empty(column.shape, bool) for key, column in boxed.items()}
    data = to_tensordict({**columns, **places}, batch_size, device, groups)
    data.names = [None] * (len(batch_size) - 1) + ["time"]
    for key, column in boxed.items():
        data.set(key, to_leaf(column, len(batch_size) - 1))
    return data


def blank(shape: Sequence[int], dtype: np.dtype) -> np.ndarray:
    """Zeros, or None for objects."""
    return np.empty(shape, dtype) if dtype.hasobject else np.zeros(shape, dtype)


def where(mask: ArrayT, chosen: ArrayT, others: ArrayT) -> ArrayT:
    """`np.where` with a mask over the leading (batch) dimensions."""
    mask = mask.reshape(mask.shape + (1,) * (others.ndim - mask.ndim))
    if isinstance(others, torch.Tensor):
        return torch.where(mask, chosen, others)
    return np.where(mask.cpu() if isinstance(mask, torch.Tensor) else mask, chosen, others)


def has_objects(value: Array) -> bool:
    return not isinstance(value, torch.Tensor) and value.dtype.hasobject


def torch_dtype(dtype: DTypeLike) -> torch.dtype:
    return getattr(torch, np.dtype(dtype).name)


def filled(like: ArrayT, shape: Sequence[int], dtype: DTypeLike, value: float = 0) -> ArrayT:
    """A new array, or a tensor on the device of `like` if that is one."""
    if isinstance(like, torch.Tensor):
        return torch.full(tuple(shape), value, dtype=torch_dtype(dtype), device=like.device)
    return np.full(shape, value, dtype) if value else np.zeros(shape, dtype)


def in_form_of(like: ArrayT, value: Array) -> ArrayT:
    """`value` as an array, or as a tensor on the device of `like` if that is one. Python objects stay as they are."""
    if isinstance(like, torch.Tensor) and not has_objects(value):
        return torch.as_tensor(value, device=like.device)
    return cast(ArrayT, to_array(value) if isinstance(value, torch.Tensor) else value)


def row_like(like: Array, data: TensorDictBase) -> Leaves:
    """A row of `data`, in the form of `like`."""
    return indexable_leaves(data) if isinstance(like, torch.Tensor) else to_row(data)


def copied(value: ArrayT) -> ArrayT:
    return value.clone() if isinstance(value, torch.Tensor) else value.copy()


def joined(parts: Sequence[ArrayT], dim: int) -> ArrayT:
    return torch.cat(list(parts), dim) if isinstance(parts[0], torch.Tensor) else np.concatenate(parts, dim)


def blank_like(value: ArrayT, shape: Sequence[int] | None = None) -> ArrayT:
    shape = value.shape if shape is None else shape
    return value.new_zeros(tuple(shape)) if isinstance(value, torch.Tensor) else blank(shape, value.dtype)


class Columns:
    """One [*batch, time, ...] array per leaf, written a step at a time.

    A column is made when its key first appears, and is blank for steps that lack the key. One that began
    with whole numbers, such as a reward of 0, takes the dtype of the first fraction that comes.
    """

    def __init__(self, batch_dims: int, steps: int) -> None:
        self._time_dim, self._steps = batch_dims, steps
        self._arrays: Row = {}
        self._by_time: dict[Key, _Column] = {}

    def write(self, step: int, row: Row) -> None:
        by_time = self._by_time
        for key, value in row.items():
            column, shape, dtype = by_time.get(key) or self._add(key, value)
            if value.shape != shape:
                raise ValueError(f"{key!r} changed shape from {list(shape)} to {list(value.shape)}.")
            if value.dtype is not dtype and not np.can_cast(value.dtype, dtype, "same_kind"):
                column, _, _ = self._use(key, self._arrays[key].astype(value.dtype), shape)
            if shape:
                column[step] = value  # NumPy's quick path, which would nest a 0-d array of objects.
            else:
                column[step, ...] = value

    def _add(self, key: Key, value: np.ndarray) -> _Column:
        dim, shape = self._time_dim, value.shape
        return self._use(key, blank((*shape[:dim], self._steps, *shape[dim:]), value.dtype), shape)

    def _use(self, key: Key, array: np.ndarray, shape: tuple[int, ...]) -> _Column:
        dim, self._arrays[key] = self._time_dim, array
        entry = self._by_time[key] = array.transpose(dim, *range(dim), *range(dim + 1, array.ndim)), shape, array.dtype
        return entry

    def first(self, steps: int) -> Row:
        """The columns, cut to the steps that were written."""
        if steps == self._steps:
            return self._arrays
        index = (slice(None),) * self._time_dim + (slice(steps),)
        return {key: array[index].copy() for key, array in self._arrays.items()}
