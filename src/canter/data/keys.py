"""Nested keys, and moving between TensorDicts and flat dictionaries of their leaves."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeVar

import torch
from tensordict import TensorDict, TensorDictBase, is_tensor_collection, unravel_key
from tensordict.utils import NestedKey, is_non_tensor

from canter.errors import suggest

# In normal form: a string at the root, a flat tuple of two or more strings below it.
Key = str | tuple[str, ...]
Leaves = dict[Key, Any]
# The batch dimensions that a nested entry has beyond the root's, such as {("agents",): (3,)}.
Groups = Mapping[tuple[str, ...], tuple[int, ...]]
T = TypeVar("T")


def as_key(key: NestedKey) -> Key:
    return key if isinstance(key, str) else unravel_key(key)


def as_keys(keys: str | Iterable[NestedKey] | None) -> list[Key]:
    """A list of keys from None, one string, or a sequence of keys."""
    if keys is None:
        return []
    return [keys] if isinstance(keys, str) else [as_key(key) for key in keys]


def path_of(key: Key) -> tuple[str, ...]:
    return (key,) if isinstance(key, str) else key


def key_of(path: Sequence[str]) -> Key:
    return path[0] if len(path) == 1 else tuple(path)


def under(prefix: str, key: Key) -> tuple[str, ...]:
    return (prefix, key) if isinstance(key, str) else (prefix, *key)


def beside(key: Key, name: str) -> Key:
    """The key called `name` in the same group as `key`."""
    return name if isinstance(key, str) else (*key[:-1], name)


def inside(leaves: Mapping[Key, T], prefix: Key) -> dict[Key, T]:
    """The leaves below `prefix`, with the prefix taken off."""
    head = path_of(prefix)
    depth = len(head)
    return {
        key_of(key[depth:]): value
        for key, value in leaves.items()
        if isinstance(key, tuple) and len(key) > depth and key[:depth] == head
    }


def missing_key(key: Key, present: Iterable[Key], reader: str) -> KeyError:
    return KeyError(f"{reader} needs the key {key!r}, which is missing. {suggest(key, present)}".rstrip())


def leaves_of(data: TensorDictBase, prefix: tuple[str, ...] = ()) -> Leaves:
    """Every tensor and non-tensor entry, by key."""
    leaves: Leaves = {}
    for name, value in data.items():
        if isinstance(value, torch.Tensor) or not is_tensor_collection(value) or is_non_tensor(value):
            leaves[(*prefix, name) if prefix else name] = value
        else:
            leaves.update(leaves_of(value, (*prefix, name)))
    return leaves


def nest(
    leaves: Mapping[Key, object],
    batch_size: Sequence[int],
    device: torch.device | None = None,
    groups: Groups | None = None,
) -> TensorDict:
    """The inverse of `leaves_of`."""
    root: dict[str, object] = {}
    branches: dict[str, Leaves] = {}
    for key, value in leaves.items():
        if isinstance(key, str):
            root[key] = value
        else:
            branches.setdefault(key[0], {})[key[1] if len(key) == 2 else key[1:]] = value
    for name, branch in branches.items():
        below = {path[1:]: dims for path, dims in groups.items() if path[0] == name} if groups else {}
        extra = below.pop((), ())
        below = {path: dims[len(extra) :] for path, dims in below.items()}
        root[name] = nest(branch, (*batch_size, *extra), device, below)
    return TensorDict(root, batch_size, device, non_blocking=False)


def groups_of(data: TensorDictBase) -> Groups:
    """What `nest` needs to give nested entries their batch sizes back."""
    groups: dict[tuple[str, ...], tuple[int, ...]] = {}
    for name, value in data.items():
        if isinstance(value, TensorDictBase) and not is_non_tensor(value):
            extra = tuple(value.batch_size[data.ndim :])
            groups.update({(name, *path): extra + dims for path, dims in groups_of(value).items()})
            if extra:
                groups[name,] = extra
    return groups
