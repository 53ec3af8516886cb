"""Minari's offline datasets."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from gymnasium import spaces
from tensordict import TensorDict

from canter.data.columns import Row, root_of, to_tensordict
from canter.data.keys import Key, key_of, under
from canter.data.replay.rows import many_rows
from canter.data.replay.tensor_storage import LazyTensorStorage
from canter.data.replay.tensordict_buffer import TensorDictReplayBuffer
from canter.data.room import free_memory, in_units
from canter.data.trajectories import split_trajectories
from canter.errors import InputError, MissingExtraError, require, suggest

if TYPE_CHECKING:
    from minari import EpisodeData, MinariDataset


def _leaves(space: spaces.Space, value: Any, path: tuple[str, ...]) -> Iterator[tuple[Key, np.ndarray]]:
    if isinstance(space, spaces.Dict | spaces.Tuple):
        for name, inner in space.items() if isinstance(space, spaces.Dict) else enumerate(space):
            yield from _leaves(inner, value[name], (*path, str(name)))
    elif isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        yield key_of(path), np.asarray(value, np.int64) - space.start
    else:
        yield key_of(path), np.array(value, object if isinstance(space, spaces.Text) else None)


def _root(space: spaces.Space, name: str, taken: set[str]) -> tuple[str, ...]:
    return root_of(name, space.keys(), {*taken, "episode"}) if isinstance(space, spaces.Dict) else (name,)


def _transitions(dataset: "MinariDataset", episode: "EpisodeData") -> Row:
    seen, acted = dataset.observation_space, dataset.action_space
    observations = dict(_leaves(seen, episode.observations, _root(seen, "observation", set())))
    taken = {key if isinstance(key, str) else key[0] for key in observations}
    terminated, truncated = (
        np.array(flags, bool).reshape(-1, 1) for flags in (episode.terminations, episode.truncations)
    )
    truncated[-1:] |= ~terminated[-1:]  # A recording that just stops must not run on into the next episode.
    row: Row = {
        **{key: value[:-1] for key, value in observations.items()},
        **dict(_leaves(acted, episode.actions, _root(acted, "action", taken))),
        "episode": np.full(len(terminated), episode.id, np.int64),
        **{under("next", key): value[1:] for key, value in observations.items()},
        ("next", "reward"): np.asarray(episode.rewards, np.float32).reshape(-1, 1),
        ("next", "done"): terminated | truncated,
        ("next", "terminated"): terminated,
        ("next", "truncated"): truncated,
    }
    for key, value in row.items():
        if len(value) != len(terminated):
            raise ValueError(f"episode {episode.id} has {len(terminated)} steps, and {len(value)} of {key!r}")
    return row


def _columns(dataset: "MinariDataset") -> Row:
    columns: Row = {}
    total, filled = int(dataset.total_steps), 0
    for episode in dataset.iterate_episodes():
        row = _transitions(dataset, episode)
        if not columns:
            size = total * sum(value[:1].nbytes for value in row.values())
            if size > (free := free_memory(torch.device("cpu"))):
                raise InputError(
                    f"{dataset.id} needs {in_units(size)} of memory, and {in_units(free)} is free. "
                    "Write its episodes one by one to a buffer with a LazyMemmapStorage."
                )
            columns = {key: np.empty((total, *value.shape[1:]), value.dtype) for key, value in row.items()}
        start, filled = filled, filled + len(row["episode"])
        for key, value in row.items():
            columns[key][start:filled] = value
    if filled != total:
        raise ValueError(f"it lists {total} steps and holds {filled}")
    return columns


def read_minari(dataset_id: str, *, download: bool = False) -> TensorDict:
    """Every transition of the Minari dataset `dataset_id`, in a rollout's layout and with batch size [transitions].

    "episode" numbers the episodes. Rewards are float32, discrete values are int64 and count from 0, and all else
    keeps the dataset's dtype. Minari looks in MINARI_DATASETS_PATH, and with `download` fetches what is not there.
    """
    minari = require("minari", "minari")
    try:
        dataset = minari.load_dataset(dataset_id, download=download)
    except FileNotFoundError as error:
        hint = suggest(dataset_id, minari.list_local_datasets())
        raise InputError(
            f"There is no Minari dataset {dataset_id!r} in {minari.storage.get_dataset_path()}. "
            f"Fetch it with: minari download {dataset_id}, or set MINARI_DATASETS_PATH. {hint}".rstrip()
        ) from error
    except ImportError as error:
        raise MissingExtraError(
            f"Minari lacks a package. Canter's 'minari' extra has the usual ones. {error}"
        ) from error
    except (OSError, ValueError, KeyError, AssertionError) as error:
        raise InputError(f"Minari cannot load {dataset_id!r}: {error}") from error
    try:
        columns = _columns(dataset)
    except InputError:
        raise
    except (OSError, ValueError, KeyError) as error:
        raise InputError(f"The Minari dataset {dataset_id!r} is damaged: {error}.") from error
    if not columns:
        raise InputError(f"The Minari dataset {dataset_id!r} has no episodes.")
    return to_tensordict(columns, [len(columns["episode"])])


class MinariExperienceReplay(TensorDictReplayBuffer):
    """A buffer that holds `read_minari(dataset_id)`, for samples of `batch_size`. `kwargs` are the buffer's.

    What is missing is fetched if `download`, unless `load_from_local_minari`. With `split_trajs`, a row is an episode,
    padded as by `split_trajectories`.
    """

    def __init__(
        self,
        dataset_id: str,
        batch_size: int,
        *,
        download: bool = True,
        split_trajs: bool = False,
        load_from_local_minari: bool = False,
        **kwargs: Any,
    ) -> None:
        data = read_minari(dataset_id, download=bool(download) and not load_from_local_minari)
        data = split_trajectories(data, trajectory_key="episode") if split_trajs else data
        super().__init__(storage=LazyTensorStorage(len(data)), batch_size=batch_size, **kwargs)
        self.dataset_id = dataset_id
        self._write([many_rows(data, 1)])  # Past any transform's inverse: this is the form that is stored.
