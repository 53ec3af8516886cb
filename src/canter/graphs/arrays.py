"""Replaying a function of tensors on NumPy arrays. For a small policy, making tensors costs more than the graph."""

from collections.abc import Callable, Hashable, Mapping
from typing import Generic, TypeVar

import numpy as np
from torch import Tensor

from canter.graphs.cpu import Replayed, T, may_replay, modes
from canter.graphs.expressions import DTYPES
from canter.graphs.graph import Graph
from canter.graphs.program import GaveWay
from canter.graphs.trees import unflatten

K = TypeVar("K", bound=Hashable)
OnArrays = Callable[[Mapping[K, np.ndarray]], dict[K, np.ndarray]]


class _Direct(Generic[K]):
    """A graph's own inputs and results, seen as arrays."""

    def __init__(self, graph: Graph, inputs: dict[K, np.ndarray], results: dict[K, np.ndarray]) -> None:
        self.graph, self.inputs, self.results = graph, inputs.items(), results.items()

    def __call__(self, row: Mapping[K, np.ndarray]) -> dict[K, np.ndarray]:
        for key, own in self.inputs:
            if (array := row[key]).shape != own.shape or array.dtype != own.dtype:
                raise GaveWay
            own[...] = array
        self.graph.run()
        return {key: array.copy() for key, array in self.results}


def on_arrays(replayed: Replayed[T], through_tensors: OnArrays[K]) -> OnArrays[K]:
    """`through_tensors` calls `replayed` with a dict of some of a row's entries, and returns the dict that comes back.

    Once a graph has served such a call, further ones like it go straight to that graph.
    """
    known: dict[Hashable, _Direct[K]] = {}

    def call(row: Mapping[K, np.ndarray]) -> dict[K, np.ndarray]:
        form = modes(), *row
        if (direct := known.get(form)) is not None and may_replay() and replayed.lock.acquire(blocking=False):
            try:
                if direct.graph.holds():
                    return direct(row)
            except GaveWay:
                pass
            finally:
                replayed.lock.release()
        replayed.latest = None
        written = through_tensors(row)
        for stale in [key for key, each in list(known.items()) if key == form or not replayed.keeps(each.graph)]:
            known.pop(stale, None)
        if (graph := replayed.latest) is not None:
            given = unflatten(replayed.latest_structure, iter(graph.leaves))
            assert isinstance(given, tuple)
            inputs, results = _arrays(given[0]), _arrays(dict(zip(written, graph.results, strict=True)))
            if inputs is not None and results is not None:
                known[form] = _Direct(graph, inputs, results)
        return written

    return call


def _arrays(tensors: Mapping[K, object]) -> dict[K, np.ndarray] | None:
    found = {key: x.detach().numpy() for key, x in tensors.items() if isinstance(x, Tensor) and x.dtype in DTYPES}
    return found if len(found) == len(tensors) else None
