"""Refusing an assignment that would be accepted and then ignored."""


class Guarded:
    # A user's subclass is left alone, since its own code may read any of these.

    _fixed: tuple[str, ...] = ()  # What only the constructor reads. One that keeps such a value adds its name after.

    def __setattr__(self, name: str, value: object) -> None:
        kind = type(self)
        if kind.__module__.startswith("canter.") and name in self._fixed and getattr(self, name, kind) is not value:
            raise AttributeError(f"Setting {name} would have no effect on this {kind.__name__}. Make a new one.")
        super().__setattr__(name, value)
