"""Networks, distributions, actors and exploration."""

from tensordict.nn import NormalParamExtractor

from canter.graphs import capture
from canter.modules.actors import Actor, ActorValueOperator, ProbabilisticActor, ValueOperator
from canter.modules.convnet import ConvNet
from canter.modules.distributions import IndependentNormal, MaskedCategorical, OneHotCategorical, TanhNormal
from canter.modules.exploration import AdditiveGaussianModule, EGreedyModule, OrnsteinUhlenbeckProcessModule
from canter.modules.mlp import MLP
from canter.modules.multi_agent import MultiAgentMLP
from canter.modules.q_value import QValueActor, QValueModule
from canter.modules.random_policy import RandomPolicy

__all__ = [
    "MLP",
    "Actor",
    "ActorValueOperator",
    "AdditiveGaussianModule",
    "ConvNet",
    "EGreedyModule",
    "IndependentNormal",
    "MaskedCategorical",
    "MultiAgentMLP",
    "NormalParamExtractor",
    "OneHotCategorical",
    "OrnsteinUhlenbeckProcessModule",
    "ProbabilisticActor",
    "QValueActor",
    "QValueModule",
    "RandomPolicy",
    "TanhNormal",
    "ValueOperator",
    "capture",
]
