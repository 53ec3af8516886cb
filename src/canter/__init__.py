"""Canter: fast, small reinforcement learning for PyTorch."""

import importlib
from typing import TYPE_CHECKING

from canter.compat import paths as _paths

__version__ = "0.1.0"
__all__ = [
    "collect",
    "compare",
    "evaluate",
    "export",
    "load",
    "plot",
    "register",
    "resume",
    "settings",
    "train",
    "tune",
]

if TYPE_CHECKING:
    from canter.training.algorithms.registry import register
    from canter.training.front import collect, compare, evaluate, export, load, plot, resume, train, tune
    from canter.training.runs.listing import settings

_paths.install("canter")
_WITHOUT_TORCH = {"register": "canter.training.algorithms.registry", "settings": "canter.training.runs.listing"}


def __getattr__(name: str) -> object:
    # Imported on use, so that `canter --help` does not wait for torch.
    if name in _WITHOUT_TORCH:
        return getattr(importlib.import_module(_WITHOUT_TORCH[name]), name)
    if name in __all__:
        from canter._startup import import_trainers

        return getattr(import_trainers(), name)
    if name in _paths.PATHS or name in ("compile_with_warmup", "logger", "timeit"):
        return _paths.attribute("canter", "", name)
    raise AttributeError(f"module 'canter' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
