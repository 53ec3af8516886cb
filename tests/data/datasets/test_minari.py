import shutil
import warnings

import numpy as np
import pytest
import torch
from gymnasium import spaces

from canter.data import read_minari
from canter.envs import GymWrapper
from canter.errors import InputError
from canter.training.agents.task import Task
from canter.training.settings.cloning import BCSettings
from canter.training.sources.datasets import load_dataset
from tests.toy_envs import Counting

minari = pytest.importorskip("minari")
DOOR = "D4RL/door/human-v2"


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        yield tmp_path


@pytest.fixture
def door(shared, folder):
    shutil.copytree(shared / "minari" / "D4RL", folder / "D4RL", copy_function=shutil.copyfile)
    return folder / DOOR


def test_a_real_dataset(door):
    data = read_minari(DOOR)
    assert data.batch_size == (6729,)
    assert (data["observation"].shape, data["action"].shape) == ((6729, 39), (6729, 28))
    assert data["next", "reward"].double().sum().item() == pytest.approx(20070.33, abs=0.01)
    assert [int(data["next", flag].sum()) for flag in ("done", "truncated", "terminated")] == [25, 25, 0]
    going = ~data["next", "done"][:-1, 0]
    assert torch.equal(data["episode"].diff() == 0, going)
    assert torch.equal(data["next", "observation"][:-1][going], data["observation"][1:][going])
    last = minari.load_dataset(DOOR)[24].observations[-1]
    np.testing.assert_array_equal(data["next", "observation"][-1], last)
    np.testing.assert_array_equal(data["action"], np.concatenate([each.actions for each in minari.load_dataset(DOOR)]))


def test_nested_spaces_and_a_recording_that_just_stops(folder):
    from minari.data_collector import EpisodeBuffer

    seen = spaces.Dict(position=spaces.Box(0, 9, (1,)), pair=spaces.Tuple([spaces.Discrete(9), spaces.Text(5)]))
    episodes = [
        EpisodeBuffer(
            id=number,
            observations={"position": np.float32([[0], [1], [2]]), "pair": (np.arange(3), ["a", "b", "c"])},
            actions=np.array([-1, 1]),
            rewards=[1.0, 2.0],
            terminations=[False, number == 0],
            truncations=[False, False],
        )
        for number in range(2)
    ]
    acted = spaces.Discrete(3, start=-1)
    minari.create_dataset_from_buffers("toy/mixed-v0", episodes, observation_space=seen, action_space=acted)
    data = read_minari("toy/mixed-v0")
    assert data["action"].tolist() == [0, 2, 0, 2]
    assert data["next", "position"].tolist() == [[1], [2], [1], [2]]
    assert list(data["next", "pair", "1"]) == ["b", "c", "b", "c"]
    assert data["next", "terminated"].flatten().tolist() == [False, True, False, False]
    assert data["next", "truncated"].flatten().tolist() == [False, False, False, True]


@pytest.mark.parametrize("side", [16, 32, None])  # From a side of 32, Minari stores JPEGs.
def test_a_dataset_fits_the_env_that_recorded_it(folder, side):
    values = np.uint8([0, 100, 200])
    env = Counting()
    if side:
        env.observation_space = spaces.Box(0, 255, (side, side, 3), np.uint8)
        seen = np.stack([np.full((side, side, 3), value) for value in values])
    else:  # The name under which a dataset numbers its episodes.
        env.observation_space, seen = spaces.Dict(episode=spaces.Discrete(256)), {"episode": values.astype(int)}
    steps = {"actions": np.array([0, 1]), "rewards": [1, 2], "terminations": [False, True], "truncations": [False] * 2}
    episode = minari.data_collector.EpisodeBuffer(id=0, observations=seen, **steps)
    both = {"observation_space": env.observation_space, "action_space": env.action_space}
    minari.create_dataset_from_buffers("toy/seen-v0", [episode], **both)
    batch = load_dataset(BCSettings(dataset="toy/seen-v0"), Task.of(GymWrapper(env, True)))
    assert batch["observation", "0"].reshape(2, -1)[:, 0].tolist() == [0, 100]
    assert batch["next", "observation", "0"].reshape(2, -1)[:, 0].tolist() == [100, 200]


def test_a_misspelt_id_and_a_damaged_file_are_named(door):
    with pytest.raises(InputError, match=f"Did you mean '{DOOR}'"):
        read_minari("D4RL/door/humen-v2")
    path = door / "data" / "main_data.hdf5"
    path.write_bytes(path.read_bytes()[:100_000])
    with pytest.raises(InputError, match=DOOR):
        read_minari(DOOR)
