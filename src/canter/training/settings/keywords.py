"""Keyword arguments as a setting: typed on a command line, written in TOML, or passed as a dict."""

import ast
import os
import re
import shlex
from collections.abc import Iterable, Mapping

_WORDS = {"true": True, "false": False, "none": None, "inf": float("inf"), "-inf": -float("inf")}


class Keywords(dict[str, object]):
    """It is never changed once made, so that settings can be compared and hashed."""

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(frozenset(self))

    @classmethod
    def of(cls, value: object) -> "Keywords":
        """Raises a ValueError whose message is what the value should have been."""
        if isinstance(value, Mapping):
            found = {name: _plain(inner) for name, inner in value.items()}
        elif isinstance(value, str | list | tuple):
            pairs = [pair for text in ([value] if isinstance(value, str) else value) for pair in _pairs(str(text))]
            if len(found := dict(pairs)) < len(pairs):
                raise ValueError("NAME=VALUE, with each name once")
        elif value is None:
            found = {}
        else:
            raise ValueError("a dict, or NAME=VALUE")
        if not all(isinstance(name, str) for name in found) or not (_fits_toml(found) or is_literal(found)):
            raise ValueError("numbers, text, and lists and dicts of those. For anything else, write a function")
        return cls(found)

    def recorded(self) -> dict[str, object] | str:
        """TOML has no None and no tuple. With those, it holds Python's own notation."""
        return dict(self) if _fits_toml(dict(self)) else repr(dict(self))


def _plain(value: object) -> object:
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    is_scalar = type(value).__module__ == "numpy" and getattr(value, "shape", None) == ()
    return value.item() if is_scalar and hasattr(value, "item") else value


def _fits_toml(value: object) -> bool:
    if type(value) is dict:
        return all(type(key) is str and _fits_toml(inner) for key, inner in value.items())
    return all(map(_fits_toml, value)) if type(value) is list else type(value) in (str, int, float, bool)


def is_literal(value: object) -> bool:
    """Whether its text gives it back."""
    try:
        return bool(ast.literal_eval(repr(value)) == value)
    except (ValueError, SyntaxError):
        return False


def keywords_in(call: ast.Expression) -> dict[str, object]:
    """Of a call whose arguments are all literals, or bare words for text."""
    if not isinstance(call.body, ast.Call) or call.body.args or not all(each.arg for each in call.body.keywords):
        raise ValueError("NAME=VALUE")
    found = {}
    for each in call.body.keywords:
        text = ast.unparse(each.value)
        is_word = isinstance(each.value, ast.Name) or text == "-inf"
        found[str(each.arg)] = _WORDS.get(text.lower(), text) if is_word else ast.literal_eval(each.value)
    return found


def _pairs(text: str) -> Iterable[tuple[str, object]]:
    try:
        if text.strip().startswith("{"):
            return dict(ast.literal_eval(text.strip())).items()
        return keywords_in(ast.parse(f"f({text})", mode="eval")).items()
    except (SyntaxError, ValueError, TypeError):
        pass
    try:
        words = shlex.split(text)
    except ValueError:
        raise ValueError("NAME=VALUE, with its quotes closed") from None
    if len(words) > 1 and all("=" in word for word in words):
        return [pair for word in words for pair in _pairs(word)]
    name, equals, value = text.partition("=")
    if not (equals and name.strip().isidentifier()) or value.lstrip().startswith(("[", "(", "{")) or "=" in value:
        raise ValueError("NAME=VALUE, as in g=3.7")
    if re.fullmatch(r"[-+\d. ]+(,[-+\d. ]+)+", value):
        raise ValueError("NAME=VALUE, with a point in a number and brackets around a list, as in g=3.7 or size=[3,7]")
    return [(name.strip(), value.strip())]  # Text such as 8x8 or a path.
