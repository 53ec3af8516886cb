"""Settings that name code, such as an encoder or a wrapper: their names, and what a name from a run may import."""

import ast
import functools
import importlib
import importlib.util
import inspect
import os
import sys
from collections.abc import Callable
from pathlib import Path

from canter.errors import InputError, suggest
from canter.training.settings.keywords import is_literal, keywords_in


class Code(str):
    """`module:name`, perhaps with arguments as in `module:name(width=8)`, or `<name>` for what cannot be imported.

    `given` is the object, if that was passed. `run` is the folder that the name was read from, if any.
    """

    given: object = None
    run: Path | None = None

    @classmethod
    def of(cls, value: object) -> "Code":
        if isinstance(value, cls):
            return value
        if value is None or isinstance(value, str):
            return cls((value or "").strip())
        function, keywords = value, {}
        if isinstance(value, functools.partial) and not value.args and is_literal(value.keywords):
            function, keywords = value.func, value.keywords
        arguments = f"({', '.join(f'{key}={x!r}' for key, x in keywords.items())})" if keywords else ""
        label = getattr(function, "__name__", type(function).__name__).strip("<>")
        code = cls(name + arguments if (name := name_of(function)) else f"<{label}>")
        code.given = value
        return code

    def read_from(self, run: Path) -> "Code":
        code = type(self)(self)
        code.run = run
        return code

    def check_named(self, setting: str) -> None:
        if self.given is None and self.startswith("<"):
            raise InputError(
                f"The run's {setting}, {self}, has no name to be imported by. "
                f"Give it again, as {setting}= or {flag_of(setting)} module:name."
            )

    def function(self, setting: str) -> Callable[..., object]:
        """What the `setting` of that name stands for."""
        if callable(self.given):
            return self.given
        self.check_named(setting)
        name, bracket, _ = self.partition("(")
        self._check_trusted(name, setting, calls=setting != "wrappers")
        function = import_function(name.strip())
        # Of what is installed, a run may name only Gymnasium wrappers, and not the one that writes files.
        bases = [base.__name__ for base in getattr(function, "__mro__", ()) if base.__module__.startswith("gymnasium.")]
        if "RecordVideo" in bases or not any(base.endswith("Wrapper") for base in bases):
            self._check_trusted(name, setting, calls=True)
            # The module may only have imported it, as it may a package's checker of answers.
            self._check_trusted(name_of(function) or name, setting, calls=setting != "reward" or bool(bracket))
        if not bracket:
            return function
        try:
            return functools.partial(function, **keywords_in(ast.parse(f"f{self[len(name) :]}", mode="eval")))
        except (SyntaxError, ValueError):
            raise InputError(f"The arguments in {self!r} must have the form (NAME=VALUE, ...).") from None

    def check_takes_one(self, setting: str, what: str) -> None:
        """That the function can be called with `what` alone."""
        function = self.function(setting)
        try:
            inspect.signature(function, follow_wrapped=False).bind(None)
        except TypeError as error:
            raise InputError(f"The {setting}, {self}, must take one argument, {what}: {error}.") from None
        except ValueError:  # It has no signature to read.
            pass

    def _check_trusted(self, name: str, setting: str, calls: bool) -> None:
        if self.run is not None:
            # Code beside a folder's seeds came with them, as code inside one would have.
            root = self.run.parent if self.run.name.startswith("seed-") else self.run
            refuse(self, module_fault(name.partition(":")[0], root, calls), self.run, flag_of(setting))


def flag_of(setting: str) -> str:
    return "--" + setting.replace("_", "-")


def name_of(thing: object) -> str:
    """A name that finds an env, function or class again, or "" if there is none."""
    if isinstance(thing, str):
        return thing
    module, name = getattr(thing, "__module__", None), getattr(thing, "__qualname__", "")
    findable = module not in (None, "__main__") and getattr(sys.modules.get(module or ""), name, None) is thing
    return f"{module}:{name}" if findable else ""


def search_working_folder() -> None:
    # `python -m canter` has it on the path already, and the `canter` script does not.
    if os.getcwd() not in sys.path and "" not in sys.path:
        sys.path.append(os.getcwd())


def import_function(name: str) -> Callable[..., object]:
    """The function that `module:function` names."""
    module_name, _, attribute = name.partition(":")
    if not attribute or not all(part.isidentifier() for part in module_name.split(".")):
        raise InputError(f"{name!r} must have the form module:function.")
    search_working_folder()
    try:
        module = importlib.import_module(module_name)
    except ModuleNotFoundError as error:
        raise InputError(f"Cannot import {name}: there is no module named {error.name!r}.") from error
    function = getattr(module, attribute, None)
    if not callable(function):
        known = [name for name, value in vars(module).items() if callable(value) and not name.startswith("_")]
        raise InputError(f"{module_name} has no function {attribute!r}. {suggest(attribute, known)}".rstrip())
    return function


def refuse(name: str, fault: str | None, run: Path, flag: str = "--env") -> None:
    if fault:
        raise InputError(f"{run} names {name}, which is {fault} and is not run unasked. Pass it with {flag} to use it.")


def module_fault(module: str, run: Path, calls: bool) -> str | None:
    """Why a module may not be imported, or with `calls` have any of its functions called."""
    parts = module.split(".")
    search_working_folder()
    for entry in sys.path if all(parts) else ():
        place = Path(entry or ".").resolve().joinpath(*parts)
        if place.is_relative_to(run.resolve()) and (place.exists() or any(place.parent.glob(f"{place.name}.*"))):
            return "in the run folder"
    if parts[0] in sys.stdlib_module_names:
        return "in Python's standard library"
    if "__main__" in parts:
        return "a program"
    return "in an installed package" if calls and _is_installed(parts[0]) else None


def _is_installed(package: str) -> bool:
    spec = importlib.util.find_spec(package) if package.isidentifier() else None
    places = [] if spec is None else [spec.origin or "", *(spec.submodule_search_locations or ())]
    return package == "canter" or any({"site-packages", "dist-packages"} & set(Path(place).parts) for place in places)


class Source(Code):
    """An env, by its name or as it was passed."""
