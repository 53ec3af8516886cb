"""A tree of specs that describes a TensorDict."""

import copy
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase

from canter.data.keys import Key, as_key, key_of, missing_key, path_of
from canter.data.non_tensor import NonTensor
from canter.data.specs import Device, Shape, TensorSpec, as_size, expanded


class Composite:
    """Specs by key. `shape` is the batch size, which every entry's shape starts with."""

    def __init__(
        self,
        specs: "Mapping[Any, Any] | Composite | None" = None,
        /,
        *,
        shape: Shape | None = None,
        device: Device = None,
        **named: Any,
    ) -> None:
        self.shape: torch.Size = specs.shape if shape is None and isinstance(specs, Composite) else as_size(shape)
        self.device = None if device is None else torch.device(device)
        self._specs: dict[str, Any] = {}
        self.update(specs or {}).update(named)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def __getitem__(self, key: Any) -> Any:
        spec: Any = self
        for name in path_of(as_key(key)):
            if not isinstance(spec, Composite) or name not in spec._specs:
                raise missing_key(key, self.keys(True), "The spec lookup")
            spec = spec._specs[name]
        return spec

    def __setitem__(self, key: Any, spec: Any) -> None:
        name, *rest = path_of(as_key(key))
        if rest:
            branch = self._specs.get(name, Composite(shape=self.shape, device=self.device))
            branch[key_of(rest)] = spec
            spec = branch
        elif isinstance(spec, Mapping):
            spec = Composite(spec, shape=self.shape, device=self.device)
        if not isinstance(spec, TensorSpec | Composite):
            raise TypeError(f"{key!r} must be a spec, not {type(spec).__name__}.")
        if isinstance(spec, Composite) and spec.ndim < self.ndim:
            spec = Composite(spec, shape=self.shape, device=spec.device)
        if isinstance(spec, NonTensor) and spec.shape in ((), (1,)) and spec.shape[: self.ndim] != self.shape:
            spec = spec._for_batch(self.shape)  # The default shape suits any batch.
        if spec.shape[: self.ndim] != self.shape:
            raise ValueError(
                f"The shape of {key!r}, {list(spec.shape)}, must start with the batch size, {list(self.shape)}."
            )
        self._specs[name] = spec if self.device in (None, spec.device) else spec.to(self.device)

    def __delitem__(self, key: Any) -> None:
        *above, name = path_of(as_key(key))
        del (self[key_of(above)] if above else self)._specs[name]

    def __contains__(self, key: Any) -> bool:
        return as_key(key) in self.keys(True)

    def __iter__(self) -> Iterator[str]:
        return iter(self._specs)

    def __len__(self) -> int:
        return len(self._specs)

    def items(self, include_nested: bool = False, leaves_only: bool = False) -> list[tuple[Key, Any]]:
        found: list[tuple[Key, Any]] = []
        for name, spec in self._specs.items():
            nested = isinstance(spec, Composite)
            if not (nested and leaves_only):
                found.append((name, spec))
            if nested and include_nested:
                found += [((name, *path_of(key)), leaf) for key, leaf in spec.items(True, leaves_only)]
        return found

    def keys(self, include_nested: bool = False, leaves_only: bool = False) -> list[Key]:
        return [key for key, _ in self.items(include_nested, leaves_only)]

    def values(self, include_nested: bool = False, leaves_only: bool = False) -> list[Any]:
        return [spec for _, spec in self.items(include_nested, leaves_only)]

    def update(self, specs: "Mapping[Any, Any] | Composite") -> "Composite":
        """Add or replace entries. Nested Composites are merged."""
        for key, spec in specs.items():
            if isinstance(spec, Composite) and key in self and isinstance(self[key], Composite):
                spec = self[key].clone().update(spec)
            self[key] = spec
        return self

    def _fitted(self) -> "Composite":
        """The same specs, where a `NonTensor` has the shape that its entry has: the batch's."""
        fitted = Composite(shape=self.shape, device=self.device)
        for name, spec in self._specs.items():
            spec = spec._fitted() if isinstance(spec, Composite) else spec
            fitted._specs[name] = spec._for_batch(self.shape) if isinstance(spec, NonTensor) else spec
        return fitted

    def _first(self, dims: int) -> "Composite":
        specs = {name: spec._first(dims) for name, spec in self._specs.items()}
        return Composite(specs, shape=self.shape[dims:], device=self.device)

    def _build(self, method: str, shape: Shape) -> TensorDict:
        leaves = {name: getattr(spec, method)(shape) for name, spec in self._fitted()._specs.items()}
        return TensorDict(leaves, as_size(shape) + self.shape, self.device)

    def rand(self, shape: Shape = ()) -> TensorDict:
        return self._build("rand", shape)

    def zero(self, shape: Shape = ()) -> TensorDict:
        return self._build("zero", shape)

    def is_in(self, value: TensorDictBase) -> bool:
        """Whether every entry is there and is a member. Other entries are ignored."""
        return all(
            (entry := value.get(key, None)) is not None and spec.is_in(entry) for key, spec in self.items(True, True)
        )

    def project(self, value: TensorDictBase) -> TensorDictBase:
        result = value.copy()
        for key, spec in self.items(True, True):
            result.set(key, spec.project(value[key]))
        return result

    def expand(self, *shape: Any) -> "Composite":
        """A copy with a larger batch size."""
        size = expanded(self.shape, shape)
        specs = {name: spec.expand(size + spec.shape[self.ndim :]) for name, spec in self._specs.items()}
        return Composite(specs, shape=size, device=self.device)

    def clone(self) -> "Composite":
        return copy.deepcopy(self)

    def to(self, dest: torch.device | str) -> "Composite":
        if isinstance(dest, torch.dtype):
            raise TypeError("A Composite has no dtype of its own: convert its entries.")
        return Composite(self.clone(), device=dest)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Composite) and (self.shape, self._specs) == (other.shape, other._specs)

    def __repr__(self) -> str:
        entries = "".join(f"{name}={spec!r}, " for name, spec in self._specs.items())
        return f"Composite({entries}shape={list(self.shape)})"
