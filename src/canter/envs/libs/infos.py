"""Numbers from an env's info, as columns that say for each step whether it gave one, and which."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from canter.errors import InputError

INFO = ("collector", "info")  # Under it, each name has [..., 2]: the value, and 1 where there was one.
SUCCESS = "success"
_SPELLINGS = ("is_success", "success")


def numbers_in(info: object, names: Sequence[str]) -> Iterator[tuple[str, float]]:
    """Those that the info has, of "success" under either of its usual names and of `names`."""
    if not isinstance(info, Mapping):
        return
    for name in (*_SPELLINGS, *names):
        if (value := info.get(name)) is None:
            continue
        try:
            number = value if isinstance(value, int | float) else np.asarray(value, float).item()
        except (TypeError, ValueError):
            if name in names:
                raise InputError(f"info[{name!r}] is among the info_keys, but is no number: {value!r:.60}.") from None
            continue
        if name in _SPELLINGS:
            yield SUCCESS, number
        if name in names and name != SUCCESS:
            yield name, number


def row_of(info: object, index: int, names: Sequence[str]) -> Mapping[str, object]:
    """As much of one env's info as `numbers_in` reads, from that of a vector env."""
    if not isinstance(info, Mapping):
        return info[index] if isinstance(info, list) else {}
    given = [name for name in (*_SPELLINGS, *names) if name in info and not isinstance(info[name], Mapping)]
    return {name: info[name][index] for name in given if f"_{name}" not in info or info[f"_{name}"][index]}
