import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces

import canter
from canter.data import LazyTensorStorage, ReplayBuffer, TensorDictReplayBuffer, load_buffer
from canter.errors import InputError
from canter.training.api import resume
from canter.training.tools.collect import collect
from tests import toy_envs

QUICK = {"hidden": (16,), "batch_size": 32, "lr": 0.01, "anneal": True, "gamma": 0.5, "eval_episodes": 20}


@pytest.fixture(scope="module")
def behaviour(tmp_path_factory):
    """An untrained policy."""
    return canter.train("sac", toy_envs.continuous, steps=1, out=tmp_path_factory.mktemp("run"), **QUICK)


@pytest.fixture(scope="module")
def dataset(behaviour):
    return collect(behaviour, steps=1001, random_fraction=0.5)


def saved(rows, folder):
    buffer = (ReplayBuffer if isinstance(rows, torch.Tensor) else TensorDictReplayBuffer)(
        storage=LazyTensorStorage(2000)
    )
    buffer.extend(rows)
    buffer.dumps(folder)
    return folder


def test_collect_writes_what_was_played(behaviour, dataset, tmp_path):
    rows = load_buffer(dataset["path"])[:]
    assert (len(rows), dataset["episodes"]) == (1001, 250)
    assert rows["next", "reward"][:1000].sum().item() / 250 == pytest.approx(dataset["return_mean"])
    cue = (rows["observation"] + 1) / 2
    assert torch.allclose(rows["next", "reward"], 1 - (rows["action"] - 20 - 50 * cue).abs() / 50, atol=1e-5)
    half = load_buffer(collect(behaviour, tmp_path, steps=200, random_fraction=0.5, deterministic=True)["path"])[:]
    assert (len(half["action"][:100].unique()), len(half["action"][100:].unique())) == (100, 2)
    with pytest.raises(InputError, match="will not be overwritten"):
        collect(behaviour, steps=10)
    with pytest.raises(InputError, match="random fraction"):
        collect(behaviour, tmp_path / "other", random_fraction=2)


@pytest.mark.parametrize(
    "algorithm, settings", [("cql", {"cql_weight": 0.1, "alpha": 0.05}), ("iql", {"temperature": 10})]
)
def test_beats_its_data(dataset, tmp_path, algorithm, settings):
    run = canter.train(
        algorithm, toy_envs.continuous, dataset=dataset["path"], steps=400, out=tmp_path, **QUICK, **settings
    )
    assert dataset["return_mean"] < 2
    assert run.summary["eval_return_mean"] > 3.4


def test_resume_needs_the_same_data(dataset, tmp_path):
    rows = load_buffer(dataset["path"])[:]
    data = saved(rows, tmp_path / "data")
    run = canter.train("iql", toy_envs.continuous, dataset=data, steps=5, out=tmp_path / "run", **QUICK)
    assert resume(run, steps=10).summary["steps"] == 10
    saved(rows[:500], data)
    with pytest.raises(InputError, match="has changed"):
        resume(run, steps=15)


def test_a_runs_own_replay_is_a_dataset(behaviour, tmp_path):
    replay = max((behaviour.path / "checkpoints").iterdir()) / "replay"
    assert (
        canter.train("iql", toy_envs.continuous, dataset=replay, steps=2, out=tmp_path, **QUICK).summary["steps"] == 2
    )


@pytest.mark.parametrize(
    "spoil, message",
    [
        (lambda rows: rows.exclude(("next", "observation")), r"\('next', 'observation'\) is missing"),
        (lambda rows: rows.set("observation", torch.zeros(1001, 3)), r"has shape \[3\], and the env's has \[1\]"),
        (lambda rows: rows.set("action", rows["action"] - 50), "'action' runs from -"),
        (lambda rows: rows.set_at_(("next", "reward"), torch.nan, 7), "NaN or infinite in row 7"),
        (lambda rows: rows["action"], "must hold TensorDicts"),
    ],
)
def test_data_that_does_not_fit_is_refused(dataset, tmp_path, spoil, message):
    data = saved(spoil(load_buffer(dataset["path"])[:]), tmp_path / "data")
    with pytest.raises(InputError, match=message):
        canter.train("cql", toy_envs.continuous, dataset=data, out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("name, message", [("", "needs --dataset"), ("nowhere", "no folder nowhere")])
def test_a_missing_dataset(tmp_path, name, message):
    with pytest.raises(InputError, match=message):
        canter.train("iql", toy_envs.continuous, dataset=name, out=tmp_path)


class Door(gymnasium.Env):
    """The spaces of the Adroit hand's door task."""

    observation_space, action_space = spaces.Box(-np.inf, np.inf, (39,), np.float64), spaces.Box(-1, 1, (28,))


def test_a_real_minari_dataset(shared, tmp_path, monkeypatch):
    minari = pytest.importorskip("minari")
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(shared / "minari"))
    settings = {**QUICK, "dataset": "D4RL/door/human-v2", "hidden": (64,), "eval_episodes": 0}
    agent = canter.load(canter.train("iql", Door, steps=200, out=tmp_path / "door", **settings))
    episode = minari.load_dataset(settings["dataset"])[0]
    actions = np.stack([agent.act(observation) for observation in episode.observations[:-1]])
    assert np.mean((actions - episode.actions) ** 2) < 0.5 * episode.actions.var(0).mean()
    with pytest.raises(InputError, match=r"'observation' has shape \[39\], and the env's has \[3\]"):
        canter.train("iql", "Pendulum-v1", out=tmp_path / "pendulum", **settings)
