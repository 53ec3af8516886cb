"""What `import canter` offers: each command of the command line, as a function."""

import os
import sys
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, overload

from canter.data.files import State
from canter.envs.libs.simulator import device_of_simulator, is_simulator
from canter.errors import InputError
from canter.training import api
from canter.training.algorithms.auto import Choice, choose
from canter.training.algorithms.registry import AUTO
from canter.training.api import Encoder, PathLike, Run, Saved, load
from canter.training.arguments import (
    RowReader,
    Runs,
    is_path,
    read_callback,
    read_count,
    read_jobs,
    read_number,
    read_path,
    read_run,
    read_runs,
    read_settings,
)
from canter.training.display import displaying
from canter.training.loop.driver import Progress
from canter.training.loop.launch import torchrun_rank
from canter.training.runs.config import make_config, values_given, warn_of_file
from canter.training.runs.folder import RunFolder, seeds_in
from canter.training.search import tune as tuning
from canter.training.search.study import FILE
from canter.training.seeds import resume_all, train_seeds
from canter.training.settings.base import canonical
from canter.training.settings.code import flag_of, name_of
from canter.training.sources.envs import EnvSource, simulator_in
from canter.training.tools import collect as collecting
from canter.training.tools import compare as comparing
from canter.training.tools import export as exporting
from canter.training.tools import plot as plotting
from canter.training.tools.video import film

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from typing_extensions import Unpack

    from canter.training.settings.hints import AnySettings

__all__ = ["collect", "compare", "evaluate", "export", "load", "plot", "resume", "train", "tune"]

_PLAYING = ("encoder", "wrappers", "env_kwargs", "max_episode_steps")
_REPLYING = ("reward", "reward_weights", "tools", "prompts", "eval_prompts")
_EVALUATING = (*_PLAYING, "eval_env", "eval_env_kwargs", "eval_max_steps", "info_keys", *_REPLYING)


# An editor completes Canter's own settings from the first two forms. Any others are a registered algorithm's.
@overload
def train(
    algorithm: str,
    env: EnvSource,
    *,
    out: PathLike | None = ...,
    preset: str = ...,
    config: PathLike | None = ...,
    callback: RowReader = ...,
    seeds: None = ...,
    jobs: None = ...,
    progress: bool | None = ...,
    **settings: "Unpack[AnySettings]",
) -> Run: ...
@overload
def train(
    algorithm: str,
    env: EnvSource,
    *,
    out: PathLike | None = ...,
    preset: str = ...,
    config: PathLike | None = ...,
    callback: RowReader = ...,
    seeds: Iterable[int],
    jobs: int | None = ...,
    progress: bool | None = ...,
    **settings: "Unpack[AnySettings]",
) -> list[Run]: ...
@overload
def train(
    algorithm: str,
    env: EnvSource,
    *,
    out: PathLike | None = ...,
    preset: str = ...,
    config: PathLike | None = ...,
    callback: RowReader = ...,
    seeds: None = ...,
    jobs: None = ...,
    progress: bool | None = ...,
    **settings: object,
) -> Run: ...
@overload
def train(
    algorithm: str,
    env: EnvSource,
    *,
    out: PathLike | None = ...,
    preset: str = ...,
    config: PathLike | None = ...,
    callback: RowReader = ...,
    seeds: Iterable[int],
    jobs: int | None = ...,
    progress: bool | None = ...,
    **settings: object,
) -> list[Run]: ...
def train(
    algorithm: str,
    env: EnvSource,
    *,
    out: PathLike | None = None,
    preset: str = "default",
    config: PathLike | None = None,
    callback: RowReader = None,
    seeds: Iterable[int] | None = None,
    jobs: int | None = None,
    progress: bool | None = None,
    **settings: object,
) -> Run | list[Run]:
    """Train an agent with the `algorithm` of that name, into a new run folder, `out` or one under runs/.

    "auto" chooses one by the env's spaces and any `steps`, and says why.
    `env` is a name as on the command line, a function that makes a Gymnasium, PettingZoo or Canter env, or an
    env to copy. `settings`, such as `steps` and `seed`, override the `config` file, which overrides the `preset`.
    `canter.settings` lists them.

    `callback` is given each row of metrics as it is logged, and ends training early by returning True.
    An exception in it, in an env or in an evaluation is raised once the training so far has been saved.
    `progress` says whether to show how training goes. By default a terminal or a notebook does, and nothing else.

    With `seeds`, there is a run for each in out/seed-N, and a list of them is returned. `jobs` of them train at a time,
    by default as many as the cores have room for, and each row that `callback` gets has its "seed".
    """
    reader, folder, file = read_callback(callback), read_path(out, "out"), read_path(config, "config")
    algorithm, settings = _chosen(algorithm, env, file, settings)
    settings, jobs = _beside_simulator(env, file, settings), _jobs_for(env, jobs, seeds is not None)
    title = _title(algorithm, env)
    if seeds is not None:
        if "seed" in map(canonical, settings):
            raise InputError("Give --seed or --seeds, not both.")
        if isinstance(seeds, str) or not isinstance(seeds, Iterable) or not (numbers := list(seeds)):
            raise InputError(f"seeds must list one or more, as range(5) does, and is {seeds!r}.")
        configs = [make_config(algorithm, name_of(env), preset, file, {**settings, "seed": seed}) for seed in numbers]
        if torchrun_rank(configs[0].settings) is not None:
            raise InputError("Under torchrun, the processes are the learners of one run. Give --seed, not --seeds.")
        warn_of_file(file, settings)
        with displaying(title, progress) as display:
            return train_seeds(configs, env, folder, jobs, display, reader)
    if jobs is not None:
        raise InputError("--jobs says how many of --seeds train at a time. For one run's processes, set --workers.")
    chosen = make_config(algorithm, name_of(env), preset, file, settings)
    warn_of_file(file, settings)
    with displaying(title, False if torchrun_rank(chosen.settings) else progress) as display:

        def watch(news: Progress) -> bool:
            display.show(news)
            return reader is not None and news.metrics is not None and reader(news.metrics)

        run = api.start(chosen, env, folder, watch)
        display.report(run.path, run.summary)
    return run


@overload
def resume(
    run: Run,
    *,
    env: EnvSource | None = ...,
    callback: RowReader = ...,
    jobs: int | None = ...,
    progress: bool | None = ...,
    **settings: object,
) -> Run: ...
@overload
def resume(
    run: list[Run] | list[Path] | list[str],
    *,
    env: EnvSource | None = ...,
    callback: RowReader = ...,
    jobs: int | None = ...,
    progress: bool | None = ...,
    **settings: object,
) -> list[Run]: ...
@overload
def resume(
    run: Runs,
    *,
    env: EnvSource | None = ...,
    callback: RowReader = ...,
    jobs: int | None = ...,
    progress: bool | None = ...,
    **settings: object,
) -> Run | list[Run]: ...
def resume(
    run: Runs,
    *,
    env: EnvSource | None = None,
    callback: RowReader = None,
    jobs: int | None = None,
    progress: bool | None = None,
    **settings: object,
) -> Run | list[Run]:
    """Carry a `run` on from its latest checkpoint. For a folder of seeds or a list of runs, a list is returned.

    `env` and `settings`, such as a larger total of `steps`, replace the run's own, for later commands too. Code that
    cannot be imported by its name, such as a lambda for `hook`, `encoder` or `lr`, is given again in that way.
    `callback`, `jobs` and `progress` are as for `train`.
    """
    reader, folders = read_callback(callback), read_runs(run)
    jobs = read_jobs(jobs)
    for folder in folders:
        if (folder / FILE).is_file():
            raise InputError(f"{folder} is a search. To carry it on, repeat its canter tune with --out {folder}.")
    is_one = is_path(run) and not seeds_in(folders[0])
    if is_one and jobs is not None:
        warnings.warn("jobs has no effect on a single run.", stacklevel=2)
    changes = {canonical(name): value for name, value in settings.items()}
    if "seed" in changes and not is_one:
        raise InputError("One seed for several runs would leave nothing to tell them apart. Resume each by itself.")
    with displaying(f"resuming {', '.join(map(str, folders))}", progress) as display:
        runs = resume_all(folders, env, changes, jobs, display, reader)
    return runs[0] if is_one else runs


@overload
def evaluate(
    run: PathLike,
    *,
    episodes: int = ...,
    seed: int | None = ...,
    env: EnvSource | None = ...,
    best: bool = ...,
    video: PathLike | None = ...,
    **settings: object,
) -> State: ...
@overload
def evaluate(
    run: list[Run] | list[Path] | list[str],
    *,
    episodes: int = ...,
    seed: int | None = ...,
    env: EnvSource | None = ...,
    best: bool = ...,
    video: PathLike | None = ...,
    **settings: object,
) -> list[State]: ...
def evaluate(
    run: Runs,
    *,
    episodes: int = 100,
    seed: int | None = None,
    env: EnvSource | None = None,
    best: bool = False,
    video: PathLike | None = None,
    **settings: object,
) -> State | list[State]:
    """Play `episodes` with the deterministic policy of a `run`'s latest checkpoint, or its `best`.

    Returns a dict of `steps` and what `summary.json` holds of an evaluation, or a list of those for a list of runs.
    `seed` and `env` replace the run's own. `video` is an .mp4 or .gif file to film an episode into.
    `settings` give an `encoder`, `wrappers`, `eval_env`, `reward`, `tools` or `prompts` again, or set `env_kwargs`,
    `eval_env_kwargs`, `max_episode_steps`, `eval_max_steps`, `info_keys`, `reward_weights` or `eval_prompts`.
    """
    folders, changes = read_runs(run), read_settings(settings, _EVALUATING, evaluate)
    episodes, seed = read_count(episodes, "episodes"), None if seed is None else read_count(seed, "seed")
    for name, value in (("env", env), ("env_kwargs", changes.get("env_kwargs"))):
        if value is not None and changes.get(f"eval_{name}"):
            raise InputError(
                f"An evaluation plays in one env. Give {flag_of(name)} or {flag_of(f'eval_{name}')}, not both."
            )
    if (file := read_path(video, "video")) is not None:
        if len(folders) > 1:
            raise InputError("A video shows one run, and several are given.")
        film(Saved.open(folders[0], best, **changes), file, env, seed)
    results = [api.evaluate(folder, episodes=episodes, seed=seed, env=env, best=best, **changes) for folder in folders]
    return results[0] if is_path(run) else results


def collect(
    run: PathLike,
    out: PathLike | None = None,
    *,
    steps: int = 100_000,
    random_fraction: float = 0.0,
    deterministic: bool = False,
    seed: int = 0,
    env: EnvSource | None = None,
    best: bool = False,
    **settings: object,
) -> State:
    """Play a `run`'s latest or `best` policy for `steps`, and save the transitions in `out` or in its dataset/.

    About the first `random_fraction` of the steps take random actions. The rest explore as training last did, unless
    `deterministic`. `seed` starts the episodes, and `env` replaces the run's own. `settings` may be `encoder`,
    `wrappers`, `env_kwargs` and `max_episode_steps`. Returns a dict of the `path`, which training takes as its
    `dataset`, the `steps`, and the number and mean return of the whole `episodes`.
    """
    return collecting.collect(
        read_run(run),
        read_path(out, "out"),
        steps=read_count(steps, "steps"),
        random_fraction=read_number(random_fraction, "random_fraction", float),
        deterministic=deterministic,
        seed=read_count(seed, "seed"),
        env=env,
        best=best,
        **read_settings(settings, _PLAYING, collect),
    )


def export(
    run: PathLike, file: PathLike, *, best: bool = False, group: str | None = None, encoder: Encoder = None
) -> dict[str, list[str]]:
    """Write the deterministic policy of a `run`'s latest checkpoint, or its `best`, as an .onnx or .pt2 `file`.

    `group` chooses among groups of agents, and `encoder` is as for `load`. The file needs neither Canter nor that code.
    Returns the names of its `inputs` and its `outputs`, in a dict.
    """
    inputs, outputs = exporting.export(load(read_run(run), best=best, encoder=encoder), Path(file), group)
    return {"inputs": inputs, "outputs": outputs}


def plot(runs: Runs, out: PathLike | None = "curves.png", *, metric: str = "return") -> "Figure":
    """Draw any `metric` of metrics.jsonl against steps, and return Matplotlib's figure.

    `runs` is a run, a folder of runs, or a list of those. Runs that differ only in their seed share a line. `out` is a
    .png, .svg or .pdf file, or None to write none.
    """
    return plotting.plot(read_runs(runs), read_path(out, "out"), metric)


def compare(*runs: Runs, metric: str = "return") -> comparing.Comparison:
    """The mean, the interquartile mean and bootstrap intervals, for each group of `runs` that differ only in seed.

    Each argument is a run, a folder of runs, or a list of those. `metric` is read from the final evaluation or the
    summary, and if it is in neither, its last logged value counts. The result prints as a table.
    """
    return comparing.compare(read_runs([path for each in runs for path in read_runs(each)]), metric)


def tune(
    algorithm: str,
    env: EnvSource,
    *,
    trials: int = 40,
    out: PathLike | None = None,
    preset: str = "default",
    config: PathLike | None = None,
    jobs: int | None = None,
    progress: bool | None = None,
    **settings: object,
) -> tuning.Search:
    """Search for the settings with which `algorithm` does best on `env`, by the final evaluation's `best_metric`.

    The first of the `trials` has the `preset`'s values. `settings` and those in the `config` file are held fixed.
    The search is kept in `out`, or a folder under runs/. If `out` has one already, it is carried on to that total of
    trials. `jobs` and `progress` are as for `train`. It needs the `tune` extra.
    """
    trials, jobs = read_count(trials, "trials"), _jobs_for(env, jobs, True)
    algorithm, settings = _chosen(algorithm, env, file := read_path(config, "config"), settings)
    changes = {canonical(name): value for name, value in _beside_simulator(env, file, settings).items()}
    request = tuning.Request(algorithm, env, preset, file, changes)
    if torchrun_rank(request.config().settings) is not None:
        raise InputError("Under torchrun, the processes are the learners of one run, so there can be no search.")
    with displaying(f"tuning {_title(algorithm, env)}", progress) as display:
        return tuning.tune(request, trials, read_path(out, "out"), jobs, display)


def _chosen(
    algorithm: str, env: EnvSource, file: Path | None, settings: dict[str, object]
) -> tuple[str, dict[str, object]]:
    """What "auto" stands for, and the settings with any that it adds."""
    if algorithm != AUTO:
        return algorithm, settings
    given = values_given(file, settings)
    if isinstance(named := given.get("algorithm"), str):
        choice = Choice(named, f"{file} names it")
    elif isinstance(init := given.get("init"), str | os.PathLike) and init:
        choice = Choice(RunFolder(init).config().algorithm, f"{os.fspath(init)} was trained by it")
    else:
        choice = choose(env, given)
    print(f"canter: auto chose {choice.algorithm}{' with her' * choice.her}: {choice.reason}.", file=sys.stderr)
    return choice.algorithm, {**settings, **({"her": True} if choice.her and "her" not in given else {})}


def _beside_simulator(env: EnvSource, file: Path | None, settings: dict[str, object]) -> dict[str, object]:
    """The networks go on its device, unless the user has named one."""
    simulator = env if is_simulator(env) else simulator_in(env)
    if simulator is None or "device" in values_given(file, settings):
        return settings
    return {**settings, "device": str(device_of_simulator(simulator))}


def _jobs_for(env: EnvSource, jobs: int | None, several: bool) -> int | None:
    jobs = read_jobs(jobs)
    if not (several and (is_simulator(env) or simulator_in(env))):
        return jobs
    if jobs not in (None, 1):
        raise InputError("A simulator is never copied, so its runs cannot be side by side. Give jobs=1.")
    return 1


def _title(algorithm: str, env: EnvSource) -> str:
    return f"{algorithm} on {name_of(env) or getattr(env, '__name__', type(env).__name__)}"
