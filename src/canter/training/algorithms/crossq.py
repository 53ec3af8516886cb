"""CrossQ (Bhatt et al., 2024)."""

from canter.training.algorithms.soft_learner import SoftLearner
from canter.training.settings.off_policy import CrossQSettings


class CrossQ(SoftLearner[CrossQSettings]):
    """With batch norm over a step and its next together, the critics are stable without target networks."""
