"""What earlier releases stored must still open. The fixtures are never regenerated."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import canter
from canter.data import load_buffer
from canter.training.api import resume

FIXTURES = Path(__file__).with_name("fixtures")


@pytest.mark.parametrize("folder", sorted(FIXTURES.glob("run-*")), ids=lambda path: path.name)
def test_an_old_run_acts_as_it_did_and_resumes(folder, tmp_path):
    expected, agent = json.loads((folder / "expected.json").read_text()), canter.load(folder)
    actions = [agent.act(np.array(observation)) for observation in expected["observations"]]
    np.testing.assert_allclose(actions, expected["actions"], atol=1e-5)
    assert resume(shutil.copytree(folder, tmp_path / "run"), steps=128).summary["steps"] == 128


def test_an_old_buffer_holds_and_draws_what_it_did():
    buffer = load_buffer(FIXTURES / "buffer-1")
    assert buffer["x"].tolist() == [8, 9, 2, 3, 4, 5, 6, 7]
    assert buffer["next", "half"].dtype is torch.bfloat16
    assert buffer.sample()["x"].tolist() == json.loads((FIXTURES / "buffer-1" / "expected.json").read_text())
