"""Choosing the device and the thread count by the size of the work, and seeing that it fits."""

import contextlib
import math
import os
import shutil
import sys
from collections.abc import Iterable

import torch

from canter.data.room import ALWAYS_FITS, free_memory
from canter.errors import InputError
from canter.graphs.cpu import cpu_graphs
from canter.processes.process import usable_cores
from canter.training.agents.sizes import Sizes, batch_rows
from canter.training.agents.task import Task
from canter.training.settings.base import AgentSettings, Settings
from canter.training.settings.multi_agent import VMAS, UnitySettings
from canter.training.sources.budget import CPU, Agents, check, networks, player_needs, training_needs
from canter.training.sources.env_watch import early_needs
from canter.training.sources.envs import COMPILED, TORCH, EnvSource

# Multiply-adds in one pass over a batch. 64 x 64 at batch 256 is 2**20, and 256 x 256 is 2**24.
_WORTH_A_GPU = 1 << 23
_WORTH_A_THREAD = 1 << 26
_GRAPH_COPIES = 5  # Of the weights and Adam's state, that recording and checking a graph may hold at once.
_CONVOLUTION = 4  # What one of its multiply-adds counts for, so that Atari's frames at batch 32 get 16 threads.


def work_of(settings: AgentSettings, agents: Agents, envs: int) -> float:
    """Of one network's pass over a gradient step's batch, for the group that has the most."""
    steps = envs * vars(settings).get("rollout_steps", 0)
    return max(
        (
            max(map(sizes.weights, (settings.actor_widths, settings.critic_widths)))
            + _CONVOLUTION * sizes.convolution_work
        )
        * batch_rows(settings, steps * count)
        for sizes, count in agents
    )


def check_first(settings: AgentSettings, source: EnvSource) -> None:
    """Refuse what can be refused before there is an env. Compiled envs and Unity's players are made all at once."""
    if settings.device != "auto":
        choose_device(settings)
    envs = max(vars(settings).get("num_envs", 1), settings.workers)
    if isinstance(settings, UnitySettings):
        agents = [(Sizes(), max(settings.max_agents, 1))]
        check([*early_needs(settings, agents, envs), *player_needs(settings, envs)], settings)
    elif isinstance(source, str) and source.startswith((COMPILED, TORCH, VMAS)):
        check(early_needs(settings, [(Sizes(), 1)], envs), settings)


def prepare(settings: AgentSettings, agents: Agents, envs: int, stack: contextlib.ExitStack) -> torch.device:
    """Set the threads for training on `envs` envs, and return its device, unless it cannot fit there."""
    work = work_of(settings, agents, envs)
    device = choose_device(settings, work)
    check(needs := training_needs(settings, agents, envs, device), settings)
    torch.set_num_threads(choose_threads(settings, work))
    if settings.graphs and device == CPU:
        held = sum(networks(settings, sizes, training=True).size for sizes, _ in agents)
        if held > ALWAYS_FITS and sum(need.size for need in needs) + _GRAPH_COPIES * held > free_memory():
            print("canter: recording graphs would not fit in memory, so the update runs without.", file=sys.stderr)
            stack.enter_context(cpu_graphs(False))
    return device


def set_threads_as_trained(settings: Settings, tasks: Iterable[Task] = ()) -> None:
    """For a trained policy, which gives the same bits only with the same threads. A language model has no `tasks`."""
    work = math.inf
    if isinstance(settings, AgentSettings):
        work = work_of(settings, [(Sizes.of(task), 1) for task in tasks], vars(settings).get("num_envs", 1))
    torch.set_num_threads(choose_threads(settings, work))


def choose_device(settings: Settings, work: float = math.inf) -> torch.device:
    name = settings.device
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() and work >= _WORTH_A_GPU else "cpu"
    try:
        probe = torch.zeros(1, device=name)
        probe.cpu()
    except (RuntimeError, AssertionError, ImportError) as error:
        raise InputError(f"Cannot use the device {name!r}: {str(error).splitlines()[0]}") from error
    return probe.device


def choose_threads(settings: Settings, work: float = math.inf) -> int:
    """One thread, unless each further one gets enough arithmetic to outweigh waking it. At most what torch has now."""
    if settings.threads:
        return settings.threads
    free = usable_cores() // int(os.environ.get("LOCAL_WORLD_SIZE", settings.learners)) - (
        settings.workers if isinstance(settings, AgentSettings) else 0
    )
    return int(max(1, min(torch.get_num_threads(), free, work / _WORTH_A_THREAD)))


def has_cxx_compiler() -> bool:
    """Whether `torch.compile` will find the compiler that it builds its kernels with."""
    names = [os.environ["CXX"]] if "CXX" in os.environ else ["g++", "clang++", "cl"]
    return any(shutil.which(name) for name in names)
