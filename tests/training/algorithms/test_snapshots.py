"""Every algorithm's first updates from a seed, as they have always been. A change of structure must leave them alone.

python -m tests.training.algorithms.test_snapshots    # adds those that are missing
"""

import json
import os
import tempfile
from pathlib import Path

import pytest
import torch

import canter
from tests.make_fixtures import FIXTURES, RUNS, furnish
from tests.training.algorithms.test_graphs import KINDS, weights

SNAPSHOTS = FIXTURES / "snapshots.json"
CASES = {**KINDS, "grpo": RUNS["grpo"]}


def snapshot(name):
    """Each saved tensor, as its sum under weights that tell its elements apart."""
    algorithm, env, settings = CASES[name]
    changes = {"lr": 1e-3, "eval_episodes": 0, "eval_every": 0, **({} if name == "grpo" else {"graphs": False})}
    groups = weights(canter.train(algorithm, env, **{**settings, **changes}))
    return {
        f"{number}.{key}": float(f"{tensor.flatten().double() @ torch.arange(tensor.numel()).double().cos():.9g}")
        for number, group in enumerate(groups)
        for key, tensor in group.items()
    }


@pytest.mark.parametrize("name", CASES)
def test_a_seed_gives_the_weights_that_it_gave(name, tmp_path, monkeypatch):
    furnish(tmp_path)
    monkeypatch.chdir(tmp_path)
    # A step of Adam moves each weight by about 1e-3, and processors round differently.
    assert snapshot(name) == pytest.approx(json.loads(SNAPSHOTS.read_text())[name], rel=2e-5, abs=5e-5)


if __name__ == "__main__":
    torch.set_num_threads(1)
    known = json.loads(SNAPSHOTS.read_text()) if SNAPSHOTS.exists() else {}
    with tempfile.TemporaryDirectory() as folder:
        furnish(Path(folder))
        os.chdir(folder)
        known |= {name: snapshot(name) for name in CASES if name not in known}
    SNAPSHOTS.write_text("{\n" + ",\n".join(f'"{name}": {json.dumps(sums)}' for name, sums in known.items()) + "\n}\n")
