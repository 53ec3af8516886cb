"""Bringing a run's learners together: processes that rank 0 starts, or those of torchrun. And why they came apart."""

import contextlib
import itertools
import multiprocessing.connection
import os
import signal
import tempfile
import threading
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from functools import partial
from pathlib import Path

import cloudpickle
import torch
import torch.distributed as dist

from canter.errors import InputError, one_line
from canter.processes import ranks
from canter.processes.process import ABORT_SECONDS, CLOSE_SECONDS, Process, how_it_ended
from canter.processes.remote import START_SECONDS, WorkerError, describe_error, gather
from canter.training.loop.base import Loop
from canter.training.loop.stopping import Stop
from canter.training.loop.team import SHARED, follow, share_of
from canter.training.settings.base import Settings

Opener = Callable[[Settings], contextlib.AbstractContextManager[Loop]]  # Given a rank's settings.
_RUNS = itertools.count()  # Under torchrun, each run of a program meets under a name of its own.
_GRACE = 2.0  # Seconds for the ranks that still answer to say so.


def torchrun_rank(settings: Settings) -> int | None:
    """This process's, if torchrun has started the learners."""
    if settings.learners == 1 or not {"RANK", "WORLD_SIZE", "MASTER_ADDR"} <= os.environ.keys():
        return None
    if (started := int(os.environ["WORLD_SIZE"])) != settings.learners:
        raise InputError(f"learners is {settings.learners}, but torchrun has started {started} processes.")
    return int(os.environ["RANK"])


def _device(settings: Settings, local_rank: int, here: int) -> str:
    """Each of the `here` learners on this machine has a GPU to itself."""
    name = ("cuda" if torch.cuda.is_available() else "cpu") if settings.device == "auto" else settings.device
    if not name.startswith("cuda"):
        return name
    first = int(name.partition(":")[2] or 0)
    if first + here > torch.cuda.device_count():
        raise InputError(
            f"{here} learners need a GPU each from cuda:{first} on, and there are {torch.cuda.device_count()}."
        )
    return f"cuda:{first + local_rank}"


@contextlib.contextmanager
def _in_team(settings: Settings, store: dist.Store, rank: int, loopback: bool) -> Iterator[Settings]:
    local = (
        (rank, settings.learners)
        if loopback
        else (int(os.environ.get(name, 0)) for name in ("LOCAL_RANK", "LOCAL_WORLD_SIZE"))
    )
    # Under torchrun, a program that names a GPU has chosen it for its own rank.
    device = settings.device if ":" in settings.device and not loopback else _device(settings, *local)
    if on_gpu := device.startswith("cuda"):
        torch.cuda.set_device(device)
        if loopback:
            os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
    with ranks.joined(store, rank, settings.learners, settings.learner_timeout, on_gpu, loopback):
        try:
            yield share_of(settings, device)
        except BaseException as error:  # Before the sockets close, which is how the others learn of it.
            told = describe_error(error) if isinstance(error, Exception) else f"was stopped by {type(error).__name__}."
            with contextlib.suppress(RuntimeError):
                store.set(f"{'waiting' if isinstance(error, ranks.Apart) else 'fault'}/{rank}", told)
            raise


def _torchrun_store() -> dist.Store:
    store, _, _ = next(dist.rendezvous("env://"))
    return dist.PrefixStore(f"canter/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/{next(_RUNS)}", store)


def _why_apart(store: dist.Store, settings: Settings, processes: Sequence[Process]) -> WorkerError:
    others, deadline = range(settings.learners), time.monotonic() + _GRACE
    while True:
        try:
            for rank in others:
                if store.check([f"fault/{rank}"]):
                    return WorkerError(f"Learner {rank} {store.get(f'fault/{rank}').decode()}", rank)
            silent = [rank for rank in others if not store.check([f"waiting/{rank}"])]
        except RuntimeError:
            return WorkerError("Learner 0 has ended, or cannot be reached.", 0)
        for process in processes:
            if process.index in silent and not process._process.is_alive():
                return WorkerError(f"Learner {process.index} {how_it_ended(process._process)}", process.index)
        if time.monotonic() > deadline:
            rank, seconds = (silent or others)[0], settings.learner_timeout
            how = "did not answer" if processes else "has died, or did not answer"
            return WorkerError(f"Learner {rank} {how} within learner_timeout = {seconds:g} seconds.", rank)
        time.sleep(0.05)


def _serve(settings: Settings, store: dist.Store, rank: int, loopback: bool, opener: Opener) -> object:
    with _in_team(settings, store, rank, loopback) as own, contextlib.ExitStack() as stack:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Rank 0 gives the same ones.
            loop = stack.enter_context(opener(own))
        ranks.gathered(None, ranks.FOR_EVER)
        return follow(loop)


def follow_torchrun(settings: Settings, rank: int, opener: Opener) -> object:
    """Returns what rank 0 ends the run with."""
    store = _torchrun_store()
    try:
        with Stop().listening():  # torchrun signals every rank, and rank 0 needs the others to save.
            return _serve(settings, store, rank, False, opener)
    except ranks.Apart:
        raise _why_apart(store, settings, ()) from None


class _Follower:
    def __init__(self, settings: Settings, path: str, rank: int, opener: Opener, threads: int) -> None:
        self._follow = partial(_serve, settings, dist.FileStore(path, -1), rank, True, opener)
        torch.set_num_threads(threads)

    def describe(self) -> None:
        """It has nothing to tell."""

    def follow(self, value: None, row: None) -> tuple[None, None]:
        try:
            self._follow()
        except Exception:
            raise SystemExit(1) from None  # It has left its reason in the store.
        return None, None

    def close(self) -> None:
        """Its loop has been closed."""


def _start(settings: Settings, path: str, opener: Opener, processes: list[Process]) -> None:
    for rank in range(1, settings.learners):
        try:
            make = cloudpickle.dumps(partial(_Follower, settings, path, rank, opener, torch.get_num_threads()))
        except Exception as error:
            raise InputError(
                f"The env cannot be sent to other learners. Pass a function that makes it: {one_line(error)}"
            ) from error
        processes.append(Process(make, rank, f"Learner {rank}", None))
    gather(processes)
    for process in processes:
        process.send("follow")


@contextlib.contextmanager
def _watched(processes: Sequence[Process]) -> Iterator[None]:
    """Once another rank has given up, stop this one even if it is what hangs. Under torchrun, torchrun does that."""
    if not (processes and hasattr(signal, "SIGUSR1") and threading.current_thread() is threading.main_thread()):
        yield
        return
    left = threading.Event()

    def interrupt(number: int, frame: object) -> None:
        raise ranks.Apart("Another rank has ended.")

    def watch() -> None:
        while not left.wait(_GRACE / 4):
            if multiprocessing.connection.wait([process._process.sentinel for process in processes], 0):
                if not left.wait(_GRACE):
                    signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGUSR1)
                return

    before, watcher = signal.signal(signal.SIGUSR1, interrupt), threading.Thread(target=watch, daemon=True)
    watcher.start()
    try:
        yield
    finally:
        left.set()
        watcher.join()
        signal.signal(signal.SIGUSR1, before)


@contextlib.contextmanager
def leading(settings: Settings, others: Settings, opener: Opener) -> Iterator[Loop]:
    """Rank 0's own loop, once all have theirs. The `others` have settings without what only this one calls."""
    for name in SHARED:
        if (given := vars(settings).get(name, 0)) % settings.learners and name != "buffer_size":
            whole = given + -given % settings.learners
            warnings.warn(f"Learners have equal shares, so {name} is {whole}, not {given}.", stacklevel=2)
    processes: list[Process] = []
    with contextlib.ExitStack() as stack:
        if loopback := torchrun_rank(settings) is None:
            _device(settings, 0, settings.learners)
            path = str(Path(stack.enter_context(tempfile.TemporaryDirectory()), "store"))
            stack.callback(lambda: Process.close_all(processes, ABORT_SECONDS))
            _start(others, path, opener, processes)
        store = dist.FileStore(path, -1) if loopback else _torchrun_store()
        try:
            with _in_team(settings, store, 0, loopback) as own, opener(own) as loop, _watched(processes):
                ranks.gathered(None, _starting(settings))
                yield loop
        except ranks.Apart as error:
            cause = _why_apart(store, settings, processes)
            vars(cause)["__notes__"] = getattr(error, "__notes__", [])
            raise cause from None
        for process in processes:  # They are closing their envs.
            Process.ready([process], CLOSE_SECONDS)


def _starting(settings: Settings) -> timedelta:
    return (
        timedelta(seconds=max(settings.learner_timeout, START_SECONDS)) if settings.learner_timeout else ranks.FOR_EVER
    )
