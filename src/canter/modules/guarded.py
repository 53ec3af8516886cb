"""Refusing an assignment or an override that would be accepted and then ignored."""

from collections.abc import Iterable
from types import FunctionType


class Guarded:
    # A user's subclass is left alone, since its own code may read any of these.

    _fixed: tuple[str, ...] = ()  # What only the constructor reads. One that keeps such a value adds its name after.

    def __setattr__(self, name: str, value: object) -> None:
        kind = type(self)
        if _is_ours(kind) and name in self._fixed and getattr(self, name, kind) is not value:
            raise AttributeError(f"Setting {name} would have no effect on this {kind.__name__}. Make a new one.")
        super().__setattr__(name, value)


def _is_ours(kind: type) -> bool:
    return kind.__module__.startswith("canter.")


def overrides(kind: type, name: str) -> bool:
    """Whether the class has that method from the user's code."""
    return next((not _is_ours(base) for base in kind.__mro__ if name in vars(base)), False)


def refuse_overrides(kind: type, names: Iterable[str], instead: str) -> None:
    """For methods that TorchRL calls and Canter does not. One that the class's own code calls is no override."""
    if _is_ours(kind):
        return
    own = [(name, x) for base in kind.__mro__ if not _is_ours(base) for name, x in vars(base).items()]
    for name in names:
        callers = (x for other, x in own if other != name and isinstance(x, FunctionType))
        if overrides(kind, name) and not any(name in caller.__code__.co_names for caller in callers):
            raise TypeError(f"{kind.__name__} overrides {name}, which Canter would not call. {instead}")
