"""Actors and critics: tensordict's modules with the usual keys filled in."""

from collections.abc import Callable, Mapping, Sequence

import torch
from tensordict.nn import (
    CompositeDistribution,
    ProbabilisticTensorDictModule,
    ProbabilisticTensorDictSequential,
    TensorDictModule,
    TensorDictModuleBase,
    TensorDictSequential,
)
from tensordict.utils import NestedKey
from torch import Tensor

from canter.data.composite import Composite
from canter.data.keys import Key, as_keys, missing_key
from canter.data.specs import Bounded, TensorSpec, Unbounded
from canter.modules.guarded import Guarded

Keys = Sequence[NestedKey]
Spec = TensorSpec | Composite


class Actor(TensorDictModule):
    """A deterministic policy: `module` reads `in_keys` and writes `out_keys`, by default "observation" and "action".
    `spec` describes the action.
    """

    def __init__(
        self,
        module: Callable[..., object],
        in_keys: Keys | None = None,
        out_keys: Keys | None = None,
        *,
        spec: Spec | None = None,
    ) -> None:
        super().__init__(module, in_keys or ["observation"], out_keys or ["action"])
        self.spec = spec_by_key(spec, self.out_keys[0])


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
