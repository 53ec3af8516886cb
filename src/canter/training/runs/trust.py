"""What opening a run may call. A run folder can come from anyone, so the names in it are not taken on trust."""

from pathlib import Path

from canter.envs.libs.unity.player import find_executable, is_unity_build
from canter.training.settings.code import import_function, module_fault, name_of, refuse
from canter.training.sources.scenes import EDITOR, function_name


def check_env(name: str, run: Path, flag: str = "--env") -> None:
    """A run may name a registered env, or the user's own function, PettingZoo module or Unity build."""
    kind, colon, place = name.partition(":")
    if kind == "pettingzoo" and colon:
        module, _, function = function_name(name).partition(":")
        usual = function == "parallel_env" or (function == "env" and module.startswith(("pettingzoo.", "mpe2.")))
        refuse(name, module_fault(module, run, calls=not usual), run, flag)
    elif kind == "unity" and colon and name != EDITOR:
        executable = find_executable(place)
        # Any step of the path counts: a link in the run folder could lead to any program.
        if any(path.resolve().is_relative_to(run.resolve()) for path in (executable, *executable.parents)):
            refuse(name, "in the run folder", run, flag)
        refuse(name, None if is_unity_build(executable.resolve()) else "not a Unity build", run, flag)
    elif colon and kind not in ("dmc", "compiled", "unity", "torch", "vmas"):
        refuse(name, module_fault(kind, run, calls=place.isidentifier()), run, flag)


def check_env_arguments(name: str, run: Path, flag: str = "--env") -> None:
    """After `check_env`. A run that has arguments for a function may not choose one that the module only imported."""
    zoo = name.startswith("pettingzoo:")
    module, _, function = (function_name(name) if zoo else name).partition(":")
    usual = zoo and (function == "parallel_env" or module.startswith(("pettingzoo.", "mpe2.")))
    named = function.isidentifier() and (zoo or module not in ("dmc", "compiled", "unity", "torch", "vmas"))
    if named and not usual and (home := name_of(import_function(f"{module}:{function}"))):
        refuse(name, module_fault(home.partition(":")[0], run, calls=True), run, flag)
