"""Settings that change with the share of training that remains, from 1 to 0."""

import math
import sys
from collections.abc import Callable
from functools import lru_cache

from canter.errors import InputError
from canter.training.settings.code import Code

Scheduled = float | Code
FORMS = "linear:FIRST[:LAST], cosine:FIRST[:LAST], exponential:FIRST:LAST or constant:VALUE"
_CURVES: dict[str, Callable[[float, float, float], float]] = {
    "constant": lambda first, last, remaining: first,
    "linear": lambda first, last, remaining: last + (first - last) * remaining,
    "cosine": lambda first, last, remaining: last + (first - last) * (1 - math.cos(math.pi * remaining)) / 2,
    "exponential": lambda first, last, remaining: last * (first / last) ** remaining,
}


@lru_cache(maxsize=64)
def named_schedule(text: str) -> tuple[str, float, float] | None:
    """Its curve, first value and last. None for text that names a function, and a ValueError for any other."""
    curve, *numbers = (part.strip() for part in text.lower().replace("lin_", "linear:", 1).split(":"))
    if text.startswith("<") or (curve not in _CURVES and text.partition(":")[2].partition("(")[0].isidentifier()):
        return None
    first, last = [*map(float, numbers), 0.0][:2]
    most, least = 1 + (curve != "constant"), 1 + (curve == "exponential")
    if curve not in _CURVES or not least <= len(numbers) <= most or (curve == "exponential" and min(first, last) <= 0):
        raise ValueError(text)
    return curve, first, last


def scheduled(name: str, value: Scheduled, remaining: float, falls: bool = False) -> float:
    """What the setting of that `name` is now. If it `falls`, a number does so linearly to 0."""
    if not isinstance(value, Code):
        return value * remaining if falls else value
    if value.given is None and (named := named_schedule(str(value))):
        return _CURVES[named[0]](*named[1:], remaining)
    result = value.function(name)(remaining)
    most, wanted = (1.0, "from 0 to 1") if name == "clip_epsilon" else (sys.float_info.max, "of at least 0")
    if not 0 <= (number := as_number(result)) <= most:
        raise InputError(f"The schedule of {name} gave {result!r:.60} for {remaining:g}, and not a number {wanted}.")
    return number


def as_number(value: object) -> float:
    """NaN for anything but a single number."""
    try:
        return float(value) if hasattr(value, "__float__") else math.nan
    except (TypeError, ValueError, RuntimeError):
        return math.nan


def check_schedule(name: str, value: Scheduled) -> None:
    if isinstance(value, Code) and (value.given is not None or not named_schedule(str(value))):
        value.check_takes_one(name, "the share of training that remains")
    for remaining in (1.0, 0.5):
        scheduled(name, value, remaining)
