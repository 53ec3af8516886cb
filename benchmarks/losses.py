"""Turning a loss and its batch into rows: forward, and forward with backward."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from benchmarks.workload import Library, Work

# Returns the loss, its batch, and the outputs that do not depend on random draws.
Setup = Callable[[Library], tuple[Any, Any, list[str]]]


def loss_work(lib: Library, setup: Setup, backward: bool, compile_mode: str | None = None) -> Work:
    loss, data, exact = setup(lib)
    parameters = list(loss.parameters())
    if compile_mode is not None:
        torch.compiler.reset()
        loss(data.copy())  # Lazy set-up happens outside the graph.
        loss = torch.compile(loss, fullgraph=True, mode=compile_mode)

    def run() -> Any:
        outputs = loss(data.copy())
        if backward:
            sum(value for name, value in outputs.items() if name.startswith("loss")).backward()
            for parameter in parameters:
                parameter.grad = None
        return outputs

    return Work(run, lambda outputs: (sorted(outputs.keys()), {name: outputs[name] for name in exact}))


def loss_rows(setups: dict[str, Setup], **options: Any) -> dict[str, Callable[[Library], Work]]:
    return {
        f"{name}, {'with backward' if backward else 'forward'}": partial(
            loss_work, setup=setup, backward=backward, **options
        )
        for name, setup in setups.items()
        for backward in (False, True)
    }
