"""Declaring settings, and reading their values from flags, files and keywords."""

import dataclasses
import math
import numbers
import os
import pkgutil
import typing
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from canter.errors import InputError, suggest

SettingsT = TypeVar("SettingsT", bound="Settings")
_TRUTH = {
    "true": True,
    "yes": True,
    "on": True,
    "1": True,
    "false": False,
    "no": False,
    "off": False,
    "0": False,
}


def setting(default: object, help: str, *, low: float = 0, high: float = math.inf, choices: Sequence[str] = ()) -> Any:
    """A field of type bool, int, float, str or tuple[int, ...], with its `default` and a line of `help`.

    Numbers lie from `low` to `high`, and text is one of `choices` if there are any.
    """
    return dataclasses.field(default=default, metadata={"help": help, "low": low, "high": high, "choices": choices})


@dataclass(frozen=True)
class Settings:
    """What every run has."""

    steps: int = setting(1_000_000, "steps to train for", low=1)
    seed: int = setting(0, "seed of every random choice", high=2**32 - 1)
    device: str = setting("cpu", "where the networks live: cpu, cuda, cuda:1, mps, or auto")
    threads: int = setting(0, "torch's threads; 0 chooses by the work of an update", high=4096)
    eval_every: int = setting(0, "steps between evaluations, whose best checkpoint is kept; 0 for none")
    eval_episodes: int = setting(100, "episodes of each evaluation; 0 skips them")
    eval_max_steps: int = setting(30_000, "steps after which an evaluation episode is cut short", low=1)
    checkpoint_seconds: float = setting(60.0, "seconds between checkpoints")
    tensorboard: bool = setting(False, "also log to TensorBoard, in the run folder")

    def check(self) -> None:
        """Raise an InputError if settings contradict each other."""
        if self.eval_every and not self.eval_episodes:
            raise InputError("eval_every asks for evaluations, which eval_episodes=0 skips. Change one of them.")


@dataclass(frozen=True)
class AgentSettings(Settings):
    """What every run on an env has."""

    hidden: tuple[int, ...] = setting((64, 64), "widths of the hidden layers", low=1)
    activation: str = setting("tanh", "between the layers", choices=("tanh", "relu"))
    normalize_observations: bool = setting(True, "standardise observations by their running statistics")
    gamma: float = setting(0.99, "discount", high=1)
    graphs: bool = setting(True, "replay each update and each choice of actions as a graph")
    compile: bool = setting(False, "compile the update with torch.compile")
    workers: int = setting(0, "processes that share the envs and act in them; 0 keeps the envs in this one")
    ray: str = setting("", "run the workers on the Ray cluster at this address: HOST:PORT, auto, or local to start one")
    restarts: int = setting(0, "workers that may be replaced after a fault, before one stops the run")
    worker_timeout: float = setting(600.0, "seconds that a worker may take over a batch; 0 for no limit")

    def check(self) -> None:
        super().check()
        if self.restarts and not (self.workers or self.ray):
            raise InputError("restarts replaces workers, and there are none. Set workers or ray too.")


@dataclass(frozen=True)
class DatasetSettings(AgentSettings):
    """What every run on a dataset has."""

    dataset: str = setting("", "a Minari id, or the folder of a saved buffer")

    def check(self) -> None:
        super().check()
        if not self.dataset:
            raise InputError(
                f"Offline training needs --dataset: {self.__dataclass_fields__['dataset'].metadata['help']}."
            )
        refuse(self, ("workers", "ray", "restarts"), "offline training, which collects nothing")


@dataclass(frozen=True)
class Algorithm:
    """What `canter.train` knows by `name`, and the command line describes by `summary`.

    The class of its `settings` says which loop it trains in. Its `learner` is a class, or "module:Class" so that the
    command line can start without torch. With `envs`, this form serves only envs whose names start with one of those.
    """

    name: str
    summary: str
    settings: type[Settings]
    learner: type | str
    envs: tuple[str, ...] = ()

    def learner_class(self) -> Any:
        """The class itself, of whichever kind its loop takes."""
        return pkgutil.resolve_name(self.learner) if isinstance(self.learner, str) else self.learner


def refuse(settings: Settings, names: tuple[str, ...], what: str) -> None:
    """Raise if any of these general settings is switched on, rather than ignore it."""
    for name in names:
        if getattr(settings, name):
            raise InputError(f"The setting {name} is not available for {what}.")


def canonical(name: str) -> str:
    return name.strip().lower().replace("-", "_")


def changed(settings: SettingsT, changes: Mapping[str, object], source: str = "") -> SettingsT:
    """A copy with some values replaced. Values may be text. `source` starts any error's message."""
    fields = {field.name: field for field in dataclasses.fields(settings)}
    parsed = {}
    for written, value in changes.items():
        name = canonical(written)
        if name not in fields:
            raise InputError(f"{source}Unknown setting {written!r}. {suggest(name, fields)}".rstrip())
        if name in parsed:
            raise InputError(f"{source}The setting {name} is given twice.")
        try:
            parsed[name] = _parse(value, fields[name].type, fields[name].metadata)
        except ValueError as error:
            raise InputError(f"{source}The setting {name} must be {error}, not {value!r}.") from None
    return dataclasses.replace(settings, **parsed)


def _parse(value: object, kind: object, rules: Mapping[str, Any]) -> Any:
    """Raises a ValueError whose message is what the value should have been."""
    if typing.get_origin(kind) is tuple:
        items = value.strip("[]() ").replace(",", " ").split() if isinstance(value, str) else value
        return tuple(_parse(item, int, rules) for item in (items if isinstance(items, list | tuple) else [items]))
    if kind is bool:
        if str(value).strip().lower() not in _TRUTH:
            raise ValueError("true or false")
        return _TRUTH[str(value).strip().lower()]
    if kind is str:
        # A torch.device is known by its name, without importing torch.
        if not isinstance(value, str | os.PathLike) and type(value).__name__ != "device":
            raise ValueError("text")
        text = str(value).strip().lower() if rules["choices"] else str(value)
        if rules["choices"] and text not in rules["choices"]:
            raise ValueError(f"one of {', '.join(rules['choices'])}")
        return text
    return _number(value, kind, rules["low"], rules["high"])


def _number(value: object, kind: object, low: float, high: float) -> float:
    wanted = "a whole number" if kind is int else "a number"
    wanted += f" from {low:g} to {high:.10g}" if high < math.inf else f" of at least {low:g}" if low > -math.inf else ""
    try:
        number = float(value) if isinstance(value, str | numbers.Real) and not isinstance(value, bool) else math.nan
    except (ValueError, OverflowError):
        number = math.nan
    if not (math.isfinite(number) and low <= number <= high) or (kind is int and not number.is_integer()):
        raise ValueError(wanted)
    return int(number) if kind is int else number
