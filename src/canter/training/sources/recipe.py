"""What a run does to each env that it makes: arguments, a time limit, wrappers and a stack of frames."""

import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import gymnasium
import torch
from gymnasium.vector import VectorEnv
from gymnasium.wrappers import TimeLimit
from torch import Tensor

from canter.data.composite import Composite
from canter.data.keys import Key
from canter.data.non_tensor import NonTensor
from canter.data.specs import first_element
from canter.envs import CatFrames, Compose, EnvBase, StepCounter, Transform, TransformedEnv
from canter.envs.libs.atari import AtariFrames
from canter.envs.libs.frames import FrameStack
from canter.envs.libs.normalizers import layers_of
from canter.errors import InputError
from canter.modules.masks import is_mask
from canter.training.agents.task import BOOKKEEPING
from canter.training.settings.base import AgentSettings
from canter.training.settings.off_policy import ReplaySettings


@dataclass(frozen=True)
class Recipe:
    """Its entries are the settings of those names, with the wrappers' code found."""

    env_kwargs: Mapping[str, object] = field(default_factory=dict)
    wrappers: Sequence[tuple[str, Callable[..., object]]] = ()
    max_episode_steps: int = 0
    frame_stack: int = 1
    info_keys: Sequence[str] = ()
    action_limit: float = math.inf  # For a simulator's unbounded actions, which a squashed policy cannot have.
    device: torch.device | None = None  # For an env on tensors that Canter makes.

    @classmethod
    def of(cls, settings: AgentSettings) -> "Recipe":
        wrappers = [(str(code), code.function("wrappers")) for code in settings.wrappers]
        shaping = settings.max_episode_steps, settings.frame_stack, settings.info_keys
        return cls(settings.env_kwargs, wrappers, *shaping, 1.0 if isinstance(settings, ReplaySettings) else math.inf)

    def call(self, make: Callable[..., object], name: str) -> object:
        """`make` with the env's arguments."""
        if self.env_kwargs and (fault := misfit(make, self.env_kwargs)):
            raise InputError(f"env_kwargs do not fit {name}: {fault}.")
        return make(**self.env_kwargs)

    def wrap(self, env: object) -> object:
        """The time limit comes first, so that wrappers see its truncations."""
        if isinstance(env, gymnasium.Env) and self.max_episode_steps:
            limits = [layer for layer in layers_of(env) if isinstance(layer, TimeLimit)]
            for limit in limits:
                limit._max_episode_steps = self.max_episode_steps
            for layer in layers_of(env):  # Wrappers read the limit from a spec that each layer may have kept.
                if isinstance(layer, gymnasium.Wrapper):
                    layer._cached_spec = None
            env = env if limits else TimeLimit(env, self.max_episode_steps)
        env = self.wrapped(env)
        if isinstance(env, gymnasium.Env) and self.frame_stack > 1:
            if any(isinstance(layer, AtariFrames) for layer in layers_of(env)):
                raise InputError("An Atari game comes with its last four frames stacked. Leave frame_stack out.")
            return FrameStack(env, self.frame_stack)
        if isinstance(env, EnvBase):
            return self.transformed(env)
        if isinstance(env, VectorEnv):
            self.refuse_transforms("a vector env. Pass the function that makes one of its envs")
        return env

    def wrapped(self, env: object) -> object:
        for name, wrapper in self.wrappers:
            try:
                wrapped = wrapper(env)
            except (TypeError, AssertionError, ValueError) as error:
                raise InputError(f"The wrapper {name} does not take this env: {error}".rstrip(": ")) from error
            if not hasattr(wrapped, "step"):
                raise InputError(f"The wrapper {name} must return an env, not a {type(wrapped).__name__}.")
            env = wrapped
        return env

    def refuse_transforms(self, what: str) -> None:
        for name, given in (("max_episode_steps", self.max_episode_steps), ("frame_stack", self.frame_stack > 1)):
            if given:
                raise InputError(f"The setting {name} is not available for {what}.")

    def transformed(self, env: EnvBase) -> EnvBase:
        transforms: list[Transform] = []
        for key, spec in env.row_layout.leaves("observation").items() if self.frame_stack > 1 else ():
            if not (is_mask(key) or isinstance(spec, NonTensor) or key in BOOKKEEPING):
                dim = len(env.batch_size) - spec.ndim - 1
                transforms += [_NewAxis(key, dim), CatFrames(self.frame_stack, dim, [key])]
        if self.max_episode_steps:
            transforms.append(StepCounter(self.max_episode_steps))
        return TransformedEnv(env, Compose(*transforms)) if transforms else env


def env_device(settings: AgentSettings) -> torch.device:
    """Where training's envs go, if they are on tensors and Canter makes them. Workers keep theirs on the CPU."""
    name = "cpu" if settings.workers or settings.ray else settings.device
    return torch.device(("cuda" if torch.cuda.is_available() else "cpu") if name == "auto" else name)


def misfit(function: Callable[..., object], keywords: Mapping[str, object]) -> str:
    """Why a call with these keywords would fail before it began, if it would."""
    try:
        inspect.signature(function).bind(**keywords)
    except TypeError as error:
        return f"it {error}" if str(error).startswith("got") else str(error)
    except ValueError:  # It has no signature to read.
        pass
    return ""


class _NewAxis(Transform):
    def __init__(self, key: Key, dim: int) -> None:
        super().__init__([key], [key])
        self._dim = dim

    def _apply_transform(self, value: Tensor) -> Tensor:
        return value.unsqueeze(self._dim)

    def transform_observation_spec(self, spec: Composite) -> Composite:
        single = first_element(spec[self.in_keys[0]], spec.ndim)
        spec[self.in_keys[0]] = single.expand(*spec.shape, 1, *single.shape)
        return spec
