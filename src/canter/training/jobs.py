"""Training several runs: one after another in this process, or side by side, each in a fresh one."""

import contextlib
import copy
import inspect
import itertools
import multiprocessing
import pickle
import time
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TypeVar

import cloudpickle
import gymnasium
import torch

from canter.errors import InputError
from canter.graphs.cpu import are_enabled, cpu_graphs
from canter.processes.job import Ask, Job
from canter.processes.process import usable_cores
from canter.training.algorithms.registry import algorithms, register
from canter.training.api import Run
from canter.training.loop.driver import Progress
from canter.training.loop.stopping import Interrupted, Stop
from canter.training.runs.config import Config
from canter.training.settings.base import AgentSettings, Settings
from canter.training.settings.code import Code
from canter.training.settings.multi_agent import UnitySettings
from canter.training.sources.scenes import EDITOR

T = TypeVar("T")
_REPORT_SECONDS = 0.2  # Between a job's reports, apart from those with a row of metrics.


@dataclass(frozen=True)
class Order:
    """A run to train. `train` takes `watch` and `on_start`, as `api.resume` does, and may be sent to another process.

    The rest are called in this one. `on_start` gets the env's name as the run records it.
    """

    path: Path
    train: Callable[..., Run]
    watch: Callable[[Progress], object]
    on_start: Callable[[str], None]
    on_end: Callable[[Run | Exception], None]


@dataclass(frozen=True)
class _Started:
    env: str
    threads: int
    on_gpu: bool


def own_copy(hook: T) -> T:
    """A hook that keeps state, such as a curriculum's level, must not carry it from one run into the next."""
    try:
        return copy.deepcopy(hook)
    except Exception as error:
        warnings.warn(f"The hook cannot be copied ({error}), so the runs share what it keeps.", stacklevel=2)
        return hook


@contextlib.contextmanager
def _as_found(hook: Code) -> Iterator[None]:
    """Put back what a hook that was imported by its name keeps. A copy would not be the one that its module sees."""
    found = hook.function("hook") if hook and hook.given is None else None
    owner = found.__self__ if inspect.ismethod(found) else found
    if not isinstance(state := getattr(owner, "__dict__", None), dict):
        yield
        return
    before = own_copy(dict(state))
    try:
        yield
    finally:
        state.clear()
        state.update(before)


def train_each(orders: Iterator[Order], count: int, config: Config, jobs: int | None) -> None:
    """Train `count` runs that are much like `config`, at most `jobs` at a time. An order is taken when its turn comes.

    Only once the first has started do others follow, and if it cannot, that is raised. Any other failure goes to its
    order's `on_end`. An interruption is raised once every run has saved.
    """
    settings = config.settings
    most = min(count, jobs or _room_for(settings, settings.threads or 1))
    if most > 1 and isinstance(settings, UnitySettings) and (settings.port or config.env == EDITOR):
        raise InputError("Runs cannot share Unity's Editor or one port, so they cannot be side by side. Give --jobs 1.")
    if (first := next(orders, None)) is None:
        return
    if most > 1:
        try:
            cloudpickle.dumps(first.train)
        except Exception as error:
            told = f"The env, or code among the settings, cannot be sent to another process: {error}."
            if jobs:
                raise InputError(f"{told} Give jobs=1.") from error
            warnings.warn(f"{told} The runs are trained one at a time.", stacklevel=2)
            most = 1
    if most > 1:
        _SideBySide(itertools.chain([first], orders), most, None if jobs else settings).run()
    else:
        _in_turn(itertools.chain([first], orders), count > 1)


def _room_for(settings: Settings, threads: int) -> int:
    """How many such runs the cores have room for. A GPU, a cluster, Unity or a language model is left to one."""
    if not isinstance(settings, AgentSettings) or isinstance(settings, UnitySettings) or settings.ray:
        return 1
    return max(usable_cores() // (threads + settings.workers), 1) if settings.device in ("cpu", "auto") else 1


def _in_turn(orders: Iterator[Order], several: bool) -> None:
    has_started, stack = False, contextlib.ExitStack()

    def on_start(order: Order, config: Config) -> None:
        nonlocal has_started
        order.on_start(config.env)
        has_started = True
        if several:
            stack.enter_context(_as_found(config.settings.hook))

    for order in orders:
        try:
            with stack:
                run = order.train(watch=order.watch, on_start=partial(on_start, order))
        except Exception as error:
            if not has_started:
                raise
            order.on_end(error)
        else:
            order.on_end(run)


class _SideBySide:
    """With `settings`, fewer than `most` run at once if the first turns out to use several threads or a GPU."""

    def __init__(self, orders: Iterator[Order], most: int, settings: Settings | None) -> None:
        self._orders, self._most, self._settings = orders, most, settings
        self._running: dict[Job, Order] = {}
        self._width, self._has_started = 1, False
        self._halts: list[BaseException] = []
        self._surroundings = _Surroundings()

    def run(self) -> None:
        stop = Stop()
        try:
            with stop.listening():
                while self._advance(stop) and not stop.forced:
                    pass
        finally:
            for job in self._running:
                job.close()
        if stop.forced:
            raise KeyboardInterrupt
        if self._halts and not (stop.asked or isinstance(self._halts[0], KeyboardInterrupt)):
            raise self._halts[0]
        if stop.asked or self._halts:
            saved = [halt for halt in self._halts if isinstance(halt, Interrupted)]
            raise min(saved, key=lambda halt: halt.step, default=KeyboardInterrupt()) from None

    def _advance(self, stop: Stop) -> bool:
        """Returns whether there is more to do."""
        try:
            if stop.asked or self._halts:
                for job in self._running:
                    job.stop()
            elif len(self._running) < self._width and (order := next(self._orders, None)):
                work = cloudpickle.dumps(partial(_train_there, self._surroundings, order.train))
                self._running[Job(work, str(order.path), partial(self._answer, order), __name__)] = order
                return True
            if not self._running:
                return False
            for job in Job.ready(self._running, 0.1):
                job.serve()
                if job.has_ended:
                    self._end(self._running.pop(job), job.outcome)
        except BaseException as error:
            self._halts.append(error)
        return True

    def _answer(self, order: Order, question: object) -> bool:
        if isinstance(question, Progress):
            return order.watch(question) is True
        assert isinstance(question, _Started)
        order.on_start(question.env)
        if not self._has_started:
            room = self._most if self._settings is None else _room_for(self._settings, question.threads)
            self._width = 1 if self._settings and question.on_gpu else min(self._most, room)
        self._has_started = True
        return False

    def _end(self, order: Order, outcome: object) -> None:
        if isinstance(outcome, Run) or (isinstance(outcome, Exception) and self._has_started):
            order.on_end(outcome)
        else:
            assert isinstance(outcome, BaseException)
            self._halts.append(outcome)


class _Registered:
    """Gymnasium's registry, as pickles. Unpickling this fills the registry of the process that it was sent to."""

    def __init__(self, specs: dict[str, bytes]) -> None:
        self._specs = specs

    def __reduce__(self) -> tuple[object, ...]:
        return _register_envs, (self._specs,)


def _register_envs(specs: dict[str, bytes]) -> _Registered:
    warnings.filterwarnings("ignore", ".*Overriding environment")  # A package will register its own again.
    for name, spec in specs.items():
        with contextlib.suppress(Exception):  # A run that needs it says that it is unknown.
            gymnasium.registry[name] = pickle.loads(spec)
    return _Registered(specs)


class _Surroundings:
    """What a script may have set up in this process, and a run's results depend on."""

    def __init__(self) -> None:
        specs = {}
        for name, spec in gymnasium.registry.items():
            with contextlib.suppress(Exception):
                specs[name] = cloudpickle.dumps(spec)
        self._envs, self._algorithms, self._graphs = _Registered(specs), algorithms(), are_enabled()
        self._threads, self._dtype = torch.get_num_threads(), torch.get_default_dtype()
        self._precision = torch.get_float32_matmul_precision()

    def entered(self) -> contextlib.AbstractContextManager[None]:
        # A process hands these entries down to those that it starts, so the run's workers get the envs too.
        vars(multiprocessing.current_process())["_config"]["canter_envs"] = self._envs
        known = algorithms()
        for algorithm in self._algorithms:
            if algorithm not in known:
                register(algorithm)
        torch.set_num_threads(self._threads)
        torch.set_default_dtype(self._dtype)
        torch.set_float32_matmul_precision(self._precision)
        return cpu_graphs(self._graphs)


def _train_there(surroundings: _Surroundings, train: Callable[..., Run], ask: Ask) -> Run:
    reported = 0.0

    def watch(progress: Progress) -> object:
        nonlocal reported
        if progress.metrics is None and time.monotonic() - reported < _REPORT_SECONDS:
            return False
        reported = time.monotonic()
        return ask(progress)

    def on_start(config: Config) -> None:
        ask(_Started(config.env, torch.get_num_threads(), torch.cuda.is_initialized()))

    with surroundings.entered():
        return train(watch=watch, on_start=on_start)
