"""Recording a function's operations once, and replaying them without Python: on a GPU, or on the CPU."""

from collections.abc import Callable
from typing import ParamSpec, TypeVar

import torch

from canter.graphs.cpu import GraphWarning, Replayed, cpu_graphs
from canter.graphs.cuda import RECORDERS, replayed

__all__ = ["GraphWarning", "capture", "cpu_graphs"]

P = ParamSpec("P")
T = TypeVar("T")


def capture(
    function: Callable[P, T], device: torch.device | str, warmup: int = 3, *, cpu: bool = False
) -> Callable[P, T]:
    """`function`, replayed as a graph after `warmup` ordinary calls.

    On a GPU that is a CUDA graph. On the CPU it is machine code if `cpu` is set. Otherwise this returns `function`.

    Arguments are tensors and hashable values, alone or in dicts, lists, tuples and TensorDicts. Each set of shapes
    and values gets a graph of its own, but a float is an input like a tensor. Tensors are copied to `device`
    on the way in, and results are the caller's to keep. Random numbers are fresh on every replay.

    A replay runs no Python. So `function` must not read a tensor's value on the host, and whatever changes between
    calls, such as a schedule, must be an argument or a tensor that is changed in place. On the CPU, a function that
    cannot be replayed goes on running eagerly, after one `GraphWarning` that gives the cause. While it is
    recorded, a float argument is a 0-d tensor, so do not branch on its type.
    """
    device = torch.device(device)
    if device.type in RECORDERS:
        return replayed(function, device, warmup)
    return Replayed(function, warmup) if cpu and device.type == "cpu" else function
