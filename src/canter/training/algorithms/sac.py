"""Soft actor-critic (Haarnoja et al., 2018), and its form for discrete actions (Christodoulou, 2019)."""

from canter.training.algorithms.soft_learner import SoftLearner
from canter.training.settings.off_policy import SACSettings


class SAC(SoftLearner[SACSettings]):
    """The actor maximises the least of the critics' values, and its own entropy."""
