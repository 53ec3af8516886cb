"""One run for each of several seeds, in the folders seed-N of one folder, and carrying those on."""

import dataclasses
import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path

from canter.data.files import State
from canter.errors import InputError
from canter.training.api import Run, reopened, resume, start
from canter.training.display import Display
from canter.training.jobs import Order, own_copy, train_each
from canter.training.loop.driver import Progress
from canter.training.loop.stopping import Interrupted
from canter.training.runs import trust
from canter.training.runs.config import Config
from canter.training.runs.folder import RunFolder, check_unused, new_folder, seeds_in
from canter.training.settings.base import changed, code_in
from canter.training.settings.multi_agent import ZOO
from canter.training.sources.envs import EnvSource, repeatable

Callback = Callable[[dict[str, float]], bool] | None  # Of a row of metrics: whether to end that run.


def trainer(config: Config, env: EnvSource, path: Path) -> Callable[..., Run]:
    """What trains one of several runs that the user has just asked for, or carries it on if `path` has it."""
    settings = changed(config.settings, {"hook": own_copy(config.settings.hook)})
    if not (path / "config.toml").exists():
        return partial(start, dataclasses.replace(config, settings=settings), env, path)
    # The user has just given these, so they are not taken from the folder on trust.
    again = ("prompts", "eval_prompts", "ray", *code_in(settings))
    given = {name: value for name, value in vars(settings).items() if name in again}
    return partial(resume, path, env=env, **given)


def as_started(config: Config, env: str) -> Config:
    """The configuration of a run that has recorded its env under that name, having found whose it is."""
    return config.for_groups() if config.for_groups and env == ZOO + config.env else config


def train_seeds(
    configs: Sequence[Config], env: EnvSource, out: Path | None, jobs: int | None, display: Display, callback: Callback
) -> list[Run]:
    """Train with each of `configs`, which differ only in their seed. If `out` has these runs unfinished, carry on."""
    if len(set(configs)) < len(configs):
        raise InputError("--seeds names a seed twice.")
    root, env = out or new_folder(configs[0]), repeatable(env)
    runs = {root / f"seed-{config.settings.seed}": config for config in configs}
    if not _are_under_way(root, runs):
        check_unused(root)

    def lay_out(current: Path, name: str) -> None:
        """Once a run has shown that it can start, each gets its folder, by which `resume_all` knows of it."""
        for path, config in runs.items():
            if not (path / "config.toml").exists():
                RunFolder.create(path, as_started(config, name))

    ended = {path: Run(path, summary) for path in runs if (summary := RunFolder(path).summary())}
    try:
        return _Seeds(runs, dict.fromkeys(runs, root), ended, display, callback).train(
            lambda path: trainer(runs[path], env, path), lay_out, jobs
        )
    finally:
        if out is None and not any(root.iterdir()):
            root.rmdir()


def _are_under_way(root: Path, runs: dict[Path, Config]) -> bool:
    """Whether `root` holds only seeds of this very configuration, and one that is asked for has not ended."""
    found, wanted = [RunFolder(path).config() for path in seeds_in(root)], next(iter(runs.values()))
    alike = all(config.with_seed(0) == as_started(wanted, config.env).with_seed(0) for config in found)
    return bool(found) and alike and any(RunFolder(path).summary() is None for path in runs)


def resume_all(
    folders: Sequence[Path],
    env: EnvSource | None,
    changes: Mapping[str, object],
    jobs: int | None,
    display: Display,
    callback: Callback,
) -> list[Run]:
    """`resume` each run or seed in `folders` that has not ended or is given more steps. Returns every run."""
    roots = {path: root for root in folders for path in seeds_in(root) or [root]}
    configs = {path: reopened(RunFolder(path), dict(changes), env) for path in roots}
    for path, config in configs.items():  # Code beside the seeds came with them, as code inside one would have.
        if env is None and config.env not in ("", ZOO):
            trust.check_env(config.env, roots[path])
    ended = {
        path: Run(path, summary)
        for path, config in configs.items()
        if (summary := RunFolder(path).summary())
        and not ("steps" in changes and config.settings.steps > summary["steps"])
    }
    if len(ended) == len(configs):  # Each is then resumed as a single run would be, which says so.
        ended = {}
    waiting, source = [path for path in configs if path not in ended], None if env is None else repeatable(env)

    def pass_on(current: Path, _: str) -> None:
        """The seeds beside the first get the changes now, so as to have them if this is interrupted."""
        for path in waiting[1:] if current == waiting[0] else ():
            is_alike = configs[path].with_seed(0) == configs[current].with_seed(0)
            if not is_alike and roots[path] != roots[current]:  # The changes may not suit it.
                continue
            with (folder := RunFolder(path)).locked():
                if (added := configs[path].settings.steps - folder.config().settings.steps) > 0:
                    folder.drop_summary()
                if added >= 0:  # Fewer are refused if the run has taken more.
                    folder.write_config(configs[path])

    def resumer(path: Path) -> Callable[..., Run]:
        own: State = dict(changes)
        if "hook" in own and len(configs) > 1:
            own["hook"] = own_copy(own["hook"])
        return partial(resume, path, env=source, **own)

    return _Seeds(configs, roots, ended, display, callback).train(resumer, pass_on, jobs)


@dataclasses.dataclass
class _Seeds:
    """Runs that are trained together. `roots` has the folder by which the user knows each."""

    configs: dict[Path, Config]
    roots: dict[Path, Path]
    ended: dict[Path, Run]
    display: Display
    callback: Callback
    failed: dict[Path, Exception] = dataclasses.field(default_factory=dict)

    def train(
        self, trainer_of: Callable[[Path], Callable[..., Run]], on_start: Callable[[Path, str], None], jobs: int | None
    ) -> list[Run]:
        """Train those that have not `ended`. A failure is raised once the others are through."""
        waiting = [path for path in self.configs if path not in self.ended]
        self.display.several = len(self.configs) > 1
        for run in self.ended.values():
            self.display.report(run.path, run.summary)
        orders = (
            Order(path, trainer_of(path), self._watch, partial(on_start, path), partial(self._end, path))
            for path in waiting
        )
        try:
            train_each(orders, len(waiting), self.configs[waiting[0]], jobs)
        except Interrupted as stopped:  # It is the folder of seeds that the user should carry on.
            raise Interrupted(stopped.step, self.roots[stopped.run]) from None
        for path, error in self.failed.items():
            if len(self.configs) > 1:
                note = f"That was {path}. Of the {len(self.configs)} runs, {len(self.ended)} have finished."
                vars(error).setdefault("__notes__", []).append(note)
            raise error
        return [self.ended[path] for path in self.configs]

    def _watch(self, progress: Progress) -> bool:
        self.display.show(progress)
        if self.callback is None or progress.metrics is None:
            return False
        is_alone = len(self.configs) == 1 and self.roots[progress.run] == progress.run
        seed = {} if is_alone else {"seed": self.configs[progress.run].settings.seed}
        return self.callback({**progress.metrics, **seed})

    def _end(self, path: Path, outcome: Run | Exception) -> None:
        if isinstance(outcome, Run):
            self.ended[path] = outcome
            return self.display.report(path, outcome.summary)
        self.failed[path] = outcome
        self.display.end(path)
        if len(self.failed) > 1 or len(self.failed) + len(self.ended) < len(self.configs):
            warnings.warn(f"{path} has failed, which stops no other run. {headline(outcome)}", stacklevel=2)


def headline(error: Exception) -> str:
    first, *_ = str(error).splitlines() or [""]
    return f"{type(error).__name__}: {first}"
