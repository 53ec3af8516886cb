"""Estimators by temporal differences. Their targets are GAE's, for a lambda of 0, of 1, or as given."""

from typing import Any

from tensordict.nn import TensorDictModuleBase

from canter.objectives.value.functional import Rate
from canter.objectives.value.gae import GAE


class TDLambdaEstimator(GAE):
    """The advantage is the TD(`lmbda`) return less the value. Its arguments are `GAE`'s."""


class TD0Estimator(GAE):
    """The target is r + `gamma` V(s'). `value_network` and the `options` are as for `GAE`."""

    def __init__(self, *, gamma: Rate, value_network: TensorDictModuleBase | None, **options: Any) -> None:
        super().__init__(gamma=gamma, lmbda=0.0, value_network=value_network, **options)


class TD1Estimator(GAE):
    """The target is the return, by `gamma`, to the end of a trace. `value_network` and `options` are as for `GAE`."""

    def __init__(self, *, gamma: Rate, value_network: TensorDictModuleBase | None, **options: Any) -> None:
        super().__init__(gamma=gamma, lmbda=1.0, value_network=value_network, **options)
