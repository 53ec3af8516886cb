"""Training, resuming, evaluating and loading runs."""

import contextlib
import dataclasses
import os
import sys
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from canter.data.files import State
from canter.envs.libs.simulator import is_simulator
from canter.errors import CanterError, InputError
from canter.graphs.cpu import are_enabled, cpu_graphs
from canter.processes import ranks
from canter.training.agents.task import Task
from canter.training.loop import loggers
from canter.training.loop.assembly import evaluate_saved, load_agent, open_loop, present_agent, saved_tasks, start_from
from canter.training.loop.base import Loop, check_finite
from canter.training.loop.driver import Driver, Watch
from canter.training.loop.episodes import RETURN, evaluation_summary
from canter.training.loop.launch import follow_torchrun, leading, torchrun_rank
from canter.training.loop.randomness import eval_seed, seed_everything
from canter.training.loop.team import Leader
from canter.training.runs import trust
from canter.training.runs.config import Config
from canter.training.runs.edits import as_trained, check_resumable
from canter.training.runs.folder import RunFolder, check_unused
from canter.training.runs.unused import warn_of_unused
from canter.training.settings.base import AgentSettings, Algorithm, Settings, changed, code_in
from canter.training.settings.code import name_of
from canter.training.settings.given import Functions
from canter.training.settings.grpo import GRPOSettings
from canter.training.settings.multi_agent import ZOO
from canter.training.settings.schedules import check_schedule
from canter.training.sources.envs import EnvSource, GroupsError, evaluated_in, simulator_in, takes

PathLike = str | os.PathLike[str]
Encoder = str | Callable[..., nn.Module] | None
Hook = Callable[[Config], None] | None  # Called once a run has been put together, before it trains.


@dataclass(frozen=True)
class Run:
    """A finished run: its folder's `path`, and its `summary`. It can be passed wherever a run's folder can."""

    path: Path
    summary: State

    def __fspath__(self) -> str:
        return str(self.path)


def load(run: PathLike, *, best: bool = False, encoder: Encoder = None) -> Any:
    """The agent in a `run`'s latest checkpoint, or its `best`. No env is made, and no code from the folder is run.

    A run's own `encoder` is given again here, unless it can be imported from a module of yours by its name.
    """
    return Saved.open(run, best, **{} if encoder is None else {"encoder": encoder}).agent()


@dataclass(frozen=True)
class Saved:
    """One checkpoint of a run. `config` is the run's, with what built the policy as the checkpoint has it."""

    folder: RunFolder
    config: Config
    checkpoint: Path
    state: State
    given_again: frozenset[str] = frozenset()

    @classmethod
    def open(cls, run: PathLike, best: bool = False, **changes: object) -> "Saved":
        """`changes` give the run's code again, or say how to play it."""
        folder = RunFolder(run)
        config, (checkpoint, state) = folder.config(), folder.best() if best else folder.latest()
        config = as_trained(config, state, checkpoint)
        if changes.get("encoder") and not vars(config.settings).get("encoder"):
            raise InputError(f"{folder.path} was trained without an encoder, so it takes none.")
        return cls(folder, _changed(config, folder, changes), checkpoint, state, frozenset(changes))

    def agent(self) -> object:
        with torch.random.fork_rng(devices=[]):  # Building networks draws random numbers.
            return load_agent(self.config.entry, self.config.settings, self.state["trainer"])

    def stage(self, given: EnvSource | None = None, evaluating: bool = True) -> tuple[EnvSource, Settings]:
        """What to make envs from, and by which settings: `given`, or else the run's own if that is safe to call."""
        settings = self.config.settings
        if not isinstance(settings, AgentSettings):
            return _source(given, self.config, self.folder), settings
        asked = "env_kwargs" in self.given_again  # These are then the arguments, of whichever env it is.
        amended = "eval_env_kwargs" in self.given_again
        if given is not None and settings.eval_env and "eval_env" in self.given_again:
            raise InputError("env and eval_env both say where to evaluate. Give one of them.")
        if evaluating and given is None and settings.eval_env:
            _check_eval_env(settings)
            source, own = evaluated_in("", settings)
            if not asked:
                return source, own
            return source, changed(settings, {"env_kwargs": settings.env_kwargs | (own.env_kwargs if amended else {})})
        source, settings = _source(given, self.config, self.folder), changed(settings, {"eval_env": ""})
        if evaluating and (amended or not (asked or vars(self.config.settings)["eval_env"])):
            source, settings = evaluated_in(source, settings)
        # An env that is ready-made stands for the run's own as it was made.
        stands_in = not (given is None or asked or amended or takes(given, settings.env_kwargs))
        return source, changed(settings, {"env_kwargs": {}}) if stands_in else settings

    def seed(self, given: int | None = None) -> int:
        if given is not None and given < 0:
            raise InputError(f"A seed must not be negative, but is {given}.")
        return eval_seed(self.config.settings.seed if given is None else given)


def start(config: Config, env: EnvSource, out: Path | None, watch: Watch = None, on_start: Hook = None) -> Run:
    if rank := torchrun_rank(config.settings):
        return _follow(config, env, rank, None)
    if out is not None:
        check_unused(out)
    # The loop comes first, so that a run that cannot start leaves no folder behind.
    with contextlib.ExitStack() as stack:
        try:
            loop = stack.enter_context(started(config, env))
        except GroupsError:
            if config.for_groups is None:
                raise
            config = config.for_groups()
            loop = stack.enter_context(started(config, env))
        folder = RunFolder.create(out, config)
        warn_of_unused(config, loop.policies.values(), loop.pool.size * config.settings.learners if loop.pool else 1)
        with folder.locked():
            if on_start is not None:
                on_start(config)
            return _ended(folder, Driver(loop, folder, watch, partial(present_agent, config.entry, loop)).run())


def _ended(folder: RunFolder, summary: State) -> Run:
    """Any other learners are sent it, and stop."""
    return ranks.told(Run(folder.path, summary))


def _follow(config: Config, env: EnvSource, rank: int, tasks: dict[str, Task] | None) -> Run:
    try:
        run = follow_torchrun(config.settings, rank, partial(_opened, config.entry, env, tasks))
    except GroupsError:  # As on rank 0, which starts again too.
        if config.for_groups is None:
            raise
        return _follow(config.for_groups(), env, rank, tasks)
    assert isinstance(run, Run)
    return run


def resume(
    run: PathLike, *, env: EnvSource | None = None, watch: Watch = None, on_start: Hook = None, **changes: object
) -> Run:
    """Carry on from a run's latest checkpoint. `changes` may set `steps` and `device`, among others.

    They and `env` replace the run's own, for later commands too.
    """
    folder = RunFolder(run)
    config = reopened(folder, changes, env)
    config.settings.check()
    # A cluster answers with pickles, so joining one is like running its code.
    cluster = config.settings.ray if isinstance(config.settings, AgentSettings) else ""
    if cluster not in ("", "local") and "ray" not in changes:
        raise InputError(
            f"{folder.path} names the Ray cluster {cluster!r}, which is not joined unasked. "
            "Pass --ray ADDRESS, or --ray '' to run here."
        )
    if rank := torchrun_rank(config.settings):
        tasks = saved_tasks(folder.latest()[1]["trainer"]) if folder.checkpoints() else None
        return _follow(config, _source(env, config, folder), rank, tasks)
    with folder.locked():
        # A run that was killed before its first checkpoint starts afresh.
        saved = folder.latest() if folder.checkpoints() or folder.metrics() else None
        if saved is not None and "steps" in changes and config.settings.steps < saved[1]["steps"]:
            raise InputError(f"{folder.path} has already taken {saved[1]['steps']} steps. Ask for more than that.")
        if saved is not None:
            check_resumable(config, saved[1], saved[0])
        tasks = None if saved is None else saved_tasks(saved[1]["trainer"])
        with started(config, _source(env, config, folder), tasks) as loop:
            driver = Driver(loop, folder, watch, partial(present_agent, config.entry, loop))
            if saved is not None:
                driver.restore(*saved)
                del saved  # Its large tensors map their file, which Windows could then not remove.
            if loop.steps >= config.settings.steps and folder.summary() is not None:
                taken = f"{folder.path} has taken its {config.settings.steps:,} steps, so it trains no further."
                warnings.warn(f"{taken} For more, give a larger --steps.", stacklevel=2)
            folder.write_config(config)
            if on_start is not None:
                on_start(config)
            return _ended(folder, driver.run())


def evaluate(
    run: PathLike,
    *,
    episodes: int = 100,
    seed: int | None = None,
    env: EnvSource | None = None,
    best: bool = False,
    **changes: object,
) -> State:
    """Play `episodes` with the deterministic policy of a `run`'s latest checkpoint, or its `best`.

    Returns `steps`, and what `summary.json` holds of an evaluation. `seed` and `env` replace the run's own. `changes`
    give an `encoder`, `wrappers` or a `reward` again, or set `env_kwargs`, `max_episode_steps` and their like.
    """
    if episodes < 1:
        raise InputError(f"Evaluation needs at least one episode, not {episodes}.")
    saved = Saved.open(run, best, **changes)
    if "prompts" in changes and vars(saved.config.settings).get("eval_prompts"):
        raise InputError(f"{saved.folder.path} is evaluated on its eval_prompts, not its prompts. Give eval_prompts.")
    source, settings = saved.stage(env)
    with as_set(settings):
        played = evaluate_saved(
            saved.config.entry, source, settings, saved.state["trainer"], episodes, saved.seed(seed)
        )
    if not played:
        raise CanterError(f"No episode began within eval_max_steps = {settings.eval_max_steps}, so there is no return.")
    check_finite({"eval_return": sum((episode[RETURN] for episode in played), 0.0)}, saved.state["steps"])
    return {"steps": saved.state["steps"], **evaluation_summary(played, saved.state.get("has_success", False))}


def reopened(folder: RunFolder, changes: State, env: EnvSource | None) -> Config:
    """A run's configuration with the user's changes, and the name of any other env."""
    config = _changed(folder.config(), folder, changes)
    return config if env is None else config.with_env(name_of(env))


def _changed(config: Config, folder: RunFolder, changes: State) -> Config:
    if "reward" in changes and not isinstance(config.settings, GRPOSettings):
        raise InputError(f"{folder.path} takes its rewards from its env. Only a grpo run has a reward function.")
    return dataclasses.replace(config, settings=changed(config.settings, changes))


def _source(given: EnvSource | None, config: Config, folder: RunFolder) -> EnvSource:
    if given is not None:
        return given
    if config.env in ("", ZOO):
        raise InputError(f"{folder.path} was trained on an env without a name. Give one with --env.")
    trust.check_env(config.env, folder.path)
    if isinstance(settings := config.settings, AgentSettings) and (settings.env_kwargs or settings.eval_env_kwargs):
        trust.check_env_arguments(config.env, folder.path)
    return config.env


def _check_eval_env(settings: AgentSettings) -> None:
    if (other := settings.eval_env).run is not None and other.given is None and not other.startswith("<"):
        trust.check_env(other, other.run, "--eval-env")
        if settings.eval_env_kwargs or settings.env_kwargs:
            trust.check_env_arguments(other, other.run, "--eval-env")


def _check_code(settings: Settings) -> None:
    """Find all that the settings name, before anything is started."""
    for name, codes in code_in(settings).items():
        for code in codes:
            if name == "eval_env":
                assert isinstance(settings, AgentSettings)
                _check_eval_env(settings)
            elif name == "hook":
                code.check_takes_one(name, "the Training")
            elif name in ("encoder", "wrappers"):
                code.function(name)
            elif isinstance(code, Functions):
                code.named(name)
            else:
                check_schedule(name, code)


@contextlib.contextmanager
def as_set(settings: Settings) -> Iterator[None]:
    """With or without graphs. The threads are chosen inside, once the work is known, and put back here."""
    before = torch.get_num_threads()
    try:
        with cpu_graphs(are_enabled() and (not isinstance(settings, AgentSettings) or settings.graphs)):
            yield
    finally:
        torch.set_num_threads(before)


@contextlib.contextmanager
def started(config: Config, env: EnvSource, tasks: dict[str, Task] | None = None) -> Iterator[Loop]:
    """A run's loop, seeded and at its first step."""
    loggers.check_installed(config.settings)
    _check_code(settings := config.settings)
    donor = Saved.open(settings.init, settings.init_best) if settings.init and tasks is None else None
    opener, alone = partial(_opened, config.entry, env, tasks), settings.learners == 1
    if not alone and torchrun_rank(settings) is None and (is_simulator(env) or simulator_in(env)):
        raise InputError("A simulator is never copied, and each learner needs one. Pass a function that makes it.")
    if alone and int(os.environ.get("WORLD_SIZE", 1)) > 1 and "TORCHELASTIC_RUN_ID" in os.environ:
        warnings.warn("Under torchrun, each process trains a run of its own unless learners is set.", stacklevel=2)
    with opener(settings) if alone else leading(settings, changed(settings, {"hook": ""}), opener) as loop:
        if donor is not None:
            taken = start_from(loop, donor.config.entry, donor.config.settings, donor.state["trainer"])
            print(f"canter: starting from {donor.checkpoint}, with {taken}.", file=sys.stderr)
            del donor
        yield loop if alone else Leader(loop, settings)


@contextlib.contextmanager
def _opened(algorithm: Algorithm, env: EnvSource, tasks: dict[str, Task] | None, settings: Settings) -> Iterator[Loop]:
    with as_set(settings):
        seed_everything(settings.seed)
        with open_loop(algorithm, env, settings, tasks) as loop:
            yield loop
