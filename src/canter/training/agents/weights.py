"""The names under which a checkpoint holds weights and Adam's state. docs/formats.md lists them.

They say what a tensor is for, and nothing of the modules that hold it. Changing one makes a new format.
"""

import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import TypedDict

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from canter.errors import InputError
from canter.training.agents.custom import CustomEncoder
from canter.training.agents.heads import WithScale
from canter.training.agents.policy import Policy
from canter.training.agents.vision import Vision

Weights = dict[str, Tensor]  # Parameters and buffers themselves, not copies.

_POLICY_PARTS = ("encoder.", "critic_encoder.", "memory.", "actor.", "exploration.")
_MISFIT = "The checkpoint does not fit config.toml"


class AdamState(TypedDict):
    """Of one parameter."""

    step: int
    exp_avg: Tensor
    exp_avg_sq: Tensor


def module_weights(name: str, module: nn.Module) -> Weights:
    """By the module's own attributes. For statistics and schedules, which have no layers."""
    return module.state_dict(prefix=f"{name}.", keep_vars=True)


def network_weights(name: str, network: nn.Module) -> Weights:
    """NAME.layers.N.*, NAME.images.N.layers.N.*, NAME.encoder.* and NAME.log_std.N, however the network is nested.

    Only layers that hold tensors are counted.
    """
    weights: Weights = {}
    layers, images, scales = itertools.count(), itertools.count(), itertools.count()
    for part in dict.fromkeys(_parts_of(network)):
        if isinstance(part, Vision):
            for convolutions in part.networks:
                weights |= network_weights(f"{name}.images.{next(images)}", convolutions)
        elif isinstance(part, CustomEncoder):
            weights |= module_weights(f"{name}.encoder", part.module)
        elif isinstance(part, WithScale):
            weights[f"{name}.log_std.{next(scales)}"] = part.log_std
        elif own := {key: tensor for key, tensor in part.state_dict(keep_vars=True).items() if "." not in key}:
            number = next(layers)
            weights |= {f"{name}.layers.{number}.{key}": tensor for key, tensor in own.items()}
    return weights


def _parts_of(module: nn.Module) -> Iterator[nn.Module]:
    yield module
    for child in () if isinstance(module, Vision | CustomEncoder) else module.children():
        yield from _parts_of(child)


def named_weights(policy: Policy, others: Mapping[str, nn.Module | Tensor] = {}) -> Weights:
    """All that acting takes, and `others` under their names. A tensor that several share keeps only its first name."""
    weights = module_weights("encoder", policy.encoder) | network_weights("actor", policy.actor)
    if policy.privileged is not None:
        weights |= module_weights("critic_encoder", policy.privileged)
    for number, tower in enumerate(policy.recurrent.towers if policy.recurrent else ()):
        weights |= network_weights(f"memory.{number}", tower)
    if policy.exploration is not None:
        weights |= module_weights("exploration", policy.exploration.module)
    for name, part in others.items():
        if isinstance(part, Tensor):
            weights[name] = part
        elif isinstance(part, nn.ModuleList):
            for number, network in enumerate(part):
                weights |= network_weights(f"{name}.{number}", network)
        else:
            weights |= (network_weights if any(True for _ in part.parameters()) else module_weights)(name, part)
    first = {id(tensor): name for name, tensor in reversed(weights.items())}
    return {name: tensor for name, tensor in weights.items() if first[id(tensor)] == name}


def detached(weights: Weights) -> Weights:
    return {name: tensor.detach() for name, tensor in weights.items()}


def _trained(optimizer: Optimizer, weights: Weights) -> Weights:
    """The optimiser's parameters by name, but for frozen ones such as a target's."""
    names = {id(tensor): name for name, tensor in weights.items()}
    params = [param for group in optimizer.param_groups for param in group["params"] if param.requires_grad]
    if nameless := [list(param.shape) for param in params if id(param) not in names]:
        raise ValueError(f"Parameters of shapes {nameless} are trained, but have no names to be saved under.")
    return {names[id(param)]: param for param in params}


def adam_state(optimizer: Optimizer, weights: Weights) -> dict[str, AdamState]:
    """Step counts and moments, by their parameters' names in `weights`."""
    saved = {}
    for name, param in _trained(optimizer, weights).items():
        if state := optimizer.state.get(param):
            saved[name] = AdamState(step=int(state["step"]), exp_avg=state["exp_avg"], exp_avg_sq=state["exp_avg_sq"])
        else:
            saved[name] = AdamState(step=0, exp_avg=torch.zeros_like(param), exp_avg_sq=torch.zeros_like(param))
    return saved


def load_adam_state(
    optimizer: Optimizer, weights: Weights, saved: Mapping[str, AdamState], misfit: str = _MISFIT
) -> None:
    """The learning rate and the other options stay as the settings made them. `misfit` starts any error."""
    trained = _trained(optimizer, weights)
    _check(trained, {name: state["exp_avg"] for name, state in saved.items()}, misfit, "Adam's state for")
    _check(trained, {name: state["exp_avg_sq"] for name, state in saved.items()}, misfit, "Adam's state for")
    groups = optimizer.param_groups
    params = (param for group in groups for param in group["params"])
    places = {id(param): place for place, param in enumerate(params)}
    optimizer.load_state_dict(
        {
            "state": {places[id(param)]: saved[name] for name, param in trained.items()},
            "param_groups": [{**group, "params": [places[id(param)] for param in group["params"]]} for group in groups],
        }
    )


@torch.no_grad()
def load_weights(weights: Weights, saved: Mapping[str, Tensor], misfit: str = _MISFIT) -> None:
    """Copy in place, and only if every name and shape fits. `misfit` starts any error."""
    _check(weights, saved, misfit, "the weight")
    for name, tensor in weights.items():
        tensor.copy_(saved[name])


def load_learner(
    weights: Weights, optimizer: Optimizer, saved: Weights, adam: Mapping[str, AdamState], misfit: str = _MISFIT
) -> None:
    """Load the weights and Adam's state, or neither."""
    _check(weights, saved, misfit, "the weight")
    load_adam_state(optimizer, weights, adam, misfit)
    load_weights(weights, saved, misfit)


def load_policy(policy: Policy, saved: Mapping[str, Tensor]) -> None:
    """Pick a policy's weights out of a trainer's."""
    load_weights(named_weights(policy), {name: x for name, x in saved.items() if name.startswith(_POLICY_PARTS)})


def _check(own: Mapping[str, Tensor], saved: Mapping[str, Tensor], misfit: str, what: str) -> None:
    for name, tensor in own.items():
        if name in saved and saved[name].shape != tensor.shape:
            raise InputError(f"{misfit}: {what} {name} has shape {list(saved[name].shape)}, not {list(tensor.shape)}.")
    if missing := [name for name in own if name not in saved]:
        raise InputError(f"{misfit}: it lacks {what} {_first_of(missing)}.")
    if extra := [name for name in saved if name not in own]:
        raise InputError(f"{misfit}: there is no place for {what} {_first_of(extra)}.")


def _first_of(names: Iterable[str]) -> str:
    first, *rest = names
    return f"{first} (and {len(rest)} more)" if rest else first
