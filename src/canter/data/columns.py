"""Rows and columns: the flat NumPy form that data has inside the hot loops.

A row maps each leaf's key to an array that starts with the batch's shape. Its arrays are values:
once a row is handed on, nobody writes to them. Python objects sit in arrays of dtype object.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from tensordict import NonTensorData, NonTensorStack, TensorDict, TensorDictBase

from canter.data.keys import Groups, Key, leaves_of, nest

Row = dict[Key, np.ndarray]


def to_array(value: Any) -> np.ndarray:
    """A TensorDict's leaf as a new array. NumPy has no bfloat16, which becomes float32."""
    if isinstance(value, torch.Tensor):
        if value.is_cpu and value.dtype is not torch.bfloat16 and not value.requires_grad:
            return value.numpy().copy()
        return (value.float() if value.dtype is torch.bfloat16 else value).numpy(force=True).copy()
    size = value.batch_size
    if type(value) is NonTensorData or not isinstance(value, NonTensorStack):
        items = [value.data] * size.numel()
    else:
        items = value.tolist()
        for _ in size[1:]:
            items = [item for inner in items for item in inner]
    # Unlike `np.array`, this never looks inside an item that is a list or an array itself.
    return np.fromiter(items, object, len(items)).reshape(size)


def to_leaf(array: np.ndarray) -> Any:
    """An array as a TensorDict's leaf, sharing its memory."""
    array = np.asarray(array)  # Arithmetic on a 0-d array gives a NumPy scalar.
    if not array.dtype.hasobject:
        return torch.from_numpy(array)
    if array.ndim == 0:
        return NonTensorData(array.item())
    if array.size == 0:
        return NonTensorData(None, batch_size=array.shape)
    if array.ndim == 1:
        return NonTensorStack(*[item if type(item) is str else NonTensorData(item) for item in array])
    return NonTensorStack(*map(to_leaf, array))


def to_row(data: TensorDictBase) -> Row:
    return {key: to_array(value) for key, value in leaves_of(data).items()}


def to_tensordict(
    row: Mapping[Key, np.ndarray],
    batch_size: Sequence[int],
    device: torch.device | None = None,
    groups: Groups | None = None,
) -> TensorDict:
    return nest({key: to_leaf(array) for key, array in row.items()}, batch_size, device, groups)


def blank(shape: Sequence[int], dtype: np.dtype) -> np.ndarray:
    """Zeros, or None for objects."""
    return np.empty(shape, dtype) if dtype.hasobject else np.zeros(shape, dtype)


def where(mask: np.ndarray, chosen: np.ndarray, others: np.ndarray) -> np.ndarray:
    """`np.where` with a mask over the leading (batch) dimensions."""
    return np.where(mask.reshape(mask.shape + (1,) * (others.ndim - mask.ndim)), chosen, others)


class Columns:
    """One [*batch, time, ...] array per leaf, written a step at a time.

    A column is made when its key first appears, and is blank for steps that lack the key.
    """

    def __init__(self, batch_dims: int, steps: int) -> None:
        self._time_dim, self._steps = batch_dims, steps
        self._arrays: Row = {}
        self._by_time: dict[Key, tuple[np.ndarray, tuple[int, ...]]] = {}

    def write(self, step: int, row: Row) -> None:
        by_time = self._by_time
        for key, value in row.items():
            column, shape = by_time.get(key) or self._add(key, value)
            if value.shape != shape:
                raise ValueError(f"{key!r} changed shape from {list(shape)} to {list(value.shape)}.")
            column[step, ...] = value

    def _add(self, key: Key, value: np.ndarray) -> tuple[np.ndarray, tuple[int, ...]]:
        dim, shape = self._time_dim, value.shape
        array = self._arrays[key] = blank((*shape[:dim], self._steps, *shape[dim:]), value.dtype)
        entry = self._by_time[key] = array.transpose(dim, *range(dim), *range(dim + 1, array.ndim)), shape
        return entry

    def first(self, steps: int) -> Row:
        """The columns, cut to the steps that were written."""
        if steps == self._steps:
            return self._arrays
        index = (slice(None),) * self._time_dim + (slice(steps),)
        return {key: array[index].copy() for key, array in self._arrays.items()}
