"""Episode returns: in batches as they are collected, and in evaluation."""

from typing import Any

import numpy as np
import torch

from canter.data.columns import Row
from canter.envs import EnvBase, ExplorationType, set_exploration_type
from canter.envs.rollout import Rollout


class EpisodeTracker:
    """Adds up each env's rewards across batches."""

    def __init__(self) -> None:
        self._returns: Any = 0.0

    def finished(self, reward: np.ndarray, done: np.ndarray) -> list[float]:
        """The returns of the episodes that end in a batch. Inputs are [envs, time]."""
        totals = reward.cumsum(1, dtype=np.float64) + self._returns
        returns, spent = [], np.zeros(len(totals))
        for env, step in zip(*done.nonzero(), strict=True):
            returns.append(float(totals[env, step] - spent[env]))
            spent[env] = totals[env, step]
        self._returns = (totals[:, -1] - spent)[:, None]
        return returns


def evaluate(env: EnvBase, policy: Any, episodes: int, seed: int, max_steps: int) -> list[float]:
    """The returns of the deterministic policy, on an env with one batch dimension.

    Each row plays a fixed share of the episodes: taking the first to finish would favour short ones.
    """
    rows = env.batch_size[0]
    left = np.array([len(range(row, episodes, rows)) for row in range(rows)])
    totals, lengths = np.zeros(rows), np.zeros(rows, int)
    returns: list[float] = []

    def tally(row: Row, following: Row) -> bool:
        totals[:] += following[reward_key].reshape(rows, -1).mean(1)
        lengths[:] += 1
        ended = following["done"].reshape(rows) | (lengths >= max_steps)
        if np.count_nonzero(ended):
            returns.extend(totals[ended & (left > 0)].tolist())
            left[ended] -= 1
            totals[ended] = lengths[ended] = 0
            loop.restart(ended)
        return len(returns) == episodes

    with torch.random.fork_rng(devices=[]), set_exploration_type(ExplorationType.DETERMINISTIC):
        torch.default_generator.manual_seed(seed)
        env.eval()._set_seed(seed)
        loop, reward_key = Rollout(env, policy), env.reward_key
        while len(returns) < episodes:
            loop.run(64, stop=tally)
    return returns
