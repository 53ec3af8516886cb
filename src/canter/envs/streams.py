"""The global random generators, which many envs seed and draw from as if they were alone."""

import pickle
import random
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from canter.data.columns import Row
from canter.envs.base import EnvBase

# How to read a generator's state, set it, and turn it into something comparable.
_GENERATORS: list[tuple[Callable[[], Any], Callable[[Any], Any], Callable[[Any], Any]]] = [
    (torch.default_generator.get_state, torch.default_generator.set_state, lambda state: state.numpy().tobytes()),
    (np.random.get_state, np.random.set_state, pickle.dumps),
    (random.getstate, random.setstate, lambda state: state),
]


def seeded_apart(env: EnvBase, seed: int | None) -> "EnvBase | OwnStreams":
    """Seed a member of a batch, and return what to step in its place.

    One that seeds a global generator keeps that stream to itself. What it draws then does not
    depend on the policy, nor on which other envs share its process.
    """
    if seed is None:
        env._set_seed(None)
        return env
    outer = [read() for read, _, _ in _GENERATORS]
    streams = {}
    try:
        env._set_seed(seed)
    finally:
        for index, ((read, write, comparable), before) in enumerate(zip(_GENERATORS, outer, strict=True)):
            if comparable(own := read()) != comparable(before):
                streams[index] = own
                write(before)
    return OwnStreams(env, streams) if streams else env


class OwnStreams:
    """Swaps an env's own generator states in for the length of each step and reset."""

    def __init__(self, env: EnvBase, streams: dict[int, Any]) -> None:
        self._env, self._streams = env, streams

    def _swap(self) -> None:
        for index, other in self._streams.items():
            read, write, _ = _GENERATORS[index]
            self._streams[index] = read()
            write(other)

    def _reset_row(self, row: Row, mask: np.ndarray) -> Row:
        self._swap()
        try:
            return self._env._reset_row(row, mask)
        finally:
            self._swap()

    def _step_into(self, row: Row, out: Row, index: int) -> None:
        self._swap()
        try:
            self._env._step_into(row, out, index)
        finally:
            self._swap()
