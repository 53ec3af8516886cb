"""A network's parameters apart from the network: as a TensorDict, detached, or in one optimiser."""

import contextlib
from collections.abc import Callable, Collection, Sequence
from typing import Any

from tensordict import TensorDict, TensorDictBase
from tensordict.nn import TensorDictParams
from torch import nn
from torch.nn.parameter import is_lazy
from torch.optim import Adam, AdamW, Optimizer

from canter.data.keys import Leaves
from canter.modules.program import BatchShape, Step, networks_of, run

_LAZY = nn.UninitializedParameter


def parameters_of(network: nn.Module, constant: Collection[int] | bool = ()) -> TensorDictParams:
    """Its own parameters and buffers, each once. All, or those whose ids are in `constant`, are detached."""
    found, seen = TensorDict.from_module(network), set()
    for key, tensor in list(found.items(True, True)):
        if id(tensor) in seen:
            del found[key]
        elif constant is True or (constant and id(tensor) in constant):
            found.set(key, tensor.detach())
        seen.add(id(tensor))
    return TensorDictParams(found, no_convert="skip")


def in_place_of_own(
    network: nn.Module | None, given: TensorDictBase | None
) -> contextlib.AbstractContextManager[object]:
    """A block in which the network has the parameters `given`, unless those are its own."""
    if given is None or network is None:
        return contextlib.nullcontext()
    own = {tensor.data_ptr() for tensor in (*network.parameters(), *network.buffers())}
    if own.issuperset(tensor.data_ptr() for tensor in given.values(True, True)):
        return contextlib.nullcontext()
    return given.detach().to_module(network)


def parameter_owners(steps: Sequence[Step]) -> list[nn.Module]:
    return [module for module in networks_of(steps).modules() if module._parameters]


def run_frozen(steps: list[Step], owners: list[nn.Module], values: Leaves, batch: BatchShape) -> None:
    """Run with detached parameters, as `torch.func.functional_call` would at several times the cost."""
    tables: list[dict[str, Any]] = [owner._parameters for owner in owners]
    held = [(table, name, parameter) for table in tables for name, parameter in table.items()]
    try:
        for parameters, name, parameter in held:
            parameters[name] = parameter if parameter is None or isinstance(parameter, _LAZY) else parameter.detach()
        run(steps, values, batch)
    finally:
        for parameters, name, parameter in held:
            parameters[name] = parameter


def group_optimizers(*optimizers: Optimizer | None) -> Optimizer:
    """One optimiser with the parameter groups and the state of all `optimizers`, which are of one kind or None.

    Adam's groups use torch's fused kernel, unless they chose how they are computed.
    """
    given = [optimizer for optimizer in optimizers if optimizer is not None]
    if len(kinds := {type(optimizer) for optimizer in given}) != 1:
        raise ValueError(f"The optimisers must be of one kind, not {sorted(kind.__name__ for kind in kinds)}.")
    if any(getattr(optimizer, "max_grad_norm", None) is not None for optimizer in given):
        raise ValueError("An optimiser that clips by its own norm cannot be grouped.")
    kind: Callable[..., Optimizer] = kinds.pop()
    groups = [dict(group) for optimizer in given for group in optimizer.param_groups]
    for group in groups if kind in (Adam, AdamW) and not any(optimizer.state for optimizer in given) else ():
        plain = all(not is_lazy(p) and p.is_floating_point() and p.is_contiguous() for p in group["params"])
        if plain and group["fused"] is None and group["foreach"] is None and not group["differentiable"]:
            group["fused"] = True
    joined: Optimizer = kind(groups)
    for optimizer in given:
        joined.state.update(optimizer.state)
    return joined
