"""Declaring settings, and reading their values from flags, files and keywords."""

import dataclasses
import math
import pkgutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from canter.errors import InputError, suggest
from canter.training.settings.code import Code, Source
from canter.training.settings.keywords import Keywords
from canter.training.settings.parsing import Widths, parse
from canter.training.settings.sb3 import sb3_hint
from canter.training.settings.trl import trl_hint

T = TypeVar("T")
SettingsT = TypeVar("SettingsT", bound="Settings")
ACTIVATIONS = ("tanh", "relu", "elu", "gelu", "silu", "mish", "leaky_relu", "selu", "softplus", "sigmoid")
OPTIONAL_PARTS = ("critics", "log_std", "log_alpha")


def setting(default: object, help: str, *, low: float = 0, high: float = math.inf, choices: Sequence[str] = ()) -> Any:
    """A field of type bool, int, float or str, or a tuple of one of those, with its `default` and a line of `help`.

    Numbers lie from `low` to `high`, and text is one of `choices` if there are any.
    """
    return dataclasses.field(default=default, metadata={"help": help, "low": low, "high": high, "choices": choices})


def like(other: type["Settings"], name: str, default: T) -> T:
    """The setting of that name in `other`, with another default."""
    return dataclasses.field(default=default, metadata=other.__dataclass_fields__[name].metadata)


@dataclass(frozen=True)
class Settings:
    """What every run has."""

    steps: int = setting(1_000_000, "steps to train for", low=1)
    seed: int = setting(0, "seed of every random choice", high=2**32 - 1)
    device: str = setting("cpu", "where the networks live: cpu, cuda, cuda:1, mps, or auto")
    threads: int = setting(0, "torch's threads; 0 chooses by the work of an update", high=4096)
    learners: int = setting(
        1, "processes that share the envs and each batch, and average their gradients", low=1, high=4096
    )
    learner_timeout: float = setting(600.0, "seconds that a learner may wait for the others; 0 for no limit")
    eval_every: int = setting(0, "steps between evaluations, whose best checkpoint is kept; 0 for none")
    eval_episodes: int = setting(100, "episodes of each evaluation; 0 skips them")
    eval_max_steps: int = setting(30_000, "steps after which an evaluation episode is cut short", low=1)
    checkpoint_seconds: float = setting(60.0, "seconds between checkpoints")
    tensorboard: bool = setting(False, "also log to TensorBoard, in the run folder")
    wandb: bool = setting(False, "also log to Weights & Biases, in the project WANDB_PROJECT or canter")
    init: str = setting("", "a run whose weights to start from")
    init_best: bool = setting(False, "take that run's best checkpoint, not its latest")
    hook: Code = setting(Code(), "module:function, called with the training after each round")

    def for_its_steps(self) -> dict[str, object]:
        """Defaults that follow from the length of a run without a preset."""
        return {}

    def check(self) -> None:
        """Raise an InputError if settings contradict each other."""
        if self.eval_every and not self.eval_episodes:
            raise InputError("eval_every asks for evaluations, which eval_episodes=0 skips. Change one of them.")


@dataclass(frozen=True)
class AgentSettings(Settings):
    """What every run on an env has."""

    hidden: tuple[int, ...] = setting((64, 64), "widths of the hidden layers", low=1)
    actor_hidden: Widths = setting(None, "those of the network that acts, in place of hidden", low=1)
    critic_hidden: Widths = setting(None, "those of the critics, in place of hidden", low=1)
    activation: str = setting("tanh", "between the layers", choices=ACTIVATIONS)
    layer_norm: bool = setting(False, "normalise each hidden layer before its activation")
    vision: str = setting("plain", "the convolutions for images; impala is deeper", choices=("plain", "impala"))
    encoder: Code = setting(Code(), "module:function from the observation space to a network that gives features")
    share_encoder: bool = setting(True, "give the actor and the critics one encoder, or the same convolutions")
    actor_keys: tuple[str, ...] = setting((), "entries of the observation that the actor sees: all, or policy or actor")
    critic_keys: tuple[str, ...] = setting((), "those that the critics see instead: the same, or critic")
    init_skip: tuple[str, ...] = setting((), "parts not to take from init", choices=OPTIONAL_PARTS)
    env_kwargs: Keywords = setting(Keywords(), "arguments for making the env, as in g=3.7")
    wrappers: tuple[Code, ...] = setting((), "to put around the env, innermost first: ClipAction, module:name(x=1)")
    max_episode_steps: int = setting(0, "steps after which an episode is truncated; 0 leaves the env's own limit")
    frame_stack: int = setting(1, "latest observations that the policy sees together", low=1, high=1024)
    eval_env: Source = setting(Source(), "another env to evaluate in")
    eval_env_kwargs: Keywords = setting(Keywords(), "arguments for eval_env, or changes to env_kwargs for evaluation")
    info_keys: tuple[str, ...] = setting((), "entries of the info whose means at the ends of episodes are logged")
    best_metric: str = setting("return", "what makes an evaluation the best: NAME for the most, min:NAME for the least")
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
        known = ("return", "episode_length", "success", *self.info_keys)
        if (name := self.best_by[0]) not in known:
            hint = suggest(name, known)
            raise InputError(
                f"best_metric is {name!r}, which evaluation does not report. {hint} Or add it to info_keys."
            )

    @property
    def best_by(self) -> tuple[str, int]:
        """The metric's name, and 1 if more of it is better, or else -1."""
        name = self.best_metric.removeprefix("max:").removeprefix("min:")
        sign = -1 if self.best_metric.startswith("min:") else 1
        return name if name in self.info_keys else name.removeprefix("eval_"), sign

    @property
    def actor_widths(self) -> tuple[int, ...]:
        return self.hidden if self.actor_hidden is None else self.actor_hidden

    @property
    def critic_widths(self) -> tuple[int, ...]:
        return self.hidden if self.critic_hidden is None else self.critic_hidden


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
        if self.learners > 1:
            raise InputError("The setting learners is not available for offline training.")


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
            hint = trl_hint(name, fields) or sb3_hint(name, fields) or suggest(name, fields)
            raise InputError(f"{source}Unknown setting {written!r}. {hint}".rstrip())
        if name in parsed:
            raise InputError(f"{source}The setting {name} is given twice.")
        if (
            value is None
            and name != "seed"
            and fields[name].default in ("", 0, "none", "off")
            and fields[name].type is not bool
        ):
            value = fields[name].default  # None is Python's word for "off", but for a seed it would mean "random".
        try:
            parsed[name] = parse(value, fields[name].type, fields[name].metadata)
        except ValueError as error:
            raise InputError(f"{source}The setting {name} must be {error}, not {value!r:.300}.") from None
    return dataclasses.replace(settings, **parsed)


def recorded(settings: Settings) -> dict[str, object]:
    """The values as plain data, which `changed` reads back. Code stands as its name."""

    def plain(value: object) -> object:
        if isinstance(value, Keywords):
            return value.recorded()
        return str(value) if isinstance(value, str) else tuple(map(plain, value)) if isinstance(value, tuple) else value

    return {name: plain(value) for name, value in vars(settings).items()}


def code_in(settings: Settings) -> dict[str, tuple[Code, ...]]:
    """For each setting that names code, what it names."""
    found = {name: value if isinstance(value, tuple) else (value,) for name, value in vars(settings).items()}
    return {name: codes for name, codes in found.items() if codes and isinstance(codes[0], Code) and codes[0]}


def read_from(settings: SettingsT, run: Path) -> SettingsT:
    """A copy whose code is not taken on trust, as its names came from that folder."""
    marked = {name: tuple(code.read_from(run) for code in codes) for name, codes in code_in(settings).items()}
    return changed(
        settings, {name: x if isinstance(vars(settings)[name], tuple) else x[0] for name, x in marked.items()}
    )


def portable(settings: SettingsT) -> SettingsT:
    """A copy for another process, without what only the training one calls."""
    kept = ("encoder", "wrappers")
    return changed(settings, {name: str(codes[0]) for name, codes in code_in(settings).items() if name not in kept})
