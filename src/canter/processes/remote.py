"""An object that lives elsewhere, whose methods are called one at a time and may fail or never return."""

import math
import pickle
import random
import secrets
import time
import traceback
from collections.abc import Sequence
from typing import Any, Protocol, TypeVar

import cloudpickle
import numpy as np
import torch

from canter.data.columns import Row
from canter.errors import CanterError, InputError

RemoteT = TypeVar("RemoteT", bound="Remote")
Reply = tuple[Any, Any]  # Whatever the method returns, and a row or None.
DEFAULT_TIMEOUT = 600.0
START_SECONDS = 120.0  # The least time allowed for starting, which may import torch and a simulator.


class WorkerError(CanterError, RuntimeError):
    """A worker raised, died or stopped answering, as `message` tells. `worker` is its number."""

    def __init__(self, message: str, worker: int | None = None) -> None:
        super().__init__(message)
        self.worker = worker


class Hosted(Protocol):
    """What a worker holds. Its other methods take and return a value and a row, either of which may be None."""

    def describe(self) -> object: ...
    def close(self) -> None: ...


class Remote:
    """The caller's end. A new one is `busy` with making its `Hosted`, and answers with that object's `describe`."""

    def __init__(self, index: int, name: str, timeout: float | None) -> None:
        if timeout is not None and not timeout > 0:
            raise ValueError(f"timeout must be a positive number of seconds, or None, not {timeout}.")
        self.index, self.name, self.timeout = index, name, timeout or math.inf
        self._expect(max(self.timeout, START_SECONDS))

    def send(self, method: str, value: object = None, row: Row | None = None) -> None:
        raise NotImplementedError

    def receive(self) -> Reply:
        """Called once `answered` has named it. The row is only good until the next `send`."""
        raise NotImplementedError

    @classmethod
    def ready(cls: type[RemoteT], remotes: Sequence[RemoteT], seconds: float) -> list[RemoteT]:
        """Those that have answered or died, as soon as there is one, or none after `seconds`."""
        raise NotImplementedError

    @classmethod
    def close_all(cls: type[RemoteT], remotes: Sequence[RemoteT], seconds: float) -> None:
        """Let them close their objects for up to `seconds`, and then kill what is left."""
        raise NotImplementedError

    def _expect(self, seconds: float) -> None:
        self.busy, self.allowed, self.deadline = True, seconds, time.monotonic() + seconds

    def error(self, what: str) -> WorkerError:
        return WorkerError(f"{self.name} {what}", self.index)


def answered(remotes: Sequence[RemoteT], wait: bool = True) -> list[RemoteT]:
    """The busy remotes that have something to `receive`. Raises for one that is past its time."""
    while True:
        deadline = min([remote.deadline for remote in remotes])
        found = remotes[0].ready(remotes, min(max(deadline - time.monotonic(), 0), 60) if wait else 0)
        if (now := time.monotonic()) >= deadline:
            for remote in remotes:
                if now >= remote.deadline and not remote.ready([remote], 0):
                    raise remote.error(f"timed out: it did not answer within {remote.allowed:g} seconds.")
        if found or not wait:
            return found


def pickled(value: object) -> bytes:
    try:
        return cloudpickle.dumps(value)
    except Exception as error:
        raise InputError(
            f"The env or the policy cannot be sent to a worker: {error}. Pass a function that makes the env."
        ) from error


def gather(remotes: Sequence[Remote]) -> list[Reply]:
    """Every reply, in order. A fault is raised when it happens, however slow the others are."""
    replies, waiting = {}, list(remotes)
    while waiting:
        for remote in answered(waiting):
            replies[remote] = remote.receive()
            waiting.remove(remote)
    return [replies[remote] for remote in remotes]


def describe_error(error: Exception) -> str:
    """How the message of a `WorkerError` goes on after the worker's name."""
    return f"raised {type(error).__name__}: {error}\n\n{''.join(traceback.format_exception(error))}"


def seed_globals(seed: int | None) -> None:
    """Seed torch, NumPy and Python: unrepeatably, without a `seed`."""
    seed = secrets.randbits(32) if seed is None else seed
    torch.manual_seed(seed)
    np.random.seed(seed)
    random.seed(seed)


def make_hosted(make: bytes) -> Hosted:
    """In a new worker, what the pickled function `make` returns. A forked one has its server's random state."""
    seed_globals(None)
    torch.set_num_threads(1)
    return pickle.loads(make)()
