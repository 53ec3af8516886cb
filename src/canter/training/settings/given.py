"""Settings that may be passed as objects and are recorded as text: several functions, and a table of prompts."""

import functools
import os
import re
from collections.abc import Callable, Iterable
from pathlib import Path

from canter.errors import InputError
from canter.training.settings.code import Code, flag_of

# A name ends at a comma or a space, unless that is in its arguments.
_NAMES = re.compile(
    r"""(?:[^\s,(<]|<[^>]*>|\((?:'(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*"|[^'"])*?\)(?=,? [\w.]+:|,? <|$)|[(<])+"""
)


class Functions(Code):
    """Names of functions, joined by commas. `codes` has them one by one."""

    codes: tuple[Code, ...] = ()

    @classmethod
    def of(cls, value: object) -> "Functions":
        """Raises a ValueError whose message is what the value should have been."""
        if isinstance(value, cls):
            return value
        codes: list[Code] = []
        for item in value if isinstance(value, list | tuple) else [] if value is None else [value]:
            if not (isinstance(item, str) or callable(item)) or hasattr(item, "named_parameters"):
                raise ValueError("a function, module:function, or a list of those")
            codes += map(Code, _NAMES.findall(item.strip())) if isinstance(item, str) else [Code.of(item)]
        functions = cls(", ".join(codes))
        functions.codes = tuple(codes)
        return functions

    def read_from(self, run: Path) -> "Functions":
        marked = Functions(self)
        marked.codes = tuple(code.read_from(run) for code in self.codes)
        return marked

    def named(self, setting: str) -> list[tuple[str, Callable[..., object]]]:
        """Each function, with its own name."""
        functions = [code.function(setting) for code in self.codes]
        return [(_label(code, function), function) for code, function in zip(self.codes, functions, strict=True)]


def _label(code: Code, function: object) -> str:
    while isinstance(function, functools.partial) and not hasattr(function, "__name__"):
        function = function.func
    if code.startswith("<"):
        return getattr(function, "__name__", type(function).__name__).strip("<>")
    return code.partition("(")[0].rpartition(":")[2]


class Table(str):
    """A file's path, or `<kind>` for the list or dataset that is `given`."""

    given: object = None

    @classmethod
    def of(cls, value: object) -> "Table":
        """Raises a ValueError whose message is what the value should have been."""
        if isinstance(value, cls):
            return value
        if isinstance(value, str | os.PathLike):
            return cls(os.fsdecode(value))
        if not (isinstance(value, Iterable) or hasattr(value, "__getitem__")):
            raise ValueError("a file, a list or a Dataset")
        table = cls(f"<{type(value).__name__}>")
        table.given = value
        return table

    def check_named(self, setting: str) -> None:
        if self.given is None and self.startswith("<") and self.endswith(">"):
            raise InputError(
                f"The run's {setting} were a {self[1:-1]}, which it does not hold. Give them again in Python, as "
                f"{setting}=, or train from a file, as with {flag_of(setting)} FILE."
            )
