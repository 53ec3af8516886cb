"""Transforms: changes to what an env returns or is given."""

from canter.envs.transforms.action import ActionMask, FrameSkipTransform
from canter.envs.transforms.base import Compose, Transform, TransformedEnv
from canter.envs.transforms.concat import CatFrames, CatTensors
from canter.envs.transforms.dtype import DoubleToFloat
from canter.envs.transforms.episode import InitTracker, RewardSum, StepCounter
from canter.envs.transforms.image import GrayScale, Resize, ToTensorImage
from canter.envs.transforms.normalize import ObservationNorm, VecNorm
from canter.envs.transforms.primer import TensorDictPrimer
from canter.envs.transforms.reward import RewardClipping, RewardScaling

__all__ = [
    "ActionMask",
    "CatFrames",
    "CatTensors",
    "Compose",
    "DoubleToFloat",
    "FrameSkipTransform",
    "GrayScale",
    "InitTracker",
    "ObservationNorm",
    "Resize",
    "RewardClipping",
    "RewardScaling",
    "RewardSum",
    "StepCounter",
    "TensorDictPrimer",
    "ToTensorImage",
    "Transform",
    "TransformedEnv",
    "VecNorm",
]
