"""Gymnasium envs."""

from typing import Any

import gymnasium
import numpy as np

from canter.data.columns import Row
from canter.data.composite import Composite
from canter.data.keys import path_of
from canter.data.specs import Device
from canter.envs.base import ArrayEnv
from canter.envs.libs.spaces import Codec
from canter.envs.spec_set import blank_row, flag_spec
from canter.errors import InputError, MissingExtraError, suggest


class GymWrapper(ArrayEnv):
    """A Gymnasium env. Discrete spaces are one-hot, or indices with `categorical_action_encoding`."""

    def __init__(self, env: gymnasium.Env, categorical_action_encoding: bool = False, *, device: Device = None) -> None:
        if not isinstance(env, gymnasium.Env):
            raise TypeError(f"GymWrapper needs a gymnasium.Env, not {type(env).__name__}.")
        super().__init__(device=device)
        self._env = env
        self._seed: int | None = None
        self._observations = Codec.of_space(env.observation_space, "observation", categorical_action_encoding)
        taken = [path_of(part.key)[0] for part in self._observations.parts]
        self._actions = Codec.of_space(env.action_space, "action", categorical_action_encoding, taken)
        self.observation_spec = self._observations.spec
        self.action_spec = self._actions.spec
        self.done_spec = Composite({name: flag_spec(()) for name in ("done", "terminated", "truncated")})

    def __getattr__(self, name: str) -> Any:
        # Reaches the simulator's own attributes, such as `render` and `unwrapped`.
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._env, name)

    def _reset_arrays(self, row: Row, mask: np.ndarray) -> Row:
        out = blank_row(self._layout.after_reset)
        if mask:
            observation, _ = self._env.reset(seed=self._seed)
            self._seed = None
            self._observations.write(observation, out, ...)
        return out

    def _step_arrays(self, row: Row) -> Row:
        out = blank_row(self._layout.after_step)
        self._simulate(row, out, ...)
        return out

    def _step_into(self, row: Row, out: Row, index: int) -> None:
        if type(self)._step is ArrayEnv._step:
            self._simulate(row, out, index)
        else:
            super()._step_into(row, out, index)

    def _simulate(self, row: Row, out: Row, index: Any) -> None:
        observation, reward, terminated, truncated, _ = self._env.step(self._actions.read(row, index))
        self._observations.write(observation, out, index)
        out["reward"][index] = reward
        if terminated or truncated:  # The flags start out False.
            out["done"][index], out["terminated"][index], out["truncated"][index] = (
                True,
                terminated,
                truncated,
            )

    def _set_seed(self, seed: int | None) -> None:
        self._seed = seed

    def close(self) -> None:
        self._env.close()


class GymEnv(GymWrapper):
    """A Gymnasium env by its id. Other keywords go to `gymnasium.make`."""

    def __init__(
        self,
        env_name: str,
        *,
        categorical_action_encoding: bool = False,
        device: Device = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(make_gymnasium(env_name, **kwargs), categorical_action_encoding, device=device)
        self.env_name = env_name


def make_gymnasium(env_name: str, **kwargs: Any) -> gymnasium.Env:
    try:
        return gymnasium.make(env_name, **kwargs)
    except (gymnasium.error.UnregisteredEnv, gymnasium.error.DeprecatedEnv) as error:
        raise InputError(f"Unknown env {env_name!r}. {suggest(env_name, gymnasium.registry)}".rstrip()) from error
    except (gymnasium.error.DependencyNotInstalled, ImportError) as error:
        raise MissingExtraError(f"{env_name} needs a package that is missing: {error}") from error
    except gymnasium.error.Error as error:
        raise InputError(f"Gymnasium cannot make {env_name!r}: {error}") from error
