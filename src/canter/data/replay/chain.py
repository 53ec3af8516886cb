"""What a buffer does to data on its way out, and to undo that on its way in."""

from collections.abc import Callable, Sequence
from typing import Any

from tensordict import TensorDictBase

Function = Callable[..., object]


def inverted(transform: Any, data: object) -> object:
    """`data` as it is to be stored. Only a transform of TensorDicts has an inverse."""
    return transform.inv(data) if getattr(transform, "_inverts", False) and isinstance(data, TensorDictBase) else data


class Chain:
    """Transforms and functions, one after the other."""

    def __init__(self, parts: Sequence[Function]) -> None:
        self.parts = list(parts)

    @property
    def _inverts(self) -> bool:
        return any(getattr(part, "_inverts", False) for part in self.parts)

    def __call__(self, data: object) -> object:
        for part in self.parts:
            data = part(data)
        return data

    def inv(self, data: object) -> object:
        for part in reversed(self.parts):
            data = inverted(part, data)
        return data


class Reversed:
    """A transform that acts on writing, and whose inverse acts on reading."""

    _inverts = True

    def __init__(self, transform: Function) -> None:
        self._transform = transform

    def __call__(self, data: object) -> object:
        return inverted(self._transform, data)

    def inv(self, data: TensorDictBase) -> object:
        return self._transform(data.copy())
