"""What opening a run may call. A run folder can come from anyone, so the names in it are not taken on trust."""

import importlib.util
import sys
from pathlib import Path

from canter.envs.libs.unity.player import find_executable, is_unity_build
from canter.errors import InputError
from canter.training.sources.envs import search_working_folder
from canter.training.sources.scenes import EDITOR, function_name


def check_env(name: str, run: Path) -> None:
    """A run may name a registered env, or the user's own function, PettingZoo module or Unity build."""
    kind, colon, place = name.partition(":")
    if kind == "pettingzoo" and colon:
        module, _, function = function_name(name).partition(":")
        usual = function == "parallel_env" or (function == "env" and module.startswith(("pettingzoo.", "mpe2.")))
        refuse(name, module_fault(module, run, calls=not usual), run)
    elif kind == "unity" and colon and name != EDITOR:
        executable = find_executable(place)
        # Any step of the path counts: a link in the run folder could lead to any program.
        if any(path.resolve().is_relative_to(run.resolve()) for path in (executable, *executable.parents)):
            refuse(name, "in the run folder", run)
        refuse(name, None if is_unity_build(executable.resolve()) else "not a Unity build", run)
    elif colon and kind not in ("dmc", "compiled", "unity"):
        refuse(name, module_fault(kind, run, calls=place.isidentifier()), run)


def check_reward(name: str, run: Path) -> None:
    """A reward is called with text that the run chooses, so it must be the user's own function."""
    refuse(name, module_fault(name.partition(":")[0], run, calls=True), run, "--reward")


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
