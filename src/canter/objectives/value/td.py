"""Estimators by temporal differences."""

from collections.abc import Callable
from typing import Any

from tensordict.nn import TensorDictModuleBase
from torch import Tensor

from canter.data.keys import Leaves
from canter.modules.program import BatchShape
from canter.objectives.value.functional import Rate, td_lambda_return_estimate
from canter.objectives.value.gae import GAE


class TDLambdaEstimator(GAE):
    """The advantage is the TD(`lmbda`) return less the value. Its arguments are `GAE`'s."""

    def _estimator(self, values: Leaves, batch: BatchShape) -> Callable[..., tuple[Tensor, Tensor]]:
        def estimate(gamma: Rate, value: Tensor, *steps: Tensor, time_dim: int) -> tuple[Tensor, Tensor]:
            target = td_lambda_return_estimate(gamma, self.lmbda, *steps, time_dim=time_dim)
            return target - value, target

        return estimate


class TD0Estimator(TDLambdaEstimator):
    """The target is r + `gamma` V(s'). `value_network` and the `options` are as for `GAE`."""

    def __init__(self, *, gamma: Rate, value_network: TensorDictModuleBase | None, **options: Any) -> None:
        super().__init__(gamma=gamma, lmbda=0.0, value_network=value_network, **options)


class TD1Estimator(TDLambdaEstimator):
    """The target is the return, by `gamma`, to the end of a trace. `value_network` and `options` are as for `GAE`."""

    def __init__(self, *, gamma: Rate, value_network: TensorDictModuleBase | None, **options: Any) -> None:
        super().__init__(gamma=gamma, lmbda=1.0, value_network=value_network, **options)
