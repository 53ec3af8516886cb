"""Errors whose message is the whole story. The command line prints them without a traceback."""

import difflib
import importlib
from collections.abc import Iterable
from types import ModuleType


class CanterError(Exception):
    """Base of the errors that a user can act on from the message alone."""


class InputError(CanterError, ValueError):
    """A name, setting or file that cannot be used."""


class MissingExtraError(CanterError, ImportError):
    """An optional dependency is not installed."""


class DivergedError(CanterError, FloatingPointError):
    """Training met a NaN or an infinity."""


def suggest(name: object, choices: Iterable[object]) -> str:
    """A sentence naming the choice nearest to a misspelt name, or listing a few choices."""
    by_folded = {str(choice).casefold(): str(choice) for choice in choices}
    if nearest := difflib.get_close_matches(str(name).casefold(), by_folded, n=1):
        return f"Did you mean {by_folded[nearest[0]]!r}?"
    return f"Choose from: {', '.join(by_folded.values())}." if 0 < len(by_folded) <= 20 else ""


def one_line(error: Exception) -> str:
    """Another library's message, fit to stand inside one of these."""
    return " ".join(str(error).split())


def require(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say which extra brings it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise MissingExtraError(
            f"{error.name or module} is not installed. It comes with Canter's {extra!r} extra: "
            f"run pip install '.[{extra}]' in Canter's folder."
        ) from error
