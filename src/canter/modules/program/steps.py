"""The three kinds of step. Each calls the user's own module, and adds what that writes to a dictionary."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from tensordict import TensorDictBase
from tensordict.nn import InteractionType, ProbabilisticTensorDictModule
from tensordict.nn.probabilistic import interaction_type
from torch import Tensor, nn
from torch.distributions import Distribution

from canter.data.keys import Groups, Key, Leaves, inside, leaves_of, missing_key, nest
from canter.modules import distributions

# torch's class spends longer checking its arguments than sampling. Canter's draws the same numbers.
_LIGHTER: dict[type, type] = {torch.distributions.Categorical: distributions.Categorical}


@dataclass(frozen=True)
class BatchShape:
    """What leaves need to become a TensorDict again: its batch `size`, and the further dimensions of its `groups`."""

    size: Sequence[int]
    groups: Groups | None = None


@dataclass(frozen=True)
class Opaque:
    """Anything that takes a TensorDict."""

    module: Callable[..., object]

    def __call__(self, values: Leaves, batch: BatchShape) -> None:
        data = nest(values, batch.size, None, batch.groups)
        result = self.module(data)
        if isinstance(result, Tensor):
            values["action"] = result
        elif result is None or isinstance(result, TensorDictBase):
            values.update(leaves_of(data if result is None else result))
        else:
            raise TypeError(f"A policy must return a TensorDict or an action, not {type(result).__name__}.")


@dataclass(frozen=True)
class Call:
    """A function of tensors, with the keys that it reads and writes."""

    function: Callable[..., object]
    inputs: tuple[Key, ...]
    outputs: tuple[Key, ...]

    def __call__(self, values: Leaves, batch: BatchShape) -> None:
        arguments = []
        for key in self.inputs:
            if not isinstance(argument := values.get(key), Tensor):
                result = self._call_irregular(values, batch)
                break
            arguments.append(argument)
        else:
            result = self.function(*arguments)
        if isinstance(result, Tensor) and len(self.outputs) == 1:
            values[self.outputs[0]] = result
        else:
            self._write(result, values, batch)

    def _call_irregular(self, values: Leaves, batch: BatchShape) -> object:
        """Some input is a nested TensorDict, a Python object, or absent, which passes None."""
        data = nest(values, batch.size, None, batch.groups)
        absent = [key for key in self.inputs if data.get(key, None) is None]
        try:
            return self.function(*[None if key in absent else data[key] for key in self.inputs])
        except (TypeError, AttributeError) as error:
            if absent:
                raise missing_key(absent[0], values, type(self.function).__name__) from error
            raise

    def _write(self, result: object, values: Leaves, batch: BatchShape) -> None:
        if isinstance(result, Mapping) and all(key in result.keys() for key in self.outputs):  # noqa: SIM118
            result = tuple(result[key] for key in self.outputs)
        results = result if isinstance(result, tuple) else (result,)
        if len(results) != len(self.outputs):
            raise ValueError(f"A module returned {len(results)} values for the keys {list(self.outputs)}.")
        for key, value in zip(self.outputs, results, strict=True):
            if key == "_":
                continue
            if isinstance(value, Tensor):
                values[key] = value
            else:
                values.update(leaves_of(nest({}, batch.size).set(key, value)))


@dataclass(frozen=True)
class Draw:
    """The step that builds a distribution and draws an action from it."""

    module: ProbabilisticTensorDictModule
    inputs: tuple[Key, ...]
    names: tuple[str, ...]
    action: Key
    log_prob: Key

    def distribution(self, values: Leaves) -> Distribution:
        family, options, params = self.module.distribution_class, self.module.distribution_kwargs, {}
        for name, key in zip(self.names, self.inputs, strict=True):
            if key not in values:
                raise missing_key(key, values, "The action distribution")
            params[name] = values[key]
        return (family if options else _LIGHTER.get(family, family))(**params, **options)

    def __call__(self, values: Leaves, batch: BatchShape) -> None:
        module = self.module
        mode = interaction_type() or module.default_interaction_type
        for key in self.inputs:
            if key not in values and inside(values, key):
                return Opaque(module)(values, batch)
        dist: Any = self.distribution(values)
        if mode is InteractionType.RANDOM and isinstance(dist, distributions.LightDistribution):
            action = dist.rsample() if dist.has_rsample else dist.sample()
        elif mode is InteractionType.DETERMINISTIC and hasattr(type(dist), "deterministic_sample"):
            action = dist.deterministic_sample
        else:
            return Opaque(module)(values, batch)
        values[self.action] = action
        if module.return_log_prob:
            values[self.log_prob] = dist.log_prob(action)


Step = Opaque | Call | Draw


def run(steps: Sequence[Step], values: Leaves, batch: BatchShape) -> Leaves:
    """Run the `steps` in order on `values`, the leaves of a batch of shape `batch`, adding what they write."""
    for step in steps:
        step(values, batch)
    return values


def inputs_of(steps: Sequence[Step]) -> list[Key] | None:
    """The keys that the steps read before writing them, or None if some step does not say."""
    needed: dict[Key, None] = {}
    written: set[Key] = set()
    for step in steps:
        if isinstance(step, Opaque):
            return None
        needed.update({key: None for key in step.inputs if key not in written})
        written.update(step.outputs if isinstance(step, Call) else [step.action])
    return list(needed)


def networks_of(steps: Sequence[Step]) -> nn.ModuleList:
    """The modules that the steps call."""
    called = [step.function if isinstance(step, Call) else step.module for step in steps]
    return nn.ModuleList(module for module in called if isinstance(module, nn.Module))
