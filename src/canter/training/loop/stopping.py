"""Ctrl-C, SIGTERM and a closed terminal, held back until training can stop with nothing lost."""

import contextlib
import signal
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from types import FrameType

# A scheduler signals every process of a job, and a launcher among them then passes its own signal on.
_ECHO_SECONDS = 5.0


class Interrupted(KeyboardInterrupt):
    """Training was told to stop, and has saved."""

    def __init__(self, step: int, run: Path) -> None:
        super().__init__(step, run)
        self.step, self.run = step, run

    def __str__(self) -> str:
        return f"Saved at step {self.step}. Carry on with: canter resume {self.run}"


def _signals() -> list[int]:
    """A hang-up is left alone under `nohup`, and in a program that has a use for it."""
    others = [number for number in signal.Signals if number.name in ("SIGHUP", "SIGBREAK")]
    return [signal.SIGINT, signal.SIGTERM, *(number for number in others if signal.getsignal(number) is signal.SIG_DFL)]


class Stop:
    """The first signal sets `asked`. A second sets `forced`, and raises KeyboardInterrupt wherever it lands."""

    def __init__(self) -> None:
        self.asked = self.forced = self._at_once = False
        self._asked_at = 0.0

    def _handle(self, number: int, frame: FrameType | None) -> None:
        if not self.asked:
            self.asked, self._asked_at = True, time.monotonic()
            if self._at_once:
                raise KeyboardInterrupt
        elif number == signal.SIGINT or time.monotonic() - self._asked_at > _ECHO_SECONDS:
            self.forced = True
            raise KeyboardInterrupt

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        numbers = _signals() if threading.current_thread() is threading.main_thread() else []
        previous = {number: signal.signal(number, self._handle) for number in numbers}
        try:
            yield
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler)

    @contextlib.contextmanager
    def at_once(self) -> Iterator[None]:
        """Around long work that changes nothing, which the first signal cuts short too."""
        self._at_once = True
        try:
            yield
        finally:
            self._at_once = False
