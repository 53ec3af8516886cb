"""A `tensordict.nn` module, flattened into steps that work on a plain dictionary of tensors.

The steps call the user's own networks. A module that is not understood (a subclass that changes
`forward`, hooks, keyword inputs, selected outputs) becomes one step that is called on a TensorDict.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from tensordict import TensorDictBase
from tensordict.nn import (
    CompositeDistribution,
    InteractionType,
    ProbabilisticTensorDictModule,
    ProbabilisticTensorDictSequential,
    TensorDictModule,
    TensorDictSequential,
)
from tensordict.nn.probabilistic import interaction_type
from torch import Tensor, nn

from canter.data.keys import (
    Groups,
    Key,
    Leaves,
    as_keys,
    beside,
    inside,
    leaves_of,
    missing_key,
    nest,
    path_of,
)
from canter.graphs.tracing import has_hooks
from canter.modules import distributions

# torch's class spends longer checking its arguments than sampling. Canter's draws the same numbers.
_LIGHTER: dict[Any, Any] = {torch.distributions.Categorical: distributions.Categorical}


@dataclass(frozen=True)
class Batch:
    """What it takes to turn the values back into a TensorDict."""

    size: Sequence[int]
    groups: Groups | None = None


BatchShape = Batch


@dataclass(frozen=True)
class Opaque:
    """Anything that takes a TensorDict."""

    module: Callable[..., Any]

    def __call__(self, values: Leaves, batch: Batch) -> None:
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

    function: Callable[..., Any]
    inputs: tuple[Key, ...]
    outputs: tuple[Key, ...]

    def __call__(self, values: Leaves, batch: Batch) -> None:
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

    def _call_irregular(self, values: Leaves, batch: Batch) -> Any:
        """Some input is a nested TensorDict, a Python object, or absent, which passes None."""
        data = nest(values, batch.size, None, batch.groups)
        absent = [key for key in self.inputs if data.get(key, None) is None]
        try:
            return self.function(*[None if key in absent else data[key] for key in self.inputs])
        except (TypeError, AttributeError) as error:
            if absent:
                raise missing_key(absent[0], values, type(self.function).__name__) from error
            raise

    def _write(self, result: Any, values: Leaves, batch: Batch) -> None:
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

    module: Any  # A ProbabilisticTensorDictModule.
    inputs: tuple[Key, ...]
    names: tuple[str, ...]
    action: Key
    log_prob: Key

    def distribution(self, values: Leaves) -> Any:
        family, options, params = self.module.distribution_class, self.module.distribution_kwargs, {}
        for name, key in zip(self.names, self.inputs, strict=True):
            if key not in values:
                raise missing_key(key, values, "The action distribution")
            params[name] = values[key]
        return (family if options else _LIGHTER.get(family, family))(**params, **options)

    def __call__(self, values: Leaves, batch: Batch) -> None:
        module = self.module
        mode = interaction_type() or module.default_interaction_type
        for key in self.inputs:
            if key not in values and inside(values, key):
                return Opaque(module)(values, batch)
        dist = self.distribution(values)
        if mode is InteractionType.RANDOM and isinstance(dist, distributions._Light):
            action = dist.rsample() if dist.has_rsample else dist.sample()
        elif mode is InteractionType.DETERMINISTIC and hasattr(type(dist), "deterministic_sample"):
            action = dist.deterministic_sample
        else:
            return Opaque(module)(values, batch)
        values[self.action] = action
        if module.return_log_prob:
            values[self.log_prob] = dist.log_prob(action)


Step = Opaque | Call | Draw


def _behaves_as(module: Any, base: Any, *methods: str) -> bool:
    return (
        isinstance(module, base)
        and all(getattr(type(module), name) is getattr(base, name) for name in ("forward", "__call__", *methods))
        and not has_hooks(module)
        and getattr(module, "inplace", None) in (None, True)
    )


def _is_chain(module: Any) -> bool:
    if _behaves_as(module, ProbabilisticTensorDictSequential, "get_dist", "get_dist_params"):
        if not getattr(module, "_requires_sample", True):
            return False
    elif not _behaves_as(module, TensorDictSequential):
        return False
    return not module.partial_tolerant and not module._select_before_return


def flatten(module: Any) -> list[Step]:
    """The steps that do what calling `module` on a TensorDict does."""
    if _is_chain(module):
        parts = module.module.values() if isinstance(module.module, nn.ModuleDict) else module.module
        return [step for part in parts for step in flatten(part)]
    if _behaves_as(module, TensorDictModule, "_call_module", "_write_to_tensordict"):
        plain = not (module._kwargs or module.method or module.strict or module._get_kwargs)
        if plain and module.out_keys == module.out_keys_source:
            return [Call(module.module, tuple(as_keys(module.in_keys)), tuple(as_keys(module.out_keys)))]
    if _behaves_as(module, ProbabilisticTensorDictModule, "get_dist", "_dist_sample"):
        family, actions = module.distribution_class, as_keys(module.dist_sample_keys)
        composite = isinstance(family, type) and issubclass(family, CompositeDistribution)
        seeded = getattr(module, "_generator", None) or getattr(module, "_generator_key", None)
        if len(actions) == 1 and not (composite or seeded or module.num_samples):
            names = tuple(path_of(key)[-1] for key in as_keys(module.dist_keys))
            return [Draw(module, tuple(as_keys(module.in_keys)), names, actions[0], log_prob_keys(module)[0])]
    return [Opaque(module)]


def log_prob_keys(module: Any) -> list[Key]:
    """Where a probabilistic module's log-probabilities go, whether or not it writes them."""
    if module.return_log_prob:
        return as_keys(module.log_prob_keys)
    return [beside(key, f"{path_of(key)[-1]}_log_prob") for key in as_keys(module.dist_sample_keys)]


def run(steps: Sequence[Step], values: Leaves, batch: Batch) -> Leaves:
    """Run the steps in order, adding what they write to `values`."""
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


def _keys_of(module: object, name: str) -> list[Key]:
    return as_keys(getattr(module, name, None) or [])


def borrowed_from(actor: Sequence[Step], critic: object, action: Sequence[Key]) -> tuple[list[Key], list[Step]]:
    """The features that a critic reads but leaves to the actor to compute, and the actor's steps that lead to them.

    What the actor is given, such as an observation that it rescales under the same key, is no feature.
    """
    wanted, ends = [key for key in _keys_of(critic, "in_keys") if key not in action], {}
    for i, step in enumerate(actor):
        if isinstance(step, Draw):
            break
        reads = step.inputs if isinstance(step, Call) else _keys_of(step.module, "in_keys")
        writes = step.outputs if isinstance(step, Call) else _keys_of(step.module, "out_keys")
        wanted = [key for key in wanted if key in ends or key not in reads]
        ends.update({key: i + 1 for key in writes if key in wanted})
    return list(ends), list(actor[: max(ends.values(), default=0)])


def split_trunk(first: Sequence[Step], second: Sequence[Step]) -> tuple[list[Step], list[Step], list[Step]]:
    """The steps that two programs start with, and what is left of each, so that a trunk runs once."""
    shared = 0
    while shared < min(len(first), len(second)) and first[shared] == second[shared]:
        if isinstance(first[shared], Draw):
            break
        shared += 1
    return list(first[:shared]), list(first[shared:]), list(second[shared:])
