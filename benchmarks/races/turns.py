"""Processes that take turns on one core, so that the machine's drift falls on all. Each is charged for its own."""

import contextlib
import json
import multiprocessing
import os
import signal
import subprocess
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

ROOT = Path(__file__).parents[2]


def _isolate() -> None:
    os.setpgid(0, 0)  # A compiler that the process starts is then paused with it.
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})


class Runner:
    """A process that works in phases. It is given a connection's descriptor, sends a JSON object there at the end
    of each phase, and waits for an answer. `seconds` has an entry for each phase begun.
    """

    def __init__(self, command: Sequence[str], arguments: object, environment: Mapping[str, str], log: Path) -> None:
        self._command, self._arguments, self._environment, self._log = command, arguments, environment, log
        self._process: subprocess.Popen[bytes] | None = None
        self._waiting = False
        self.seconds: list[float] = []
        self.found: dict[str, float | str] = {}
        self.error: str | None = None

    def _start(self) -> None:
        self._connection, theirs = multiprocessing.Pipe()
        with theirs, self._log.open("wb") as log:
            self._process = subprocess.Popen(
                [*self._command, str(theirs.fileno()), json.dumps(self._arguments)],
                cwd=ROOT,
                env={**os.environ, **self._environment},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=[theirs.fileno()],
                preexec_fn=_isolate,
            )

    def _signal(self, number: signal.Signals) -> None:
        if self._process is not None and self._process.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._process.pid, number)

    def take_turn(self, length: float) -> bool:
        """Run for up to `length` seconds. Returns whether the phase is over."""
        start = time.perf_counter()
        try:
            if self._process is None:
                self._start()
            elif self._waiting:
                self._connection.send_bytes(b"")
            self._signal(signal.SIGCONT)
            self._waiting = self._connection.poll(length)
            if self._waiting:
                self.found |= json.loads(self._connection.recv_bytes())
        except (EOFError, OSError) as error:
            self.error = self._last_words() if self._process else f"{self._command[0]}: {error.args[-1]}"
            return True
        self._signal(signal.SIGSTOP)
        self.seconds[-1] += time.perf_counter() - start
        return self._waiting

    def _last_words(self) -> str:
        assert self._process is not None
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(10)  # The connection may close before the traceback is written.
        lines = self._log.read_text(errors="replace").strip().splitlines()
        return f"exit status {self._process.returncode}" + (f": {lines[-1][:150]}" if lines else "")

    def close(self) -> None:
        self._signal(signal.SIGKILL)
        if self._process is not None:
            self._process.wait()
            self._connection.close()


def run_phase(turns: Mapping[Runner, float]) -> None:
    """Take every runner that has not failed through its next phase, in turns of its own length."""
    running = [runner for runner in turns if runner.error is None]
    for runner in running:
        runner.seconds.append(0.0)
    while running:
        running = [runner for runner in running if not runner.take_turn(turns[runner])]
