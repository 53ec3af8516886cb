"""Reading a TorchRL program, without running it, for what Canter lacks."""

import ast
import inspect
import json
import math
import os
import re
from collections.abc import Callable, Iterator, Sequence
from inspect import Parameter
from pathlib import Path
from typing import NamedTuple

from tensordict.nn import ProbabilisticTensorDictModule

from canter import collectors, envs, modules
from canter.collectors.base import BaseCollector
from canter.compat.paths import lacking, names_at
from canter.compat.table import PATHS
from canter.errors import InputError, one_line

MOST_BYTES = 20_000_000
_SUFFIXES = ".py", ".ipynb"
_MAGIC = re.compile(r"^(\s*)[%!].*", re.MULTILINE)  # A line that is for IPython.
# Where further keywords go, if not to the base class.
_PASSED_ON: dict[type, type] = {
    modules.ProbabilisticActor: ProbabilisticTensorDictModule,
    modules.MultiAgentMLP: modules.MLP,
    collectors.Collector: BaseCollector,
}
_TAKE_ANY = envs.GymEnv, envs.PettingZooEnv, envs.VmasEnv, envs.TensorDictPrimer


class Finding(NamedTuple):
    place: str
    message: str


class _Module(NamedTuple):
    path: str


class _Instance(NamedTuple):
    kind: type


def _constructors(kind: type) -> list[type]:
    """The classes whose `__init__` keywords pass through, first to last."""
    owners = [base for base in kind.__mro__[:-1] if "__init__" in vars(base)]
    return [owners[0], *_constructors(_PASSED_ON[owners[0]])] if owners and owners[0] in _PASSED_ON else owners


def _parameters(callee: Callable[..., object]) -> tuple[set[str] | None, float]:
    """The keywords that it takes, or None for any, and how many arguments it takes by position."""
    is_class = isinstance(callee, type)
    chain = [vars(owner)["__init__"] for owner in _constructors(callee)] if isinstance(callee, type) else [callee]
    signatures = [list(inspect.signature(each).parameters.values())[is_class:] for each in chain]
    kinds = [parameter.kind for parameter in signatures[0]] if signatures else [Parameter.VAR_POSITIONAL]
    most = math.inf if Parameter.VAR_POSITIONAL in kinds else sum(kind < Parameter.VAR_POSITIONAL for kind in kinds)
    names: set[str] = set()
    for parameters in () if isinstance(callee, type) and issubclass(callee, _TAKE_ANY) else signatures:
        names.update(parameter.name for parameter in parameters)
        if all(parameter.kind is not Parameter.VAR_KEYWORD for parameter in parameters):
            return names, most
    return None, most


class _Reader(ast.NodeVisitor):
    """It follows imports, and variables that are assigned a new object of one of Canter's classes."""

    def __init__(self) -> None:
        self.known: dict[str, object] = {}
        self.found: dict[tuple[int, str], None] = {}

    def _note(self, node: ast.expr | ast.stmt | ast.alias | ast.keyword, message: str) -> None:
        self.found[node.lineno, message] = None

    def _member(self, path: str, name: str, node: ast.expr | ast.stmt | ast.alias) -> object:
        if (deeper := f"{path}.{name}".lstrip(".")) in PATHS:
            return _Module(deeper)
        if name in (names := names_at(path)):
            return getattr(names[name], name)
        if not name.startswith("__"):
            self._note(node, lacking(path, name))
        return None

    def _module(self, dotted: str, node: ast.stmt) -> object:
        root, *parts = dotted.split(".")
        found: object = _Module("") if root == "torchrl" or (root == "canter" and ".".join(parts) in PATHS) else None
        for part in parts:
            found = self._member(found.path, part, node) if isinstance(found, _Module) else None
        return found

    def visit_Import(self, node: ast.Import) -> None:
        for alias in node.names:
            root, found = alias.name.partition(".")[0], self._module(alias.name, node)
            self.known[alias.asname or root] = found if alias.asname else _Module("") if root == "torchrl" else None

    def visit_ImportFrom(self, node: ast.ImportFrom) -> None:
        module = None if node.level else self._module(node.module or "", node)
        for alias in node.names:
            if alias.name == "*" and isinstance(module, _Module):
                self.known |= {name: getattr(source, name) for name, source in names_at(module.path).items()}
            else:
                found = self._member(module.path, alias.name, alias) if isinstance(module, _Module) else None
                self.known[alias.asname or alias.name] = found

    def _value(self, node: ast.expr) -> object:
        if isinstance(node, ast.Name):
            return self.known.get(node.id)
        if isinstance(node, ast.Call):
            return _Instance(kind) if isinstance(kind := self._value(node.func), type) else None
        if not isinstance(node, ast.Attribute):
            return None
        if isinstance(owner := self._value(node.value), _Module):
            return self._member(owner.path, node.attr, node)
        kind = owner.kind if isinstance(owner, _Instance) else owner
        found = inspect.getattr_static(kind, node.attr, None) if isinstance(kind, type) else None
        return found if isinstance(owner, _Instance) and inspect.isfunction(found) else None

    def visit_Attribute(self, node: ast.Attribute) -> None:
        self._value(node)
        self.generic_visit(node)

    def visit_Assign(self, node: ast.Assign) -> None:
        self.visit(node.value)
        value = self._value(node.value)
        for target in node.targets:
            self.visit(target)
            if isinstance(target, ast.Name):
                self.known[target.id] = value

    def visit_Name(self, node: ast.Name) -> None:
        if isinstance(node.ctx, ast.Store):
            self.known.pop(node.id, None)

    def visit_FunctionDef(self, node: ast.FunctionDef) -> None:
        outer = self.known
        arguments = {each.arg for each in ast.walk(node.args) if isinstance(each, ast.arg)}
        self.known = {name: value for name, value in outer.items() if name not in arguments}
        self.generic_visit(node)
        self.known = {name: value for name, value in outer.items() if name != node.name}

    def visit_ClassDef(self, node: ast.ClassDef) -> None:
        uncalled = [name for base in node.bases for name in getattr(self._value(base), "_uncalled", ())]
        for method in node.body:
            if isinstance(method, ast.FunctionDef) and method.name in uncalled:
                self._note(method, f"{node.name} overrides {method.name}, which Canter would not call.")
        self.generic_visit(node)
        self.known.pop(node.name, None)

    def visit_Call(self, node: ast.Call) -> None:
        self.generic_visit(node)
        target, arguments = node.func, node.args
        if ast.unparse(target) in ("partial", "functools.partial") and arguments:
            target, *arguments = arguments
        owner = self._value(target.value) if isinstance(target, ast.Attribute) else None
        if not callable(callee := self._value(target)) or not getattr(callee, "__module__", "").startswith("canter"):
            if isinstance(owner, _Instance) and isinstance(target, ast.Attribute) and _lacks(owner.kind, target.attr):
                self._note(target, f"Canter's {owner.kind.__name__} has no method {target.attr}.")
            return
        is_method, (names, most) = isinstance(owner, _Instance), _parameters(callee)
        name = f"{owner.kind.__name__}." if isinstance(owner, _Instance) else ""
        name += getattr(callee, "__name__", "")
        if callee is collectors.Collector and {"backend", "num_collectors"} & {each.arg for each in node.keywords}:
            names = (names or set()) | (_parameters(collectors.RayCollector)[0] or set())
        for keyword in node.keywords:
            if keyword.arg is not None and names is not None and keyword.arg not in names:
                self._note(keyword, f"Canter's {name} has no argument {keyword.arg}.")
        if sum(not isinstance(each, ast.Starred) for each in arguments) > most - is_method:
            self._note(node, f"Canter's {name} takes {most - is_method} arguments by position. Name the others.")


def _lacks(kind: type, method: str) -> bool:
    """Envs pass names on to their simulators, and a module's parts are known only once it is made."""
    return not hasattr(kind, method) and not issubclass(kind, envs.EnvBase) and method not in _attributes_of(kind)


def _attributes_of(kind: type) -> set[str]:
    functions = [x for base in kind.__mro__ for x in vars(base).values() if inspect.isfunction(x)]
    return {name for x in functions for name in (*x.__code__.co_names, *x.__code__.co_consts) if isinstance(name, str)}


def _sources(file: Path) -> Iterator[tuple[str, str | bytes]]:
    """Its code, in one piece or by cell, each with how a place in it begins."""
    if (size := file.stat().st_size) > MOST_BYTES:
        raise ValueError(f"it has {size:,} bytes, and the most is {MOST_BYTES:,}")
    if file.suffix.lower() != ".ipynb":
        yield f"{file}:", file.read_bytes()
        return
    for number, cell in enumerate(json.loads(file.read_bytes())["cells"], 1):
        if cell["cell_type"] == "code" and not (code := "".join(cell["source"])).startswith("%%"):
            yield f"{file}, cell {number}:", _MAGIC.sub(r"\1pass", code)


def _read(file: Path) -> Iterator[Finding]:
    reader = _Reader()
    try:
        for prefix, code in _sources(file):
            reader.found.clear()
            reader.visit(ast.parse(code))
            yield from (Finding(f"{prefix}{line}", message) for line, message in sorted(reader.found))
    except (SyntaxError, ValueError, LookupError, TypeError, RecursionError, OSError) as error:
        yield Finding(str(file), f"It cannot be read: {one_line(error)}.")


def _files(path: Path) -> list[Path]:
    if not path.is_dir():
        if not path.is_file():
            raise InputError(f"There is no file or folder {path}.")
        return [path]
    found: list[Path] = []
    for folder, below, names in os.walk(path):
        below[:] = [x for x in below if not (x.startswith(".") or Path(folder, x, "pyvenv.cfg").exists())]
        found += [Path(folder, name) for name in names if name.lower().endswith(_SUFFIXES)]
    if not found:
        raise InputError(f"{path} has no Python file and no notebook.")
    return sorted(found)


def port(paths: Sequence[Path]) -> tuple[int, list[Finding]]:
    """How many files were read, and what they lack. Hidden folders and virtual environments are passed over."""
    files = [file for path in paths for file in _files(path)]
    return len(files), [finding for file in files for finding in _read(file)]
