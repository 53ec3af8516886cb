"""What a goal env says of goals that its agent was not given."""

import warnings
from collections.abc import Callable

import numpy as np

from canter.data.keys import Key
from canter.envs import EnvBase
from canter.errors import InputError, one_line
from canter.training.agents.task import Task
from canter.training.sources.calls import method_of

_GOALS = "achieved_goal", "desired_goal"


def goal_keys(task: Task) -> tuple[Key, Key] | None:
    """Of the achieved and the desired goal in a learner's batch, if the observation has one of each."""
    found = {
        part.path: (key, part.spec.shape)
        for key, part in zip(task.observation_keys, task.observations.parts, strict=True)
    }
    achieved, desired = (found.get((name,)) for name in _GOALS)
    return (achieved[0], desired[0]) if achieved and desired and achieved[1] == desired[1] else None


class Judge:
    """Rewards and ends for arrays of achieved and desired goals, by the methods of `env`.

    Without a `compute_terminated`, reaching a goal ends an episode if that is what `note` has seen.
    """

    def __init__(self, env: EnvBase, task: Task) -> None:
        if (keys := goal_keys(task)) is None:
            raise InputError(
                "her needs a Dict observation with an achieved_goal and a desired_goal, which are arrays of one shape."
            )
        if (reward := method_of(env, "compute_reward")) is None:
            raise InputError("her needs the env to have a method compute_reward(achieved_goal, desired_goal, info).")
        self.achieved, self.desired = keys
        self._reward = _Batched(reward, "compute_reward")
        part = task.observations.parts[task.observation_keys.index(self.achieved)]
        self._start = part.start
        goal = part.spec.project(part.spec.zero((1,))).numpy()
        self.rewards(goal, goal)  # Before training, not in the midst of it.
        terminated = method_of(env, "compute_terminated")
        self._terminated = terminated and _Batched(terminated, "compute_terminated")
        self._learns = terminated is None
        if self._terminated and not self.ends(goal, goal, np.zeros(1)).any():
            self._terminated = None  # Not even on the goal itself, so there is no need to ask again.
        # The best reward of a step that went on, and the better ones of steps that ended.
        self._going_on, self._ending = -np.inf, np.zeros(0)
        self._steps = self._unexplained = 0

    def _native(self, *goals: np.ndarray) -> tuple[np.ndarray, ...]:
        return goals if self._start is None else tuple(goal + self._start for goal in goals)

    def rewards(self, achieved: np.ndarray, desired: np.ndarray) -> np.ndarray:
        return self._reward(*self._native(achieved, desired)).astype(np.float32)

    def ends(self, achieved: np.ndarray, desired: np.ndarray, rewards: np.ndarray) -> np.ndarray:
        if self._terminated:
            return self._terminated(*self._native(achieved, desired)).astype(bool)
        return rewards >= self._ending.min(initial=np.inf)

    def note(self, achieved: np.ndarray, desired: np.ndarray, paid: np.ndarray, terminated: np.ndarray) -> None:
        """Learn from real steps, for which the env `paid` those rewards."""
        rewards = self.rewards(achieved, desired)
        explained = np.isclose(rewards, paid, rtol=1e-3, atol=1e-4)
        if self._learns:
            self._going_on = max(self._going_on, rewards[~terminated].max(initial=-np.inf))
            ending = np.union1d(self._ending, rewards[terminated & explained])
            self._ending = ending[ending > self._going_on]
        if self._steps < 100:
            self._steps, self._unexplained = self._steps + len(paid), self._unexplained + int((~explained).sum())
            if self._steps >= 100 and 2 * self._unexplained > self._steps:
                warnings.warn(
                    "Most of the env's rewards are not those of its compute_reward. her takes the difference to be "
                    "the same for any goal, which is wrong if a wrapper scales or shapes the rewards.",
                    stacklevel=2,
                )


class _Batched:
    """An env's method of two goals and an info, for arrays of goals, whether or not it was written for them."""

    def __init__(self, method: Callable[..., object], name: str) -> None:
        self._method, self._name, self._takes_batches = method, name, True
        self._checks = 8  # A method for one goal may give something of the right shape for several.

    def __call__(self, achieved: np.ndarray, desired: np.ndarray) -> np.ndarray:
        if self._takes_batches and len(achieved) > 1:
            try:
                found = np.asarray(self._method(achieved, desired, np.full(len(achieved), {})), np.float64)
            except Exception:  # It raises again below, unless the batch was the cause.
                found = np.zeros(0)
            self._takes_batches = found.size == len(achieved)
            if self._takes_batches and self._checks:
                self._checks -= 1
                self._takes_batches = np.allclose(found.ravel(), self._each(achieved, desired), 1e-4, 1e-6)
            if self._takes_batches:
                return found.ravel()
        return self._each(achieved, desired)

    def _each(self, achieved: np.ndarray, desired: np.ndarray) -> np.ndarray:
        try:
            found = [self._method(own, wanted, {}) for own, wanted in zip(achieved, desired, strict=True)]
            return np.asarray(found, np.float64).reshape(len(achieved))
        except Exception as error:
            raise InputError(
                f"her calls the env's {self._name} with two goals and an empty info, and needs one number back: "
                f"{type(error).__name__}: {one_line(error)}"
            ) from error
