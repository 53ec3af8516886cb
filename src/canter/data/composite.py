"""A tree of specs that describes a TensorDict."""

import copy
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from tensordict.utils import NestedKey

from canter.data.keys import Key, as_key, key_of, missing_key, path_of
from canter.data.non_tensor import NonTensor
from canter.data.specs import Device, Index, Shape, TensorSpec, as_size, expanded, first_element, reshaped


class Composite:
    """Specs by key, from the mapping `specs` and the keywords `named`. They are moved to `device`, if it is given.

    `shape` is the batch size, of `ndim` dimensions, which every entry's shape starts with. `keys`, `values` and
    `items` go below the root with `include_nested`, and leave out nested Composites with `leaves_only`. `rand`, `zero`,
    `project` and `clone` do as each entry's do, with a `shape` in front or on a TensorDict `value`, which `project`
    writes into.
    """

    def __init__(
        self,
        specs: "Mapping[NestedKey, object] | Composite | None" = None,
        /,
        *,
        shape: Shape | None = None,
        device: Device = None,
        **named: object,
    ) -> None:
        self.shape: torch.Size = specs.shape if shape is None and isinstance(specs, Composite) else as_size(shape)
        self.device = None if device is None else torch.device(device)
        self._specs: dict[str, TensorSpec | Composite] = {}
        self.update(specs or {}).update(named)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def __getitem__(self, key: NestedKey | Index) -> Any:
        """An entry, or for an index that part of the batch."""
        if not (isinstance(key, str) or (isinstance(key, tuple) and key and isinstance(key[0], str | tuple))):
            torch.empty(self.shape)[key]  # Refuses one that reaches past the batch.
            parts = [slice(None)] * (self.ndim + 1 - len(key)) if isinstance(key, tuple) else [slice(None)] * self.ndim
            index = key if isinstance(key, tuple) else (key,)
            index = tuple(each for part in index for each in (parts if part is ... else [part]))
            return rebatched(self, lambda tensor: tensor[index])
        spec: TensorSpec | Composite = self
        for name in path_of(named := as_key(key)):
            if not isinstance(spec, Composite) or name not in spec._specs:
                raise missing_key(named, self.keys(True), "The spec lookup")
            spec = spec._specs[name]
        return spec

    def get(self, key: NestedKey, default: object = None) -> object:
        """The entry at `key`, or else `default`."""
        return self[key] if key in self else default  # noqa: SIM401

    def set(self, key: NestedKey, spec: object) -> "Composite":
        """Put `spec` at `key`."""
        self[key] = spec
        return self

    def __setitem__(self, key: NestedKey, spec: object) -> None:
        name, *rest = path_of(as_key(key))
        if rest:
            branch = self[name] if name in self._specs else Composite(shape=self.shape, device=self.device)
            branch[key_of(rest)] = spec
            spec = branch
        elif isinstance(spec, Mapping):
            spec = Composite(spec, shape=self.shape, device=self.device)
        if not isinstance(spec, TensorSpec | Composite):
            raise TypeError(f"{key!r} must be a spec, not {type(spec).__name__}.")
        if isinstance(spec, Composite) and spec.ndim < self.ndim:
            spec = Composite(spec, shape=self.shape, device=spec.device)
        if isinstance(spec, NonTensor) and spec.shape in ((), (1,)) and spec.shape[: self.ndim] != self.shape:
            spec = _fit(spec, self.shape)  # The default shape suits any batch.
        if spec.shape[: self.ndim] != self.shape:
            raise ValueError(
                f"The shape of {key!r}, {list(spec.shape)}, must start with the batch size, {list(self.shape)}."
            )
        self._specs[name] = spec if self.device in (None, spec.device) else spec.to(self.device)

    def __delitem__(self, key: NestedKey) -> None:
        *above, name = path_of(as_key(key))
        del (self[key_of(above)] if above else self._specs)[name]

    def __contains__(self, key: NestedKey) -> bool:
        return as_key(key) in self.keys(True)

    def __iter__(self) -> Iterator[str]:
        return iter(self._specs)

    def __len__(self) -> int:
        return len(self._specs)

    def items(self, include_nested: bool = False, leaves_only: bool = False) -> list[tuple[Key, Any]]:
        found: list[tuple[Key, TensorSpec | Composite]] = []
        for name, spec in self._specs.items():
            if not (leaves_only and isinstance(spec, Composite)):
                found.append((name, spec))
            if include_nested and isinstance(spec, Composite):
                found += [((name, *path_of(key)), leaf) for key, leaf in spec.items(True, leaves_only)]
        return found

    def keys(self, include_nested: bool = False, leaves_only: bool = False) -> list[Key]:
        return [key for key, _ in self.items(include_nested, leaves_only)]

    def values(self, include_nested: bool = False, leaves_only: bool = False) -> list[Any]:
        return [spec for _, spec in self.items(include_nested, leaves_only)]

    def update(self, specs: "Mapping[NestedKey, object] | Composite") -> "Composite":
        """Add or replace the entries in `specs`. Nested Composites are merged."""
        for key, spec in specs.items():
            if isinstance(spec, Composite) and key in self and isinstance(self[key], Composite):
                spec = self[key].clone().update(spec)
            self[key] = spec
        return self

    def _build(self, method: str, shape: Shape) -> TensorDict:
        leaves = {name: getattr(_fit(spec, self.shape), method)(shape) for name, spec in self._specs.items()}
        return TensorDict(leaves, as_size(shape) + self.shape, self.device)

    def rand(self, shape: Shape = ()) -> TensorDict:
        return self._build("rand", shape)

    def zero(self, shape: Shape = ()) -> TensorDict:
        return self._build("zero", shape)

    def is_in(self, value: TensorDictBase) -> bool:
        """Whether every entry is in `value` and is a member. Other entries are ignored."""
        return all(
            (entry := value.get(key, None)) is not None and spec.is_in(entry) for key, spec in self.items(True, True)
        )

    def project(self, value: TensorDictBase) -> TensorDictBase:
        return value.update({key: spec.project(value[key]) for key, spec in self.items(True, True)})

    def expand(self, *shape: Shape) -> "Composite":
        """A copy with the larger batch size `shape`."""
        size = expanded(self.shape, shape)
        specs = {name: spec.expand(size + spec.shape[self.ndim :]) for name, spec in self._specs.items()}
        return Composite(specs, shape=size, device=self.device)

    def clone(self) -> "Composite":
        return copy.deepcopy(self)

    def to(self, dest: torch.device | str) -> "Composite":
        """A copy on the device `dest`."""
        if isinstance(dest, torch.dtype):
            raise TypeError("A Composite has no dtype of its own: convert its entries.")
        return Composite(self.clone(), device=dest)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Composite) and (self.shape, self._specs) == (other.shape, other._specs)

    def __repr__(self) -> str:
        entries = "".join(f"{name}={spec!r}, " for name, spec in self._specs.items())
        return f"Composite({entries}shape={list(self.shape)})"


def _fit(spec: TensorSpec | Composite, batch_size: torch.Size) -> TensorSpec | Composite:
    if not isinstance(spec, NonTensor):
        return spec
    return NonTensor(batch_size, spec.device, example_data=spec.example_data, batched=spec.batched)


def fitted(specs: Composite) -> Composite:
    """The same specs, where a `NonTensor` has the shape that its entry has: the batch's."""
    entries = {
        key: fitted(spec) if isinstance(spec, Composite) else _fit(spec, specs.shape) for key, spec in specs.items()
    }
    return Composite(entries, shape=specs.shape, device=specs.device)


def rebatched(specs: Composite, change: Callable[[torch.Tensor], torch.Tensor]) -> Composite:
    """After a `change` that only picks or moves along the leading dimensions."""
    entries = {
        key: rebatched(spec, change) if isinstance(spec, Composite) else reshaped(spec, change)
        for key, spec in specs.items()
    }
    return Composite(entries, shape=change(torch.empty(specs.shape)).shape, device=specs.device)


def unbatched(spec: TensorSpec | Composite, dims: int) -> TensorSpec | Composite:
    """The spec of the first element along the leading `dims` dimensions."""
    if not isinstance(spec, Composite):
        return first_element(spec, dims)
    entries = {key: unbatched(entry, dims) for key, entry in spec.items()}
    return Composite(entries, shape=spec.shape[dims:], device=spec.device)
