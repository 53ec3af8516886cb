"""Sequences of unequal length in TensorDicts: a Python object a row, or a padded tensor with a mask."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from canter.data.columns import to_array
from canter.data.keys import Key, Leaves, missing_key

ATTENTION, ASSISTANT = ("masks", "all_attention_mask"), ("masks", "all_assistant_mask")
TEMPERATURE = ("log_probs", "temperature")


def leaves_in(data: TensorDictBase, keys: Sequence[Key]) -> Leaves:
    """The entries that are there. A lazy stack's ragged tensors come as nested lists."""
    found = {}
    for key in keys:
        try:
            found[key] = data.get(key, None)
        except RuntimeError:  # They cannot be stacked.
            found[key] = data.get(key, None, as_list=True)
    return {key: value for key, value in found.items() if value is not None}


def read_rows(values: Leaves, key: Key, size: Sequence[int], reader: str, masks: Sequence[Key] = ()) -> list[Any]:
    """An entry's rows in a flat list. A padded tensor loses what the first of `masks` that is there leaves out."""
    if key not in values:
        raise missing_key(key, values, reader)
    value = values[key]
    if isinstance(value, list):
        for _ in size[1:]:
            value = [item for part in value for item in part]
        return list(value)
    if not isinstance(value, Tensor):
        return list(to_array(value).flat)
    if value.is_nested:
        return list(value.unbind())
    if value.ndim != len(size) + 1:
        raise ValueError(f"{key!r} has shape {list(value.shape)}, where a sequence for each of {list(size)} is needed.")
    rows = value.reshape(math.prod(size), value.shape[-1])
    name = next((name for name in masks if isinstance(values.get(name), Tensor)), None)
    if name is None:
        return list(rows)
    if values[name].shape != value.shape:
        raise ValueError(f"{name!r} has shape {list(values[name].shape)}, but {key!r} has {list(value.shape)}.")
    mask = values[name].reshape(rows.shape).bool()
    return list(rows[mask].split(mask.sum(1).tolist()))


def padded(rows: Sequence[Tensor], size: Sequence[int], value: float, side: str) -> Tensor:
    table = pad_sequence(list(rows), batch_first=True, padding_value=value, padding_side=side)
    return table.reshape(*size, table.shape[-1])


def ones_like_each(rows: Sequence[Tensor]) -> list[Tensor]:
    """Masks come from lengths, never from comparing with a pad token, which is often the end token too."""
    return [torch.ones_like(row, dtype=torch.bool) for row in rows]
