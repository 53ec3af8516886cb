"""Transforms: changes to what an env returns or is given."""

from canter.envs.transforms.base import Compose, Transform
from canter.envs.transforms.dtype import DoubleToFloat
from canter.envs.transforms.episode import InitTracker, RewardSum, StepCounter
from canter.envs.transforms.normalize import ObservationNorm, VecNorm
from canter.envs.transforms.transformed import TransformedEnv

__all__ = [
    "Compose",
    "DoubleToFloat",
    "InitTracker",
    "ObservationNorm",
    "RewardSum",
    "StepCounter",
    "Transform",
    "TransformedEnv",
    "VecNorm",
]
