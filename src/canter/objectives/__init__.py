"""Value estimators, losses and the optimiser."""

from canter.objectives.a2c import A2CLoss
from canter.objectives.adam import FlatAdam
from canter.objectives.cql import CQLLoss
from canter.objectives.crossq import CrossQLoss
from canter.objectives.ddpg import DDPGLoss
from canter.objectives.discrete import DiscreteCQLLoss, DiscreteIQLLoss, DiscreteSACLoss
from canter.objectives.dqn import DQNLoss, QuantileDQNLoss
from canter.objectives.iql import IQLLoss
from canter.objectives.loss import LossModule, ValueEstimators, default_value_kwargs, distance_loss
from canter.objectives.parameters import group_optimizers
from canter.objectives.ppo import ClipPPOLoss
from canter.objectives.qmixer import QMixerLoss
from canter.objectives.redq import REDQLoss, REDQLoss_deprecated
from canter.objectives.reinforce import ReinforceLoss
from canter.objectives.returns import Atoms, Quantiles
from canter.objectives.sac import SACLoss
from canter.objectives.targets import HardUpdate, SoftUpdate
from canter.objectives.td3 import TD3Loss
from canter.objectives.td3_bc import TD3BCLoss
from canter.objectives.tqc import TQCLoss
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
    "Atoms",
    "CQLLoss",
    "ClipPPOLoss",
    "CrossQLoss",
    "DDPGLoss",
    "DQNLoss",
    "DiscreteCQLLoss",
    "DiscreteIQLLoss",
    "DiscreteSACLoss",
    "FlatAdam",
    "HardUpdate",
    "IQLLoss",
    "LossModule",
    "QMixerLoss",
    "QuantileDQNLoss",
    "Quantiles",
    "REDQLoss",
    "REDQLoss_deprecated",
    "ReinforceLoss",
    "SACLoss",
    "SoftUpdate",
    "TD3BCLoss",
    "TD3Loss",
    "TQCLoss",
    "ValueEstimators",
    "default_value_kwargs",
    "distance_loss",
    "generalized_advantage_estimate",
    "group_optimizers",
    "td0_return_estimate",
    "td1_return_estimate",
    "td_lambda_return_estimate",
    "vec_generalized_advantage_estimate",
    "vec_td1_return_estimate",
    "vec_td_lambda_return_estimate",
]
