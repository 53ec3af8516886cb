"""Envs, batches of envs, transforms and simulators."""

from canter.envs.base import EnvBase
from canter.envs.compiled import CompiledEnv
from canter.envs.libs.dm_control import DMControlEnv
from canter.envs.libs.envpool import MultiThreadedEnv
from canter.envs.libs.gym import GymEnv, GymWrapper
from canter.envs.libs.pettingzoo import PettingZooWrapper
from canter.envs.libs.unity.env import UnityMLAgentsEnv
from canter.envs.parallel import EnvCreator, ParallelEnv
from canter.envs.serial import SerialEnv
from canter.envs.transforms import (
    ActionMask,
    CatFrames,
    CatTensors,
    Compose,
    DoubleToFloat,
    FrameSkipTransform,
    GrayScale,
    InitTracker,
    ObservationNorm,
    Resize,
    RewardClipping,
    RewardScaling,
    RewardSum,
    StepCounter,
    TensorDictPrimer,
    ToTensorImage,
    Transform,
    TransformedEnv,
    VecNorm,
)
from canter.envs.utils import (
    ExplorationType,
    check_env_specs,
    exploration_type,
    set_exploration_type,
    step_mdp,
)
from canter.processes.remote import WorkerError

__all__ = [
    "ActionMask",
    "CatFrames",
    "CatTensors",
    "CompiledEnv",
    "Compose",
    "DMControlEnv",
    "DoubleToFloat",
    "EnvBase",
    "EnvCreator",
    "ExplorationType",
    "FrameSkipTransform",
    "GrayScale",
    "GymEnv",
    "GymWrapper",
    "InitTracker",
    "MultiThreadedEnv",
    "ObservationNorm",
    "ParallelEnv",
    "PettingZooWrapper",
    "Resize",
    "RewardClipping",
    "RewardScaling",
    "RewardSum",
    "SerialEnv",
    "StepCounter",
    "TensorDictPrimer",
    "ToTensorImage",
    "Transform",
    "TransformedEnv",
    "UnityMLAgentsEnv",
    "VecNorm",
    "WorkerError",
    "check_env_specs",
    "exploration_type",
    "set_exploration_type",
    "step_mdp",
]
