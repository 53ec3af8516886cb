"""Seeds for several envs from one."""

import operator
from typing import SupportsIndex

import numpy as np


def as_seed(seed: SupportsIndex) -> int:
    """A Python int, which is all that some simulators take, from any whole number."""
    if not (hasattr(seed, "__index__") and 0 <= operator.index(seed) < 2**64):
        raise ValueError(f"A seed must be a whole number from 0 to 2**64 - 1, not {seed!r}.")
    return operator.index(seed)


def derive_seeds(seed: int, count: int, *context: int) -> list[int]:
    """`count` seeds for unrelated streams. Unlike `seed + i`, neighbouring runs share none of them.

    A different `context` gives a different set, and a larger `count` extends the same list.
    """
    return [int(word) >> 1 for word in np.random.SeedSequence(seed, spawn_key=context).generate_state(count)]
