"""Running a search's trials, each a run in the folder trial-N, and writing the best settings to a config file."""

import contextlib
import dataclasses
import json
import shutil
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import tomli_w

from canter.data.files import State, write_text
from canter.errors import CanterError, InputError, require
from canter.training.api import Run
from canter.training.display import Display, number
from canter.training.jobs import Order, train_each
from canter.training.loop.driver import Progress
from canter.training.loop.episodes import RETURN, metric_of
from canter.training.runs.config import Config, make_config, warn_of_file
from canter.training.runs.folder import RunFolder, check_unused, new_folder
from canter.training.runs.listing import settings as listed
from canter.training.search.spaces import space_for, value_of
from canter.training.search.study import COMPLETE, FAILED, FILE, PRUNED, RUNNING, Study, Trial
from canter.training.seeds import as_started, headline, trainer
from canter.training.settings.base import AgentSettings, Settings, recorded
from canter.training.settings.code import name_of
from canter.training.sources.envs import EnvSource, repeatable

BEST = "best.toml"
_EVALUATIONS = 5  # Of a trial, unless eval_every is given.
_EPISODES = 20  # Of each, unless eval_episodes is given.


@dataclass(frozen=True)
class Search:
    """A search's folder, `path`, and all its `trials`, of which the first has the defaults.

    `best` is the best of them, and `config` a file of its settings, for `canter.train`.
    """

    path: Path
    config: Path
    best: Trial
    trials: list[Trial] = dataclasses.field(repr=False)


@dataclass(frozen=True)
class Request:
    """What the user asks to be trained, as `canter.train` takes it."""

    algorithm: str
    env: EnvSource
    preset: str
    file: Path | None
    settings: Mapping[str, object]

    def config(self, **more: object) -> Config:
        return make_config(self.algorithm, name_of(self.env), self.preset, self.file, {**self.settings, **more})


def tune(request: Request, trials: int, out: Path | None, jobs: int | None, display: Display) -> Search:
    """Search until `out` has that many `trials`."""
    if trials < 1:
        raise InputError(f"trials must be a whole number of at least 1, not {trials!r}.")
    asked = request.config()
    warn_of_file(request.file, request.settings)
    if not asked.settings.eval_episodes:
        raise InputError("A search judges its trials by their evaluations, which eval_episodes=0 skips.")
    if not space_for(asked.settings, asked.given):
        raise InputError(f"Every setting of {asked.algorithm} that a search would vary is given. Leave some out.")
    require("optuna", "tune")
    root = out or new_folder(dataclasses.replace(asked, algorithm=f"tune-{asked.algorithm}"))
    if not (root / FILE).exists():
        check_unused(root)
    display.several = True
    try:
        with contextlib.ExitStack() as stack:
            return _Searcher(request, root, display, stack).run(trials, jobs)
    except KeyboardInterrupt:
        told = f"The search is saved. To carry on, repeat it with --out {root}"
        raise KeyboardInterrupt(told if (root / FILE).exists() else "") from None
    finally:
        if out is None and not any(root.iterdir()):
            root.rmdir()


def _judged_by(settings: Settings) -> tuple[str, int]:
    """The metric's name, and 1 if more of it is better."""
    if not isinstance(settings, AgentSettings):
        return RETURN, 1
    name, sign = settings.best_by
    return metric_of(name) if name in settings.info_keys else name, sign


class _Searcher:
    """A new study is written only once its first trial has started, which shows what kind of env it has."""

    def __init__(self, request: Request, root: Path, display: Display, stack: contextlib.ExitStack) -> None:
        self._request, self._root, self._display, self._stack = request, root, display, stack
        self._asked, self._env = request.config(), repeatable(request.env)
        settings, self._fixed = self._asked.settings, self._asked.given
        self._metric, sign = _judged_by(settings)
        self._evaluations = {"eval_every": settings.eval_every or max(settings.steps // _EVALUATIONS, 1)}
        if "eval_episodes" not in self._fixed and isinstance(settings, AgentSettings):
            self._evaluations["eval_episodes"] = min(settings.eval_episodes, _EPISODES)
        task = {"algorithm": self._asked.algorithm, "env": self._asked.env, **recorded(settings)}
        task = json.loads(json.dumps({**task, "fixed": sorted(self._fixed)}))
        self._study = Study(task, sign, {}, [Trial(0, {})])
        self._pruned: set[int] = set()
        if (root / FILE).exists():
            stack.enter_context(RunFolder(root).locked())
            self._study = Study.read(root)
            _check_same(root, self._study.task, task)

    def run(self, trials: int, jobs: int | None) -> Search:
        study = self._study
        unfinished = [trial for trial in study.trials if trial.state == RUNNING]
        if not (count := len(unfinished) + max(trials - len(study.trials), 0)):
            told = f"{self._root} has its {len(study.trials)} trials already. For more, give a larger --trials."
            warnings.warn(told, stacklevel=2)
        train_each(self._orders(unfinished, trials), count, self._asked, jobs)
        if (best := study.best()) is None:
            raise CanterError(f"No trial in {self._root} has a score. The first failed with {study.trials[0].error}")
        self._write_best(best)
        if count and len(study.trials) < trials:
            self._display.say(f"There are only {len(study.trials)} combinations of the settings that are free.")
        usual = study.trials[0].score
        against = "whose trial failed" if usual is None else f"which have {number(usual)}"
        self._display.say(f"Best is {self._told(best)}", f"Trial 0 is the defaults, {against}.")
        self._display.say(f"Wrote {self._root / BEST}, for canter train --config")
        return Search(self._root, self._root / BEST, best, study.trials)

    def _orders(self, unfinished: list[Trial], trials: int) -> Iterator[Order]:
        study = self._study
        while unfinished or (len(study.trials) < trials and not study.is_exhausted()):
            trial = unfinished.pop(0) if unfinished else study.propose(self._asked.settings.seed)
            if study.space:
                study.write(self._root)
            try:
                order = self._order(trial)
            except InputError as error:  # Its values contradict a fixed one.
                self._end(trial, error)
            else:
                yield order

    def _path(self, trial: Trial) -> Path:
        return self._root / f"trial-{trial.number}"

    def _order(self, trial: Trial) -> Order:
        path = self._path(trial)
        config = self._request.config(**self._evaluations, **trial.settings)
        if path.exists() and not (path / "config.toml").exists():  # It was stopped as it began.
            shutil.rmtree(path)
        train = trainer(dataclasses.replace(config, given=self._asked.given), self._env, path)
        return Order(path, train, partial(self._watch, trial), self._begin, partial(self._end, trial))

    def _begin(self, env: str) -> None:
        if not self._study.space:
            self._stack.enter_context(RunFolder(self._root).locked())
            settings = as_started(self._asked, env).settings
            self._study.space = space_for(settings, self._fixed)
            self._study.trials[0].settings = {name: value_of(settings, name) for name in self._study.space}
            self._study.write(self._root)

    def _watch(self, trial: Trial, progress: Progress) -> bool:
        """Whether to prune it. The first is the yardstick, and always goes on."""
        self._display.show(progress)
        if (score := (progress.metrics or {}).get(f"eval_{self._metric}")) is None:
            return False
        # Rounds differ in length, so an evaluation goes by the step at which it was due.
        step = progress.step - progress.step % self._evaluations["eval_every"]
        trial.scores = [*((at, value) for at, value in trial.scores if at < step), (step, score)]
        self._study.write(self._root)
        if trial.number and progress.step < progress.total and self._study.should_prune(trial, progress.total // 3):
            self._pruned.add(trial.number)
        return trial.number in self._pruned

    def _end(self, trial: Trial, outcome: Run | Exception) -> None:
        if isinstance(outcome, Exception):
            trial.state, trial.error = FAILED, headline(outcome)
        elif trial.number in self._pruned:
            trial.state = PRUNED
        elif (score := outcome.summary.get(f"eval_{self._metric}_mean")) is None:
            trial.state, trial.error = FAILED, f"no evaluated episode that had {self._metric}"
        else:
            trial.state, trial.score = COMPLETE, float(score)
        self._study.write(self._root)
        if (best := self._study.best()) is trial:
            self._write_best(trial)
        for other in self._study.trials:  # Replay buffers would fill the disk.
            if other is not best and other.state != RUNNING:
                shutil.rmtree(self._path(other) / "checkpoints", ignore_errors=True)
        self._display.end(self._path(trial))
        self._display.say(self._told(trial))
        if trial.state == FAILED:
            warnings.warn(f"Trial {trial.number} failed with {trial.error}", stacklevel=2)

    def _told(self, trial: Trial) -> str:
        result = trial.state if trial.score is None else f"{self._metric} {number(trial.score)}"
        values = " ".join(f"{name}={value}".replace(" ", "") for name, value in trial.settings.items())
        return f"trial {trial.number}: {result}, with {values}"

    def _write_best(self, best: Trial) -> None:
        """With all that the defaults would not give, so that the file needs no preset or flag beside it."""
        asked, ran = self._asked, RunFolder(self._path(best))
        env = ran.config().env if (ran.path / "config.toml").exists() else asked.env
        settings = as_started(asked, env).settings
        usual = {name: each.default for name, each in listed(asked.algorithm, env).items()}
        kept = {name: x for name, x in recorded(settings).items() if name in self._fixed or x != usual[name]}
        if "encoder" not in self._fixed:  # It is that of `init`, which brings it again.
            kept.pop("encoder", None)
        if not settings.eval_every:  # It only judged the trials.
            kept.pop("best_metric", None)
        values = {"algorithm": asked.algorithm, "env": env, **kept, **best.settings}
        written = tomli_w.dumps({name: value for name, value in values.items() if value is not None})
        write_text(self._root / BEST, f"# The settings of trial {best.number}.\n{written}")


def _check_same(root: Path, then: State, now: State) -> None:
    for name, value in then.items():
        if now.get(name, value) != value:
            what = "these settings fixed:" if name == "fixed" else f"{name} ="
            raise InputError(
                f"{root} is a search with {what} {value!r}, not {now[name]!r}. Its trials would not compare with "
                "new ones: repeat it as it was, or choose another folder."
            )
