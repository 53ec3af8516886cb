"""Training, resuming, evaluating and loading runs."""

import contextlib
import dataclasses
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from canter.errors import InputError
from canter.graphs.cpu import are_enabled, cpu_graphs
from canter.training import tensorboard, trust
from canter.training.config import Config, make_config
from canter.training.driver import Driver, Progress, Watch, return_statistics
from canter.training.folder import RunFolder, check_unused
from canter.training.group_sources import check_scene_outside
from canter.training.hardware import choose_threads
from canter.training.randomness import eval_seed, seed_everything
from canter.training.settings.base import Settings, changed
from canter.training.sources import name_of
from canter.training.trainer import Trainer

PathLike = str | os.PathLike[str]


@dataclass(frozen=True)
class Run:
    """A finished run. It can be passed wherever a run's folder can."""

    path: Path
    summary: dict[str, Any]

    def __fspath__(self) -> str:
        return str(self.path)


def train(
    algorithm: str,
    env: Any,
    *,
    out: PathLike | None = None,
    preset: str = "default",
    config: PathLike | None = None,
    callback: Callable[[dict[str, Any]], Any] | None = None,
    **settings: Any,
) -> Run:
    """Train an agent into a new run folder, `out` or one under runs/.

    `env` is a name as on the command line, a function that makes a Gymnasium or Canter env, or an env
    to copy. `settings`, such as `steps` and `seed`, override the `config` file, which overrides the preset.
    `callback` is given each row of metrics as it is logged, and ends training early by returning True.
    """
    chosen = make_config(algorithm, name_of(env), preset, None if config is None else Path(config), settings)

    def watch(progress: Progress) -> bool:
        verdict = None if callback is None or progress.metrics is None else callback(progress.metrics)
        # A logger may return a count or a handle, which is no request to stop.
        return (verdict.tolist() if isinstance(verdict, np.generic | torch.Tensor) else verdict) is True

    return start(chosen, env, None if out is None else Path(out), watch)


def load(run: PathLike, *, best: bool = False) -> Any:
    """The agent in a run's latest checkpoint, or its best. No env is made, and no code from the folder is run."""
    return Saved.open(run, best).agent()


@dataclass(frozen=True)
class Saved:
    """One checkpoint of a run."""

    folder: RunFolder
    config: Config
    checkpoint: Path
    state: dict[str, Any]

    @classmethod
    def open(cls, run: PathLike, best: bool = False) -> "Saved":
        folder = RunFolder(run)
        return cls(folder, folder.config(), *(folder.best() if best else folder.latest()))

    def agent(self) -> Any:
        with torch.random.fork_rng(devices=[]):  # Building networks draws random numbers.
            return self.config.trainer.load_agent(self.config.settings, self.state["trainer"], self.checkpoint)

    def source(self, given: Any = None) -> Any:
        """What to make envs from: `given`, or else the run's own name if that is safe to call."""
        return _source(given, self.config, self.folder)

    def seed(self, given: int | None = None) -> int:
        if given is not None and given < 0:
            raise InputError(f"A seed must not be negative, but is {given}.")
        return eval_seed(self.config.settings.seed if given is None else given)


def start(config: Config, env: Any, out: Path | None, watch: Watch = None) -> Run:
    if out is not None:
        check_unused(out)
    # The trainer comes first, so that a run that cannot start leaves no folder behind.
    with _trainer(config, env) as trainer:
        folder = RunFolder.create(out, config)
        with folder.locked():
            return Run(folder.path, Driver(trainer, folder, watch).run())


def resume(run: PathLike, *, env: Any = None, watch: Watch = None, **changes: Any) -> Run:
    """Carry on from a run's latest checkpoint. `changes` may set `steps` and `device`, among others."""
    folder = RunFolder(run)
    config = _reopened(folder, changes)
    config.settings.check()
    # A cluster answers with pickles, so joining one is like running its code.
    if (cluster := getattr(config.settings, "ray", "")) not in ("", "local") and "ray" not in changes:
        raise InputError(
            f"{folder.path} names the Ray cluster {cluster!r}, which is not joined unasked. "
            "Pass --ray ADDRESS, or --ray '' to run here."
        )
    with folder.locked():
        # A run that was killed before its first checkpoint starts afresh.
        saved = folder.latest() if folder.checkpoints() or folder.metrics() else None
        if saved is not None and "steps" in changes and config.settings.steps < saved[1]["steps"]:
            raise InputError(f"{folder.path} has already taken {saved[1]['steps']} steps. Ask for more than that.")
        with _trainer(config, _source(env, config, folder)) as trainer:
            driver = Driver(trainer, folder, watch)
            if saved is not None:
                driver.restore(*saved)
            folder.write_config(config)
            return Run(folder.path, driver.run())


def evaluate(
    run: PathLike, *, episodes: int = 100, seed: int | None = None, env: Any = None, best: bool = False, **changes: Any
) -> dict[str, Any]:
    """Play the deterministic policy of the latest checkpoint, or the best. `changes` may set a model's `reward`."""
    if episodes < 1:
        raise InputError(f"Evaluation needs at least one episode, not {episodes}.")
    saved = Saved.open(run, best)
    settings, state = _reopened(saved.folder, changes).settings, saved.state["trainer"]
    with _as_set(settings, saved.config.env):
        arguments = saved.source(env), settings, state, saved.checkpoint, episodes, saved.seed(seed)
        return {"steps": saved.state["steps"], **return_statistics(saved.config.trainer.evaluate_saved(*arguments))}


def _reopened(folder: RunFolder, changes: dict[str, Any]) -> Config:
    """A run's configuration with the user's changes. Any reward in it is safe to call."""
    config = folder.config()
    if "reward" not in changes:
        trust.check_reward(getattr(config.settings, "reward", ""), folder.path)
    elif not hasattr(config.settings, "reward"):
        raise InputError(f"{folder.path} takes its rewards from its env. Only a grpo run has a reward function.")
    return dataclasses.replace(config, settings=changed(config.settings, changes))


def _source(given: Any, config: Config, folder: RunFolder) -> Any:
    if given is not None:
        return given
    if not config.env:
        raise InputError(f"{folder.path} was trained on an env without a name. Give one with --env.")
    trust.check_env(config.env, folder.path)
    check_scene_outside(config.env, folder.path)
    return config.env


@contextlib.contextmanager
def _as_set(settings: Settings, env: object) -> Iterator[None]:
    """With the settings' threads, and with or without graphs."""
    before = torch.get_num_threads()
    torch.set_num_threads(choose_threads(settings, env))
    try:
        with cpu_graphs(getattr(settings, "graphs", True) and are_enabled()):
            yield
    finally:
        torch.set_num_threads(before)


@contextlib.contextmanager
def _trainer(config: Config, env: Any) -> Iterator[Trainer]:
    if config.settings.tensorboard:
        tensorboard.check_installed()
    kind = config.trainer
    trainer = kind.__new__(kind)  # In two steps, so that a half-built trainer is closed too.
    with _as_set(config.settings, env), contextlib.closing(trainer):
        seed_everything(config.settings.seed)
        trainer.__init__(env, config.settings)
        yield trainer
