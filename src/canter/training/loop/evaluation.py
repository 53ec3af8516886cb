"""Playing a deterministic policy for a number of episodes."""

from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np
import torch
from tensordict import TensorDictBase
from torch import Tensor

from canter.data.agent_transitions import TRAJ_IDS, AgentTransitions
from canter.data.columns import SCORE, Row, to_leaf
from canter.data.keys import Key, Leaves, inside, under
from canter.envs import EnvBase, ExplorationType, set_exploration_type
from canter.envs.libs.infos import INFO
from canter.envs.rollout import Rollout
from canter.envs.seeding import keeping_torch_generators
from canter.errors import DivergedError
from canter.training.loop.episodes import LENGTH, RETURN, Episode, has_no_info, told_at

Actor = Callable[[TensorDictBase], TensorDictBase]
_EVAL_CHUNK = 25


def play(
    env: EnvBase, policy: Actor, episodes: int, seed: int, max_steps: int, info_keys: Sequence[str] = ()
) -> list[Episode]:
    """Episodes of the deterministic policy, on an env with one batch dimension.

    Each row plays a fixed share of the episodes: taking the first to finish would favour short ones.
    """
    rows = env.batch_size[0]
    left = np.array([len(range(row, episodes, rows)) for row in range(rows)])
    totals, lengths = np.zeros(rows), np.zeros(rows, int)
    played: list[Episode] = []
    own = has_no_info(env)

    def tally(row: Row, following: Row) -> bool:
        totals[:] += following[reward_key].reshape(rows, -1).mean(1)
        if SCORE in following:
            totals[:] = following[SCORE].reshape(rows)
        lengths[:] += 1
        ended = following["done"].reshape(rows) | (lengths >= max_steps)
        if np.count_nonzero(ended):
            for at in np.flatnonzero(ended & (left > 0)).tolist():
                played.append({RETURN: totals[at].item(), LENGTH: lengths[at].item()})
                played[-1] |= told_at(following, (at,), info_keys, own)
            left[ended] -= 1
            totals[ended] = lengths[ended] = 0
            loop.restart(ended)
        return len(played) == episodes

    with keeping_torch_generators(), set_exploration_type(ExplorationType.DETERMINISTIC):
        torch.default_generator.manual_seed(seed)
        env.eval()._set_seed(seed)
        loop, reward_key = Rollout(env, policy), env.reward_key
        watched = [*env.observation_keys, *env.action_keys, under("next", reward_key)]
        while len(played) < episodes:
            _check_finite(loop.run(64, stop=tally), watched)
    env.train()  # It may be the user's own object.
    return played


def _check_finite(columns: Row, keys: Iterable[Key]) -> None:
    for key in keys:
        if columns[key].dtype.kind == "f" and not np.isfinite(columns[key]).all():
            raise DivergedError(
                f"{key!r} became {'NaN' if np.isnan(columns[key]).any() else 'infinite'} in evaluation."
            )


def reward_of(transitions: Leaves) -> Tensor:
    """[transitions, 1]. Each member of a Unity group is given the whole group reward."""
    return transitions["next", "reward"] + transitions.get(("next", "group_reward"), 0)


def episodes_in(transitions: Leaves) -> Iterator[tuple[int, list[float], Episode | None]]:
    """Each episode's number, its rewards among these transitions, and if it ends what its env said then."""
    numbers, lengths = transitions[TRAJ_IDS].unique_consecutive(return_counts=True)
    rewards, ends = reward_of(transitions)[:, 0].tolist(), lengths.cumsum(0)
    done = transitions["next", "done"][ends - 1, 0]
    noted = {key: x.numpy(force=True) for key, x in inside(transitions, "next").items() if key[:2] == INFO}
    for number, length, end, ended in zip(*(x.tolist() for x in (numbers, lengths, ends, done)), strict=True):
        told = told_at(noted, (end - 1,), [key[-1] for key in noted], False) if ended else None
        yield number, rewards[end - length : end], told


def play_groups(
    env: EnvBase, policy: Actor, groups: list[str], episodes: int, seed: int, max_steps: int
) -> list[Episode]:
    """Single agents' episodes under the deterministic policy, as many from each group.

    They are those of the first episodes to start: the first to finish would be the short ones.
    """
    shares = {name: len(range(index, episodes, len(groups))) for index, name in enumerate(groups)}
    rewards: dict[tuple[str, int], list[float]] = {}
    finished: dict[tuple[str, int], Episode] = {}
    pairing, idle = AgentTransitions(), 0
    with keeping_torch_generators(), set_exploration_type(ExplorationType.DETERMINISTIC):
        torch.default_generator.manual_seed(seed)
        loop = Rollout(env, policy)
        # An agent may never be heard of again, and a group may never start enough episodes.
        while len(finished) < episodes and idle < max_steps:
            columns = loop.run(_EVAL_CHUNK)
            _check_finite(columns, [key for key in columns if key[0] == "next" and INFO[0] not in key])
            values = {key: to_leaf(column) for key, column in columns.items()}
            idle += _EVAL_CHUNK
            for name, transitions in pairing.pair(values, groups, (*env.batch_size, _EVAL_CHUNK)).items():
                for number, earned, told in episodes_in(transitions):
                    if number < shares[name] and (name, number) not in finished:
                        so_far, idle = rewards.setdefault((name, number), []), 0
                        so_far += earned
                        if told is not None or len(so_far) >= max_steps:
                            finished[name, number] = told if told and len(so_far) <= max_steps else {}
    kept = {which: earned[:max_steps] for which, earned in rewards.items()}
    return [{RETURN: sum(earned), LENGTH: len(earned), **finished.get(which, {})} for which, earned in kept.items()]
