"""A worker process: starting it, calling it, and making sure that nothing of it is left."""

import contextlib
import multiprocessing
import multiprocessing.connection
import multiprocessing.util
import os
import select
import signal
import struct
import sys
import threading
import time
import traceback
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import TYPE_CHECKING

from canter.data.columns import Row
from canter.processes.mailbox import Mailbox
from canter.processes.remote import Remote, Reply, describe_error, make_hosted

if TYPE_CHECKING:
    from multiprocessing.context import ForkContext, ForkServerContext, SpawnContext

CLOSE_SECONDS = 10.0  # For closing what a worker hosts.
ABORT_SECONDS = 2.0  # The same after a fault, which must be reported soon.
_RECEIPT = struct.Struct("?QQQ")  # Whether the message tells of a failure, and the mailbox's receipt.
_NVML_CHECK = "PYTORCH_NVML_BASED_CUDA_CHECK"  # Set for the fork server, it keeps CUDA usable after a fork.
_POSIX = sys.platform != "win32"


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _can_only_fork() -> bool:
    """Whether a script has chosen to fork and has no main guard, so that any other worker would run it again."""
    main = vars(sys.modules["__main__"])
    if multiprocessing.get_start_method(allow_none=True) != "fork" or main.get("__spec__") or "__file__" not in main:
        return False
    tops = [
        frame
        for frame, _ in traceback.walk_stack(None)
        if frame.f_globals is main and frame.f_code.co_name == "<module>"
    ]
    return any("__name__" not in frame.f_code.co_names for frame in tops)


def context_for(
    method: str | None, preload: str = "canter.collectors"
) -> "SpawnContext | ForkServerContext | ForkContext":
    if method not in (None, *multiprocessing.get_all_start_methods()):
        raise ValueError(f"mp_start_method must be one of {multiprocessing.get_all_start_methods()}, not {method!r}.")
    if method == "fork" or (method is None and _can_only_fork()):
        return multiprocessing.get_context("fork")
    # macOS has a fork server, but its system libraries crash in a forked process.
    if method == "spawn" or (method is None and sys.platform != "linux"):
        return multiprocessing.get_context("spawn")
    context = multiprocessing.get_context("forkserver")
    from multiprocessing import forkserver

    # The server imports torch and Canter once, and each worker then starts in milliseconds.
    others = getattr(forkserver._forkserver, "_preload_modules", [])
    context.set_forkserver_preload(list(dict.fromkeys([*others, preload])))
    absent = _NVML_CHECK not in os.environ
    os.environ.setdefault(_NVML_CHECK, "1")
    try:
        forkserver.ensure_running()
    finally:
        if absent:
            del os.environ[_NVML_CHECK]
    return context


class Process(Remote):
    """Hosts what the pickled function `make` returns. Without `use_buffers`, rows are pickled too."""

    def __init__(
        self,
        make: bytes,
        index: int,
        name: str,
        timeout: float | None,
        start_method: str | None = None,
        use_buffers: bool = True,
    ) -> None:
        super().__init__(index, name, timeout)
        context = context_for(start_method)
        self._started = False
        self._outbox, self._inbox = Mailbox(use_buffers), Mailbox(use_buffers)
        self._pipe, theirs = context.Pipe()
        # Not a daemon, since those may not start workers of their own.
        self._process = context.Process(target=_work, args=(theirs, self._outbox, self._inbox), name=name)
        with theirs:
            self._process.start()
        self.pid = self._process.pid
        # Runs when the worker is forgotten, and at exit before multiprocessing would wait for it.
        parts = self._process, self._pipe, self._outbox, self._inbox
        self._finish = multiprocessing.util.Finalize(self, _finish, parts, exitpriority=10)
        self._post((make, dict(os.environ)), None)

    def send(self, method: str, value: object = None, row: Row | None = None) -> None:
        self._post(method if value is None else (method, value), row)
        self._expect(self.timeout)

    def _post(self, message: object, row: Row | None) -> None:
        receipt = _RECEIPT.pack(False, *self._outbox.put(message, row))
        try:  # noqa: SIM105
            self._pipe.send_bytes(receipt)
        except ConnectionError:
            pass  # It is dead, which `receive` reports.

    def receive(self) -> Reply:
        self.busy = False
        try:
            failed, *receipt = _RECEIPT.unpack(self._pipe.recv_bytes())
        except (EOFError, ConnectionError):
            raise self.error(self._cause_of_death()) from None
        message, row = self._inbox.get(*receipt)
        if failed:
            raise self.error(message)
        self._started = True
        return message, row

    def _cause_of_death(self) -> str:
        cause = how_it_ended(self._process)
        unguarded = not self._started and (self._process.exitcode or 0) >= 0
        return cause + " A script must start workers under `if __name__ == '__main__':`." * unguarded

    @classmethod
    def ready(cls, remotes: Sequence["Process"], seconds: float) -> list["Process"]:
        if not _POSIX:
            pipes = multiprocessing.connection.wait([remote._pipe for remote in remotes], seconds)
            return [remote for remote in remotes if remote._pipe in pipes]
        # The line above would do, but takes longer than a short call.
        poll, by_file = select.poll(), {remote._pipe.fileno(): remote for remote in remotes}
        for file in by_file:
            poll.register(file, select.POLLIN)
        return [by_file[file] for file, _ in poll.poll(seconds * 1000)]

    @classmethod
    def close_all(cls, remotes: Sequence["Process"], seconds: float) -> None:
        remotes = [remote for remote in remotes if remote._finish.still_active()]
        deadline = time.monotonic() + seconds
        try:
            for remote in remotes:
                if remote.busy and not cls.ready([remote], 0):
                    remote._process.terminate()
                else:
                    _dismiss(remote._pipe)
                remote.busy = False
            for remote in remotes:
                remote._process.join(max(deadline - time.monotonic(), 0))
        finally:
            for remote in remotes:
                kill_group(remote._process)
                remote._finish()


def how_it_ended(process: BaseProcess) -> str:
    process.join(1)
    if (code := process.exitcode) is not None and code < 0:
        return f"was killed by {next((s.name for s in signal.Signals if s == -code), f'signal {-code}')}."
    return f"exited with code {code}."


def _dismiss(pipe: Connection) -> None:
    # Closing the pipe would go unseen if a process forked from this one holds a copy of it.
    with contextlib.suppress(OSError):
        pipe.send_bytes(b"")


def _finish(process: BaseProcess, pipe: Connection, *mailboxes: Mailbox) -> None:
    _dismiss(pipe)
    process.join(ABORT_SECONDS)
    kill_group(process)
    process.join(ABORT_SECONDS)
    pipe.close()
    for mailbox in mailboxes:
        mailbox.close()
    if process.exitcode is not None:
        process.close()


def kill_group(process: BaseProcess) -> None:
    """Kill a worker and whatever it started."""
    if _POSIX and process.pid:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            # Once the worker has gone, a process with its id is a stranger.
            if process.is_alive() or not _exists(process.pid):
                os.killpg(process.pid, signal.SIGKILL)
    process.kill()


def _exists(pid: int) -> bool:
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return False
    return True


# The rest runs in the worker.


class _Terminated(BaseException):
    """Unwinds a call under way, so that what is hosted is closed."""


def _terminate(number: int, frame: object) -> None:
    signal.signal(number, signal.SIG_DFL)
    raise _Terminated


def _work(pipe: Connection, inbox: Mailbox, outbox: Mailbox) -> None:
    if _POSIX:
        os.setpgrp()  # Ctrl-C is for the parent to handle, and the worker's own processes can be killed as a group.
        os.set_inheritable(pipe.fileno(), False)  # The parent learns of a death when the pipe's last holder has gone.
        os.register_at_fork(after_in_child=pipe.close)
    else:
        signal.signal(signal.SIGINT, signal.SIG_IGN)
    parent = multiprocessing.parent_process()
    assert parent is not None
    threading.Thread(target=outlive_briefly, args=(parent,), daemon=True).start()
    try:
        signal.signal(signal.SIGTERM, _terminate)
        with contextlib.ExitStack() as cleanup:
            _serve(pipe, inbox, outbox, cleanup, parent.sentinel)
    except _Terminated:
        signal.raise_signal(signal.SIGTERM)
    except (EOFError, ConnectionError):  # The parent has died.
        _die()


def _serve(pipe: Connection, inbox: Mailbox, outbox: Mailbox, cleanup: contextlib.ExitStack, sentinel: int) -> None:
    hosted, tether = None, _tether(sentinel)
    while request := pipe.recv_bytes():
        _, *receipt = _RECEIPT.unpack(request)
        tether(True)
        try:
            message, row = inbox.get(*receipt)
            if hosted is None:
                make, variables = message
                os.environ.clear()  # A forked worker starts with the server's.
                os.environ.update(variables)
                hosted = make_hosted(make)
                cleanup.callback(hosted.close)
                reply = hosted.describe(), None
            else:
                method, value = (message, None) if isinstance(message, str) else message
                reply = getattr(hosted, method)(value, row and {key: array.copy() for key, array in row.items()})
            answer = _RECEIPT.pack(False, *outbox.put(*reply))
        except Exception as error:
            answer = _RECEIPT.pack(True, *outbox.put(describe_error(error)))
        finally:
            tether(False)
        pipe.send_bytes(answer)


def _tether(sentinel: int) -> Callable[[bool], object]:
    """A switch that has the kernel kill this group when the parent dies.

    It is on during calls, since native code that hangs may keep any other thread from running.
    """
    if sys.platform != "linux":
        return lambda on: None
    import fcntl

    fcntl.fcntl(sentinel, fcntl.F_SETOWN, -os.getpid())
    fcntl.fcntl(sentinel, fcntl.F_SETSIG, signal.SIGKILL)
    return lambda on: fcntl.fcntl(sentinel, fcntl.F_SETFL, os.O_ASYNC if on else 0)


def outlive_briefly(parent: BaseProcess) -> None:
    parent.join()
    time.sleep(ABORT_SECONDS)
    _die()


def _die() -> None:
    if _POSIX:
        os.killpg(os.getpid(), signal.SIGKILL)
    os._exit(1)
