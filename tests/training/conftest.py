import json

import pytest

import canter
from canter.training.api import Saved
from canter.training.tools.collect import collect
from tests import own_tasks


class Runs:
    """Trains small runs in a folder of its own."""

    def __init__(self, folder):
        self._folder, self._count = folder, 0

    def __call__(self, algorithm, env=None, **settings):
        env = env or (own_tasks.discrete if algorithm in ("dqn", "pqn") else own_tasks.Paying)
        if algorithm in ("bc", "cql", "iql", "td3_bc") and "dataset" not in settings:
            shaping = {name: settings[name] for name in ("frame_stack", "env_kwargs") if name in settings}
            settings["dataset"] = collect(self("a2c", env, **shaping), steps=40, env=env)["path"]
        self._count += 1
        usual = {"eval_episodes": 2, "graphs": False, **({} if "init" in settings else {"hidden": (8,)})}
        out = self._folder / f"run-{self._count}"
        return canter.train(algorithm, env, out=out, **{**own_tasks.QUICK[algorithm], **usual, **settings})

    @staticmethod
    def weights(run):
        return Saved.open(run).state["trainer"]["weights"]

    @staticmethod
    def rows(run):
        return [json.loads(line) for line in (run.path / "metrics.jsonl").read_text().splitlines()]


@pytest.fixture
def runs(tmp_path):
    return Runs(tmp_path / "runs")
