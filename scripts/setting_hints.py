"""Write training/settings/hints.py, from which an editor completes the settings of `canter.train`."""

import dataclasses
from pathlib import Path

from canter.training.algorithms.registry import algorithms
from canter.training.settings.code import Code, Source
from canter.training.settings.given import Functions, Table
from canter.training.settings.keywords import Keywords
from canter.training.settings.parsing import Widths
from canter.training.settings.schedules import Scheduled

FILE = Path(__file__).parents[1] / "src/canter/training/settings/hints.py"
HEAD = '''"""For editors, what `canter.train` takes. Written from the settings by `make api`."""

from collections.abc import Callable, Mapping, Sequence
from os import PathLike
from typing import TypedDict


class AnySettings(TypedDict, total=False):
'''
# What a caller may pass for each kind of setting. A count may be written 1e6.
TYPES = {
    bool: "bool",
    int: "float",
    float: "float",
    str: "str | PathLike[str]",
    Scheduled: "float | str | Callable[[float], float]",
    Code: "str | Callable[..., object] | None",
    Functions: "str | Callable[..., object] | Sequence[str | Callable[..., object]]",
    Table: "object",
    Source: "object",
    Keywords: "Mapping[str, object]",
    Widths: "Sequence[int] | None",
    tuple[int, ...]: "Sequence[int]",
    tuple[float, ...]: "Sequence[float]",
    tuple[str, ...]: "Sequence[str]",
    tuple[Code, ...]: "Sequence[str | Callable[..., object]]",
}


def text() -> str:
    """A setting has the help of the first algorithm that has it."""
    fields = {}
    for algorithm in algorithms():
        if str(algorithm.learner).startswith(f"canter.training.algorithms.{algorithm.name}:"):
            for field in dataclasses.fields(algorithm.settings):
                fields.setdefault(field.name, field)
    return HEAD + "".join(
        f'    {name}: {TYPES[x.type]}\n    """{x.metadata["help"]}"""\n' for name, x in fields.items()
    )


if __name__ == "__main__":
    FILE.write_text(text(), encoding="utf-8", newline="\n")
