"""From a module to its steps, and what two modules' steps have in common."""

from collections.abc import Sequence

from tensordict.nn import (
    CompositeDistribution,
    ProbabilisticTensorDictModule,
    ProbabilisticTensorDictSequential,
    TensorDictModule,
    TensorDictModuleBase,
    TensorDictSequential,
)
from torch import nn

from canter.data.keys import Key, as_keys, beside, path_of
from canter.graphs.tracing import has_hooks
from canter.modules.program.steps import Call, Draw, Opaque, Step

_WIRED = TensorDictModuleBase, nn.ModuleList, nn.ModuleDict


def _behaves_as(module: TensorDictModuleBase, base: type[nn.Module], *methods: str) -> bool:
    return (
        isinstance(module, base)
        and all(getattr(type(module), name) is getattr(base, name) for name in ("forward", "__call__", *methods))
        and not has_hooks(module)
        and getattr(module, "inplace", None) in (None, True)
    )


def _is_chain(module: TensorDictModuleBase) -> bool:
    if _behaves_as(module, ProbabilisticTensorDictSequential, "get_dist", "get_dist_params"):
        if not getattr(module, "_requires_sample", True):
            return False
    elif not _behaves_as(module, TensorDictSequential):
        return False
    return not module.partial_tolerant and not module._select_before_return


def flatten(module: TensorDictModuleBase) -> list[Step]:
    """The steps that do what calling `module` on a TensorDict does. What is not understood (a function, a subclass
    that changes `forward`, hooks, keyword inputs, selected outputs) becomes one `Opaque` step.
    """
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
            log_prob = as_keys(module.log_prob_keys)[0] if module.return_log_prob else log_prob_key(actions[0])
            return [Draw(module, tuple(as_keys(module.in_keys)), names, actions[0], log_prob)]
    return [Opaque(module)]


def wiring_of(module: object) -> tuple[object, ...]:
    """What `flatten` goes by. It compares unequal once a part, a key or a hook has been put in or replaced."""
    if not isinstance(module, _WIRED):
        return (module,)
    state = vars(module)
    keys = *state.get("in_keys", ()), *state.get("_out_keys_apparent", ())
    return module, has_hooks(module), keys, state.get("module"), *map(wiring_of, state["_modules"].values())


def log_prob_key(action: Key) -> Key:
    """Where the log-probability of `action` is by default."""
    return beside(action, f"{path_of(action)[-1]}_log_prob")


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


def shared_steps(first: Sequence[Step], second: Sequence[Step]) -> int:
    """How many steps `first` and `second` both start with, short of any draw: a trunk, which need run only once."""
    differing = (i for i, (a, b) in enumerate(zip(first, second, strict=False)) if a != b or isinstance(a, Draw))
    return next(differing, min(len(first), len(second)))
