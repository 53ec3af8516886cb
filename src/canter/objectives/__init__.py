"""Value estimators, losses and the optimiser."""

from canter.objectives.a2c import A2CLoss
from canter.objectives.adam import FlatAdam
from canter.objectives.loss import LossModule, ValueEstimators
from canter.objectives.ppo import ClipPPOLoss
from canter.objectives.reinforce import ReinforceLoss
from canter.objectives.value import (
    GAE,
    generalized_advantage_estimate,
    td0_return_estimate,
    td1_return_estimate,
    td_lambda_return_estimate,
    vec_generalized_advantage_estimate,
    vec_td1_return_estimate,
    vec_td_lambda_return_estimate,
)

__all__ = [
    "GAE",
    "A2CLoss",
    "ClipPPOLoss",
    "FlatAdam",
    "LossModule",
    "ReinforceLoss",
    "ValueEstimators",
    "generalized_advantage_estimate",
    "td0_return_estimate",
    "td1_return_estimate",
    "td_lambda_return_estimate",
    "vec_generalized_advantage_estimate",
    "vec_td1_return_estimate",
    "vec_td_lambda_return_estimate",
]
