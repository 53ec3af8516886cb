"""Seeds for several envs from one."""

import numpy as np


def derive_seeds(seed: int, count: int, *context: int) -> list[int]:
    """`count` seeds for unrelated streams. Unlike `seed + i`, neighbouring runs share none of them.

    A different `context` gives a different set, and a larger `count` extends the same list.
    """
    return [int(word) >> 1 for word in np.random.SeedSequence(seed, spawn_key=context).generate_state(count)]
