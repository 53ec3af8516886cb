"""Running a trainer to its end: logging, checkpoints, Ctrl-C and the final evaluation."""

import contextlib
import math
import random
import signal
import statistics
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from canter.envs.seeding import derive_seeds
from canter.errors import DivergedError
from canter.training.folder import RunFolder
from canter.training.trainer import Trainer

_LOG_ROWS = 200  # About how many rows a run logs.
_LOG_SECONDS = 30.0  # The longest wait for one.


@dataclass(frozen=True)
class Progress:
    """What a display is told after each iteration. `metrics` is set when a row has just been logged."""

    run: Path
    step: int
    total: int
    recent_return: float | None
    seconds: dict[str, float]
    metrics: dict[str, Any] | None


class Interrupted(KeyboardInterrupt):
    """Training was told to stop, and has saved."""


def seed_everything(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


def _random_state(device: torch.device) -> dict[str, Any]:
    name, words, *rest = np.random.get_state()
    version, internal, gauss = random.getstate()
    state = {
        "python": (version, np.array(internal), gauss),
        "numpy": (name, np.array(words, np.int64), *rest),
        "torch": torch.get_rng_state(),
    }
    return {**state, "cuda": torch.cuda.get_rng_state(device)} if device.type == "cuda" else state


def _restore_random_state(state: dict[str, Any], device: torch.device) -> None:
    version, internal, gauss = state["python"]
    random.setstate((version, tuple(internal.tolist()), gauss))
    np.random.set_state(state["numpy"])
    torch.set_rng_state(state["torch"])
    if device.type == "cuda" and "cuda" in state:
        torch.cuda.set_rng_state(state["cuda"], device)


@contextlib.contextmanager
def _deferred_stop() -> Iterator[threading.Event]:
    """Turn the first Ctrl-C or SIGTERM into a flag, so that it cannot land in the middle of an update."""
    stop = threading.Event()

    def handle(number: int, frame: Any) -> None:
        if stop.is_set():
            raise KeyboardInterrupt
        stop.set()

    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    previous = {number: signal.signal(number, handle) for number in numbers}
    try:
        yield stop
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


def eval_seed(seed: int) -> int:
    """A seed that no training env has."""
    return derive_seeds(seed, 1, 0, 0)[0]


def return_statistics(returns: list[float]) -> dict[str, Any]:
    mean, std = (float(np.mean(returns)), float(np.std(returns))) if returns else (None, None)
    return {"eval_episodes": len(returns), "eval_return_mean": mean, "eval_return_std": std}


class Driver:
    def __init__(self, trainer: Trainer, folder: RunFolder, watch: Callable[[Progress], Any] | None) -> None:
        self.trainer, self.folder, self.settings, self.watch = trainer, folder, trainer.settings, watch
        self.train_seconds = 0.0
        self.episodes = 0
        self.recent: deque[float] = deque(maxlen=100)
        self._unlogged: list[float] = []

    def save(self) -> None:
        trainer = self.trainer
        state = {
            "steps": trainer.steps,
            "train_seconds": self.train_seconds,
            "episodes": self.episodes,
            "recent_returns": list(self.recent),
            "random": _random_state(trainer.device),
            "trainer": trainer.state_dict(),
        }
        with trainer.timing("save"):
            self.folder.save_checkpoint(trainer.steps, state, trainer.save_files)

    def restore(self, checkpoint: Path, state: dict[str, Any]) -> None:
        self.trainer.steps, self.train_seconds, self.episodes = (
            state["steps"],
            state["train_seconds"],
            state["episodes"],
        )
        self.recent.extend(state["recent_returns"])
        self.trainer.load_state_dict(state["trainer"])
        self.trainer.load_files(checkpoint)
        _restore_random_state(state["random"], self.trainer.device)
        self.folder.rewind(state["steps"])

    def run(self) -> dict[str, Any]:
        """Train, save and evaluate. Returns the summary."""
        trainer, settings = self.trainer, self.settings
        with _deferred_stop() as stop:
            self.save()
            try:
                self._train(stop)
            except DivergedError as error:
                raise DivergedError(f"{error} The last good checkpoint is {self.folder.checkpoints()[-1]}.") from None
            self.save()
        if stop.is_set():
            raise Interrupted(f"Saved at step {trainer.steps}. Carry on with: canter resume {self.folder.path}")
        trainer.finish(self.folder.path)
        returns = trainer.evaluate(settings.eval_episodes, eval_seed(settings.seed)) if settings.eval_episodes else []
        summary = {"steps": trainer.steps, "train_seconds": self.train_seconds, **return_statistics(returns)}
        self.folder.write_summary(summary)
        return summary

    def _train(self, stop: threading.Event) -> None:
        trainer, settings = self.trainer, self.settings
        saved_at = logged_at = time.monotonic()
        while trainer.steps < settings.steps and not stop.is_set():
            start, before = time.monotonic(), trainer.steps
            report = trainer.iterate()
            now = time.monotonic()
            self.train_seconds += now - start
            self.episodes += len(report.returns)
            self.recent.extend(report.returns)
            self._unlogged += report.returns
            row = None
            due = trainer.steps * _LOG_ROWS // settings.steps > before * _LOG_ROWS // settings.steps
            if due or now - logged_at > _LOG_SECONDS:
                row, logged_at = self._log(report.metrics), now
            if self.watch is not None:
                recent = statistics.fmean(self.recent) if self.recent else None
                self.watch(
                    Progress(self.folder.path, trainer.steps, settings.steps, recent, dict(trainer.seconds), row)
                )
            if now - saved_at >= settings.checkpoint_seconds:
                self.save()
                saved_at = time.monotonic()

    def _log(self, metrics: dict[str, float]) -> dict[str, Any]:
        row: dict[str, Any] = {
            "step": self.trainer.steps,
            "seconds": round(self.train_seconds, 3),
            "episodes": self.episodes,
        }
        if self._unlogged:
            row["return"] = statistics.fmean(self._unlogged)
            self._unlogged = []
        row.update({name: value for name, value in metrics.items() if math.isfinite(value)})  # JSON has no NaN.
        self.folder.log(row)
        return row
