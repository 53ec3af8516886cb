"""What training scripts take from `torchrl._utils`."""

import contextlib
import itertools
import logging
import sys
import time
from collections import Counter, defaultdict

import torch

from canter.graphs.compiling import compile_with_warmup

__all__ = ["compile_with_warmup", "get_available_device", "logger", "timeit", "torchrl_logger"]

logger = torchrl_logger = logging.getLogger("canter.script")
_handler = logging.StreamHandler(sys.stdout)
_handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
logger.addHandler(_handler)
logger.setLevel(logging.INFO)
logger.propagate = False


def get_available_device(return_str: bool = False) -> torch.device | str:
    """The first GPU, or else the CPU."""
    name = "cuda:0" if torch.cuda.is_available() else "mps:0" if torch.backends.mps.is_available() else "cpu"
    return name if return_str else torch.device(name)


class timeit(contextlib.ContextDecorator):
    """Adds the time of a block, or of each call of a function, to the timer `name`. `sync` waits for a GPU."""

    _seconds: defaultdict[str, float] = defaultdict(float)
    _calls: Counter[str] = Counter()
    _ticks = itertools.count()

    def __init__(self, name: str, *, sync: bool = False) -> None:
        self.name, self._sync, self._starts = name, sync, list[float]()

    def _now(self) -> float:
        if self._sync and torch.cuda.is_available():
            torch.cuda.synchronize()
        return time.perf_counter()

    def start(self) -> "timeit":
        self._starts.append(self._now())
        return self

    __enter__ = start

    def elapsed(self) -> float:
        return self._now() - self._starts[-1]

    def __exit__(self, *exception: object) -> None:
        self._seconds[self.name] += self._now() - self._starts.pop()
        self._calls[self.name] += 1

    @classmethod
    def todict(cls, percall: bool = True, prefix: str | None = None) -> dict[str, float]:
        """Each timer's seconds: for one call on average, or in all."""
        return {
            f"{prefix}/{name}" if prefix else name: seconds / (cls._calls[name] if percall else 1)
            for name, seconds in cls._seconds.items()
        }

    @classmethod
    def print(cls, prefix: str | None = None) -> str:
        lines = [
            f"{prefix or ''}{name}: {seconds / cls._calls[name] * 1000:.4f} ms a call, {seconds:.4f} s in all"
            for name, seconds in sorted(cls._seconds.items())
        ]
        for line in lines:
            logger.info(line)
        return "\n".join(lines)

    @classmethod
    def printevery(cls, num_prints: int, total_count: int, *, prefix: str | None = None, erase: bool = False) -> None:
        """Print in `num_prints` of `total_count` calls."""
        if next(cls._ticks) % max(total_count // num_prints, 1) == 0:
            cls.print(prefix)
            if erase:
                cls.erase()

    @classmethod
    def erase(cls) -> None:
        cls._seconds.clear()
        cls._calls.clear()

    reset = erase
