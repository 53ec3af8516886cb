"""Envs, batches of envs, transforms and simulators."""

from canter.envs import transforms, utils
from canter.envs.base import EnvBase
from canter.envs.compiled import CompiledEnv
from canter.envs.creator import EnvCreator
from canter.envs.libs.classic import TorchEnv
from canter.envs.libs.dm_control import DMControlEnv
from canter.envs.libs.envpool import MultiThreadedEnv
from canter.envs.libs.gym import GymEnv, GymWrapper, set_gym_backend
from canter.envs.libs.pettingzoo import PettingZooEnv, PettingZooWrapper
from canter.envs.libs.simulator import IsaacLabWrapper
from canter.envs.libs.unity.env import UnityMLAgentsEnv
from canter.envs.libs.vmas import VmasEnv
from canter.envs.parallel import ParallelEnv
from canter.envs.serial import SerialEnv
from canter.envs.transforms import *  # noqa: F403
from canter.envs.utils import *  # noqa: F403
from canter.processes.remote import WorkerError

__all__ = [
    "CompiledEnv",
    "DMControlEnv",
    "EnvBase",
    "EnvCreator",
    "GymEnv",
    "GymWrapper",
    "IsaacLabWrapper",
    "MultiThreadedEnv",
    "ParallelEnv",
    "PettingZooEnv",
    "PettingZooWrapper",
    "SerialEnv",
    "TorchEnv",
    "UnityMLAgentsEnv",
    "VmasEnv",
    "WorkerError",
    "set_gym_backend",
]
__all__ += transforms.__all__
__all__ += utils.__all__
