"""Running a loop to its end, or to a fault or a signal: logging, checkpoints and evaluation."""

import contextlib
import math
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from canter.data.files import State
from canter.errors import DivergedError
from canter.record import Logger
from canter.training.loop import loggers
from canter.training.loop.base import LOG_ROWS, Loop, check_finite
from canter.training.loop.episodes import RETURN, Episode, evaluation_summary
from canter.training.loop.finite import check_state, nan_in
from canter.training.loop.hooks import Training
from canter.training.loop.randomness import eval_seed, random_state, restore_random_state
from canter.training.loop.samples import as_text
from canter.training.loop.scoreboard import Scoreboard
from canter.training.loop.stopping import Interrupted, Stop
from canter.training.settings.base import Settings, recorded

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
    recent: dict[str, float]  # Means over the latest episodes, of their lengths and of what their envs said.


class Folder(Protocol):
    """Where a run is kept."""

    path: Path

    @property
    def algorithm(self) -> str: ...
    def standing_best(self, noted: State | None) -> State | None: ...
    def save_checkpoint(self, step: int, state: State, save_more: Callable[[Path], None]) -> None: ...
    def checkpoints(self) -> list[Path]: ...
    def log(self, metrics: dict[str, float]) -> None: ...
    def log_samples(self, samples: list[State]) -> None: ...
    def rewind(self, step: int) -> None: ...
    def write_settings(self, settings: Settings) -> None: ...
    def write_summary(self, summary: State) -> None: ...
    def drop_summary(self) -> None: ...


# Called after each iteration. Returning True ends training early.
Watch = Callable[[Progress], object] | None


class Driver:
    def __init__(self, loop: Loop, folder: Folder, watch: Watch, agent: Callable[[], object] = object) -> None:
        """`agent` gives a hook the present one."""
        self.loop, self.folder, self.watch, self._agent = loop, folder, watch, agent
        self._hook = loop.settings.hook.function("hook") if loop.settings.hook else None
        self.train_seconds = 0.0
        self.scores = Scoreboard(loop.settings)
        self._loggers: list[Logger] = []

    @property
    def settings(self) -> Settings:
        return self.loop.settings

    def change(self, settings: Settings) -> None:
        if recorded(settings) != recorded(self.settings):
            self.folder.write_settings(settings)
        self.loop.change(settings)

    def save(self) -> Path:
        loop = self.loop
        state = {
            "algorithm": self.folder.algorithm,
            "settings": recorded(self.settings),
            "steps": loop.steps,
            "train_seconds": self.train_seconds,
            **self.scores.state_dict(),
            "random": random_state(loop.device),
            "trainer": (trainer := loop.state_dict()),
        }
        with loop.timing("save"):
            check_state(trainer, loop.steps)
            self.folder.save_checkpoint(loop.steps, state, loop.save_files)
        return self.folder.checkpoints()[-1]

    def restore(self, checkpoint: Path, state: State) -> None:
        self.loop.steps, self.train_seconds = state["steps"], state["train_seconds"]
        self.scores.load_state_dict({**state, "best": self.folder.standing_best(state["best"])})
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
            config = {"algorithm": self.folder.algorithm, **recorded(self.settings)}
            self._loggers = stack.enter_context(loggers.opened(self.settings, self.folder.path, loop.steps, config))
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
            evaluated = self.summarize(self.settings.eval_episodes)
        except BaseException as error:
            self._note(error, saved=True)
            raise
        summary = {"steps": loop.steps, "train_seconds": self.train_seconds, **evaluated}
        summary |= self.scores.summary()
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

    def _play(self, count: int) -> list[Episode]:
        episodes = self.loop.evaluate(count, eval_seed(self.settings.seed)) if count else []
        check_finite({"eval_return": sum((episode[RETURN] for episode in episodes), 0.0)}, self.loop.steps)
        return episodes

    def summarize(self, episodes: int) -> State:
        return evaluation_summary(self._play(episodes), self.scores.has_success)

    def _train(self, stop: Stop) -> None:
        loop, saved_at = self.loop, time.monotonic()
        logged_at = saved_at
        while loop.steps < self.settings.steps and not stop.asked:
            start, before = time.monotonic(), loop.steps
            report = loop.iterate()
            now, step, total, interval = time.monotonic(), loop.steps, self.settings.steps, self.settings.eval_every
            self.train_seconds += now - start
            self.scores.count(report.episodes)
            self._log_samples(report.samples)
            due = interval and (step // interval > before // interval or step >= total)
            scores: dict[str, float] = {}
            try:
                scores = self._evaluate(stop) if due and not stop.asked else {}
                logged, ends = self._call_hook({**report.metrics, **scores})
            except BaseException:
                self._log({**report.metrics, **scores})
                raise
            row, is_due = None, step * LOG_ROWS // total > before * LOG_ROWS // total or now - logged_at > _LOG_SECONDS
            if scores or logged or ends or is_due:
                row, logged_at = self._log({**report.metrics, **scores, **logged}), now
            self._remember_envs()
            if now - saved_at >= self.settings.checkpoint_seconds or (self.scores.best or {}).get("step") == step:
                self.save()
                saved_at = time.monotonic()
            if self.watch is not None:
                recent = self.scores.recent()
                progress = Progress(
                    self.folder.path, step, total, recent.pop(RETURN, None), dict(loop.seconds), row, recent
                )
                ends |= self.watch(progress) is True
            if ends:
                break

    def _call_hook(self, metrics: dict[str, float]) -> tuple[dict[str, float], bool]:
        if self._hook is None:
            return {}, False
        training = Training(self, self.folder.path, self.scores.recent() | metrics, self._agent)
        try:
            with self.loop.timing("hook"):
                self._hook(training)
        finally:
            outcome = training._finish()
        return outcome

    def _evaluate(self, stop: Stop) -> dict[str, float]:
        with self.loop.timing("evaluate"), stop.at_once():
            return self.scores.judge(self._play(self.settings.eval_episodes), self.loop.steps)

    def _log_samples(self, samples: list[State]) -> None:
        if samples:
            self.folder.log_samples([{"step": self.loop.steps, **sample} for sample in samples])
            for logger in self._loggers:
                logger.log_text("samples", as_text(samples), self.loop.steps)

    def _log(self, metrics: dict[str, float]) -> dict[str, float]:
        row = {"step": self.loop.steps, "seconds": round(self.train_seconds, 3), "episodes": self.scores.episodes}
        metrics = self.scores.to_log() | metrics
        row.update({name: value for name, value in metrics.items() if math.isfinite(value)})  # JSON has no NaN.
        self.folder.log(row)
        for logger in self._loggers:
            logger.log_metrics({name: value for name, value in row.items() if name != "step"}, self.loop.steps)
        return row
