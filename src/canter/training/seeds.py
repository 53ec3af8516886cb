"""One run for each of several seeds, in the folders seed-N of one folder, and carrying those on."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path

from canter.errors import InputError
from canter.training.api import Run, reopened, resume, start
from canter.training.loop.driver import Watch
from canter.training.loop.stopping import Interrupted
from canter.training.runs import trust
from canter.training.runs.config import Config
from canter.training.runs.folder import RunFolder, check_unused, new_folder, seeds_in
from canter.training.settings.base import code_in
from canter.training.settings.grpo import GRPOSettings
from canter.training.settings.multi_agent import ZOO
from canter.training.sources.envs import EnvSource

Watching = Callable[[Path], AbstractContextManager[Watch]]  # Gives a watch for the run in a folder, while it trains.


def _unwatched(run: Path) -> AbstractContextManager[Watch]:
    return contextlib.nullcontext()


@contextlib.contextmanager
def _as_one(root: Path) -> Iterator[None]:
    """It is the folder of seeds that the user should carry on, and not only the seed that was stopped."""
    try:
        yield
    except Interrupted as stopped:
        raise Interrupted(stopped.step, root) from None


def train_seeds(
    configs: Sequence[Config], env: EnvSource, out: Path | None, watching: Watching = _unwatched
) -> Iterator[Run]:
    """Train with each of `configs`, which differ only in their seed. If `out` has these runs unfinished, carry on."""
    if len(set(configs)) < len(configs):
        raise InputError("--seeds names a seed twice.")
    root = out or new_folder(configs[0])
    runs = {root / f"seed-{config.settings.seed}": config for config in configs}
    if not _are_under_way(root, runs):
        check_unused(root)

    def lay_out(started: Config) -> None:
        """Once a run has shown that it can start, each gets its folder, by which `resume_all` knows of it."""
        for path, config in runs.items():
            if not (path / "config.toml").exists():
                RunFolder.create(path, started.with_seed(config.settings.seed))

    try:
        for path, config in runs.items():
            if (summary := RunFolder(path).summary()) is not None:
                yield Run(path, summary)
                continue
            with _as_one(root), watching(path) as watch:
                if (path / "config.toml").exists():
                    # The user has just given these, so they are not taken from the folder on trust.
                    given = {
                        name: value
                        for name, value in vars(config.settings).items()
                        if name in ("reward", "ray", *code_in(config.settings))
                    }
                    run = resume(path, env=env, watch=watch, on_start=lay_out, **given)
                else:
                    run = start(config, env, path, watch, on_start=lay_out)
            yield run
    finally:
        if out is None and not any(root.iterdir()):
            root.rmdir()


def _are_under_way(root: Path, runs: dict[Path, Config]) -> bool:
    """Whether `root` holds only seeds of this very configuration, and one that is asked for has not ended."""
    found, wanted = seeds_in(root), next(iter(runs.values()))

    def is_alike(config: Config) -> bool:
        asked = wanted.for_groups() if wanted.for_groups and config.env == ZOO + wanted.env else wanted
        return config.with_seed(0) == asked.with_seed(0)

    alike = bool(found) and all(is_alike(RunFolder(path).config()) for path in found)
    return alike and any(RunFolder(path).summary() is None for path in runs)


def resume_all(
    root: Path, *, env: EnvSource | None = None, watching: Watching = _unwatched, **changes: object
) -> Iterator[Run]:
    """`resume` the run in `root`, or each seed there that has not ended or is given more steps. Yields every run."""
    configs = {path: reopened(RunFolder(path), changes, env) for path in seeds_in(root) or [root]}
    for config in configs.values():  # Code beside the seeds came with them, as code inside one would have.
        if env is None and config.env not in ("", ZOO):
            trust.check_env(config.env, root)
        if isinstance(config.settings, GRPOSettings) and "reward" not in changes:
            trust.check_reward(config.settings.reward, root)
    ended = {
        path: summary
        for path, config in configs.items()
        if (summary := RunFolder(path).summary())
        and not ("steps" in changes and config.settings.steps > summary["steps"])
    }
    if len(ended) == len(configs):  # Each is then resumed as a single run would be, which says so.
        ended = {}
    waiting = [path for path in configs if path not in ended]

    def pass_on(current: Path, _: Config) -> None:
        """The others get the changes now, so as to have them if this is interrupted."""
        for path in waiting[1:] if current == waiting[0] else ():
            with (folder := RunFolder(path)).locked():
                if (added := configs[path].settings.steps - folder.config().settings.steps) > 0:
                    folder.drop_summary()
                if added >= 0:  # Fewer are refused if the run has taken more.
                    folder.write_config(configs[path])

    for path in configs:
        if path in ended:
            yield Run(path, ended[path])
            continue
        with _as_one(root), watching(path) as watch:
            run = resume(path, env=env, watch=watch, on_start=partial(pass_on, path), **changes)
        yield run
