"""Reading a setting's value from a flag, a file or a keyword."""

import math
import numbers
import os
import typing
from collections.abc import Mapping, Sequence
from typing import Any

from canter.training.settings.code import Code, Source
from canter.training.settings.given import Functions, Table
from canter.training.settings.keywords import Keywords
from canter.training.settings.schedules import FORMS, Scheduled, named_schedule

Widths = tuple[int, ...] | None
_TRUTH = {
    "true": True,
    "yes": True,
    "on": True,
    "1": True,
    "false": False,
    "no": False,
    "off": False,
    "0": False,
}


def parse(value: object, kind: object, rules: Mapping[str, Any]) -> Any:
    """Raises a ValueError whose message is what the value should have been."""
    if kind == Widths:
        return None if value is None else parse(value, tuple[int, ...], rules)
    if typing.get_origin(kind) is tuple:
        return tuple(parse(item, inner, rules) for inner in typing.get_args(kind)[:1] for item in _items(value, inner))
    if kind is Keywords:
        return Keywords.of(value)
    if kind is Functions:
        return Functions.of(value)
    if kind is Table:
        return Table.of(value)
    if kind is Source:
        return Source.of(value)
    if kind is Code:
        return _code(value)
    if kind == Scheduled:
        return _schedule(value, rules["low"], rules["high"])
    if kind is bool:
        if str(value).strip().lower() not in _TRUTH:
            raise ValueError("true or false")
        return _TRUTH[str(value).strip().lower()]
    if kind is str:
        return _text(value, rules["choices"])
    return _number(value, kind, rules["low"], rules["high"])


def _text(value: object, choices: Sequence[str]) -> str:
    if isinstance(value, type) and value.__module__.startswith("torch.nn") and choices:
        value = value.__name__.replace("Leaky", "leaky_")  # An activation's class.
    # A torch.device is known by its name, without importing torch.
    if not isinstance(value, str | os.PathLike) and type(value).__name__ != "device":
        raise ValueError("text")
    text = os.fsdecode(value) if isinstance(value, os.PathLike) else str(value)
    if choices and (text := text.strip().lower()) not in choices:
        raise ValueError(f"one of {', '.join(choices)}")
    return text


def _items(value: object, kind: object, listed: bool = False) -> Sequence[object]:
    if isinstance(value, str) and kind is not Code:
        text = value.strip()
        if kind is not str:
            text = text.strip("[]() ")
        elif text[:1] + text[-1:] in ("[]", "()"):  # Other brackets are part of a name, such as force[0].
            text = text[1:-1]
        # A name that was given in a list may hold a space.
        items = text.split(",") if listed and kind is str else text.replace(",", " ").split()
        return [item.strip() for item in items if item.strip()]
    if isinstance(value, list | tuple):
        return value if kind is Code else [item for each in value for item in _items(each, kind, listed=True)]
    return [] if kind is not int and value in (None, "") else [value]


def _code(value: object) -> Code:
    """Gymnasium's wrappers go by their bare names too, and any class by its dotted path."""
    if hasattr(value, "named_parameters") and not isinstance(value, type):
        raise ValueError("what makes a module, such as its class")
    if not (value is None or isinstance(value, str) or callable(value)):
        raise ValueError("a class, a function or module:name")
    if not isinstance(value, str) or isinstance(value, Code) or not value.strip() or value.startswith("<"):
        return Code.of(value)
    name, bracket, arguments = value.strip().partition("(")
    module, _, last = name.rpartition(":" if ":" in name else ".")
    if not (last.isidentifier() and (module or last[0].isupper())):
        raise ValueError("a class, a function or module:name")
    return Code(f"{module or 'gymnasium.wrappers'}:{last}{bracket}{arguments}")


def _schedule(value: object, low: float, high: float) -> Scheduled:
    if callable(value) or isinstance(value, Code):
        return Code.of(value)
    if not (isinstance(value, str) and (value.strip()[:1].isalpha() or any(mark in value for mark in ":<"))):
        return _number(value, float, low, high)
    try:
        named = named_schedule(value.strip())
    except ValueError:
        raise ValueError(f"a number, a function, or one of {FORMS}") from None
    for end in named[1:] if named else ():
        _number(end, float, low, high)
    return Code.of(value)


def _number(value: object, kind: object, low: float, high: float) -> float:
    wanted = "a whole number" if kind is int else "a number"
    wanted += f" from {low:g} to {high:.10g}" if high < math.inf else f" of at least {low:g}" if low > -math.inf else ""
    try:
        number = float(value) if isinstance(value, str | numbers.Real) and not isinstance(value, bool) else math.nan
    except (ValueError, OverflowError):
        number = math.nan
    if not (math.isfinite(number) and low <= number <= high) or (kind is int and not number.is_integer()):
        raise ValueError(wanted)
    return int(number) if kind is int else number
