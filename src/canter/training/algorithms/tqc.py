"""Truncated quantile critics (Kuznetsov et al., 2020)."""

from canter.training.algorithms.soft_learner import SoftLearner
from canter.training.settings.off_policy import TQCSettings


class TQC(SoftLearner[TQCSettings]):
    """Leaving out the highest of the critics' quantiles holds values down by less than taking their least does."""
