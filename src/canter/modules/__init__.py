"""Networks, distributions, actors and exploration."""

from tensordict.nn import NormalParamExtractor

from canter.modules.actors import Actor, ActorValueOperator, ProbabilisticActor, ValueOperator
from canter.modules.distributions import IndependentNormal, MaskedCategorical, OneHotCategorical, TanhNormal
from canter.modules.mlp import MLP
from canter.modules.random_policy import RandomPolicy

__all__ = [
    "MLP",
    "Actor",
    "ActorValueOperator",
    "IndependentNormal",
    "MaskedCategorical",
    "NormalParamExtractor",
    "OneHotCategorical",
    "ProbabilisticActor",
    "RandomPolicy",
    "TanhNormal",
    "ValueOperator",
]
