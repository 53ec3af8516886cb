"""Write the API reference, docs/api/, from the docstrings. With --missing, list what they leave out instead.

An argument is documented when its name is in backticks in the docstring of its function, or of a method that this one
overrides. A class's docstring, or a base's, speaks for its constructor and for any member that it names.
"""

import argparse
import enum
import functools
import importlib
import inspect
import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

FOLDER = Path(__file__).parents[1] / "docs" / "api"
PACKAGES = [
    "canter",
    "canter.data",
    "canter.graphs",
    "canter.modules",
    "canter.envs",
    "canter.envs.transforms",
    "canter.envs.utils",
    "canter.objectives",
    "canter.objectives.value",
    "canter.collectors",
    "canter.record",
    "canter.llm",
]
# Public, but in no `__all__`. The flag says whether users construct it, or are only handed one.
UNLISTED = {
    "canter": [
        ("canter.training.api", "Run", False),
        ("canter.training.tools.compare", "Comparison", False),
        ("canter.training.tools.compare", "Scores", False),
        ("canter.training.search.tune", "Search", False),
        ("canter.training.search.study", "Trial", False),
        ("canter.training.agents.agent", "Agent", False),
    ],
    "canter.envs": [("canter.envs.base", "ArrayEnv", True)],
}
NOTICE = "<!-- Written from the docstrings by `make api`. -->"


@dataclass
class Entry:
    """A public class, function, method or property."""

    name: str
    parameters: list[inspect.Parameter] | None  # None for what is not called.
    text: str  # What the reference prints.
    context: str = ""  # The other docstrings that may speak for it.
    known: bool = False  # Whether it does without a docstring of its own.

    def missing(self) -> Iterator[str]:
        if not (self.text or self.known):
            yield self.name
        named = quoted(f"{self.text}\n{self.context}")
        yield from (f"{self.name}({each.name})" for each in self.parameters or [] if each.name not in named)

    def signature(self) -> str:
        if self.parameters is None:
            return self.name
        bare = [each.replace(annotation=each.empty, default=shown(each.default)) for each in self.parameters]
        return f"{self.name}{inspect.Signature(bare)}"


class Verbatim(str):
    __repr__ = str.__str__


def shown(default: object) -> object:
    """A default as one would type it, without addresses or module paths."""
    if isinstance(default, enum.Enum):
        return Verbatim(f"{type(default).__name__}.{default.name}")
    if default is not inspect.Parameter.empty and (inspect.isclass(default) or inspect.isroutine(default)):
        return Verbatim(default.__name__)
    return Verbatim("...") if " at 0x" in repr(default) else default


def quoted(text: str) -> set[str]:
    return {word for span in re.findall(r"`([^`]+)`", text) for word in re.findall(r"(?<![\w.])\w+", span)}


def is_ours(value: object) -> bool:
    return (getattr(value, "__module__", None) or "").split(".")[0] == "canter"


def doc_of(value: object) -> str:
    """Its own docstring. The one that `dataclass` makes up does not count."""
    text = inspect.cleandoc(value.__doc__ or "")
    return "" if inspect.isclass(value) and text.startswith(f"{value.__name__}(") else text


def parameters_of(function) -> list[inspect.Parameter]:
    return [each for each in inspect.signature(function).parameters.values() if each.name not in ("self", "cls")]


def versions(kind: type, name: str) -> list:
    """Canter's definitions of a member, from the class's own to the one that it overrides last."""
    found = [vars(base)[name] for base in kind.__mro__ if is_ours(base) and name in vars(base)]
    return [getattr(member, "__func__", member) for member in found]


@functools.cache
def exports(package: str) -> dict[str, tuple[object, bool]]:
    module = importlib.import_module(package)
    found = {name: (getattr(module, name), True) for name in sorted(module.__all__, key=str.lower)}
    for path, name, constructed in UNLISTED.get(package, []):
        found[name] = getattr(importlib.import_module(path), name), constructed
    return found


def home(value: object) -> tuple[str, str] | None:
    """The package and name under which `value` is described: the nearest to its definition of those that export it."""
    places = [(package, name) for package in PACKAGES for name, (each, _) in exports(package).items() if each is value]

    def nearness(place: tuple[str, str]) -> tuple[int, bool]:
        inside = f"{value.__module__}.".startswith(f"{place[0]}.")
        return inside * len(place[0]), place[1] == value.__name__

    return max(places, key=nearness, default=None)


def link(value: object) -> str:
    package, name = home(value)
    return f"[`{name}`]({package}.md#{name.lower()})"


def entries(name: str, value: object, constructed: bool) -> Iterator[Entry]:
    """A function, or a class and then those of its members that no public base describes."""
    if not inspect.isclass(value):
        yield Entry(name, parameters_of(value), doc_of(value))
        return
    bases = [base for base in value.__mro__ if is_ours(base)]
    described = {above for base in bases[1:] if home(base) for above in base.__mro__}
    own = [base for base in bases if base not in described]
    about = "\n".join(map(doc_of, bases + versions(value, "__init__")))
    # A base that is not public has no section, so what it says is printed here.
    text = "\n\n".join(filter(None, map(doc_of, own))) if doc_of(value) else ""
    yield Entry(name, parameters_of(value.__init__) if constructed and is_ours(value.__init__) else None, text, about)
    for key in sorted({key for base in own for key in vars(base) if not key.startswith("_")}):
        found = versions(value, key)
        if inspect.isfunction(found[0]) or isinstance(found[0], property | functools.cached_property):
            texts = list(filter(None, map(doc_of, found)))
            named = key in quoted(about)
            standard = any(key in vars(base) for base in value.__mro__ if not is_ours(base))  # As `forward` is.
            parameters = parameters_of(found[0]) if inspect.isfunction(found[0]) else None
            context = "\n".join([*texts, about if named or key == "forward" else ""])
            yield Entry(f"{name}.{key}", parameters, texts[0] if texts else "", context, named or standard)


def described_in(package: str) -> Iterator[tuple[str, object, list[Entry]]]:
    """Each export with its entries. It has none if it is described elsewhere."""
    for name, (value, constructed) in exports(package).items():
        here = is_ours(value) and callable(value) and home(value) == (package, name)
        yield name, value, list(entries(name, value, constructed)) if here else []


def missing(package: str) -> list[str]:
    """The names and arguments that no docstring explains."""
    return [gap for _, _, found in described_in(package) for entry in found for gap in entry.missing()]


def section(name: str, value: object, found: list[Entry]) -> Iterator[str]:
    yield f"## {name}"
    if not found:
        origin = getattr(value, "__module__", "").split(".")[0]
        yield f"See {link(value)}." if is_ours(value) else f"From `{origin}`." if origin else f"`{value!r}`"
        return
    first, *members = found
    yield from (f"```text\n{first.signature()}\n```", first.text)
    if bases := [link(base) for base in getattr(value, "__mro__", [])[1:] if is_ours(base) and home(base)]:
        yield f"It has the arguments and members of {' and '.join(bases)}."
    for member in members:
        text = re.sub(r"\n(?=.)", "\n  ", member.text)
        yield f"- `{member.signature().removeprefix(name)}`" + (f": {text}" if text else "")


def page(package: str) -> str:
    parts = [part for export in described_in(package) for part in section(*export)]
    return "\n\n".join(filter(None, [NOTICE, f"# {package}", doc_of(importlib.import_module(package)), *parts])) + "\n"


def pages() -> dict[str, str]:
    """The text of each file."""
    summaries = {package: doc_of(importlib.import_module(package)).partition("\n")[0] for package in PACKAGES}
    rows = "".join(f"| [`{package}`]({package}.md) | {summary} |\n" for package, summary in summaries.items())
    index = f"{NOTICE}\n\n# API reference\n\n| Package | What it holds |\n| --- | --- |\n{rows}"
    return {"README.md": index, **{f"{package}.md": page(package) for package in PACKAGES}}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--missing", nargs="*", metavar="PACKAGE", help="such as canter.envs; by default, all")
    wanted = parser.parse_args().missing
    if wanted is not None:
        if unknown := sorted(set(wanted) - set(PACKAGES)):
            parser.error(f"{', '.join(unknown)} is not among {', '.join(PACKAGES)}")
        gaps = [f"{package}.{gap}\n" for package in wanted or PACKAGES for gap in missing(package)]
        print(end="".join(gaps))
        sys.exit(bool(gaps))
    FOLDER.mkdir(exist_ok=True)
    for name, text in pages().items():
        (FOLDER / name).write_text(text, encoding="utf-8", newline="\n")


if __name__ == "__main__":
    main()
