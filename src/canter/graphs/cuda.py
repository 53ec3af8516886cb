"""Replaying a function's work on the GPU as one CUDA graph."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree


class CudaRecorder:
    """The part of capture that needs a GPU."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._stream = device, torch.cuda.Stream(device)

    def warm(self, work: Callable[[], Any]) -> Any:
        """Run for real, on the stream that will be recorded, so that libraries set up their workspaces there."""
        current = torch.cuda.current_stream(self._device)
        self._stream.wait_stream(current)
        with torch.cuda.stream(self._stream):
            result = work()
        current.wait_stream(self._stream)
        return result

    def record(self, work: Callable[[], Any]) -> tuple[Callable[[], None], Any]:
        """Note the work without doing it. Returns what does it, and where its results will appear."""
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.device(self._device), torch.cuda.graph(graph, stream=self._stream):
            result = work()
        return graph.replay, result


RECORDERS: dict[str, Callable[[torch.device], Any]] = {"cuda": CudaRecorder}


@dataclass
class _Graph:
    inputs: list[Any]
    calls: int = 0
    replay: Callable[[], None] | None = None
    outputs: Any = None


def replayed(function: Callable[..., Any], device: torch.device, warmup: int) -> Callable[..., Any]:
    recorder = RECORDERS[device.type](device)
    graphs: dict[Any, _Graph] = {}

    def captured(*args: Any, **kwargs: Any) -> Any:
        given, structure = pytree.tree_flatten((args, kwargs))
        signature = structure, *[(x.shape, x.dtype) if isinstance(x, Tensor) else x for x in given]
        if signature not in graphs:
            graphs[signature] = _Graph(
                [torch.empty_like(x, device=device) if isinstance(x, Tensor) else x for x in given]
            )
        graph = graphs[signature]
        for held, value in zip(graph.inputs, given, strict=True):
            if isinstance(value, Tensor):
                held.copy_(value.detach())

        def work() -> Any:
            held_args, held_kwargs = pytree.tree_unflatten(graph.inputs, structure)
            # Detached, since an autograd graph that outlived its call would tie the next one to its stream.
            return pytree.tree_map_only(Tensor, Tensor.detach, function(*held_args, **held_kwargs))

        graph.calls += 1
        if graph.calls <= warmup:
            return pytree.tree_map_only(Tensor, Tensor.clone, recorder.warm(work))
        if graph.replay is None:
            graph.replay, graph.outputs = recorder.record(work)
        graph.replay()
        return pytree.tree_map_only(Tensor, Tensor.clone, graph.outputs)

    return captured
