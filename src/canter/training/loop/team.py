"""Several learners in step. Rank 0 has the driver, and the others do as its loop is told."""

import dataclasses
import math
import statistics
from collections.abc import Callable, Mapping, Sequence
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import TypeVar

from torch import Tensor
from torch.utils._pytree import tree_map_only

from canter.data.files import State
from canter.envs.seeding import derive_seeds
from canter.processes import ranks
from canter.training.loop.base import Loop, Report
from canter.training.loop.episodes import Episode
from canter.training.loop.randomness import seed_everything
from canter.training.settings.base import Settings

T = TypeVar("T")
SettingsT = TypeVar("SettingsT", bound=Settings)
SHARED = "num_envs", "batch_size", "buffer_size", "prompts_per_step"  # Settings that count over all the learners.
_FILES = timedelta(hours=1)  # For loading and saving, which may take longer than any update.


def share_of(settings: SettingsT, device: str) -> SettingsT:
    """This rank's. Each has equally much, rounded up."""
    shares = {name: math.ceil(vars(settings)[name] / ranks.size()) for name in SHARED if name in vars(settings)}
    seed = derive_seeds(settings.seed, 1, 0, 0, ranks.rank())[0] if ranks.rank() else settings.seed
    return dataclasses.replace(settings, **shares, seed=seed, device=device)


class Leader(Loop):
    """Stands for the loops of all the ranks, of which `own` is this one's. `settings` are the whole run's."""

    def __init__(self, own: Loop, settings: Settings) -> None:
        super().__init__(settings, own.device)
        self.own, self.seconds = own, own.seconds
        self.policies, self.learners, self.stage, self.pool = own.policies, own.learners, own.stage, own.pool
        self._everywhere(_level, _FILES)

    def _everywhere(self, order: Callable[[Loop], T], timeout: timedelta | None = None) -> list[T]:
        was_whole, self.is_whole = self.is_whole, False  # If it fails, the others are in the midst of something.
        results = ranks.gathered(ranks.told(order, timeout)(self.own), timeout)
        self.is_whole, self.steps = was_whole, self.own.steps
        return results

    def iterate(self) -> Report:
        reports = self._everywhere(_iterate)
        names = dict.fromkeys(name for report in reports for name in report.metrics)
        metrics = {name: statistics.fmean(x.metrics[name] for x in reports if name in x.metrics) for name in names}
        return Report(metrics, [episode for report in reports for episode in report.episodes], reports[0].samples)

    def change(self, settings: Settings) -> None:
        self._everywhere(partial(_change, dataclasses.replace(settings, hook=type(settings).hook)))
        self.settings = settings

    def evaluate(self, episodes: int, seed: int) -> list[Episode]:
        return self.own.evaluate(episodes, seed)

    def state_dict(self) -> State:
        others = self._everywhere(_own_state)[1:]
        return {**self.own.state_dict(), **({"learners": others} if others[0] else {})}

    def load_state_dict(self, state: State, checkpoint: Path) -> None:
        self._everywhere(partial(_load, state, checkpoint.resolve(), self.steps), _FILES)

    def save_files(self, checkpoint: Path) -> None:
        self.own.save_files(checkpoint)  # First, since the others' go inside these.
        self._everywhere(partial(_save, checkpoint.resolve()), _FILES)

    def call_envs(self, name: str, args: Sequence[object], kwargs: Mapping[str, object]) -> list[object]:
        answers = self._everywhere(partial(_call, name, args, kwargs))
        if errors := [answer for answer in answers if isinstance(answer, Exception)]:
            raise errors[0]
        return [result for answer in answers if isinstance(answer, list) for result in answer]

    def why_untrained(self) -> str:
        return self.own.why_untrained()

    def finish(self, run: Path) -> None:
        self.own.finish(run)


def follow(loop: Loop) -> object:
    """Until rank 0 sends something that is no order, which is returned."""
    while callable(order := ranks.told(None, ranks.FOR_EVER)):
        ranks.gathered(order(loop), _FILES)
    return order


def _level(loop: Loop) -> None:
    ranks.level(loop.learnt_tensors())


def _iterate(loop: Loop) -> Report:
    return loop.iterate()


def _own_state(loop: Loop) -> State:
    return tree_map_only(Tensor, Tensor.cpu, loop.own_state())


def _change(settings: Settings, loop: Loop) -> None:
    loop.change(share_of(settings, loop.settings.device))


def _load(state: State, checkpoint: Path, steps: int, loop: Loop) -> None:
    loop.steps = steps
    loop.load_state_dict(state, checkpoint)
    seed_everything(derive_seeds(loop.settings.seed, 1, steps, 1)[0])  # Only rank 0's generators are saved.


def _save(checkpoint: Path, loop: Loop) -> None:
    if ranks.rank() and checkpoint.is_dir():  # Another machine may not see the run's folder.
        loop.save_files(checkpoint)


def _call(name: str, args: Sequence[object], kwargs: Mapping[str, object], loop: Loop) -> list[object] | Exception:
    try:
        return loop.call_envs(name, args, kwargs)
    except Exception as error:
        return error
