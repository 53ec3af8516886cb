"""Taking what a user writes apart into flat leaves, and putting samples back together."""

from typing import Any, NamedTuple, TypeGuard

import numpy as np
import torch
from tensordict import TensorDictBase, is_tensor_collection, lazy_stack
from torch import Tensor

from canter.data.columns import indexable_leaves, objects, to_tensordict
from canter.data.keys import Key, Leaves, groups_of, key_of
from canter.errors import InputError

Array = Tensor | np.ndarray  # NumPy on the host, where it is the quicker to call, and for objects.
# A tree, with [key] in place of each leaf, and [None, tuple] in place of a list.
Skeleton = dict[object, "Skeleton"] | tuple["Skeleton", ...] | list[Any]
ONLY = "data"  # The key of a bare tensor or object.


class Form(NamedTuple):
    """What a row was before it was taken apart."""

    kind: str  # "TensorDict", "tensor", "tree" (of dicts and tuples) or "object".
    shape: tuple[int, ...] = ()  # A TensorDict row's own batch size.
    groups: tuple[tuple[tuple[str, ...], tuple[int, ...]], ...] = ()
    skeleton: Skeleton | None = None


PLAIN, TENSOR, OBJECT = Form("TensorDict"), Form("tensor"), Form("object")


class Rows(NamedTuple):
    """Leaves that start with a dimension of `size`: tensors, or arrays, which is where objects sit.

    Steps of several envs are in time order, with the `envs` rows of one step side by side.
    """

    leaves: Leaves
    form: Form
    size: int
    envs: int = 1

    def part(self, start: int, stop: int) -> "Rows":
        leaves = {key: value[start:stop] for key, value in self.leaves.items()}
        return Rows(leaves, self.form, min(stop, self.size) - start, self.envs)


def holds_objects(value: Array) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.hasobject


def as_tensor(value: Array) -> Tensor:
    if isinstance(value, Tensor):
        return value
    # torch takes neither read-only arrays nor negative strides.
    return torch.from_numpy(np.require(value, requirements=["C", "W"]))


def _is_branch_list(value: object) -> TypeGuard[list[object]]:
    """A list of numbers is one leaf."""
    parts = value if type(value) is list else ()
    return any(isinstance(part, Tensor) or type(part) in (dict, tuple) or _is_branch_list(part) for part in parts)


def _tree_leaves(tree: object, path: tuple[str, ...], leaves: Leaves) -> Skeleton:
    """Fill `leaves`, and return the skeleton."""
    if type(tree) is dict:
        return {name: _tree_leaves(item, (*path, str(name)), leaves) for name, item in tree.items()}
    if type(tree) is tuple:
        return tuple(_tree_leaves(item, (*path, str(i)), leaves) for i, item in enumerate(tree))
    if _is_branch_list(tree):
        return [None, _tree_leaves(tuple(tree), path, leaves)]
    leaves[key_of(path)] = tree
    return [key_of(path)]


def _grown(skeleton: Skeleton, leaves: Leaves) -> object:
    if isinstance(skeleton, dict):
        return {name: _grown(item, leaves) for name, item in skeleton.items()}
    if isinstance(skeleton, tuple):
        return tuple(_grown(item, leaves) for item in skeleton)
    if skeleton[0] is None:
        return [_grown(item, leaves) for item in skeleton[1]]
    leaf = leaves[skeleton[0]]
    return leaf.tolist() if isinstance(leaf, np.ndarray) else leaf


def _apart(data: Any, batch_dims: int) -> tuple[Leaves, Form]:
    if isinstance(data, Tensor):
        return {ONLY: data}, TENSOR
    if is_tensor_collection(data):
        if data.ndim < batch_dims:
            raise InputError(
                f"This write needs a TensorDict with {batch_dims} or more batch dimensions, and its batch size is "
                f"{list(data.batch_size)}. extend takes many rows, and add takes one."
            )
        data = data if isinstance(data, TensorDictBase) else data.to_tensordict(retain_none=False)
        form = Form("TensorDict", tuple(data.batch_size[batch_dims:]), tuple(groups_of(data).items()))
        return indexable_leaves(data), form
    if type(data) in (dict, tuple) or _is_branch_list(data):
        leaves: Leaves = {}
        return leaves, Form("tree", skeleton=_tree_leaves(data, (), leaves))
    return {ONLY: data}, TENSOR


def in_time_order(leaves: Leaves, form: Form, batch_dims: int) -> Rows:
    """Rows from leaves that start with [rows], or with [envs, time] if `batch_dims` is 2."""
    batch: tuple[int, ...] | None = None
    for key, value in leaves.items():
        if not isinstance(value, Tensor | np.ndarray) or value.ndim < batch_dims:
            what = f"has shape {list(value.shape)}" if hasattr(value, "shape") else f"is a {type(value).__name__}"
            raise InputError(f"{key!r} {what}, so it is not a batch of rows. Use add for one row, or pass a list.")
        if batch is None:
            batch = value.shape[:batch_dims]
        elif value.shape[:batch_dims] != batch:
            raise InputError(f"{key!r} has shape {list(value.shape)}, but the other keys start with {list(batch)}.")
    if batch is None:
        raise InputError("There is nothing to write: the data has no keys.")
    if batch_dims == 1:
        return Rows(leaves, form, batch[0])
    size = batch[0] * batch[1]
    flat = {key: value.swapaxes(0, 1).reshape(size, *value.shape[2:]) for key, value in leaves.items()}
    return Rows(flat, form, size, batch[0])


def many_rows(data: object, batch_dims: int) -> Rows:
    leaves, form = _apart(data, batch_dims)
    return in_time_order(leaves, form, batch_dims)


def one_row(item: Any, keep_objects: bool) -> Rows:
    """With `keep_objects`, only what is made of tensors is taken apart. Without, numbers become tensors."""
    stacks = not keep_objects and type(item) is list and all(isinstance(part, Tensor) for part in item)
    leaves, form = _apart(torch.stack(item) if stacks and item else item, 0)
    if form.kind == "TensorDict" or (leaves and all(isinstance(value, Tensor) for value in leaves.values())):
        leaves = {key: value[None] for key, value in leaves.items()}
    elif keep_objects:
        leaves, form = {ONLY: objects([item])}, OBJECT
    else:
        leaves = {key: _as_column(key, value) for key, value in leaves.items()}
    return in_time_order(leaves, form, 1)


def _as_column(key: Key, value: object) -> Tensor:
    try:
        return (as_tensor(value) if isinstance(value, np.ndarray) else torch.as_tensor(value))[None]
    except (TypeError, ValueError, RuntimeError):
        raise InputError(
            f"{key!r} is a {type(value).__name__}, which is not a tensor. Put it in a TensorDict, or use a ListStorage."
        ) from None


def build(leaves: Leaves, form: Form, batch: tuple[int, ...], device: torch.device | None) -> object:
    """The inverse of taking apart, for leaves that start with `batch`."""
    if form.kind == "TensorDict":
        return to_tensordict(leaves, batch + form.shape, device, dict(form.groups) if form.groups else None)
    if form.skeleton is not None:
        return _grown(form.skeleton, leaves)
    built = leaves[ONLY].tolist() if isinstance(leaves[ONLY], np.ndarray) else leaves[ONLY]
    if form.kind == "object" and len(batch) == 1 and built and all(isinstance(row, TensorDictBase) for row in built):
        return lazy_stack(built)  # They differ in keys or shapes.
    return built
