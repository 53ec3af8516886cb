"""A run's configuration: presets, config files, and the `config.toml` in its folder."""

import dataclasses
import json
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path
from typing import Any

import tomli_w

from canter.errors import InputError, suggest
from canter.training.algorithms.registry import asks_for_groups, find_algorithm
from canter.training.settings.base import Algorithm, Settings, canonical, changed
from canter.training.settings.multi_agent import ZOO

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

FORMAT = 1
PRESETS = ("default", "zoo")
_HEADER = ("format", "algorithm", "env")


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
            **dataclasses.asdict(self.settings),
        }
        return tomli_w.dumps(entries)


def read_toml(path: Path) -> dict[str, Any]:
    """A TOML file as editors save it: with any line ends, and with or without a byte-order mark."""
    try:
        return tomllib.loads(path.read_text(json.detect_encoding(path.read_bytes())))
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        line = error.object[: error.start].count(b"\n") + 1
        raise InputError(f"Line {line} of {path} is not UTF-8. Save the file as UTF-8.") from error
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{path} is not valid TOML: {error}.") from error


def preset_values(algorithm: str, env: str, preset: str) -> dict[str, object]:
    """The values in `presets/ALGORITHM.toml` for an env. Later tables that match it add to earlier ones."""
    if preset not in PRESETS:
        raise InputError(f"Unknown preset {preset!r}. {suggest(preset, PRESETS)}")
    path = Path(__file__).parents[1] / "algorithms" / "presets" / f"{algorithm}.toml"
    tables = read_toml(path).get(preset, {}) if path.exists() else {}
    matching = [values for pattern, values in tables.items() if fnmatchcase(env, pattern)]
    if not matching and preset != "default":
        raise InputError(f"The {preset} preset of {algorithm} covers {', '.join(tables) or 'no env'}, not {env!r}.")
    return {name: value for values in matching for name, value in values.items()}


def make_config(
    algorithm: str,
    env: str,
    preset: str = "default",
    file: Path | None = None,
    overrides: Mapping[str, object] = {},
) -> Config:
    """Defaults, then the preset, then the file, then `overrides`."""
    values = {} if file is None else _file_values(file, algorithm, env)
    if _may_be_pettingzoo(env) and asks_for_groups(algorithm, [*values, *overrides]):
        env = ZOO + env
    defaults = find_algorithm(algorithm, env).settings()
    settings = usual = changed(defaults, preset_values(algorithm, env, preset))
    if file is not None:
        settings = changed(settings, values, f"{file}: ")
        _check_unasked(file, settings, overrides)
    settings = changed(settings, overrides)
    settings.check()
    for_groups = partial(make_config, algorithm, ZOO + env, preset, file, overrides)
    # A run's own config.toml names every setting, so of a file's only those that change anything count.
    given = {name for name, value in vars(settings).items() if value != getattr(usual, name)}
    given.update(map(canonical, overrides))
    return Config(algorithm, env, settings, for_groups if _may_be_pettingzoo(env) else None, frozenset(given))


def _may_be_pettingzoo(env: str) -> bool:
    """Whether the env is an object, or comes from a function."""
    module, _, function = env.partition(":")
    return not env or (function.isidentifier() and module not in ("pettingzoo", "unity", "dmc", "compiled"))


def _file_values(file: Path, algorithm: str, env: str) -> dict[str, object]:
    """A run's own config.toml can be passed, but never decides which env's code runs."""
    entries = read_toml(file)
    header = {canonical(name): entries.pop(name) for name in list(entries) if canonical(name) in _HEADER}
    if isinstance(header.get("format"), int):
        _check_version(file, header["format"])
    for name, given in (("algorithm", algorithm), ("env", env)):
        if header.get(name, given) not in (given, "", ZOO + given, ZOO):
            raise InputError(f"{file} is for the {name} {header[name]!r}, not {given!r}. Remove that line to use it.")
    return entries


def _check_unasked(file: Path, settings: Settings, overrides: Mapping[str, object]) -> None:
    """Nor does a file choose code to import, or a cluster to join, which answers with pickles."""
    for name, harmless in {"reward": ("",), "ray": ("", "local")}.items():
        if (value := vars(settings).get(name, "")) not in harmless and name not in map(canonical, overrides):
            raise InputError(
                f"{file} sets {name} to {value!r}, and a file never chooses code to run or a cluster to join. "
                f"Give --{name} yourself."
            )


def _check_version(path: Path, version: int) -> None:
    if version > FORMAT:
        raise InputError(f"{path} has format version {version}, and this Canter reads up to {FORMAT}. Upgrade Canter.")


def read_config(path: Path) -> Config:
    entries = read_toml(path)
    version, algorithm, env = (entries.pop(name, None) for name in _HEADER)
    if not (isinstance(version, int) and isinstance(algorithm, str) and isinstance(env, str)):
        raise InputError(f"{path} is damaged: it must give format, algorithm and env.")
    _check_version(path, version)
    if isinstance(scale := entries.get("time_scale"), float):  # Runs could once ask for less, and Unity took it as 1.
        entries["time_scale"] = max(scale, 1.0)
    return Config(algorithm, env, changed(find_algorithm(algorithm, env).settings(), entries, f"{path}: "))
