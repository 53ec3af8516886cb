"""A run's configuration: presets, config files, and the `config.toml` in its folder."""

import dataclasses
import json
import re
import sys
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path
from typing import Any

import tomli_w

from canter.errors import InputError, suggest
from canter.training.algorithms.registry import asks_for_groups, find_algorithm
from canter.training.settings.base import (
    AgentSettings,
    Algorithm,
    DatasetSettings,
    Settings,
    canonical,
    changed,
    code_in,
    read_from,
    recorded,
)
from canter.training.settings.code import Code, flag_of
from canter.training.settings.keywords import Keywords
from canter.training.settings.multi_agent import ZOO
from canter.training.settings.sb3 import NAMES as SB3_NAMES
from canter.training.settings.schedules import named_schedule

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

FORMAT = 1
PRESETS = ("default", "none", "zoo", "published", "rsl_rl")
_HEADER = ("format", "algorithm", "env")
_ONLY_FLAGS = ("preset", "seeds", "jobs", "out", "trials")
_NO_WORD = re.compile(r"true|false|[-+]?\d*[.,]?\d+(e[-+]?\d+)?", re.IGNORECASE)
# What a run that has no line for a setting was trained with, where that is not the default.
ABSENT = {"noise_color": 0.0, "layer_norm": False}
_ALL = "all"  # A preset's table for every env that it covers.
# From the run that another starts from.
_INHERITED = (
    *("hidden", "actor_hidden", "critic_hidden", "activation", "layer_norm", "encoder", "normalize_observations"),
    *("share_encoder", "frame_stack", "lora", "lora_rank", "dueling"),
    *("memory", "memory_size", "remember_actions", "vision", "actor_keys", "critic_keys"),
)
# And from one of the same algorithm. Among SAC's relatives, they are what makes each itself.
_PARTS = (
    *("batch_norm", "joint_batch", "target_network", "unit_weights"),
    *("critic_output", "quantiles", "atoms", "value_limit"),
)


@dataclass(frozen=True)
class Config:
    """`env` is empty for an env that was passed as an object and has no name to find it by.

    Only calling a function shows whether its env is PettingZoo's. If so, `for_groups` gives the configuration to use.
    `given` names the settings that the user chose for a new run, rather than left to the preset.
    """

    algorithm: str
    env: str
    settings: Settings
    for_groups: Callable[[], "Config"] | None = dataclasses.field(default=None, compare=False, repr=False)
    given: frozenset[str] = dataclasses.field(default=frozenset(), compare=False)

    @property
    def entry(self) -> Algorithm:
        return find_algorithm(self.algorithm, self.env)

    def with_seed(self, seed: int) -> "Config":
        return dataclasses.replace(self, settings=dataclasses.replace(self.settings, seed=seed))

    def with_env(self, env: str) -> "Config":
        """On another env of the same kind."""
        unmarked = self.env.startswith(ZOO) and _may_be_pettingzoo(env)
        moved = dataclasses.replace(self, env=ZOO + env if unmarked else env)
        if moved.entry != self.entry:
            own = self.env or "of one agent"
            raise InputError(f"{env or 'The env given'} is another kind of env than the run's, {own}.")
        return moved

    def as_toml(self) -> str:
        entries = {
            "format": FORMAT,
            "algorithm": self.algorithm,
            "env": self.env,
            **{name: value for name, value in recorded(self.settings).items() if value is not None},
        }
        return tomli_w.dumps(entries)


def read_toml(path: Path) -> dict[str, Any]:
    """A TOML file as editors save it: with any line ends, and with or without a byte-order mark."""
    try:
        return tomllib.loads(text := path.read_text(json.detect_encoding(path.read_bytes())))
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        line = error.object[: error.start].count(b"\n") + 1
        raise InputError(f"Line {line} of {path} is not UTF-8. Save the file as UTF-8.") from error
    except tomllib.TOMLDecodeError as error:
        place = re.search(r"at line (\d+)", str(error))
        written = (text.split("\n")[int(place[1]) - 1] if place else text.rstrip().rpartition("\n")[2])[:80]
        raise InputError(
            f"{path} is not valid TOML: {error}, in {written!r}. A line is name = value, as in gamma = 0.9, "
            'anneal = false or activation = "relu".'
        ) from error


def preset_values(algorithm: str, env: str, preset: str) -> dict[str, object]:
    """The values in `presets/ALGORITHM.toml` for an env. Later tables that match it add to earlier ones."""
    if preset not in PRESETS:
        raise InputError(f"Unknown preset {preset!r}. {suggest(preset, PRESETS)}")
    path = Path(__file__).parents[1] / "algorithms" / "presets" / f"{algorithm}.toml"
    tables = read_toml(path).get(preset, {}) if path.exists() else {}
    matching = [values for pattern, values in tables.items() if fnmatchcase(env, pattern)]
    if not matching and preset not in ("default", "none"):
        covered = ", ".join(name for name in tables if name != _ALL) or "no env"
        raise InputError(f"The {preset} preset of {algorithm} covers {covered}, not {env!r}.")
    return {name: value for values in [tables.get(_ALL, {}), *matching] for name, value in values.items()}


def make_config(
    algorithm: str,
    env: str,
    preset: str = "default",
    file: Path | None = None,
    overrides: Mapping[str, object] = {},
) -> Config:
    """Defaults, then the preset, then the file, then `overrides`."""
    values, is_a_runs = ({}, False) if file is None else _file_values(file, algorithm, env)
    if _may_be_pettingzoo(env) and asks_for_groups(algorithm, [*values, *overrides]):
        env = ZOO + env
    defaults = find_algorithm(algorithm, env).settings()
    of_preset = preset_values(algorithm, env, preset)
    settings = usual = changed(defaults, of_preset)
    if file is not None:
        _check_layout(file, values, defaults)
        values = _with_absent(values, algorithm, env) if is_a_runs else values
        settings = changed(settings, values, f"{file}: ")
        _check_unasked(file, settings, overrides)
        if "wrappers" in map(canonical, values):  # Gymnasium's modules hold more than wrappers.
            settings = changed(settings, {"wrappers": [code.read_from(file) for code in vars(settings)["wrappers"]]})
    filed, settings = settings, changed(settings, overrides)
    for_groups = partial(make_config, algorithm, ZOO + env, preset, file, overrides)
    # A run's own config.toml names every setting, so of that only those that change anything count.
    given = {name for name, value in vars(settings).items() if value != getattr(usual, name)}
    named = set(map(canonical, [*values, *overrides]))
    given.update(map(canonical, overrides) if is_a_runs else named)
    # It also holds what came of its own init and encoder.
    if not (is_a_runs and settings.init and settings.init == filed.init):
        settled = {"normalize_observations"} if is_a_runs and vars(filed).get("encoder") else set()
        settings = _implied(settings, given | settled)
    if "batch_size" in named and "minibatches" not in named and vars(settings).get("minibatches"):
        settings = changed(settings, {"minibatches": 0})  # The preset's would win.
    if not of_preset:
        settings = changed(settings, {name: x for name, x in settings.for_its_steps().items() if name not in named})
    settings.check()
    return Config(algorithm, env, settings, for_groups if _may_be_pettingzoo(env) else None, frozenset(given))


def _implied(settings: Settings, given: set[str]) -> Settings:
    """What follows from `init` and `encoder`, for the settings that are not `given`."""
    own, implied = vars(settings), dict[str, object]()
    if own.get("encoder"):  # It is told the space, and so should get values of that space.
        implied["normalize_observations"] = False
    if settings.init:
        if not (path := Path(settings.init, "config.toml")).is_file():
            raise InputError(f"init must name a run folder, and {settings.init} has no config.toml.")
        theirs = vars(donor := read_config(path).settings)
        inherited = _INHERITED + _PARTS * (type(donor) is type(settings))
        implied |= {name: theirs[name] for name in inherited if name in own and name in theirs}
        if isinstance(settings, DatasetSettings) or "actor_keys" in given:
            implied.pop("critic_keys", None)
        if "hidden" in given:
            implied = {name: value for name, value in implied.items() if not name.endswith("_hidden")}
        if "init_skip" in own:
            skipped = [part for name, part in (("log_std_init", "log_std"), ("alpha", "log_alpha")) if name in given]
            settings = changed(settings, {"init_skip": [*dict.fromkeys([*own["init_skip"], *skipped])]})
    return changed(settings, {name: value for name, value in implied.items() if name not in given})


def values_given(file: Path | None, overrides: Mapping[str, object]) -> dict[str, object]:
    """Before there is an algorithm. A file's wrappers are held to the same rules as ever."""
    values = {canonical(name): value for name, value in (read_toml(file) if file else {}).items()}
    if file is not None and "wrappers" in values:
        filed = changed(AgentSettings(), {"wrappers": values["wrappers"]}, f"{file}: ")
        _check_unasked(file, filed, overrides)
        values["wrappers"] = [code.read_from(file) for code in filed.wrappers]
    return values | {canonical(name): value for name, value in overrides.items()}


def _may_be_pettingzoo(env: str) -> bool:
    """Whether the env is an object, or comes from a function."""
    module, _, function = env.partition(":")
    return not env or (function.isidentifier() and module not in ("pettingzoo", "unity", "dmc", "compiled", "vmas"))


def _file_values(file: Path, algorithm: str, env: str) -> tuple[dict[str, object], bool]:
    """Its settings, and whether it is a run's own config.toml. Even that never decides which env's code runs."""
    entries = read_toml(file)
    header = {canonical(name): entries.pop(name) for name in list(entries) if canonical(name) in _HEADER}
    if isinstance(header.get("format"), int):
        _check_version(file, header["format"])
    for name, given in (("algorithm", algorithm), ("env", env)):
        if header.get(name, given) not in (given, "", ZOO + given, ZOO):
            raise InputError(f"{file} is for the {name} {header[name]!r}, not {given!r}. Remove that line to use it.")
    return entries, "format" in header


def _check_layout(file: Path, values: Mapping[str, object], settings: Settings) -> None:
    for written, value in values.items():
        if (name := canonical(written)) in vars(settings) or name in SB3_NAMES:
            continue
        if name in _ONLY_FLAGS:
            raise InputError(f"{file}: {name} is not a setting, so a file cannot hold it. Give {flag_of(name)}.")
        if isinstance(value, dict):
            hint = suggest(name, [each for each, own in vars(settings).items() if isinstance(own, Keywords)])
            raise InputError(f"{file}: Unknown table [{written}]. {hint} Settings come first, without a heading.")


def warn_of_file(file: Path | None, overrides: Mapping[str, object]) -> None:
    """Tell of what a valid file may have been meant to do, and does not."""
    entries = {} if file is None else {canonical(name): value for name, value in read_toml(file).items()}
    flagged, doubts = {canonical(name): value for name, value in overrides.items()}, []
    if file is not None and not entries:
        doubts.append("sets nothing.")
    for name in {"env_kwargs", "eval_env_kwargs"} & entries.keys():
        if name in flagged:
            if lost := [key for key in Keywords.of(entries[name]) if key not in Keywords.of(flagged[name])]:
                doubts.append(f"has {', '.join(lost)} in {name}, which {flag_of(name)} replaces as a whole.")
        elif isinstance(entries[name], dict) and "format" not in entries:
            doubts += [
                f"has {key} = {value!r} in quotes, so the env gets it as text."
                for key, value in entries[name].items()
                if isinstance(value, str) and _NO_WORD.fullmatch(value)
            ]
    for doubt in doubts:
        warnings.warn(f"{file} {doubt}", stacklevel=3)


def _check_unasked(file: Path, settings: Settings, overrides: Mapping[str, object]) -> None:
    """Nor does a file choose code to import, or a cluster to join, which answers with pickles."""
    chosen = {name: code for name, codes in code_in(settings).items() for code in codes if _imports(name, code)}
    if (cluster := vars(settings).get("ray", "")) not in ("", "local"):
        chosen["ray"] = cluster
    for name, value in chosen.items():
        if name not in map(canonical, overrides):
            raise InputError(
                f"{file} sets {name} to {value!r}, and a file never chooses code to run or a cluster to join. "
                f"Give {flag_of(name)} yourself."
            )


def _imports(setting: str, code: Code) -> bool:
    """Rather than name a schedule, a registered env or one of Gymnasium's wrappers."""
    if setting == "eval_env":
        return code.startswith("<") or code.partition(":")[0] not in (code, "dmc", "compiled")
    if setting == "wrappers":
        return not code.startswith(("gymnasium.wrappers:", "gymnasium.wrappers."))
    return setting in ("encoder", "hook", "reward", "tools") or named_schedule(str(code)) is None


def _check_version(path: Path, version: int) -> None:
    if version > FORMAT:
        raise InputError(f"{path} has format version {version}, and this Canter reads up to {FORMAT}. Upgrade Canter.")


def _with_absent(entries: dict[str, object], algorithm: str, env: str) -> dict[str, object]:
    """A run's settings, with those that it has no line for as it was trained."""
    absent = find_algorithm(algorithm, env).settings.__dataclass_fields__.keys() - map(canonical, entries)
    return {name: value for name, value in ABSENT.items() if name in absent} | entries


def read_config(path: Path) -> Config:
    entries = read_toml(path)
    version, algorithm, env = (entries.pop(name, None) for name in _HEADER)
    if not (isinstance(version, int) and isinstance(algorithm, str) and isinstance(env, str)):
        raise InputError(f"{path} is damaged: it must give format, algorithm and env.")
    _check_version(path, version)
    if isinstance(scale := entries.get("time_scale"), float):  # Runs could once ask for less, and Unity took it as 1.
        entries["time_scale"] = max(scale, 1.0)
    settings = changed(find_algorithm(algorithm, env).settings(), _with_absent(entries, algorithm, env), f"{path}: ")
    return Config(algorithm, env, read_from(settings, path.parent))
