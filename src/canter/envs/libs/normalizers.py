"""Gymnasium's normalising wrappers: their statistics, and the rewards from before them."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import gymnasium
import numpy as np
import torch
from gymnasium import wrappers
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorEnv, VectorObservationWrapper, VectorWrapper
from gymnasium.wrappers.utils import RunningMeanStd

from canter.data.files import State
from canter.envs.libs import interface
from canter.envs.libs.frames import FrameStack

BLANK_COUNT = 2  # Statistics of fewer observations than this have seen only a reset.
Layer = gymnasium.Env | VectorEnv
_Observations = wrappers.NormalizeObservation | wrappers.vector.NormalizeObservation
_Rewards = wrappers.NormalizeReward | wrappers.vector.NormalizeReward


def layers_of(env: Layer) -> Iterator[Layer]:
    """The wrappers from the outside in, and then what they wrap."""
    yield env
    if isinstance(env, gymnasium.Wrapper | VectorWrapper):
        yield from layers_of(env.env)


def _stacks(env: Layer) -> list[list[Layer]]:
    """The layers from the top down to each simulator that lives in this process."""
    above = list(layers_of(env))
    members = above[-1].envs if isinstance(above[-1], SyncVectorEnv) else []
    return [[*above, *layers_of(member)] for member in members] or [above]


class Normalizers:
    """Those anywhere in `env`. One that the user has frozen stays so."""

    def __init__(self, env: Layer) -> None:
        # Each, with the layers above it.
        self._above = {
            layer: stack[:depth]
            for stack in _stacks(env)
            for depth, layer in enumerate(stack)
            if isinstance(layer, _Observations | _Rewards)
        }
        self._learning = [layer for layer in self._above if layer.update_running_mean]

    def train(self, mode: bool) -> None:
        for layer in self._learning:
            # As after offline training, or from a checkpoint without statistics. Frozen, it would not normalise at all.
            is_blank = isinstance(layer, _Observations) and layer.obs_rms.count < BLANK_COUNT * getattr(
                layer, "num_envs", 1
            )
            layer.update_running_mean = mode or is_blank
            if is_blank and not mode:
                warnings.warn("NormalizeObservation has no statistics from training, and learns anew.", stacklevel=2)

    def state_dict(self) -> State:
        states = []
        for layer, above in self._above.items():
            moments = _moments(layer)
            state: State = {
                name: torch.from_numpy(np.array(getattr(moments, name))) for name in ("mean", "var", "count")
            }
            states.append(state | (_recipe(layer, above) if isinstance(layer, _Observations) else {}))
        return {"normalizers": states} if states else {}

    def load_state_dict(self, state: State) -> None:
        """The policy never saw the rewards, so their wrappers may have come or gone since."""
        for of_observations in (True, False) if state else ():
            saved = [values for values in state.get("normalizers", ()) if ("epsilon" in values) == of_observations]
            own = [_moments(layer) for layer in self._above if isinstance(layer, _Observations) == of_observations]
            if of_observations and [x["var"].shape for x in saved] != [np.shape(moments.var) for moments in own]:
                raise KeyError("The env does not have the NormalizeObservation whose statistics were saved.")
            for moments, values in zip(own, saved, strict=False):
                moments.mean, moments.var = (values[name].numpy().copy() for name in ("mean", "var"))
                moments.count = values["count"].item()


def _moments(layer: _Observations | _Rewards) -> RunningMeanStd:
    return layer.obs_rms if isinstance(layer, _Observations) else layer.return_rms


def _recipe(layer: _Observations, above: Sequence[Layer]) -> State:
    """What it takes to get from a raw observation to the env's, or else the wrapper that stands in the way."""
    recipe: State = {"epsilon": float(layer.epsilon), "low": -np.inf, "high": np.inf, "obstacle": ""}
    if layer.obs_rms.count < BLANK_COUNT * getattr(layer, "num_envs", 1):
        return recipe | {"is_blank": True}
    for outer in above:
        if isinstance(outer, wrappers.TransformObservation | wrappers.vector.TransformObservation):
            if bounds := _clip_bounds(outer, np.shape(layer.obs_rms.var)):
                recipe |= {"low": max(recipe["low"], bounds[0]), "high": min(recipe["high"], bounds[1])}
                continue
        elif isinstance(outer, wrappers.FrameStackObservation | FrameStack):
            continue  # Each frame is normalised alike.
        elif not isinstance(outer, gymnasium.ObservationWrapper | VectorObservationWrapper) and (
            outer.observation_space == getattr(outer, "env", outer).observation_space
        ):
            continue
        recipe["obstacle"] = type(outer).__name__
    return recipe


def _clip_bounds(
    layer: wrappers.TransformObservation | wrappers.vector.TransformObservation, shape: tuple[int, ...]
) -> tuple[float, float] | None:
    """If all that its function does is to clip, as is usual after normalising."""
    shape = (layer.num_envs, *shape) if isinstance(layer, VectorEnv) else shape
    trials = [np.full(shape, value, np.float32) for value in (-1e30, 1e30)]
    trials.append(np.linspace(-3, 4, np.prod(shape, dtype=int), dtype=np.float32).reshape(shape))
    try:
        with np.errstate(all="ignore"):
            results = [np.asarray(layer.func(trial.copy()), np.float32) for trial in trials]
    except (TypeError, ValueError, KeyError, IndexError):
        return None
    low, high = float(results[0].min()), float(results[1].max())
    clips = all(np.array_equal(result, trial.clip(low, high)) for result, trial in zip(results, trials, strict=True))
    return (low, high) if clips else None


def warn_of_unreachable(env: Layer) -> None:
    if isinstance(inner := env.unwrapped, AsyncVectorEnv):
        for name, attribute in (("NormalizeObservation", "obs_rms"), ("NormalizeReward", "return_rms")):
            if any(inner.call("has_wrapper_attr", attribute)):
                warnings.warn(
                    f"{name} lies inside the processes of an AsyncVectorEnv, where its statistics cannot be kept, "
                    "nor its effect on returns undone. Pass the function that makes one env, and set workers.",
                    stacklevel=2,
                )


class Tally:
    """Each episode's return so far. One that has ended keeps its own until the next step."""

    def __init__(self) -> None:
        self.score, self._fresh = np.zeros(()), np.ones((), bool)

    def restart(self, options: Mapping[str, object] | None) -> None:
        self._fresh = self._fresh | np.asarray((options or {}).get("reset_mask", True))

    def add(self, reward: object, ended: np.ndarray) -> None:
        self.score, self._fresh = (
            np.where(self._fresh, 0, self.score) + np.reshape(np.asarray(reward), ended.shape),
            ended,
        )


class _Scored(gymnasium.Wrapper):
    def __init__(self, env: gymnasium.Env, tally: Tally) -> None:
        super().__init__(env)
        self.tally = tally

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[object, State]:
        self.tally.restart(None)
        return super().reset(seed=seed, options=options)

    def step(self, action: object) -> tuple[Any, ...]:
        observation, reward, terminated, truncated, info = self.env.step(action)
        interface.check_outcome(reward, terminated, truncated, info)
        self.tally.add(reward, np.logical_or(terminated, truncated))
        return observation, reward, terminated, truncated, info


class _VectorScored(VectorWrapper):
    def __init__(self, env: VectorEnv, tally: Tally) -> None:
        super().__init__(env)
        self.tally = tally

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> tuple[object, State]:
        self.tally.restart(options)
        return super().reset(seed=seed, options=options)

    def step(self, actions: object) -> tuple[Any, ...]:
        result = self.env.step(actions)
        self.tally.add(result[1], np.logical_or(result[2], result[3]))
        return result


def keep_scores(env: Layer) -> list[Tally]:
    """Count rewards beneath NormalizeReward: a tally for the env, or for each of its members. None without one."""
    lowest = [[layer for layer in stack if isinstance(layer, _Rewards)][-1:] for stack in _stacks(env)]
    tallies = []
    for layer in dict.fromkeys(layer for found in lowest for layer in found) if all(lowest) else ():
        if isinstance(layer.env, _Scored | _VectorScored):
            tally = layer.env.tally
        elif isinstance(layer, VectorEnv):
            layer.env = _VectorScored(layer.env, tally := Tally())
        else:
            layer.env = _Scored(layer.env, tally := Tally())
        tallies.append(tally)
    return tallies
