"""Finding algorithms. Each module in `settings/` lists its own, in ALGORITHMS."""

import importlib
import pkgutil
from functools import cache

from canter.errors import InputError, suggest
from canter.training import settings
from canter.training.settings.base import Algorithm


@cache
def algorithms() -> list[Algorithm]:
    names = sorted(module.name for module in pkgutil.iter_modules(settings.__path__))
    modules = [importlib.import_module(f"{settings.__name__}.{name}") for name in names]
    return [entry for module in modules for entry in getattr(module, "ALGORITHMS", ())]


def summaries() -> dict[str, str]:
    return {entry.name: entry.summary for entry in algorithms() if not entry.envs}


def find_algorithm(name: str, env: str = "") -> Algorithm:
    """The algorithm's form for this kind of env, or else its general one."""
    fitting = [entry for entry in algorithms() if entry.name == name and (not entry.envs or env.startswith(entry.envs))]
    if not fitting:
        raise InputError(f"Unknown algorithm {name!r}. {suggest(name, summaries())}")
    if not any(entry.envs for entry in fitting):
        able = sorted({entry.name for entry in algorithms() if entry.envs and env.startswith(entry.envs)})
        if able:
            raise InputError(f"{name} does not train groups of agents, as {env} has. Try {' or '.join(able)}.")
    return max(fitting, key=lambda entry: bool(entry.envs))
