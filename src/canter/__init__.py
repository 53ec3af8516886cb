"""Canter: fast, small reinforcement learning for PyTorch."""

from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"
__all__ = ["load", "train"]

if TYPE_CHECKING:
    from canter.training.api import load, train


def __getattr__(name: str) -> Any:
    # Imported on use, so that `canter --help` does not wait for torch.
    if name in __all__:
        from canter._startup import import_trainers

        return getattr(import_trainers(), name)
    raise AttributeError(f"module 'canter' has no attribute {name!r}")
