"""One long call in a fresh process, which can put questions to its caller and be asked to stop."""

import contextlib
import io
import multiprocessing
import multiprocessing.connection
import os
import pickle
import signal
import sys
import threading
import traceback
import types
import warnings
from collections.abc import Callable, Collection, Iterator
from functools import partial
from multiprocessing.connection import Connection
from typing import TextIO

import cloudpickle

from canter.processes.process import CLOSE_SECONDS, context_for, how_it_ended, kill_group, outlive_briefly
from canter.processes.remote import WorkerError

Ask = Callable[[object], object]
_warned: dict[str | tuple[str, type[Warning], int], int] = {}  # So that what every job warns of is shown once.


class Job:
    """Calls the pickled function `work` with an `Ask`, whose questions `answer` gets in this process.

    What it prints or warns of comes out here. Once it `has_ended`, `outcome` is its result or its exception. If
    `answer` raises, so does the question, and that is the outcome. `preload` is a module that every job needs.
    """

    def __init__(self, work: bytes, name: str, answer: Ask, preload: str) -> None:
        self.name, self.has_ended, self._answer = name, False, answer
        self.outcome: object = None
        self._raised: BaseException | None = None
        with _without_main():
            context = context_for(None, preload)
            (self._pipe, theirs), (stops, self._stop) = context.Pipe(), context.Pipe(duplex=False)
            self._process = context.Process(target=_work, args=(work, theirs, stops, dict(os.environ)), name=name)
            with theirs, stops:
                self._process.start()

    @staticmethod
    def ready(jobs: Collection["Job"], seconds: float) -> list["Job"]:
        """Those that have something to `serve`, as soon as there is one, or none after `seconds`."""
        pipes = multiprocessing.connection.wait([job._pipe for job in jobs], seconds)
        return [job for job in jobs if job._pipe in pipes]

    def serve(self) -> None:
        try:
            kind, *values = pickle.loads(self._pipe.recv_bytes())
        except (EOFError, OSError):
            return self._end(WorkerError(f"The process of {self.name} {how_it_ended(self._process)}"))
        if kind == "result":
            return self._end(values[0])
        if kind == "error":
            return self._end(self._exception(*values))
        try:
            handle: Callable[..., object] = self._answer if kind == "question" else partial(_show, kind)
            reply = True, handle(*values)
        except BaseException as error:
            reply, self._raised = (False, None), self._raised or error
        with contextlib.suppress(OSError):  # It is dead, which the next call finds.
            self._pipe.send(reply)

    def _exception(self, pickled: bytes, headline: str, trace: str, notes: list[str]) -> BaseException:
        if (error := self._raised) is None:
            try:
                error = pickle.loads(pickled)
            except Exception:  # Many a class of exception cannot be rebuilt from its message.
                error = WorkerError(f"{self.name} raised {headline}")
            error.__cause__ = WorkerError(f"In the process of {self.name}:\n{trace}")
        vars(error)["__notes__"] = [*dict.fromkeys([*getattr(error, "__notes__", ()), *notes])]
        return error

    def _end(self, outcome: object) -> None:
        self.outcome, self.has_ended = outcome, True
        self._process.join(CLOSE_SECONDS)
        self.close()

    def stop(self) -> None:
        """Have a SIGTERM raised in it, once. Unless its work handles that, it ends in a KeyboardInterrupt."""
        if not self._stop.closed:
            with self._stop, contextlib.suppress(OSError):
                self._stop.send_bytes(b"stop")

    def close(self) -> None:
        """Kill whatever is left of it."""
        kill_group(self._process)
        self._process.join(1)
        self._pipe.close()
        self._stop.close()


@contextlib.contextmanager
def _without_main() -> Iterator[None]:
    """A new process would run the user's script again. What it needs of that comes pickled by value."""
    main, sys.modules["__main__"] = sys.modules["__main__"], types.ModuleType("__main__")
    try:
        yield
    finally:
        sys.modules["__main__"] = main


def _show(kind: str, text: str, category: type[Warning] = UserWarning, file: str = "", line: int = 0) -> None:
    if kind == "warning":
        warnings.warn_explicit(text, category, file, line, registry=_warned)
    else:
        print(text, end="", file=getattr(sys, kind), flush=True)


# The rest runs in the job's process.


class _Caller:
    def __init__(self, pipe: Connection) -> None:
        self._pipe, self._lock, self.pid = pipe, threading.RLock(), os.getpid()

    def ask(self, *message: object) -> object:
        with self._lock:
            self._pipe.send_bytes(cloudpickle.dumps(message))
            answered, reply = self._pipe.recv()
        if not answered:
            raise WorkerError("The calling process raised an exception.")
        return reply


class _Forwarded(io.TextIOBase):
    """Sends whole lines, so that those of several jobs do not mix."""

    encoding = "utf-8"

    def __init__(self, caller: _Caller, name: str, own: TextIO) -> None:
        self._caller, self._name, self._own, self._text = caller, name, own, ""

    def write(self, text: str) -> int:
        if os.getpid() != self._caller.pid:  # The user's code has forked.
            return self._own.write(text)
        self._text += text
        if text.endswith("\n"):
            self.flush()
        return len(text)

    def flush(self) -> None:
        if os.getpid() != self._caller.pid:
            self._own.flush()
        elif text := self._text:
            self._text = ""
            self._caller.ask(self._name, text)

    def fileno(self) -> int:
        return self._own.fileno()


def _interrupt(number: int, frame: object) -> None:
    _ignore_signals()  # One may come both from a scheduler and from the caller.
    raise KeyboardInterrupt


def _ignore_signals() -> None:
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)


def _await_stop(stops: Connection) -> None:
    with contextlib.suppress(EOFError, OSError):
        stops.recv_bytes()
        signal.raise_signal(signal.SIGTERM)


def _work(work: bytes, pipe: Connection, stops: Connection, variables: dict[str, str]) -> None:
    if sys.platform != "win32":
        os.setpgrp()  # Ctrl-C is for the caller to pass on.
        os.set_inheritable(pipe.fileno(), False)
        os.register_at_fork(after_in_child=pipe.close)
    os.environ.clear()  # A forked process starts with the server's.
    os.environ.update(variables)
    threading.Thread(target=outlive_briefly, args=(multiprocessing.parent_process(),), daemon=True).start()
    caller = _Caller(pipe)
    out, err = _Forwarded(caller, "stdout", sys.stdout), _Forwarded(caller, "stderr", sys.stderr)

    def warn(message: Warning | str, category: type[Warning], file: str, line: int, *_: object) -> None:
        caller.ask("warning", str(message), category, file, line)

    try:
        with out, err, contextlib.redirect_stdout(out), contextlib.redirect_stderr(err), warnings.catch_warnings():
            vars(warnings)["showwarning"] = warn
            try:
                for number in (signal.SIGINT, signal.SIGTERM):
                    signal.signal(number, _interrupt)
                threading.Thread(target=_await_stop, args=(stops,), daemon=True).start()
                result = pickle.loads(work)(lambda question: caller.ask("question", question))
            finally:
                _ignore_signals()
        last: tuple[object, ...] = "result", result
    except BaseException as error:
        pickled = b""
        with contextlib.suppress(Exception):
            pickled = cloudpickle.dumps(error)
        headline, trace = f"{type(error).__name__}: {error}", "".join(traceback.format_exception(error))
        last = "error", pickled, headline, trace, getattr(error, "__notes__", [])
    with contextlib.suppress(OSError):
        pipe.send_bytes(cloudpickle.dumps(last))
