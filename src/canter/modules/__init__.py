"""Networks, distributions, actors and exploration."""

from tensordict.nn import NormalParamExtractor

from canter.graphs import capture
from canter.modules.actors import (
    Actor,
    ActorCriticWrapper,
    ActorValueOperator,
    ProbabilisticActor,
    SafeModule,
    SafeSequential,
    TanhModule,
    ValueOperator,
)
from canter.modules.batch_renorm import BatchRenorm1d
from canter.modules.convnet import ConvNet
from canter.modules.distributions import IndependentNormal, MaskedCategorical, OneHotCategorical, TanhDelta, TanhNormal
from canter.modules.exploration import AdditiveGaussianModule, EGreedyModule, OrnsteinUhlenbeckProcessModule
from canter.modules.mixers import QMixer, VDNMixer
from canter.modules.mlp import MLP
from canter.modules.multi_agent import MultiAgentMLP
from canter.modules.named_networks import DdpgMlpActor, DdpgMlpQNet, DuelingCnnDQNet
from canter.modules.q_value import QValueActor, QValueModule
from canter.modules.random_policy import RandomPolicy
from canter.modules.rnn import GRUModule, LSTMModule, recurrent_mode, set_recurrent_mode

__all__ = [
    "MLP",
    "Actor",
    "ActorCriticWrapper",
    "ActorValueOperator",
    "AdditiveGaussianModule",
    "BatchRenorm1d",
    "ConvNet",
    "DdpgMlpActor",
    "DdpgMlpQNet",
    "DuelingCnnDQNet",
    "EGreedyModule",
    "GRUModule",
    "IndependentNormal",
    "LSTMModule",
    "MaskedCategorical",
    "MultiAgentMLP",
    "NormalParamExtractor",
    "OneHotCategorical",
    "OrnsteinUhlenbeckProcessModule",
    "ProbabilisticActor",
    "QMixer",
    "QValueActor",
    "QValueModule",
    "RandomPolicy",
    "SafeModule",
    "SafeSequential",
    "TanhDelta",
    "TanhModule",
    "TanhNormal",
    "VDNMixer",
    "ValueOperator",
    "capture",
    "recurrent_mode",
    "set_recurrent_mode",
]
