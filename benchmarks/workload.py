"""What a workload is. Each is written once, against the names that Canter and TorchRL share."""

import importlib
import pkgutil
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

_PACKAGES = (
    "data",
    "envs",
    "modules",
    "objectives",
    "objectives.value",
    "objectives.value.functional",
    "collectors",
)


class Library:
    """A side of the comparison. `lib.SerialEnv` is that library's class, wherever it keeps it.

    The side "torchrl, compiled" is the library "torchrl" in the `variant` "compiled".
    """

    def __init__(self, side: str) -> None:
        self.name, _, self.variant = side.partition(", ")

    def __getattr__(self, attribute: str) -> Any:
        for package in _PACKAGES:
            module = importlib.import_module(f"{self.name}.{package}")
            if hasattr(module, attribute):
                return getattr(module, attribute)
        raise AttributeError(f"{self.name} has no {attribute}")


class NotApplicable(Exception):
    """Raised by a row that has no form for this side."""


@dataclass
class Work:
    """`run` is timed. `summarise` turns its first result into what both sides must agree on."""

    run: Callable[[], Any]
    summarise: Callable[[Any], Any] = lambda result: result
    close: Callable[[], Any] = lambda: None
    warmup: int = 0  # Further calls that may record or compile, which count as part of the first.


@dataclass
class Family:
    """`rows` build a Work for a library, with torch seeded. The ratio is to the first peer.

    Further peers, such as "bare" for the simulator alone, are timed beside it.
    """

    title: str
    rows: dict[str, Callable[[Library], Work]]
    reach: float | None = None
    aim: float | None = None
    floor: float | None = None  # The first release's figure, which it must not fall below.
    headline: bool = True
    peers: tuple[str, ...] = ("torchrl",)
    beside_best: bool = False  # Each row's ratio is to the quickest peer instead.
    # Rows held to a figure of their own, which are left out of the family's.
    row_reach: dict[str, float] = field(default_factory=dict)
    tolerance: float = 1e-4
    part_of: str | None = None  # Families that name the same whole count as one in the headline.
    slow: bool = False  # Run only when asked for.


def layout(data: Any) -> dict[str, Any]:
    """A TensorDict's keys, shapes and dtypes: what must agree where the values are random."""
    return {
        str(key): (tuple(value.shape), str(value.dtype))
        for key, value in data.items(True, True)
        if isinstance(value, torch.Tensor)
    }


def families() -> dict[str, Family]:
    from benchmarks import families as package

    names = sorted(module.name for module in pkgutil.iter_modules(package.__path__))
    modules = [importlib.import_module(f"{package.__name__}.{name}") for name in names]
    return {name: family for module in modules for name, family in module.FAMILIES.items()}
