"""Judging an agent in plain Gymnasium. Peers use this too, in environments that have no Canter."""

import statistics
from collections.abc import Callable
from dataclasses import dataclass

import gymnasium
import numpy as np

Act = Callable[..., np.ndarray | int]


@dataclass(frozen=True)
class Player:
    """One that remembers, and so must be told when an episode starts."""

    act: Act
    reset: Callable[[], None]

    def __call__(self, observation: object, **mask: object) -> np.ndarray | int:
        return self.act(observation, **mask)


def play(act: Act, env_id: str, episodes: int = 100, success: bool = False) -> float:
    """The mean return, with nothing of Canter's between the agent and the env. `act` is given any mask in the info.

    With `success`, the share of episodes whose last info says that they succeeded.
    """
    results = []
    with gymnasium.make(env_id) as env:
        for episode in range(episodes):
            observation, info = env.reset(seed=10_000 + episode)
            total, done = 0.0, False
            if isinstance(act, Player):
                act.reset()
            while not done:
                action = act(observation, mask=info["action_mask"]) if "action_mask" in info else act(observation)
                observation, reward, terminated, truncated, info = env.step(action)
                total, done = total + float(reward), terminated or truncated
            results.append(float(info.get("is_success", info.get("success"))) if success else total)
    return statistics.fmean(results)


def at_step(env_id: str, number: int, action: Callable[[], object]) -> None:
    """Call `action` before this process's `number`th step in such an env. Later steps cost nothing extra."""
    kind = gymnasium.envs.registration.load_env_creator(gymnasium.spec(env_id.replace("NoVel", "")).entry_point)
    step, taken = kind.step, 0

    def counted(env: gymnasium.Env, chosen: np.ndarray | int) -> tuple[object, ...]:
        nonlocal taken
        if (taken := taken + 1) == number:
            kind.step = step
            action()
        return step(env, chosen)

    kind.step = counted
