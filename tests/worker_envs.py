"""Envs and policies for worker processes, which import them from here, and a way to see what is left of those."""

import contextlib
import ctypes
import os
import random
import signal
import subprocess
import time
from pathlib import Path

import numpy as np
import psutil
import torch
from tensordict import NonTensorData, TensorDict
from tensordict.nn import TensorDictModule
from torch import nn

from canter.data import Bounded, Composite, NonTensor, Unbounded
from canter.data.keys import leaves_of
from canter.envs import EnvBase, GymWrapper
from tests.toy_envs import Counting


def counting(length=3):
    return GymWrapper(Counting(length))


def explode():
    raise ZeroDivisionError("the simulator blew up")


FAULTS = {
    "raise": explode,
    "kill": lambda: os.kill(os.getpid(), signal.SIGKILL),
    "terminate": lambda: os.kill(os.getpid(), signal.SIGTERM),
    "exit": lambda: os._exit(3),
    "block": lambda: time.sleep(600),
    "freeze": lambda: ctypes.PyDLL(None).system(b"trap '' TERM; sleep 600"),  # Holds the GIL, in a child's wait.
}


class Faulty(Counting):
    """Fails at its `at`th step. With a `folder`, it leaves notes there, and only the first env to get there fails."""

    def __init__(self, fault=None, at=3, length=1000, folder=None, child=False):
        super().__init__(length)
        self.fault, self.at, self.folder = fault, at, folder and Path(folder)
        self.child = subprocess.Popen(["sleep", "600"]) if child else None
        self.note("started")

    def note(self, what):
        if self.folder:
            (self.folder / f"{what}-{os.getpid()}").touch()

    def step(self, action):
        if self.fault and len(self.actions) + 1 == self.at and not (self.folder and noted(self.folder, "failed")):
            self.note("failed")
            FAULTS[self.fault]()
        return super().step(action)

    def close(self):
        self.note("closed")


def faulty(*args, **kwargs):
    return GymWrapper(Faulty(*args, **kwargs))


def noted(folder, what):
    """The ids of the processes that left this note."""
    return [int(path.name.split("-")[1]) for path in Path(folder).glob(f"{what}-*")]


class Chatty(EnvBase):
    """Says how far it is in a string, and in an object. Episodes last `length` steps."""

    def __init__(self, length=3):
        super().__init__()
        self.length = length
        self.observation_spec = Composite(
            count=Unbounded((1,)), text=NonTensor(example_data=""), info=Composite(seen=NonTensor(shape=()))
        )
        self.action_spec = Bounded(-1, 1, (1,))

    def observe(self, count):
        entries = {"count": torch.tensor([float(count)]), "text": f"{count} of {self.length}"}
        return TensorDict({**entries, "info": {"seen": NonTensorData(list(range(count)))}})

    def _reset(self, tensordict):
        return self.observe(0)

    def _step(self, tensordict):
        count = int(tensordict["text"].split()[0]) + 1
        return self.observe(count).update({"reward": torch.ones(1), "done": torch.tensor([count == self.length])})

    def _set_seed(self, seed):
        pass


class Noisy(EnvBase):
    """Draws from all three global generators. It seeds them if `seeds`, as envs written for TorchRL do."""

    def __init__(self, seeds=True):
        super().__init__()
        self.seeds = seeds
        self.observation_spec = Composite(x=Unbounded((3,)))
        self.action_spec = Bounded(-1, 1, (1,))

    def _reset(self, tensordict):
        return TensorDict({"x": torch.tensor([torch.rand(()).item(), np.random.rand(), random.random()])})

    def _step(self, tensordict):
        return self._reset(None).update({"reward": tensordict["action"], "done": torch.rand(1) < 0.2})

    def _set_seed(self, seed):
        if self.seeds:
            torch.manual_seed(seed)
            np.random.seed(seed)
            random.seed(seed)


class Telling(nn.Module):
    """Acts 0, and tells its parameter, its two buffers and its extra state."""

    def __init__(self):
        super().__init__()
        self.weight, self.extra = nn.Parameter(torch.zeros(())), 0.0
        self.register_buffer("mean", torch.zeros(()))
        self.register_buffer("epsilon", torch.zeros(()), persistent=False)

    def get_extra_state(self):
        return {"extra": self.extra}

    def set_extra_state(self, state):
        self.extra = state["extra"]

    def forward(self, x):
        told = torch.stack([self.weight, self.mean, self.epsilon, torch.tensor(self.extra)])
        return torch.tensor([True, False]).expand(*x.shape[:-1], 2), told.expand(*x.shape[:-1], 4)

    @torch.no_grad()
    def become(self, value):
        self.extra = value + 3.0
        for offset, tensor in enumerate([self.weight, self.mean, self.epsilon]):
            tensor.fill_(value + offset)


def telling():
    return TensorDictModule(Telling(), ["observation"], ["action", "told"])


def plain(data):
    """A TensorDict as lists, which compare exactly."""
    return {key: (value.tolist(), getattr(value, "dtype", None)) for key, value in leaves_of(data).items()}


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.02)


def running(processes):
    def runs(process):
        with contextlib.suppress(psutil.NoSuchProcess):
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE

    return [process for process in processes if runs(process)]


def family(pids):
    """These processes and all that they have started."""
    return [member for pid in pids for member in [psutil.Process(pid), *psutil.Process(pid).children(recursive=True)]]


def shared_memory():
    """This process's open and mapped mailboxes, on Linux."""
    links = [os.path.realpath(path) for path in Path("/proc/self/fd").glob("*")]
    maps = Path("/proc/self/maps").read_text().splitlines() if links else []
    return [entry for entry in links + maps if "memfd:canter" in entry]
