"""Keeping NaN and infinity out of checkpoints."""

import math
from collections.abc import Iterator, Mapping

import numpy as np
from torch import Tensor

from canter.data.files import State
from canter.errors import DivergedError

_LARGEST_WEIGHT = 1e19  # The product of two larger ones overflows a float32, so such a network computes only NaN.


def _sizes(tree: object, path: str = "") -> Iterator[tuple[str, float]]:
    """The greatest magnitude in each leaf of real numbers, which is NaN if it holds one."""
    if isinstance(tree, Mapping | list | tuple):
        for key, item in tree.items() if isinstance(tree, Mapping) else enumerate(tree):
            yield from _sizes(item, f"{path}.{key}" if path else str(key))
    elif isinstance(tree, Tensor) and tree.is_floating_point() and tree.numel():
        yield path, max(abs(float(end)) for end in tree.detach().aminmax())
    elif isinstance(tree, np.ndarray | np.floating | float) and np.asarray(tree).dtype.kind == "f":
        yield path, float(np.abs(tree).max(initial=0))


def _learners(trainer: State) -> Iterator[tuple[str, State]]:
    for name, learner in trainer.get("groups", {"": trainer}).items():
        yield f" of the group {name!r}" if name else "", learner


def _diverged(what: str, size: float, step: int) -> DivergedError:
    became = "NaN" if math.isnan(size) else "infinite" if math.isinf(size) else f"{size:.0e}, all but infinite,"
    return DivergedError(f"{what} became {became} by step {step}.")


def check_weights(trainer: State, step: int) -> None:
    """Raise unless the weights in a loop's state dict can act."""
    for group, learner in _learners(trainer):
        trained = learner["optimizer"] or ()
        for name, size in _sizes(learner["weights"]):
            if not size < (_LARGEST_WEIGHT if name in trained else math.inf):
                raise _diverged(f"The weight {name}{group}", size, step)


def check_state(trainer: State, step: int) -> None:
    """Raise unless training could go on from a loop's state dict."""
    check_weights(trainer, step)
    for group, learner in _learners(trainer):
        for name, size in _sizes({key: learner.get(key) for key in ("optimizer", "pending")}):
            if not math.isfinite(size):
                raise _diverged(f"{name}{group}", size, step)
    if name := nan_in(trainer.get("env")):
        raise _diverged(f"The env's {name}", math.nan, step)


def nan_in(env_state: object) -> str:
    """The name of an entry that holds one, if any. An env may mean an infinity, as the start of a running minimum."""
    return next((name for name, size in _sizes(env_state) if math.isnan(size)), "")
