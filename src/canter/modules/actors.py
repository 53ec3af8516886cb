"""Actors and critics: tensordict's modules with the usual keys filled in."""

from collections.abc import Callable, Mapping, Sequence

import torch
from numpy.typing import ArrayLike
from tensordict import TensorDictBase
from tensordict.nn import (
    CompositeDistribution,
    ProbabilisticTensorDictModule,
    ProbabilisticTensorDictSequential,
    TensorDictModule,
    TensorDictModuleBase,
    TensorDictSequential,
)
from tensordict.utils import NestedKey
from torch import Tensor, nn

from canter.data.composite import Composite
from canter.data.keys import Key, as_keys, missing_key
from canter.data.specs import Bounded, TensorSpec, Unbounded
from canter.modules.distributions import squashed
from canter.modules.guarded import Guarded

Keys = Sequence[NestedKey]
Spec = TensorSpec | Composite


class SafeModule(TensorDictModule):
    """`module`, from `in_keys` to `out_keys`. `spec` describes the first of those, or any by key, and with `safe` they
    are projected onto it.
    """

    def __init__(
        self, module: Callable[..., object], in_keys: Keys, out_keys: Keys, spec: Spec | None = None, safe: bool = False
    ) -> None:
        super().__init__(module, in_keys, out_keys)
        self.spec = spec_by_key(spec, self.out_keys[0])
        if safe and spec is None:
            raise ValueError("safe=True needs a spec to project onto.")
        if safe:
            self.register_forward_hook(_project)


def _project(module: SafeModule, _: object, output: TensorDictBase | Tensor | tuple[Tensor, ...]) -> object:
    assert module.spec is not None
    if isinstance(output, TensorDictBase):
        return module.spec.project(output)
    values = zip(module.out_keys, output if isinstance(output, tuple) else [output], strict=True)
    projected = tuple(module.spec[key].project(value) if key in module.spec else value for key, value in values)
    return projected if isinstance(output, tuple) else projected[0]


class SafeSequential(TensorDictSequential):
    """Modules one after the other, as in a `TensorDictSequential`."""

    @property
    def spec(self) -> Composite:
        """All of theirs."""
        specs = [getattr(part, "spec", None) for part in self.module]
        return Composite({key: leaf for x in specs if isinstance(x, Composite) for key, leaf in x.items(True, True)})


class _Squash(nn.Module):
    low: Tensor
    high: Tensor

    def __init__(self, bounds: tuple[ArrayLike, ArrayLike], inside: bool) -> None:
        super().__init__()
        self.inside, (low, high) = inside, bounds
        for name, bound in (("low", low), ("high", high)):
            self.register_buffer(name, torch.as_tensor(bound).to(torch.get_default_dtype()), persistent=False)
        if not ((self.low < self.high).all() and (self.high - self.low).isfinite().all()):
            raise ValueError(f"TanhModule needs finite bounds with low < high, not {low!s} and {high!s}.")

    def forward(self, x: Tensor) -> Tensor:
        return squashed(x, self.low, self.high, self.inside)


class TanhModule(TensorDictSequential):
    """Squashes each of `in_keys` into its `out_keys`, or in place, within `spec`, or else from `low` to `high`, which
    are -1 and 1 by default. With `clamp`, a result never lies quite on a bound.
    """

    def __init__(
        self,
        in_keys: Keys,
        out_keys: Keys | None = None,
        *,
        spec: Spec | None = None,
        low: ArrayLike | None = None,
        high: ArrayLike | None = None,
        clamp: bool = False,
    ) -> None:
        if spec is not None and not (low is None and high is None):
            raise ValueError("Give TanhModule a spec, or low and high, but not both.")
        targets, given = as_keys(out_keys or in_keys), (-1 if low is None else low, 1 if high is None else high)
        squashes = [_Squash(given if spec is None else bounds_of(action_leaf(spec, x)), clamp) for x in targets]
        parts = zip(squashes, as_keys(in_keys), targets, strict=True)
        super().__init__(*(TensorDictModule(squash, [source], [target]) for squash, source, target in parts))
        self.spec = Composite(dict.fromkeys(targets, spec)) if isinstance(spec, TensorSpec) else spec


class Actor(SafeModule):
    """A deterministic policy: `module` reads `in_keys` and writes `out_keys`, by default "observation" and "action".
    `spec` describes the action, which with `safe` is projected onto it.
    """

    def __init__(
        self,
        module: Callable[..., object],
        in_keys: Keys | None = None,
        out_keys: Keys | None = None,
        *,
        spec: Spec | None = None,
        safe: bool = False,
    ) -> None:
        super().__init__(module, in_keys or ["observation"], out_keys or ["action"], spec, safe)


class ProbabilisticActor(Guarded, ProbabilisticTensorDictSequential):
    """`module` writes the distribution's parameters under `in_keys`, and an action is drawn from them. It is written
    to `out_keys`, by default "action", and `spec` describes it. Other `kwargs` go to `ProbabilisticTensorDictModule`:
    `distribution_class`, `distribution_kwargs`, `return_log_prob`, `log_prob_key`, `default_interaction_type` and more.
    """

    def __init__(
        self,
        module: TensorDictModuleBase,
        in_keys: Keys | Mapping[str, NestedKey],
        out_keys: Keys | None = None,
        *,
        spec: Spec | None = None,
        **kwargs: object,
    ) -> None:
        if out_keys is None and kwargs.get("distribution_class") is not CompositeDistribution:
            out_keys = ["action"]
        head = ProbabilisticTensorDictModule(in_keys, out_keys, **kwargs)
        super().__init__(module, head)
        self.spec = spec_by_key(spec, head.out_keys[0])
        self._fixed = (*kwargs, "distribution_kwargs", "return_log_prob", "default_interaction_type")  # The head's.


class ValueOperator(TensorDictModule):
    """A critic: `module` reads `in_keys`, by default "observation", and writes `out_keys`. That is by default
    "state_action_value" if it reads "action", and "state_value" if not.
    """

    def __init__(
        self, module: Callable[..., object], in_keys: Keys | None = None, out_keys: Keys | None = None
    ) -> None:
        in_keys = in_keys or ["observation"]
        default = "state_action_value" if "action" in as_keys(in_keys) else "state_value"
        super().__init__(module, in_keys, out_keys or [default])


class ActorValueOperator(Guarded, TensorDictSequential):
    """An actor, `policy_operator`, and a critic, `value_operator`, on one trunk, `common_operator`.
    `get_policy_operator` and `get_value_operator` give each with the trunk, `get_policy_head` and `get_value_head`
    without it.
    """

    _fixed = "common_operator", "policy_operator", "value_operator"

    def __init__(
        self,
        common_operator: TensorDictModuleBase,
        policy_operator: TensorDictModuleBase,
        value_operator: TensorDictModuleBase,
    ) -> None:
        super().__init__(common_operator, policy_operator, value_operator)

    def get_policy_operator(self) -> TensorDictModuleBase:
        trunk, policy, _ = self.module
        if isinstance(policy, ProbabilisticTensorDictSequential):
            return ProbabilisticTensorDictSequential(trunk, *policy.module)
        return TensorDictSequential(trunk, policy)

    def get_value_operator(self) -> TensorDictModuleBase:
        return TensorDictSequential(self.module[0], self.module[2])

    def get_policy_head(self) -> TensorDictModuleBase:
        return self.module[1]

    def get_value_head(self) -> TensorDictModuleBase:
        return self.module[2]


class ActorCriticWrapper(Guarded, TensorDictSequential):
    """An actor, `policy_operator`, and then a critic, `value_operator`, which share no trunk.
    `get_policy_operator` and `get_value_operator` give each.
    """

    _fixed = "policy_operator", "value_operator"

    def __init__(self, policy_operator: TensorDictModuleBase, value_operator: TensorDictModuleBase) -> None:
        super().__init__(policy_operator, value_operator)

    def get_policy_operator(self) -> TensorDictModuleBase:
        return self.module[0]

    def get_value_operator(self) -> TensorDictModuleBase:
        return self.module[1]


def spec_by_key(spec: Spec | None, key: Key) -> Composite | None:
    return spec if spec is None or isinstance(spec, Composite) else Composite({key: spec})


def action_leaf(spec: Spec | None, key: Key) -> TensorSpec | None:
    """The spec of the action under `key`, from a leaf spec, a Composite or None."""
    if not isinstance(spec, Composite):
        return spec
    leaves = dict(spec.items(True, True))
    if key not in leaves and len(leaves) != 1:
        raise missing_key(key, leaves, "The action spec")
    return leaves[key] if key in leaves else leaves.popitem()[1]


def bounds_of(spec: TensorSpec | None) -> tuple[Tensor, Tensor]:
    """A continuous spec's low and high, without leading dimensions that only repeat them, as for many envs."""
    if not isinstance(spec, Bounded | Unbounded):
        raise ValueError(f"A continuous action spec is needed, not {spec}.")
    if isinstance(spec, Unbounded):
        return torch.tensor(-torch.inf), torch.tensor(torch.inf)
    low, high = spec.low, spec.high
    while low.ndim and (low == low[0]).all() and (high == high[0]).all():
        low, high = low[0], high[0]
    return low.clone(), high.clone()
