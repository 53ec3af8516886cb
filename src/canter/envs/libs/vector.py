"""Stepping a Gymnasium vector env so that every step of every row is a real transition.

A row that ends is reset on its own before the next step, so next-step mode never gets to spend a step on it.
In same-step mode it has been reset already: its last observation comes from the info, and its first is kept.
"""

import contextlib
import copy
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
from gymnasium.envs.classic_control.cartpole import CartPoleVectorEnv
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv
from gymnasium.wrappers import TransformObservation
from gymnasium.wrappers.vector import NormalizeObservation

from canter.data.columns import Row, where
from canter.data.files import State
from canter.data.non_tensor import NonTensor
from canter.envs.libs import interface
from canter.envs.libs.masks import MASK, mask_in
from canter.envs.libs.normalizers import layers_of
from canter.envs.libs.spaces import Codec
from canter.envs.seeding import derive_seeds
from canter.envs.serial import check_distinct
from canter.envs.spec_set import Forms, blank_row
from canter.errors import InputError


class VectorStepper:
    """`forms` are those of the observations. Both methods fill in the blank row that they are given."""

    def __init__(self, env: VectorEnv, observations: Codec, actions: Codec, forms: Forms) -> None:
        self.env, self._observations, self._actions, self._forms = env, observations, actions, forms
        inner = env.unwrapped
        declared = getattr(inner, "autoreset_mode", env.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP))
        self._mode = AutoresetMode(declared)
        if isinstance(inner, AsyncVectorEnv) and not inner.shared_memory and self._mode is AutoresetMode.NEXT_STEP:
            raise InputError(
                "Without shared memory, an AsyncVectorEnv in next-step mode ignores the first action after a reset. "
                "Give it shared_memory=True or another autoreset_mode."
            )
        if getattr(inner, "batch_size", env.num_envs) not in (0, env.num_envs) or getattr(inner, "is_async", False):
            raise InputError("A vector env must step all its envs at once: leave its batch_size out.")
        if isinstance(inner, SyncVectorEnv):
            check_distinct(inner.envs)
            own = Codec.of_space(inner.envs[0].observation_space, "observation", True)
            if not all(type(part.spec) is NonTensor or part.spec.dtype.is_floating_point for part in own.parts):
                # Its members' observations are cast as they are stacked.
                inner.envs = [TransformObservation(member, own.check_whole, None) for member in inner.envs]
        if isinstance(inner, SyncVectorEnv) and self._mode is AutoresetMode.SAME_STEP:
            # Its "final_obs" is not a copy, so an env that reuses an array would show the reset in it.
            inner.envs = [TransformObservation(member, copy.deepcopy, None) for member in inner.envs]
        self._pooled = hasattr(inner, "all_env_ids")  # EnvPool.
        self._latest = blank_row(forms)  # What the simulator last showed of each row.
        self.restarted = np.zeros(env.num_envs, bool)  # Rows that it has reset unasked.
        self._info: Any = {}
        self._reset_info: dict[int, object] = {}  # For each row that has been reset since, what that told.
        self.started = self._trusted = False

    def reset(self, mask: np.ndarray, seed: int | None, out: Row) -> None:
        """`seed` is only for a reset of every row."""
        wanted = mask if seed is not None else mask & ~self.restarted
        if wanted.any():
            try:
                observation, info = self.env.reset(seed=self._seeds(seed)) if wanted.all() else self._reset_some(wanted)
            except interface.FAULTS as error:
                interface.explain(error, "reset")
                raise
            self._take(observation, info, wanted)
            self._reset_info |= dict.fromkeys(np.flatnonzero(wanted).tolist(), info)
            self.started = True
        self.restarted &= ~mask
        for key, value in self._latest.items():
            out[key][...] = value

    def _seeds(self, seed: int | None) -> Any:
        if seed is None:
            return None
        # Gymnasium gives row i `seed + i`, which neighbouring runs would share.
        seeds = derive_seeds(seed, self.env.num_envs)
        return seeds if isinstance(self.env.unwrapped, SyncVectorEnv | AsyncVectorEnv) else seeds[0] >> 1

    def _reset_some(self, mask: np.ndarray) -> tuple[object, object]:
        options = {"reset_mask": mask.copy()}
        with _only_rows(self.env, mask):
            result = self.env.reset(options=options)
        inner = self.env.unwrapped  # Gymnasium's own take the mask out of the options as they obey it.
        obeyed = isinstance(inner, SyncVectorEnv | AsyncVectorEnv) and not options
        self._trusted = obeyed or type(inner) is CartPoleVectorEnv
        return result

    def _take(self, observation: object, info: Any, mask: np.ndarray) -> None:
        """Keep the first observations of the rows that were reset."""
        if mask.all():
            return self._observations.write(observation, self._latest, ...)
        rows = info["env_id"] if self._pooled else np.arange(len(mask))  # EnvPool returns only those that it reset.
        fresh = {key: np.empty((len(rows), *shape[1:]), dtype) for key, (shape, dtype) in self._forms.items()}
        self._observations.write(observation, fresh, ...)
        for key, value in fresh.items():
            others = value[~mask[rows]], self._latest[key][rows][~mask[rows]]
            if not (self._trusted or np.array_equal(*others, equal_nan=value.dtype.kind == "f")):
                raise InputError(
                    f"{self.env} ignored options['reset_mask'], and reset episodes that were under way. "
                    "Use same-step mode, or make it with vectorization_mode='sync'."
                )
            self._latest[key][rows[mask[rows]]] = value[mask[rows]]

    def info_of(self, index: int, stepped: bool) -> Mapping[str, object]:
        """The action mask that came with row `index` of the last step's observations, or else of the last reset's."""
        return {MASK: mask_in(self.last_info(index) if stepped else self._reset_info.get(index, self._info), index)}

    def last_info(self, index: int) -> object:
        """The info, of all rows, in which row `index` has that of its last step."""
        gone = self.restarted[index] and isinstance(self._info, Mapping)
        return self._info.get("final_info") if gone else self._info

    def step(self, row: Row, out: Row) -> None:
        actions = self._actions.read(row, ...)
        try:
            observation, reward, terminated, truncated, info = self.env.step(actions)
        except interface.FAULTS as error:
            interface.explain(error, "step")
            raise
        if np.shape(reward) != self.restarted.shape:
            raise InputError(f"step must return one reward for each env, but gave shape {list(np.shape(reward))}.")
        self._info, self._reset_info = info, {}
        self._observations.write(observation, self._latest, ..., terminated)
        for key, value in self._latest.items():
            out[key][...] = value
        out["reward"][:, 0], out["terminated"][:, 0], out["truncated"][:, 0] = reward, terminated, truncated
        np.logical_or(out["terminated"], out["truncated"], out=out["done"])
        if self._mode is AutoresetMode.SAME_STEP:
            self.restarted = out["done"][:, 0].copy()
            for index in np.flatnonzero(self.restarted).tolist():
                if "final_obs" not in info:
                    raise InputError(f"{self.env} is in same-step mode, but its info has no 'final_obs'.")
                self._observations.write(info["final_obs"][index], out, index, terminated[index])


@contextlib.contextmanager
def _only_rows(env: VectorEnv, mask: np.ndarray) -> Iterator[None]:
    """Confine a reset to some rows, where a wrapper would refuse that or clear what it holds of the others."""
    *wrappers, inner = layers_of(env)
    held = [
        (wrapper, name, value.copy())
        for wrapper in wrappers
        for name, value in vars(wrapper).items()
        if isinstance(value, np.ndarray) and value.shape[:1] == mask.shape
    ]
    stand_ins: dict[object, Callable[..., object]]
    stand_ins = {layer: _reset_normalized for layer in wrappers if isinstance(layer, NormalizeObservation)}
    stand_ins |= {inner: _reset_cartpoles} if type(inner) is CartPoleVectorEnv else {}
    for layer, reset in stand_ins.items():
        vars(layer)["reset"] = functools.partial(reset, layer, mask)
    try:
        yield
    finally:
        for layer in stand_ins:
            del vars(layer)["reset"]
    for wrapper, name, before in held:
        if np.shape(after := getattr(wrapper, name)) == before.shape:
            setattr(wrapper, name, where(mask, after, before))


def _reset_normalized(
    wrapper: NormalizeObservation, mask: np.ndarray, *, seed: int | None = None, options: State | None = None
) -> tuple[np.ndarray, object]:
    observations, info = wrapper.env.reset(seed=seed, options=options)
    if learning := wrapper.update_running_mean:
        wrapper.obs_rms.update(observations[mask] if len(observations) == len(mask) else observations)
    wrapper.update_running_mean = False
    normalized, wrapper.update_running_mean = wrapper.observations(observations), learning
    return normalized, info


def _reset_cartpoles(env: Any, mask: np.ndarray, **_: object) -> tuple[np.ndarray, object]:
    """What `make_vec("CartPole-v1")` returns takes no reset mask, so the other rows are put back."""
    before = {name: getattr(env, name) for name in ("state", "steps", "prev_done")}
    CartPoleVectorEnv.reset(env, options={"low": env.low, "high": env.high})
    for name, old in before.items():
        setattr(env, name, np.where(mask, getattr(env, name), old))
    return np.asarray(env.state).T.astype(np.float32), {}
