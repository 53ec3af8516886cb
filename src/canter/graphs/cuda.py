"""Replaying a function's work on the GPU as one CUDA graph."""

import contextlib
import gc
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Distribution
from torch.utils import _pytree as pytree


def overrides_stale_streams() -> bool:
    return getattr(torch._C, "_override_stale_capture_stream", bool)()


@contextlib.contextmanager
def _stale_streams_overridden() -> Iterator[None]:
    """A loss that is still alive from before keeps its parameters' gradient nodes on the default stream, where a
    captured backward pass may not go. torch can move them from 2.13 on.
    """
    override = getattr(torch.autograd.graph, "set_override_stale_capture_stream", None)
    before = overrides_stale_streams()
    if override is not None:
        override(True)
    try:
        yield
    finally:
        if override is not None:
            override(before)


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
    inputs: list[object]
    calls: int = 0
    replay: Callable[[], None] | None = None
    outputs: object = None


@contextlib.contextmanager
def _unchecked() -> Iterator[None]:
    """torch's distributions check their arguments by reading them on the host."""
    before = Distribution._validate_args
    Distribution.set_default_validate_args(False)
    try:
        yield
    finally:
        Distribution.set_default_validate_args(before)


@contextlib.contextmanager
def _nothing_freed() -> Iterator[None]:
    """Freeing an earlier graph during a capture is a CUDA error, and torch no longer collects beforehand."""
    was_enabled = gc.isenabled()
    gc.collect()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _held(value: object, device: torch.device) -> object:
    if isinstance(value, Tensor):
        return torch.empty_like(value, device=device)
    return torch.empty((), device=device) if type(value) is float else value


def replayed(function: Callable[..., Any], device: torch.device, warmup: int) -> Callable[..., Any]:
    recorder = RECORDERS[device.type](device)
    graphs: dict[Hashable, _Graph] = {}

    def captured(*args: object, **kwargs: object) -> object:
        given, structure = pytree.tree_flatten((args, kwargs))
        forms = ((x.shape, x.dtype) if isinstance(x, Tensor) else float if type(x) is float else x for x in given)
        if (signature := (structure, *forms)) not in graphs:
            graphs[signature] = _Graph([_held(x, device) for x in given])
        graph = graphs[signature]
        for held, value in zip(graph.inputs, given, strict=True):
            if isinstance(held, Tensor):
                held.copy_(value.detach()) if isinstance(value, Tensor) else held.fill_(value)

        def work() -> object:
            held_args, held_kwargs = pytree.tree_unflatten(graph.inputs, structure)
            # Detached, since an autograd graph that outlived its call would tie the next one to its stream.
            with _unchecked():
                return pytree.tree_map_only(Tensor, Tensor.detach, function(*held_args, **held_kwargs))

        graph.calls += 1
        if graph.calls <= warmup:
            return pytree.tree_map_only(Tensor, Tensor.clone, recorder.warm(work))
        if graph.replay is None:
            with _nothing_freed(), _stale_streams_overridden():
                graph.replay, graph.outputs = recorder.record(work)
        graph.replay()
        return pytree.tree_map_only(Tensor, Tensor.clone, graph.outputs)

    return captured
