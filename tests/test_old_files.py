"""What earlier releases stored must still open. `make_fixtures` adds fixtures, and none is ever regenerated."""

import json
import shutil
import sys
from collections.abc import Mapping

import numpy as np
import pytest
import torch

import canter
from canter.data import load_buffer
from canter.errors import InputError
from canter.training.algorithms.registry import summaries
from canter.training.api import evaluate, resume
from canter.training.runs.folder import RunFolder
from canter.training.tools.export import export
from tests.make_fixtures import EPISODES, FIXTURES, buffer_rows, furnish, scores_of

RUNS = sorted(path.name for path in FIXTURES.glob("run-*"))
NEEDS = {"pettingzoo:": ["pettingzoo"], "unity:": ["grpc"], "vmas:": ["vmas"], "inputs/model": ["transformers", "peft"]}


def copy_of_run(name, folder, monkeypatch):
    """A copy of a fixture, in a working folder that has what it names."""
    env = RunFolder(FIXTURES / name).config().env
    for package in (package for start, packages in NEEDS.items() if env.startswith(start) for package in packages):
        pytest.importorskip(package)
    if env.startswith("unity:") and sys.platform == "win32":
        pytest.skip("the stand-in player is started by a shell script")
    furnish(folder)
    monkeypatch.chdir(folder)
    monkeypatch.setattr(sys, "path", list(sys.path))  # Opening a run adds the working folder.
    return shutil.copytree(FIXTURES / name, folder / "run")


@pytest.fixture(params=RUNS)
def run(request, tmp_path, monkeypatch):
    return copy_of_run(request.param, tmp_path, monkeypatch)


def expected_of(folder):
    return json.loads((folder / "expected.json").read_text())


def column(values, part):
    """One leaf of each of several observations or actions."""
    for step in part.path:
        values = [value[step] for value in values]
    return np.array(values, part.dtype)


def assert_behaves(agent, expected):
    if "groups" in expected:
        assert list(agent) == list(expected["groups"])
        for name, each in expected["groups"].items():
            assert_behaves(agent[name], each)
    elif "logits" in expected:
        logits = agent.model(torch.tensor(expected["tokens"])).logits[0, -1]
        np.testing.assert_allclose(logits.detach(), expected["logits"], atol=1e-5)
    else:
        actions = [agent.act(observation) for observation in expected["observations"]]
        for part in agent.task.actions.parts:
            np.testing.assert_allclose(column(actions, part), column(expected["actions"], part), atol=1e-5)
        if "scores" in expected:
            np.testing.assert_allclose(scores_of(agent, expected["observations"]), expected["scores"], atol=1e-5)


def test_every_algorithm_has_an_old_run():
    assert {RunFolder(FIXTURES / name).config().algorithm for name in RUNS} == set(summaries())


def test_an_old_run_acts_as_it_did(run):
    expected = expected_of(run)
    assert_behaves(canter.load(run), expected)
    if "best" in expected:
        assert_behaves(canter.load(run, best=True), expected["best"])


def test_an_old_run_earns_what_it_did(run):
    if "return" in (expected := expected_of(run)):
        episodes, earned = EPISODES, expected["return"]
    else:
        summary = json.loads((run / "summary.json").read_text())
        episodes, earned = summary["eval_episodes"], summary["eval_return_mean"]
    assert evaluate(run, episodes=episodes)["eval_return_mean"] == pytest.approx(earned, rel=1e-3, abs=1e-4)


def test_an_old_run_resumes(run):
    folder = RunFolder(run)
    steps = 2 * max(folder.config().settings.steps, folder.latest()[1]["steps"])
    taken = resume(run, steps=steps).summary["steps"]
    # Groups take as many steps as their agents decide.
    assert taken >= steps if "groups" in expected_of(run) else taken == steps
    assert folder.latest()[1]["steps"] == taken
    canter.load(run)
    if "best" in expected_of(run):
        canter.load(run, best=True)


def test_an_old_run_exports_what_it_did(run, tmp_path):
    loaded, expected, path = canter.load(run), expected_of(run), tmp_path / "policy.pt2"
    if "logits" in expected:  # A language model's product is a folder, which the end of a run writes.
        from canter.llm.loading import load_model

        with pytest.raises(InputError, match="is not exported"):
            export(loaded, path)
        if (run / "summary.json").exists():
            loaded.model = load_model(str(resume(run).path / "model"))
            assert_behaves(loaded, expected)
        return
    for group, recorded in expected.get("groups", {None: expected}).items():
        export(loaded, path, group)
        task = (agent := loaded[group] if isinstance(loaded, Mapping) else loaded).task
        inputs = [torch.from_numpy(column(recorded["observations"], part)) for part in task.observations.parts]
        module, memory = torch.export.load(path).module(), agent.policy.recurrent
        outputs = module(*inputs) if memory is None else in_turn(module, inputs, memory.size)
        for output, part in zip(outputs if isinstance(outputs, tuple) else [outputs], task.actions.parts, strict=True):
            np.testing.assert_allclose(output, column(recorded["actions"], part), atol=1e-5)


def in_turn(module, inputs, size):
    """The actions for observations that are one episode's."""
    state, steps = torch.zeros(1, size), []
    for step in zip(*[leaf.split(1) for leaf in inputs], strict=True):
        *actions, state = module(*step, state)
        steps.append(actions)
    return tuple(map(torch.cat, zip(*steps, strict=True)))


def test_an_old_buffer_holds_and_draws_what_it_did():
    buffer = load_buffer(FIXTURES / "buffer-1")
    assert buffer["x"].tolist() == [8, 9, 2, 3, 4, 5, 6, 7]
    assert buffer["next", "half"].dtype is torch.bfloat16
    assert buffer.sample()["x"].tolist() == expected_of(FIXTURES / "buffer-1")


@pytest.mark.parametrize("folder", sorted(FIXTURES.glob("buffer-*-*")), ids=lambda path: path.name)
def test_an_old_buffer_of_each_kind_holds_draws_and_takes_more(folder):
    expected = expected_of(folder)
    if expected["storage"] == "CompressedListStorage":
        pytest.importorskip("zstandard")
    buffer, rows = load_buffer(folder), buffer_rows(expected["rows"])
    assert (type(buffer.storage).__name__, type(buffer.sampler).__name__) == (expected["storage"], expected["sampler"])
    for key, values in rows.items(True, True):
        torch.testing.assert_close(buffer[:][key], values, rtol=0, atol=0)
    assert [buffer.sample()["n"].tolist() for _ in expected["samples"]] == expected["samples"]
    assert buffer.extend(buffer_rows([14])).tolist() == [4]
