"""Importing by TorchRL's paths: under `canter`, and for unchanged scripts under `torchrl`."""

import difflib
import functools
import importlib
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType

from canter.compat.table import INSTEAD, PATHS, SOURCES


def names_at(path: str) -> dict[str, ModuleType]:
    """Each name that a path in the table has, with the module that it comes from."""
    sources = [importlib.import_module(f"canter.{source}") for source in SOURCES[path.partition(".")[0]]]
    return {name: source for source in sources for name in source.__all__}


def lacking(path: str, name: str) -> str:
    """What to tell a program that asks `path` for a name that it does not have."""
    told = f"Canter does not have TorchRL's {'.'.join(filter(None, (path, name)))}."
    if advice := next((INSTEAD[part] for part in (name, *path.split(".")) if part in INSTEAD), None):
        return f"{told} Use {advice}."
    near = difflib.get_close_matches(name, names_at(path), 1, 0.85) if path else []
    return f"{told} Did you mean {near[0]}?" if near else f"{told} docs/torchrl.md lists what it has."


def attribute(root: str, path: str, name: str) -> object:
    """For a module's `__getattr__`."""
    if name == "__all__":
        return [each for each in names_at(path) if not each.startswith("_")]
    if (deeper := f"{path}.{name}".lstrip(".")) in PATHS:
        return importlib.import_module(f"{root}.{deeper}")
    if name.startswith("__") or _is_importing(path) or name not in (names := names_at(path)):
        raise AttributeError(name if name.startswith("__") or _is_importing(path) else lacking(path, name))
    return getattr(names[name], name)


def _is_importing(path: str) -> bool:
    """Whether the area's own package is still on its way, and so asks only for its own modules."""
    package = sys.modules.get(f"canter.{path.partition('.')[0]}")
    return getattr(getattr(package, "__spec__", None), "_initializing", False)


def adopt(module: ModuleType) -> None:
    """As a package, it has `from` ask the finder for what it lacks."""
    root, _, path = module.__name__.partition(".")
    vars(module).setdefault("__path__", [])
    vars(module)["__getattr__"] = functools.partial(attribute, root, path)


class _Real(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        adopt(module)


class Finder:
    """It also loads the modules that have no file."""

    def __init__(self, root: str) -> None:
        self._prefix = f"{root}."

    def find_spec(self, name: str, search: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if not name.startswith(self._prefix):
            return None
        parent, _, last = (path := name.removeprefix(self._prefix)).rpartition(".")
        if search and (real := PathFinder.find_spec(name, search)) is not None:
            if path in PATHS and type(real.loader) is SourceFileLoader:
                real.loader = _Real(name, real.loader.path)
            return real
        if path in PATHS:
            return ModuleSpec(name, self, is_package=True)  # type: ignore[arg-type]
        if (parent in PATHS or self._prefix != "canter." or path in INSTEAD) and not last.startswith("__"):
            # Under its own name, `from` would put Python's bare message in its place.
            raise ModuleNotFoundError(lacking(parent, last))
        return None

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        adopt(module)


def install(root: str) -> None:
    sys.meta_path.insert(0, Finder(root))
