"""Envs, batches of envs, transforms and simulators."""

from canter.envs.base import EnvBase
from canter.envs.libs.dm_control import DMControlEnv
from canter.envs.libs.envpool import MultiThreadedEnv
from canter.envs.libs.gym import GymEnv, GymWrapper
from canter.envs.serial import SerialEnv
from canter.envs.transforms import (
    Compose,
    DoubleToFloat,
    InitTracker,
    ObservationNorm,
    RewardSum,
    StepCounter,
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

__all__ = [
    "Compose",
    "DMControlEnv",
    "DoubleToFloat",
    "EnvBase",
    "ExplorationType",
    "GymEnv",
    "GymWrapper",
    "InitTracker",
    "MultiThreadedEnv",
    "ObservationNorm",
    "RewardSum",
    "SerialEnv",
    "StepCounter",
    "Transform",
    "TransformedEnv",
    "VecNorm",
    "check_env_specs",
    "exploration_type",
    "set_exploration_type",
    "step_mdp",
]
