"""Sorting runs into groups that differ only in their seed, and saying how the groups differ."""

import os
import warnings
from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass
from pathlib import Path

from canter.training.runs.config import Config
from canter.training.runs.folder import RunFolder, runs_in
from canter.training.settings.base import code_in, recorded
from canter.training.settings.given import Table
from canter.training.settings.multi_agent import ZOO

_MOST_IN_A_LABEL = 3
_DEEPER = ("*/*/metrics.jsonl", "*/*/seed-*/metrics.jsonl")


@dataclass(frozen=True)
class Group:
    """`differences` are settings that others of its algorithm do not share. The `label` has them if they are few.

    `doubt` says why its runs may differ in more than their seed, if they may.
    """

    label: str
    runs: list[RunFolder]
    differences: list[str]
    doubt: str


def runs_at(paths: Sequence[Path]) -> list[RunFolder]:
    """The runs named, and those inside a folder of runs, once each."""
    found = {run.resolve(): run for path in paths for run in runs_in(path) or [path]}
    for path in paths:
        deeper = [] if (path / "config.toml").exists() else [x for pattern in _DEEPER for x in path.glob(pattern)]
        missed = {run.relative_to(path).parts[0] for run in (x.parent for x in deeper) if _is_missed(run, found)}
        for name in sorted(missed):
            warnings.warn(f"The runs further down in {path / name} are left out. To have them, name it.", stacklevel=2)
    return [RunFolder(run) for run in found.values()]


def _is_missed(run: Path, found: Collection[Path]) -> bool:
    """A search's trials are no results."""
    return run.resolve() not in found and not run.name.startswith("trial-")


def grouped(runs: Sequence[RunFolder]) -> list[Group]:
    """A seed that comes twice is no further sample, so it starts another group."""
    configs = {run: run.config() for run in runs}
    found: dict[tuple[Hashable, int], dict[int, RunFolder]] = {}
    for run, config in configs.items():
        kind, seed, repeat = _kind(run.path, config), config.settings.seed, 0
        while seed in found.setdefault((kind, repeat), {}):
            repeat += 1
        found[kind, repeat][seed] = run
    members = [list(seeds.values()) for seeds in found.values()]
    firsts = [configs[group[0]] for group in members]
    differences = [_differences(config, firsts) for config in firsts]
    has_envs = len({config.env for config in firsts}) > 1
    labels = [
        [config.algorithm, *[config.env or "<env>"] * has_envs, *(own if len(own) <= _MOST_IN_A_LABEL else [])]
        for config, own in zip(firsts, differences, strict=True)
    ]
    groups = []
    for label, group, own in zip(labels, members, differences, strict=True):
        is_placed = labels.count(label) > 1 or len(own) > _MOST_IN_A_LABEL
        doubt = _doubt(group, [configs[run] for run in group])
        groups.append(Group(" ".join(label + [_place(group)] * is_placed), group, own, doubt))
    return groups


def _kind(path: Path, config: Config) -> Hashable:
    """Its folder of seeds decides too, where a hook may have changed settings, or code has no name to be told by."""
    seeds = path.resolve().parent if path.name.startswith("seed-") else None
    if seeds and config.settings.hook:
        return seeds, config.algorithm, config.env, config.settings.hook
    return config.with_seed(0), seeds if _unnamed(config) else None


def _unnamed(config: Config) -> list[str]:
    codes = [name for name, named in code_in(config.settings).items() if any(", <" in f", {code}" for code in named)]
    tables = [name for name, value in vars(config.settings).items() if isinstance(value, Table) and value[:1] == "<"]
    return ["env"] * (config.env in ("", ZOO)) + codes + tables


def _doubt(runs: Sequence[RunFolder], configs: Sequence[Config]) -> str:
    if names := [told.partition("=")[0] for told in _differences(configs[0], configs)]:
        return f"pools runs that differ in {', '.join(names)}, which is taken to be their hook's doing."
    if len(runs) > 1 and not runs[0].path.name.startswith("seed-") and (names := _unnamed(configs[0])):
        return f"pools runs with no name for their {', '.join(names)}, so nothing shows that they are alike."
    return ""


def _differences(config: Config, everyone: Sequence[Config]) -> list[str]:
    others = [recorded(other.settings) for other in everyone if other.algorithm == config.algorithm]
    return [
        f"{name}={_written(value)}"
        for name, value in recorded(config.settings).items()
        if name != "seed" and any(other.get(name, value) != value for other in others)
    ]


def _written(value: object) -> str:
    return f"[{','.join(map(str, value))}]" if isinstance(value, tuple) else str(value) or "''"


def _place(runs: Sequence[RunFolder]) -> str:
    """The folder of its seeds, or else its first run."""
    is_one_folder = len({run.path.parent for run in runs}) == 1 and all(x.path.name.startswith("seed-") for x in runs)
    return os.fspath(runs[0].path.parent if is_one_folder else runs[0].path)
