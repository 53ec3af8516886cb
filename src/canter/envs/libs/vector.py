"""Stepping a Gymnasium vector env so that every step of every row is a real transition.

A row that ends is reset on its own before the next step, so next-step mode never gets to spend a step on it.
In same-step mode it has been reset already: its last observation comes from the info, and its first is kept.
"""

import copy
from typing import Any

import numpy as np
from gymnasium.envs.classic_control.cartpole import CartPoleVectorEnv
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv
from gymnasium.wrappers import TransformObservation

from canter.data.columns import Row
from canter.envs.libs.spaces import Codec
from canter.envs.seeding import derive_seeds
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
        if isinstance(inner, SyncVectorEnv) and self._mode is AutoresetMode.SAME_STEP:
            # Its "final_obs" is not a copy, so an env that reuses an array would show the reset in it.
            inner.envs = [TransformObservation(member, copy.deepcopy, None) for member in inner.envs]
        self._pooled = hasattr(inner, "all_env_ids")  # EnvPool.
        self._latest = blank_row(forms)  # What the simulator last showed of each row.
        self._restarted = np.zeros(env.num_envs, bool)  # Rows that it has reset unasked.
        self.started = False

    def reset(self, mask: np.ndarray, seed: int | None, out: Row) -> None:
        """`seed` is only for a reset of every row."""
        wanted = mask if seed is not None else mask & ~self._restarted
        if wanted.all():
            self._observations.write(self.env.reset(seed=self._seeds(seed))[0], self._latest, ...)
            self.started = True
        elif wanted.any():
            self._reset_some(wanted)
        self._restarted &= ~mask
        for key, value in self._latest.items():
            out[key][...] = value

    def _seeds(self, seed: int | None) -> Any:
        if seed is None:
            return None
        # Gymnasium gives row i `seed + i`, which neighbouring runs would share.
        seeds = derive_seeds(seed, self.env.num_envs)
        return seeds if isinstance(self.env.unwrapped, SyncVectorEnv | AsyncVectorEnv) else seeds[0] >> 1

    def _reset_some(self, mask: np.ndarray) -> None:
        info: dict[str, np.ndarray] = {}
        if type(self.env) is CartPoleVectorEnv:
            observation = _reset_cartpoles(self.env, mask)
        else:
            observation, info = self.env.reset(options={"reset_mask": mask.copy()})
        rows = info["env_id"] if self._pooled else np.arange(len(mask))  # EnvPool returns only those that it reset.
        fresh = {key: np.empty((len(rows), *shape[1:]), dtype) for key, (shape, dtype) in self._forms.items()}
        self._observations.write(observation, fresh, ...)
        for key, value in fresh.items():
            if not np.array_equal(value[~mask[rows]], self._latest[key][rows][~mask[rows]], equal_nan=True):
                raise InputError(
                    f"{self.env} ignored options['reset_mask'], and reset episodes that were under way. "
                    "Use same-step mode, or make it with vectorization_mode='sync'."
                )
            self._latest[key][rows] = value

    def step(self, row: Row, out: Row) -> None:
        observation, reward, terminated, truncated, info = self.env.step(self._actions.read(row, ...))
        self._observations.write(observation, self._latest, ...)
        for key, value in self._latest.items():
            out[key][...] = value
        out["reward"][:, 0], out["terminated"][:, 0], out["truncated"][:, 0] = reward, terminated, truncated
        np.logical_or(out["terminated"], out["truncated"], out=out["done"])
        if self._mode is AutoresetMode.SAME_STEP:
            self._restarted = out["done"][:, 0].copy()
            for index in np.flatnonzero(self._restarted).tolist():
                if "final_obs" not in info:
                    raise InputError(f"{self.env} is in same-step mode, but its info has no 'final_obs'.")
                self._observations.write(info["final_obs"][index], out, index)


def _reset_cartpoles(env: CartPoleVectorEnv, mask: np.ndarray) -> np.ndarray:
    """What `make_vec("CartPole-v1")` returns takes no reset mask, so the other rows are put back."""
    before = {name: getattr(env, name) for name in ("state", "steps", "prev_done")}
    env.reset(options={"low": env.low, "high": env.high})
    for name, old in before.items():
        setattr(env, name, np.where(mask, getattr(env, name), old))
    return np.asarray(env.state).T.astype(np.float32)
