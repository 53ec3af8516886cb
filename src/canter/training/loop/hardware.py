"""Choosing the device and the thread count by the size of the work."""

import math
import os
import shutil

import torch

from canter.errors import InputError
from canter.training.settings.base import AgentSettings, Settings

# Multiply-adds in one pass over a batch. 64 x 64 at batch 256 is 2**20, and 256 x 256 is 2**24.
_WORTH_A_GPU = 1 << 23
_WORTH_A_THREAD = 1 << 26


def work_of(settings: Settings, env: object) -> float:
    """Pixels count as huge."""
    return math.inf if isinstance(env, str) and env.startswith("ALE/") else settings.work


def choose_device(settings: Settings, env: object) -> torch.device:
    name = settings.device
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() and work_of(settings, env) >= _WORTH_A_GPU else "cpu"
    try:
        probe = torch.zeros(1, device=name)
        probe.cpu()
    except (RuntimeError, AssertionError, ImportError) as error:
        raise InputError(f"Cannot use the device {name!r}: {str(error).splitlines()[0]}") from error
    return probe.device


def choose_threads(settings: Settings, env: object) -> int:
    """One thread, unless each further one gets enough arithmetic to outweigh waking it."""
    if settings.threads:
        return settings.threads
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    free = min(torch.get_num_threads(), cores - (settings.workers if isinstance(settings, AgentSettings) else 0))
    return int(max(1, min(free, work_of(settings, env) / _WORTH_A_THREAD)))


def has_cxx_compiler() -> bool:
    """Whether `torch.compile` will find the compiler that it builds its kernels with."""
    names = [os.environ["CXX"]] if "CXX" in os.environ else ["g++", "clang++", "cl"]
    return any(shutil.which(name) for name in names)
