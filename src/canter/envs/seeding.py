"""Seeds for several envs from one, and the global generators that envs may draw from."""

import contextlib
import operator
import pickle
import random
from collections.abc import Callable, Iterator
from typing import SupportsIndex

import numpy as np
import torch

# Many envs seed the global generators and draw from them as if they were alone.
# How to read a generator's state, set it, and turn it into something comparable.
GENERATORS: list[tuple[Callable[[], object], Callable[..., object], Callable[..., object]]] = [
    (torch.default_generator.get_state, torch.default_generator.set_state, lambda state: state.numpy().tobytes()),
    (np.random.get_state, np.random.set_state, pickle.dumps),
    (random.getstate, random.setstate, lambda state: state),
]


def _device_generators() -> list[torch.Generator]:
    """Those of the GPUs, once they are in use. `torch.manual_seed` seeds them all."""
    return list(torch.cuda.default_generators) if torch.cuda.is_initialized() else []


@contextlib.contextmanager
def keeping_torch_generators() -> Iterator[None]:
    """Whatever a block draws or seeds, torch's generators go on as if it had not run, on every device."""
    before = [(generator, generator.get_state()) for generator in (torch.default_generator, *_device_generators())]
    try:
        yield
    finally:
        for generator, state in before:
            generator.set_state(state)


@contextlib.contextmanager
def keeping_generators() -> Iterator[None]:
    """Whatever a block draws or seeds, the global generators go on as if it had not run."""
    before = [read() for read, _, _ in GENERATORS]
    try:
        with keeping_torch_generators():
            yield
    finally:
        for (_, write, _), state in zip(GENERATORS, before, strict=True):
            write(state)


def as_seed(seed: SupportsIndex) -> int:
    """A Python int, which is all that some simulators take, from any whole number."""
    if not (hasattr(seed, "__index__") and 0 <= operator.index(seed) < 2**64):
        raise ValueError(f"A seed must be a whole number from 0 to 2**64 - 1, not {seed!r}.")
    return operator.index(seed)


def derive_seeds(seed: int | None, count: int, *context: int) -> list[int]:
    """`count` seeds for unrelated streams. Unlike `seed + i`, neighbouring runs share none of them.

    A different `context` gives a different set, and a larger `count` extends the same list.
    """
    return [int(word) >> 1 for word in np.random.SeedSequence(seed, spawn_key=context).generate_state(count)]
