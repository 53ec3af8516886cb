"""Gymnasium envs."""

from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import SyncVectorEnv, VectorEnv

from canter.data.columns import Row
from canter.data.keys import path_of
from canter.data.specs import Device
from canter.envs.base import ArrayEnv, forwarded
from canter.envs.libs.atari import is_atari
from canter.envs.libs.spaces import Codec, Index
from canter.envs.libs.vector import VectorStepper
from canter.envs.spec_set import blank_row, flags_spec
from canter.errors import InputError, MissingExtraError, suggest


class GymWrapper(ArrayEnv):
    """`env` is a Gymnasium env, or a vector env in any autoreset mode.

    Discrete spaces are one-hot, or indices with `categorical_action_encoding`. An observation that is an RGB image
    is called "pixels". For other envs `from_pixels` renders one, and `pixels_only` then leaves out the rest.
    Each step repeats the action `frame_skip` times and adds up the rewards.
    """

    def __init__(
        self,
        env: gymnasium.Env | VectorEnv,
        categorical_action_encoding: bool = False,
        *,
        from_pixels: bool = False,
        pixels_only: bool = True,
        frame_skip: int = 1,
        device: Device = None,
    ) -> None:
        if isinstance(env, VectorEnv):
            if from_pixels or frame_skip != 1:
                raise ValueError("A vector env takes neither from_pixels nor frame_skip. Use GymEnv's num_envs.")
            size, seen, acted = [env.num_envs], env.single_observation_space, env.single_action_space
        elif isinstance(env, gymnasium.Env):
            env = _wrapped(env, from_pixels, pixels_only, frame_skip)
            size, seen, acted = [], env.observation_space, env.action_space
        else:
            raise TypeError(f"GymWrapper needs a gymnasium.Env or VectorEnv, not {type(env).__name__}.")
        super().__init__(device=device, batch_size=size)
        self._seed: int | None = None
        self._reset_takes = () if size else ("seed", "options")
        name = "pixels" if _is_rgb(seen) else "observation"
        self.observation_codec = Codec.of_space(seen, name, categorical_action_encoding)
        taken = [path_of(part.key)[0] for part in self.observation_codec.parts]
        self.action_codec = Codec.of_space(acted, "action", categorical_action_encoding, taken)
        self.observation_spec = self.observation_codec.spec.expand(size)
        self.action_spec = self.action_codec.spec.expand(size)
        self.done_spec = flags_spec(size)
        self._use(env)

    def _use(self, env: Any) -> None:
        self._env, forms = env, self.row_layout.forms("observation")
        self._vector = VectorStepper(env, self.observation_codec, self.action_codec, forms) if self.batch_size else None

    def __getattr__(self, name: str) -> Any:
        # Reaches the simulator's own attributes, such as `render` and `unwrapped`.
        return forwarded(self, name, "_env")

    def _reset_arrays(self, row: Row, mask: np.ndarray) -> Row:
        out = blank_row(self.row_layout.after_reset)
        if self._vector is not None:
            mask = mask | (not self._vector.started)  # Every row needs an episode before any can step.
            seed, self._seed = (self._seed, None) if mask.all() else (None, self._seed)
            self._vector.reset(mask, seed, out)
        elif mask:
            observation, _ = self._env.reset(**{"seed": self._seed, **self._reset_keywords})
            self._seed = None
            self.observation_codec.write(observation, out, ...)
        return out

    def _step_arrays(self, row: Row) -> Row:
        out = blank_row(self.row_layout.after_step)
        if self._vector is None:
            self._simulate(row, out, ...)
        else:
            self._vector.step(row, out)
        return out

    def step_row_into(self, row: Row, out: Row, index: int) -> None:
        if self._vector is None and type(self)._step is ArrayEnv._step:
            self._simulate(row, out, index)
        else:
            super().step_row_into(row, out, index)

    def _simulate(self, row: Row, out: Row, index: Index) -> None:
        observation, reward, terminated, truncated, _ = self._env.step(self.action_codec.read(row, index))
        self.observation_codec.write(observation, out, index)
        out["reward"][index] = reward
        if terminated or truncated:  # The flags start out False.
            out["done"][index], out["terminated"][index], out["truncated"][index] = True, terminated, truncated

    def _set_seed(self, seed: int | None) -> None:
        self._seed = seed

    def close(self) -> None:
        self._env.close()


class GymEnv(GymWrapper):
    """The Gymnasium env with the id `env_name`, or `num_envs` of them. `kwargs` go to `gymnasium.make`.

    For an Atari game, `frame_skip` takes the place of the one that its id implies.
    """

    def __init__(
        self,
        env_name: str,
        *,
        categorical_action_encoding: bool = False,
        from_pixels: bool = False,
        pixels_only: bool = True,
        frame_skip: int | None = None,
        num_envs: int | None = None,
        device: Device = None,
        **kwargs: Any,
    ) -> None:
        if num_envs is not None and num_envs < 1:
            raise ValueError(f"A batch needs at least one env, not {num_envs}.")
        if from_pixels:
            kwargs.setdefault("render_mode", "rgb_array")
        if frame_skip is not None and frame_skip > 0 and is_atari(env_name):
            kwargs["frameskip"], frame_skip = frame_skip, None

        def make() -> gymnasium.Env:
            env = make_gymnasium(env_name, **kwargs)
            return _wrapped(env, from_pixels, pixels_only, 1 if frame_skip is None else frame_skip)

        env = make() if num_envs is None else SyncVectorEnv([make] * num_envs, copy=False)
        super().__init__(env, categorical_action_encoding, device=device)
        self.env_name = env_name


class _Repeated(gymnasium.Wrapper):
    def __init__(self, env: gymnasium.Env, times: int) -> None:
        super().__init__(env)
        self._times = times

    def step(self, action: object) -> tuple[object, float, bool, bool, dict[str, object]]:
        total = 0.0
        for _ in range(self._times):
            observation, reward, terminated, truncated, info = self.env.step(action)
            total += float(reward)
            if terminated or truncated:
                break
        return observation, total, terminated, truncated, info


def _is_rgb(space: gymnasium.Space) -> bool:
    return isinstance(space, gymnasium.spaces.Box) and space.dtype == np.uint8 and space.shape[2:] == (3,)


def _wrapped(env: gymnasium.Env, from_pixels: bool, pixels_only: bool, frame_skip: int) -> gymnasium.Env:
    if frame_skip < 1:
        raise ValueError(f"frame_skip must be at least 1, not {frame_skip}.")
    if frame_skip > 1:
        env = _Repeated(env, frame_skip)
    if not from_pixels or _is_rgb(env.observation_space):
        return env
    if env.render_mode != "rgb_array":
        raise InputError(f"from_pixels needs an env made with render_mode='rgb_array', not {env.render_mode!r}.")
    try:
        return gymnasium.wrappers.AddRenderObservation(env, pixels_only, "pixels", "observation")
    except gymnasium.error.DependencyNotInstalled as error:
        raise MissingExtraError(f"Rendering needs a package from Canter's 'video' extra: {error}") from error


def make_gymnasium(env_name: str, **kwargs: Any) -> gymnasium.Env:
    is_atari(env_name)  # Registers the games, if it may be one.
    try:
        return gymnasium.make(env_name, **kwargs)
    except (gymnasium.error.UnregisteredEnv, gymnasium.error.DeprecatedEnv) as error:
        raise InputError(f"Unknown env {env_name!r}. {suggest(env_name, gymnasium.registry)}".rstrip()) from error
    except (gymnasium.error.DependencyNotInstalled, ImportError) as error:
        if "gymnasium[mujoco]" in str(error):
            raise MissingExtraError(f"{env_name} needs Canter's 'mujoco' extra: pip install '.[mujoco]'.") from error
        raise MissingExtraError(f"{env_name} needs a package that is missing: {error}") from error
    except gymnasium.error.Error as error:
        raise InputError(f"Gymnasium cannot make {env_name!r}: {error}") from error
