"""Canter: fast, small reinforcement learning for PyTorch."""

from typing import TYPE_CHECKING

__version__ = "0.1.0"
__all__ = ["load", "register", "train"]

if TYPE_CHECKING:
    from canter.training.algorithms.registry import register
    from canter.training.api import load, train


def __getattr__(name: str) -> object:
    # Imported on use, so that `canter --help` does not wait for torch.
    if name == "register":
        from canter.training.algorithms.registry import register

        return register
    if name in __all__:
        from canter._startup import import_trainers

        return getattr(import_trainers(), name)
    raise AttributeError(f"module 'canter' has no attribute {name!r}")
