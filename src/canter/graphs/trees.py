"""Taking arguments and results apart into leaves, and putting them back together."""

from collections import OrderedDict
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field

from tensordict import TensorDict
from torch import Tensor
from torch.utils import _pytree as pytree

# None for a leaf. Otherwise the container's type, what else it takes to make one, and its items' structures.
Structure = tuple[type, Hashable, tuple["Structure", ...]] | None


def flatten(value: object, leaves: list[object]) -> Structure:
    """Add to `leaves`. For the usual containers this is several times as quick as torch's pytree."""
    kind = type(value)
    if kind is not Tensor:
        if isinstance(value, tuple | list):
            return kind, None, tuple([flatten(item, leaves) for item in value])
        if isinstance(value, dict) and kind in (dict, OrderedDict):
            return kind, tuple(value), tuple([flatten(item, leaves) for item in value.values()])
        if isinstance(value, TensorDict) and kind is TensorDict:
            form = tuple(value.keys()), value.batch_size, value.device, tuple(value.names)
            return kind, form, tuple([flatten(item, leaves) for item in value.values()])
        if kind in pytree.SUPPORTED_NODES:
            items, spec = pytree.tree_flatten(value)
            leaves += items
            return pytree.TreeSpec, _Spec(repr(spec), spec), (None,) * len(items)
    leaves.append(value)
    return None


@dataclass(frozen=True)
class _Spec:
    """A pytree's structure, which may hold what cannot be hashed."""

    text: str
    spec: pytree.TreeSpec = field(compare=False)


def unflatten(structure: Structure, leaves: Iterator[object]) -> object:
    if structure is None:
        return next(leaves)
    kind, form, parts = structure
    items = [next(leaves) if part is None else unflatten(part, leaves) for part in parts]
    if isinstance(form, _Spec):
        return pytree.tree_unflatten(items, form.spec)
    if not isinstance(form, tuple):
        return kind(*items) if hasattr(kind, "_fields") else kind(items)
    if kind is TensorDict:
        keys, size, device, names = form
        return TensorDict(dict(zip(keys, items, strict=True)), size, device, list(names) if any(names) else None)
    return kind(zip(form, items, strict=True))
