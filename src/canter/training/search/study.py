"""A search's record, `study.json`, and Optuna's choices in the light of it."""

import contextlib
import dataclasses
import json
import math
import statistics
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from canter.data.files import State, write_text
from canter.errors import InputError, require
from canter.training.search.spaces import Space, Value

if TYPE_CHECKING:
    import optuna

FILE = "study.json"
RUNNING, COMPLETE, PRUNED, FAILED = "running", "complete", "pruned", "failed"
_FORMAT = 1
_RANDOM_TRIALS = 8  # Before the sampler draws on what it has seen.
_UNPRUNED_TRIALS = 4  # That must be complete before any is pruned.


@dataclass
class Trial:
    """Its `number`, the `settings` that it tried, and its `state`: "running", "complete", "pruned" or "failed".

    `score` is a complete one's final evaluation, `scores` has the earlier ones as pairs of a step and a value, and
    `error` says why it failed.
    """

    number: int
    settings: dict[str, Value]
    state: str = RUNNING
    score: float | None = None
    scores: list[tuple[int, float]] = field(default_factory=list)
    error: str = ""


@dataclass
class Study:
    """`task` is all that a resumed search must keep. `sign` is 1 if a higher score is better, and otherwise -1."""

    task: State
    sign: int
    space: Space
    trials: list[Trial]

    @classmethod
    def read(cls, folder: Path) -> "Study":
        path = folder / FILE
        try:
            saved = json.loads(path.read_bytes())
            if (version := saved.pop("format")) > _FORMAT:
                raise InputError(f"{path} has format {version}, and this Canter reads {_FORMAT}. Upgrade Canter.")
            study = cls(**{**saved, "trials": [Trial(**trial) for trial in saved["trials"]]})
            for number, trial in enumerate(study.trials):
                study._rungs(trial)
                if trial.number != number or (trial.state == COMPLETE) != isinstance(trial.score, float):
                    raise ValueError(f"trial {number}")
        except InputError:
            raise
        except (ValueError, TypeError, KeyError, AttributeError) as error:
            raise InputError(f"{path} is damaged ({type(error).__name__}: {error}).") from error
        return study

    def write(self, folder: Path) -> None:
        write_text(folder / FILE, json.dumps({"format": _FORMAT, **dataclasses.asdict(self)}, indent=1) + "\n")

    def best(self) -> Trial | None:
        """A tie goes to the trial that did better along the way, and then to the earlier."""

        def rank(trial: Trial) -> tuple[float, float]:
            along = statistics.fmean(score for _, score in trial.scores) if trial.scores else 0.0
            return self.sign * (trial.score or 0.0), self.sign * along

        return max((trial for trial in self.trials if trial.state == COMPLETE), key=rank, default=None)

    def propose(self, seed: int) -> Trial:
        """Add a trial. It depends only on the `seed` and the trials so far, so a resumed search goes the same way."""
        library, tried = require("optuna", "tune"), [trial.settings for trial in self.trials]
        own_seed = int(np.random.SeedSequence([seed, len(tried)]).generate_state(1)[0])
        with _quiet():
            study = self._as_optunas(self.trials)
            study.sampler = library.samplers.TPESampler(n_startup_trials=_RANDOM_TRIALS, seed=own_seed)
            for attempt in range(50):  # The same settings would give the same run.
                if attempt == 5:
                    study.sampler = library.samplers.RandomSampler(own_seed)
                rungs = study.ask(self._distributions()).params
                if (settings := {name: self.space[name][rungs[name]] for name in self.space}) not in tried:
                    break
        self.trials.append(Trial(len(tried), settings))
        return self.trials[-1]

    def is_exhausted(self) -> bool:
        return len(self.trials) >= math.prod(map(len, self.space.values()))

    def should_prune(self, trial: Trial, warmup: int) -> bool:
        """Whether, past `warmup` steps, its best so far is below the median of the complete trials at this step."""
        library = require("optuna", "tune")
        with _quiet():
            study = self._as_optunas([*(other for other in self.trials if other.state == COMPLETE), trial])
            return library.pruners.MedianPruner(_UNPRUNED_TRIALS, warmup).prune(study, study.trials[-1])

    def _rungs(self, trial: Trial) -> dict[str, int]:
        return {name: ladder.index(trial.settings[name]) for name, ladder in self.space.items()}

    def _distributions(self) -> dict[str, "optuna.distributions.BaseDistribution"]:
        kinds = require("optuna", "tune").distributions
        return {name: kinds.IntDistribution(0, len(ladder) - 1) for name, ladder in self.space.items()}

    def _as_optunas(self, trials: list[Trial]) -> "optuna.Study":
        """A failed trial counts as one pruned at once, so that the sampler keeps away from what diverged."""
        library = require("optuna", "tune")
        states, study = library.trial.TrialState, library.create_study(direction="maximize")
        for trial in trials:
            scores = {} if trial.state == FAILED else {step: self.sign * score for step, score in trial.scores}
            made = library.trial.create_trial(
                state={COMPLETE: states.COMPLETE, RUNNING: states.RUNNING}.get(trial.state, states.PRUNED),
                value=None if trial.score is None else self.sign * trial.score,
                params=self._rungs(trial),
                distributions=self._distributions(),
                intermediate_values=scores,
            )
            study.add_trial(made)
        return study


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    logging = require("optuna", "tune").logging
    before = logging.get_verbosity()
    logging.set_verbosity(logging.ERROR)
    try:
        yield
    finally:
        logging.set_verbosity(before)
