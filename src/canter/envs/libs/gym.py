"""Gymnasium envs."""

import contextlib
import importlib.util
import io
import warnings
from collections.abc import Sequence
from types import ModuleType
from typing import Any

import gymnasium
import numpy as np
import torch
from gymnasium.vector import SyncVectorEnv, VectorEnv

from canter.data.columns import SCORE, Row
from canter.data.files import State
from canter.data.keys import path_of
from canter.data.specs import Binary, Device
from canter.envs.base import ArrayEnv, forwarded
from canter.envs.libs import interface
from canter.envs.libs.atari import is_atari
from canter.envs.libs.infos import INFO, numbers_in, row_of
from canter.envs.libs.listing import Listing
from canter.envs.libs.masks import MASK, MaskReader, mask_in, mask_method
from canter.envs.libs.normalizers import Normalizers, Tally, keep_scores, warn_of_unreachable
from canter.envs.libs.readers import READERS, Readers
from canter.envs.libs.spaces import Codec, Index
from canter.envs.libs.vector import VectorStepper
from canter.envs.spec_set import blank_row, flags_spec
from canter.errors import InputError, MissingExtraError, suggest
from canter.modules.guarded import overrides, refuse_overrides
from canter.modules.masks import is_mask

_REGISTERING = ("minigrid", "popgym", "gymnasium_robotics", "highway_env")  # Their ids exist once they are imported.
_NUMBERS, _BOOLS = (float, int, np.floating, np.integer), (bool, np.bool_)


class GymWrapper(Readers):
    """`env` is a Gymnasium env, or a vector env in any autoreset mode.

    Discrete spaces are one-hot, or indices with `categorical_action_encoding`. An observation that is an RGB image
    is called "pixels". For other envs `from_pixels` renders one, and `pixels_only` then leaves out the rest.
    Each step repeats the action `frame_skip` times and adds up the rewards. With `action_mask`, the mask that the env
    gives in its info or from `action_masks()` is recorded as "action_mask", with the options end to end.
    """

    def __init__(
        self,
        env: gymnasium.Env | VectorEnv,
        categorical_action_encoding: bool = False,
        *,
        from_pixels: bool = False,
        pixels_only: bool = True,
        frame_skip: int = 1,
        action_mask: bool = False,
        device: Device = None,
    ) -> None:
        if isinstance(env, VectorEnv):
            if from_pixels or frame_skip != 1:
                raise ValueError("A vector env takes neither from_pixels nor frame_skip. Use GymEnv's num_envs.")
            size, seen, acted = [env.num_envs], env.single_observation_space, env.single_action_space
        elif isinstance(env, gymnasium.Env):
            acted, _ = (interface.space_of(env, name) for name in ("action_space", "observation_space"))
            env = _wrapped(env, from_pixels, pixels_only, frame_skip)
            size, seen = [], env.observation_space
        else:
            raise TypeError(f"GymWrapper needs a gymnasium.Env or VectorEnv, not {type(env).__name__}.")
        super().__init__(device=device, batch_size=size)
        unread = "_output_transform", "_reset_output_transform", *(READERS if size else ())
        refuse_overrides(type(self), unread, "Put that in a Gymnasium wrapper, or in a Transform.")
        self._reads = any(overrides(type(self), name) for name in READERS)
        self._seed: int | None = None
        self._reset_takes = () if size else ("seed", "options")
        name = "pixels" if _is_rgb(seen) else "observation"
        self.from_pixels = from_pixels or name == "pixels"
        self.observation_codec = Codec.of_space(seen, name, categorical_action_encoding)
        taken = [path_of(part.key)[0] for part in self.observation_codec.parts]
        self.action_codec = Codec.of_space(acted, "action", categorical_action_encoding, taken)
        self.observation_spec = self.observation_codec.spec.expand(size)
        self.action_spec = self.action_codec.spec.expand(size)
        self.done_spec = flags_spec(size)
        self._masks = MaskReader({part.key: part.spec for part in self.action_codec.parts})
        self._mask_is_apart = bool(self._masks.width) and not any(map(is_mask, self.observation_keys))
        self.records_mask, self._watching = False, self._mask_is_apart
        self._info_keys: Sequence[str] | None = None
        self._use(env)
        if action_mask:
            self.record_mask()

    def _use(self, env: Any) -> None:
        forms = {part.key: self.row_layout.after_reset[part.key] for part in self.observation_codec.parts}
        self._env, self._normalizers = env, Normalizers(env)
        self._tallies: list[Tally] = []
        self._method = mask_method(env) if self._mask_is_apart else None
        self._vector = VectorStepper(env, self.observation_codec, self.action_codec, forms) if self.batch_size else None

    def offers_mask(self) -> bool:
        """Whether there is an action mask beside the observation. Finding one in the info takes a reset."""
        if not self._mask_is_apart or self.records_mask or self._method is not None:
            return self._mask_is_apart
        info = interface.reset(self._env, {"seed": 0})[1]
        return mask_in(info, 0 if self.batch_size else None) is not None

    def record_mask(self) -> None:
        """Do as `action_mask=True` does. A mask in the observation is recorded anyway."""
        if not self._masks.width:
            raise InputError("An action mask needs a discrete action, and the env has none.")
        if self._mask_is_apart:
            self.observation_spec[MASK] = Binary(shape=(*self.batch_size, self._masks.width), dtype=torch.bool)
            self.records_mask, self._watching = True, False

    def record_scores(self) -> None:
        """Where NormalizeReward scales the rewards, add ("collector", "score"): the unscaled return so far."""
        warn_of_unreachable(self._env)
        self._tallies = keep_scores(self._env)

    def record_info(self, names: Sequence[str]) -> None:
        """Add ("collector", "info", NAME) for "success" and for these `names`, in the steps whose info has them."""
        self._info_keys = names

    def _note_info(self, info: object, out: Row, index: Index) -> None:
        for name, number in numbers_in(info, self._info_keys or ()):
            if (column := out.get(key := (*INFO, name))) is None:
                column = out[key] = np.zeros((*out["done"].shape[:-1], 2))
            column[index] = number, 1

    def _note_mask(self, info: object, out: Row, index: Index, terminated: bool = False, done: bool = False) -> None:
        if self.records_mask:
            mask = None if terminated else self._method() if self._method else mask_in(info)
            if mask is None and self._method and not terminated:
                raise InputError("The env's action_masks() returned None. It must return the mask.")
            if mask is None and not done:
                warnings.warn("The env gave no action mask in this step, so everything is allowed.", stacklevel=2)
            out[MASK][index] = self._masks(mask)
        elif self._method or mask_in(info) is not None:
            self._watching = False
            warnings.warn(
                "The env gives an action mask, which is not being used. Trainers use one that reset gives too. "
                "A GymWrapper or GymEnv inside another env needs action_mask=True.",
                stacklevel=2,
            )

    def _note_masks(self, out: Row, rows: np.ndarray, stepped: bool) -> None:
        """For these rows of a vector env."""
        assert self._vector is not None
        if not self.records_mask:
            return self._note_mask(self._vector.info_of(0, stepped), out, ...)
        masks: Any = self._method() if self._method else None
        for index in np.flatnonzero(rows).tolist():
            gone = stepped and self._vector.restarted[index]  # The method speaks of the next episode by now.
            given = mask_in(self._vector.info_of(index, stepped)) if masks is None or gone else masks[index]
            out[MASK][index] = self._masks(given)

    def __getattr__(self, name: str) -> Any:
        # Reaches the simulator's own attributes, such as `render` and `unwrapped`.
        return forwarded(self, name, "_env")

    def _reset_arrays(self, row: Row, mask: np.ndarray) -> Row:
        out = blank_row(self.row_layout.after_reset)
        if self._vector is not None:
            mask = mask | (not self._vector.started)  # Every row needs an episode before any can step.
            seed, self._seed = (self._seed, None) if mask.all() else (None, self._seed)
            self._vector.reset(mask, seed, out)
            if self.records_mask or self._watching:
                self._note_masks(out, mask, False)
        elif mask:
            observation, info = interface.reset(self._env, {"seed": self._seed, **self._reset_keywords})
            self._seed = None
            (self._write_read if self._reads else self.observation_codec.write)(observation, out, ...)
            if self._watching and mask_in(observation) is not None:
                warnings.warn("The observation's action mask is not used: add it to the space.", stacklevel=2)
            if self.records_mask or self._watching:
                self._note_mask(info, out, ...)
        return {**out, SCORE: np.zeros(out["done"].shape)} if self._tallies else out

    def _step_arrays(self, row: Row) -> Row:
        out = blank_row(self.row_layout.after_step)
        if self._vector is None:
            self._simulate(row, out, ...)
            return out
        self._vector.step(row, out)
        if self.records_mask or self._watching:
            self._note_masks(out, np.ones(self.batch_size, bool), True)
        if self._tallies:
            out[SCORE] = np.reshape([tally.score for tally in self._tallies], out["done"].shape)
        for index in np.flatnonzero(out["done"]).tolist() if self._info_keys is not None else ():
            self._note_info(row_of(self._vector.last_info(index), index, self._info_keys or ()), out, index)
        return out

    def step_row_into(self, row: Row, out: Row, index: int) -> None:
        if self._vector is None and type(self)._step is ArrayEnv._step:
            self._simulate(row, out, index)
        else:
            super().step_row_into(row, out, index)

    def _simulate(self, row: Row, out: Row, index: Index) -> None:
        action = self._action_read(row, index) if self._reads else self.action_codec.read(row, index)
        try:
            observation, reward, terminated, truncated, info = self._env.step(action)
        except interface.FAULTS as error:
            interface.explain(error, "step")
            raise
        if not (isinstance(reward, _NUMBERS) and type(terminated) in _BOOLS and type(truncated) in _BOOLS):
            interface.check_outcome(reward, terminated, truncated, info)
        if self._reads:
            self._write_read(observation, out, index)
            reward = float(self.read_reward(reward))
            terminated, truncated, done, _ = self.read_done(terminated, truncated, terminated or truncated)
            terminated = bool(terminated or (done and not truncated))
        else:
            self.observation_codec.write(observation, out, index, terminated)
        out["reward"][index] = reward
        if terminated or truncated:  # The flags start out False.
            out["done"][index], out["terminated"][index], out["truncated"][index] = True, terminated, truncated
        if self.records_mask or (info and self._watching):
            self._note_mask(info, out, index, terminated, terminated or truncated)
        if info and self._info_keys is not None:
            self._note_info(info, out, index)
        if self._tallies:
            out.setdefault(SCORE, np.zeros(out["done"].shape))[index] = self._tallies[0].score

    def train(self, mode: bool = True) -> "GymWrapper":
        self._normalizers.train(mode)
        return self

    def state_dict(self) -> State:
        return self._normalizers.state_dict()

    def load_state_dict(self, state_dict: State) -> None:
        self._normalizers.load_state_dict(state_dict)

    def _set_seed(self, seed: int | None) -> None:
        self._seed = seed

    def _release(self) -> None:
        self._env.close()


class GymEnv(GymWrapper):
    """The Gymnasium env with the id `env_name`, or `num_envs` of them. `kwargs` go to `gymnasium.make`.

    For an Atari game, `frame_skip` takes the place of the one that its id implies. `available_envs` lists the ids.
    """

    available_envs = Listing(lambda: sorted(gymnasium.registry))

    def __init__(
        self,
        env_name: str,
        *,
        categorical_action_encoding: bool = False,
        from_pixels: bool = False,
        pixels_only: bool = True,
        frame_skip: int | None = None,
        num_envs: int | None = None,
        action_mask: bool = False,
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
        super().__init__(env, categorical_action_encoding, action_mask=action_mask, device=device)
        self.env_name, self.from_pixels = env_name, self.from_pixels or from_pixels


class set_gym_backend(contextlib.ContextDecorator):
    """A context, a decorator, or by `set` a lasting choice of `backend`. Canter has only "gymnasium"."""

    def __init__(self, backend: str | ModuleType) -> None:
        if getattr(backend, "__name__", backend) != "gymnasium":
            raise InputError(f"Canter runs Gymnasium's envs, so the backend must be 'gymnasium', not {backend!r}.")

    def set(self) -> None:
        """Keep the choice, which is the only one."""

    __enter__ = set

    def __exit__(self, *exception: object) -> None:
        pass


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
    unknown = env_name.startswith("MinAtar/") and not any(name.startswith("MinAtar/") for name in gymnasium.registry)
    if unknown and importlib.util.find_spec("minatar"):
        importlib.import_module("minatar.gym").register_envs()
    for package in _REGISTERING:
        if env_name not in gymnasium.registry and ":" not in env_name and importlib.util.find_spec(package):
            with contextlib.redirect_stderr(io.StringIO()):  # Some print notices of envs that nobody has asked for.
                importlib.import_module(package)
    try:
        return gymnasium.make(env_name, **kwargs)
    except (gymnasium.error.UnregisteredEnv, gymnasium.error.DeprecatedEnv) as error:
        raise InputError(f"Unknown env {env_name!r}. {suggest(env_name, gymnasium.registry)}".rstrip()) from error
    except (gymnasium.error.DependencyNotInstalled, ImportError) as error:
        if extra := next((name for name in ("mujoco", "box2d") if f"gymnasium[{name}]" in str(error)), ""):
            raise MissingExtraError(f"{env_name} needs Canter's {extra!r} extra: pip install '.[{extra}]'.") from error
        raise MissingExtraError(f"{env_name} needs a package that is missing: {error}") from error
    except gymnasium.error.Error as error:
        raise InputError(f"Gymnasium cannot make {env_name!r}: {error}") from error
    except interface.FAULTS as error:
        interface.explain(error, "__init__")
        raise
