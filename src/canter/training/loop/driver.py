"""Running a loop to its end, or to a fault or a signal: logging, checkpoints and evaluation."""

import contextlib
import math
import statistics
import time
import warnings
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import numpy as np

from canter.data.files import State
from canter.errors import DivergedError
from canter.training.loop.base import LOG_ROWS, Loop, check_finite
from canter.training.loop.finite import check_state, nan_in
from canter.training.loop.randomness import eval_seed, random_state, restore_random_state
from canter.training.loop.stopping import Interrupted, Stop
from canter.training.loop.tensorboard import TensorBoardLog

_LOG_SECONDS = 30.0  # The longest wait for one.


@dataclass(frozen=True)
class Progress:
    """What a display is told after each iteration. `metrics` is set when a row has just been logged."""

    run: Path
    step: int
    total: int
    recent_return: float | None
    seconds: dict[str, float]
    metrics: dict[str, float] | None


class Folder(Protocol):
    """Where a run is kept."""

    path: Path

    @property
    def algorithm(self) -> str: ...
    def standing_best(self, noted: State | None) -> State | None: ...
    def save_checkpoint(self, step: int, state: State, save_more: Callable[[Path], None]) -> None: ...
    def checkpoints(self) -> list[Path]: ...
    def log(self, metrics: dict[str, float]) -> None: ...
    def rewind(self, step: int) -> None: ...
    def write_summary(self, summary: State) -> None: ...
    def drop_summary(self) -> None: ...


def return_statistics(returns: list[float]) -> State:
    mean, std = (float(np.mean(returns)), float(np.std(returns))) if returns else (None, None)
    return {"eval_episodes": len(returns), "eval_return_mean": mean, "eval_return_std": std}


# Called after each iteration. Returning True ends training early.
Watch = Callable[[Progress], object] | None


class Driver:
    def __init__(self, loop: Loop, folder: Folder, watch: Watch) -> None:
        self.loop, self.folder, self.settings, self.watch = loop, folder, loop.settings, watch
        self.train_seconds = 0.0
        self.episodes = 0
        self.recent: deque[float] = deque(maxlen=100)
        self.best: State | None = None  # The step and return of the best evaluation.
        self._unlogged: list[float] = []
        self._board: TensorBoardLog | None = None

    def save(self) -> None:
        loop = self.loop
        state = {
            "algorithm": self.folder.algorithm,
            "settings": dict(vars(self.settings)),
            "steps": loop.steps,
            "train_seconds": self.train_seconds,
            "episodes": self.episodes,
            "recent_returns": list(self.recent),
            "best": self.best,
            "random": random_state(loop.device),
            "trainer": (trainer := loop.state_dict()),
        }
        with loop.timing("save"):
            check_state(trainer, loop.steps)
            self.folder.save_checkpoint(loop.steps, state, loop.save_files)

    def restore(self, checkpoint: Path, state: State) -> None:
        self.loop.steps, self.train_seconds = state["steps"], state["train_seconds"]
        self.episodes, self.best = state["episodes"], self.folder.standing_best(state["best"])
        self.recent.extend(state["recent_returns"])
        self.loop.load_state_dict(state["trainer"], checkpoint)
        restore_random_state(state["random"], self.loop.device)
        self.folder.rewind(state["steps"])

    def run(self) -> State:
        """Train, save and evaluate. Returns the summary."""
        loop, stop = self.loop, Stop()
        with stop.listening(), contextlib.ExitStack() as stack:
            self._remember_envs()
            self.save()
            if loop.steps < self.settings.steps:
                self.folder.drop_summary()
            if self.settings.tensorboard:
                self._board = stack.enter_context(contextlib.closing(TensorBoardLog(self.folder.path, loop.steps)))
            try:
                self._train(stop)
                self.save()
            except BaseException as error:
                if stop.forced:
                    raise
                saved = self._rescue()
                if isinstance(error, DivergedError):
                    last = self.folder.checkpoints()[-1]
                    raise DivergedError(f"{error} The last good checkpoint is {last}.") from None
                # A signal to every process of a run fells its workers and simulators too.
                if not (saved and stop.asked):
                    self._note(error, saved)
                    raise
        if stop.asked:
            raise Interrupted(loop.steps, self.folder.path)
        loop.finish(self.folder.path)
        try:
            returns = self._play()
        except BaseException as error:
            self._note(error, saved=True)
            raise
        summary = {"steps": loop.steps, "train_seconds": self.train_seconds, **return_statistics(returns)}
        if self.best is not None:
            summary.update(best_step=self.best["step"], best_return_mean=self.best["return"])
        if reason := loop.why_untrained():
            summary["untrained"] = reason
            warnings.warn(f"The policy has had no update, so the agent is untrained: {reason}.", stacklevel=2)
        self.folder.write_summary(summary)
        return summary

    def _remember_envs(self) -> None:
        if self.loop.pool is not None:
            self.loop.pool.remember(self.loop.steps)

    def _rescue(self) -> bool:
        """Save after an exception, unless that left an update half made. Returns whether it did."""
        if not self.loop.is_whole:
            return False
        if self.loop.pool is not None:
            self.loop.pool.abandon(lambda state: not nan_in(state))
        try:
            self.save()
        except Exception:  # The first exception is the one to raise.
            return False
        return True

    def _note(self, error: BaseException, saved: bool) -> None:
        last = str(self.folder.checkpoints()[-1])
        if saved:
            note = str(Interrupted(self.loop.steps, self.folder.path))
        else:
            note = f"Training could not be saved as it stood. The last good checkpoint is {last}."
        if last not in str(error):
            vars(error).setdefault("__notes__", []).append(note)  # As `add_note` does from Python 3.11.

    def _play(self) -> list[float]:
        episodes = self.settings.eval_episodes
        returns = self.loop.evaluate(episodes, eval_seed(self.settings.seed)) if episodes else []
        check_finite({"eval_return": sum(returns, 0.0)}, self.loop.steps)
        return returns

    def _train(self, stop: Stop) -> None:
        loop, total, interval = self.loop, self.settings.steps, self.settings.eval_every
        saved_at = logged_at = time.monotonic()
        while loop.steps < total and not stop.asked:
            start, before = time.monotonic(), loop.steps
            report = loop.iterate()
            now, step = time.monotonic(), loop.steps
            self.train_seconds += now - start
            self.episodes += len(report.returns)
            self.recent.extend(report.returns)
            self._unlogged += report.returns
            due = interval and (step // interval > before // interval or step >= total)
            try:
                scores = self._evaluate(stop) if due and not stop.asked else {}
            except BaseException:
                self._log(report.metrics)
                raise
            row = None
            if scores or step * LOG_ROWS // total > before * LOG_ROWS // total or now - logged_at > _LOG_SECONDS:
                row, logged_at = self._log({**report.metrics, **scores}), now
            self._remember_envs()
            if now - saved_at >= self.settings.checkpoint_seconds or (self.best and self.best["step"] == step):
                self.save()
                saved_at = time.monotonic()
            if self.watch is not None:
                recent = statistics.fmean(self.recent) if self.recent else None
                if self.watch(Progress(self.folder.path, step, total, recent, dict(loop.seconds), row)) is True:
                    break

    def _evaluate(self, stop: Stop) -> dict[str, float]:
        with self.loop.timing("evaluate"), stop.at_once():
            returns = self._play()
        if not returns:
            return {}
        mean = statistics.fmean(returns)
        # A tie goes to the policy that has trained for longer.
        if self.best is None or mean >= self.best["return"]:
            self.best = {"step": self.loop.steps, "return": mean}
        return {"eval_return": mean}

    def _log(self, metrics: dict[str, float]) -> dict[str, float]:
        row = {"step": self.loop.steps, "seconds": round(self.train_seconds, 3), "episodes": self.episodes}
        if self._unlogged:
            row["return"] = statistics.fmean(self._unlogged)
            self._unlogged = []
        row.update({name: value for name, value in metrics.items() if math.isfinite(value)})  # JSON has no NaN.
        self.folder.log(row)
        if self._board is not None:
            self._board.write(row)
        return row
