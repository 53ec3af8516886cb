"""Every loss with its backward pass and Adam: captured in Canter, and both eager and compiled in TorchRL."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from benchmarks.families.compiled_losses import SETUPS
from benchmarks.losses import Setup
from benchmarks.workload import Family, Library, Work

RATE = 1e-4
WARMUP = 5  # The last of these is replayed.
# These draw no random numbers, so the sides must still agree after several updates.
REPEATABLE = ("DQN", "REINFORCE")


def _minimizer(lib: Library, parameters: list[Tensor]) -> Callable[[Tensor], object]:
    if lib.name == "canter":
        return lib.FlatAdam(parameters, RATE).minimize
    optimizer = torch.optim.Adam(parameters, RATE, fused=True)  # The quickest of torch's on a CPU.

    def minimize(total: Tensor) -> None:
        optimizer.zero_grad()
        total.backward()
        optimizer.step()

    return minimize


def update_work(lib: Library, setup: Setup, repeatable: bool) -> Work:
    loss, data, exact = setup(lib)
    minimize = _minimizer(lib, [parameter for parameter in loss.parameters() if parameter.requires_grad])
    if lib.variant == "compiled":
        torch.compiler.reset()
        loss(data.copy())  # Lazy set-up happens outside the graph.
        loss = torch.compile(loss, fullgraph=True)

    def update() -> dict[str, Tensor]:
        outputs = dict(loss(data.copy()).items())
        minimize(sum(value for name, value in outputs.items() if name.startswith("loss")))
        return outputs

    run = lib.capture(update, "cpu", cpu=True) if lib.name == "canter" else update

    def summarise(first: dict[str, Tensor]) -> tuple[list[str], list[dict[str, Tensor]]]:
        checked = [first, run()] if repeatable else [first]
        return sorted(first), [{name: outputs[name] for name in exact} for outputs in checked]

    return Work(run, summarise, warmup=WARMUP)


ROWS = {name: partial(update_work, setup=setup, repeatable=name in REPEATABLE) for name, setup in SETUPS.items()}

FAMILIES = {
    "whole_updates": Family(
        "Whole updates, captured",
        ROWS,
        reach=4,
        aim=8,
        headline=False,
        peers=("torchrl", "torchrl, compiled"),
        beside_best=True,
        slow=True,
    )
}
