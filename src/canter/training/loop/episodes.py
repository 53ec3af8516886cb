"""What is known of episodes that have ended: their returns, their lengths, and what their envs said at the end."""

import math
import statistics
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from canter.data.columns import SCORE, Row
from canter.data.keys import Key, Leaves, under
from canter.envs import EnvBase
from canter.envs.libs.infos import INFO, SUCCESS
from canter.modules.moments import widest_float
from canter.training.sources.envs import adapters_in

Episode = dict[str, float]  # By the names of the metrics.
RETURN, LENGTH = "return", "episode_length"
# An entry of the info that is called as one of these is logged as info/NAME.
_OURS = (
    *("step", "seconds", "episodes", RETURN, LENGTH, "entropy", "alpha", "grad_norm", "kl", "kl_approx"),
    *("clip_fraction", "explained_variance", "ESS", "max_ratio", "mean_ratio", "value_clip_fraction", "loss"),
)


def metric_of(info_key: str) -> str:
    return f"info/{info_key}" if info_key in _OURS or info_key.startswith(("loss_", "eval_")) else info_key


def told_at(following: Mapping[Key, np.ndarray], place: tuple[int, ...], names: Iterable[str], own: bool) -> Episode:
    """What the env said after the step at `place`. An env of Canter's `own` has no info, but entries of those names."""
    told: Episode = {}
    for name in (SUCCESS, *names):
        if (noted := following.get((*INFO, name))) is not None:
            told |= {metric_of(name): float(noted[place][0])} if noted[place][1] else {}
        for key in ("is_success", name)[name != SUCCESS :] if own else ():
            if key in following and following[key][place].size == 1:
                told[metric_of(name)] = float(following[key][place].item())
    return told


def has_no_info(env: EnvBase) -> bool:
    return not adapters_in(env)


class EpisodeTracker:
    """Adds up each env's rewards and steps across batches."""

    def __init__(self, env: EnvBase, info_keys: Sequence[str] = ()) -> None:
        self._reward, self._names, self._own = under("next", env.reward_key), info_keys, has_no_info(env)
        self._returns, self._steps, self._starts = np.zeros(1), 0, defaultdict[int, int](int)
        self._under_way: Tensor | int = 0  # On a device: each env's return and length so far, as [envs, 1, 2].
        read = [(*INFO, name) for name in (SUCCESS, *info_keys)] + [*info_keys, SUCCESS, "is_success"] * self._own
        self._read = {key: under("next", key) for key in read}

    def finished(self, columns: Row) -> list[Episode]:
        """The episodes that end in a batch of [envs, time]."""
        if isinstance(columns["next", "done"], Tensor):
            return self._finished_on_device(columns)
        reward, done = (x.reshape(len(x), -1) for x in (columns[self._reward], columns["next", "done"]))
        totals = reward.cumsum(1, dtype=np.float64) + self._returns
        scores, episodes, spent = columns.get(under("next", SCORE)), [], np.zeros(len(totals))
        following: Row = {key: columns[at] for key, at in self._read.items() if at in columns}
        for env, step in np.argwhere(done).tolist():
            earned = totals[env, step] - spent[env] if scores is None else scores[env, step].item()
            length = self._steps + step + 1 - self._starts[env]
            episodes.append({RETURN: float(earned), LENGTH: length})
            if following:
                episodes[-1] |= told_at(following, (env, step), self._names, self._own)
            spent[env], self._starts[env] = totals[env, step], self._steps + step + 1
        self._returns, self._steps = (totals[:, -1] - spent)[:, None], self._steps + done.shape[1]
        return episodes

    def _finished_on_device(self, columns: Leaves) -> list[Episode]:
        """Only what is known of the episodes that have ended is read."""
        reward, done = (x.reshape(len(x), -1) for x in (columns[self._reward], columns["next", "done"]))
        steps = torch.stack([reward, torch.ones_like(reward)], -1).to(widest_float(reward.device))
        totals = steps.cumsum(1) + self._under_way
        # Each step's totals as of the latest end up to it, or else 0.
        ends = torch.where(done, torch.arange(done.shape[1], device=done.device), -1).cummax(1).values[..., None]
        spent = torch.where(ends < 0, 0, totals.gather(1, ends.clamp_min(0).expand_as(totals)))
        self._under_way = (totals - spent)[:, -1:]
        totals[:, 1:] -= spent[:, :-1]
        places = done.nonzero(as_tuple=True)
        episodes = [{RETURN: earned, LENGTH: round(length)} for earned, length in totals[places].tolist()]
        following: Row = {key: columns[at][places].numpy(force=True) for key, at in self._read.items() if at in columns}
        if following:
            for index, episode in enumerate(episodes):
                episode |= told_at(following, (index,), self._names, self._own)
        return episodes


def means(episodes: Sequence[Episode], has_success: bool = False) -> dict[str, float]:
    """Each over the episodes that have it. If any says whether it succeeded, those that do not say have failed."""
    columns: dict[str, list[float]] = defaultdict(list)
    for episode in episodes:
        for name, value in episode.items():
            columns[name].append(value)
    if episodes and (has_success or SUCCESS in columns):
        columns[SUCCESS] += [0.0] * (len(episodes) - len(columns[SUCCESS]))
    return {name: statistics.fmean(x) if all(map(math.isfinite, x)) else math.nan for name, x in columns.items()}


def evaluation_summary(episodes: Sequence[Episode], has_success: bool = False) -> dict[str, float | None]:
    """What `summary.json` holds of an evaluation."""
    returns, found = [episode[RETURN] for episode in episodes], means(episodes, has_success)
    mean, std = (float(np.mean(returns)), float(np.std(returns))) if returns else (None, None)
    others = {f"eval_{name}_mean": value for name, value in found.items() if name != RETURN and math.isfinite(value)}
    return {"eval_episodes": len(returns), "eval_return_mean": mean, "eval_return_std": std, **others}
