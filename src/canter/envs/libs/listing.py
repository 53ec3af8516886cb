"""The names of a simulator's envs, as an attribute of its class."""

from collections.abc import Callable, Sequence


class Listing:
    """It is found when it is read, since that may import the simulator."""

    def __init__(self, find: Callable[[], Sequence[object]]) -> None:
        self._find = find

    def __get__(self, env: object, kind: type) -> Sequence[object]:
        return self._find()
