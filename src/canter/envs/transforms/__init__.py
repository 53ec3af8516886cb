"""Transforms: changes to what an env returns or is given."""

from canter.envs.transforms.action import ActionMask, FrameSkipTransform
from canter.envs.transforms.atari import EndOfLifeTransform, NoopResetEnv
from canter.envs.transforms.base import Transform
from canter.envs.transforms.compose import Compose
from canter.envs.transforms.concat import CatFrames, CatTensors
from canter.envs.transforms.dtype import DoubleToFloat
from canter.envs.transforms.elementwise import ClipTransform, SignTransform
from canter.envs.transforms.episode import InitTracker, RewardSum, StepCounter
from canter.envs.transforms.hiding import ExcludeTransform, RenameTransform
from canter.envs.transforms.image import GrayScale, Resize, ToTensorImage
from canter.envs.transforms.normalize import ObservationNorm, VecNorm
from canter.envs.transforms.primer import TensorDictPrimer
from canter.envs.transforms.reward import RewardClipping, RewardScaling
from canter.envs.transforms.shapes import BatchSizeTransform, UnsqueezeTransform
from canter.envs.transforms.stored import NextObservationDelta, NextStateReconstructor, RandomCropTensorDict
from canter.envs.transforms.transformed import TransformedEnv

__all__ = [
    "ActionMask",
    "BatchSizeTransform",
    "CatFrames",
    "CatTensors",
    "ClipTransform",
    "Compose",
    "DoubleToFloat",
    "EndOfLifeTransform",
    "ExcludeTransform",
    "FrameSkipTransform",
    "GrayScale",
    "InitTracker",
    "NextObservationDelta",
    "NextStateReconstructor",
    "NoopResetEnv",
    "ObservationNorm",
    "RandomCropTensorDict",
    "RenameTransform",
    "Resize",
    "RewardClipping",
    "RewardScaling",
    "RewardSum",
    "SignTransform",
    "StepCounter",
    "TensorDictPrimer",
    "ToTensorImage",
    "Transform",
    "TransformedEnv",
    "UnsqueezeTransform",
    "VecNorm",
]
