"""XQC (Palenicek et al., 2025)."""

from canter.training.algorithms.soft_learner import SoftLearner
from canter.training.settings.off_policy import XQCSettings


class XQC(SoftLearner[XQCSettings]):
    """Batch norm, weights of unit length and a cross-entropy loss keep the critics' learning well conditioned."""
