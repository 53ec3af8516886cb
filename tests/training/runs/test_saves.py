"""What a run's checkpoints cost, keep and leave behind."""

import json
import os
import random
import shutil
import stat
import sys
from pathlib import Path

import pytest
import torch
from gymnasium import spaces

import canter
from canter.data import load_buffer
from canter.errors import InputError
from canter.training.api import Saved, resume
from canter.training.loop.driver import Driver
from canter.training.loop.off_policy import OffPolicyLoop
from canter.training.runs.folder import RunFolder, read_checkpoint
from canter.training.tools.collect import collect
from canter.training.tools.export import export
from tests.fixture_envs import CHOICE, Noise
from tests.make_fixtures import ENVS, OFF, ON, RUNS, furnish

DQN = {**OFF, "graphs": False, "eval_episodes": 0, "checkpoint_seconds": 0, "n_steps": 1}  # A round is 16 steps.
ROW = 2 * 2048 * 4  # The bytes of a transition of `wide`.


@pytest.fixture(autouse=True)
def _in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))


def wide():
    return Noise(spaces.Box(-1, 1, (2048,)), CHOICE)


def steps_kept(run="run"):
    return [int(path.name[5:]) for path in RunFolder(run).checkpoints()]


def rows_of(checkpoint):
    return load_buffer(checkpoint / "replay")[:].to_dict()


def rows_on_disk():
    return sum(path.stat().st_size for path in Path("run/checkpoints").rglob("*.bin")) / ROW


def test_the_disk_holds_little_more_than_one_buffer_through_turns_of_it_and_resumes():
    held, settings = [], {**DQN, "hidden": (1,), "buffer_size": 128, "prioritized": True, "steps": 320}
    canter.train("dqn", wide, out="run", callback=lambda _: held.append(rows_on_disk()), **settings)
    for steps in (336, 352, 480):
        resume("run", env=wide, steps=steps, watch=lambda _: held.append(rows_on_disk()))
    assert 128 <= min(held[8:]) <= max(held) < 128 + 2 * 16 + 2
    assert [len(load_buffer(path / "replay")) for path in RunFolder("run").checkpoints()] == [128, 128]


def test_a_buffer_that_turns_over_between_checkpoints_is_not_kept_twice():
    settings = {**DQN, "hidden": (1,), "buffer_size": 128, "steps": 128, "checkpoint_seconds": 600}
    canter.train("dqn", wide, out="run", **settings)
    resume("run", env=wide, steps=256)
    assert (steps_kept(), round(rows_on_disk())) == ([128, 256], 128)
    shutil.rmtree(RunFolder("run").checkpoints()[-1])
    with pytest.warns(UserWarning, match="step-000000128 has no replay buffer"):
        resume("run", env=wide, steps=144)
    assert (steps_kept(), round(rows_on_disk())) == ([128, 144], 16)


def test_damaged_rows_are_named_with_a_way_to_go_on():
    canter.train("dqn", ENVS + "discrete", out="run", **DQN)
    for path in Path("run/checkpoints/rows").iterdir():
        path.write_bytes(b"")
    canter.load("run")
    with pytest.raises(InputError, match=r"is cut short.*remove run.checkpoints.step-000000048.replay"):
        resume("run", steps=64)
    shutil.rmtree("run/checkpoints/step-000000048/replay")
    with pytest.warns(UserWarning, match="an empty one"):
        assert resume("run", steps=64).summary["steps"] == 64


@pytest.mark.parametrize("env", ["discrete", "pixels"])
def test_a_kill_before_any_change_to_the_disk_leaves_whole_checkpoints(monkeypatch, env):
    """Each sync, rename and removal is such a moment. Some are copied as they stand, and resumed."""
    expected, copies, draw, save_files = {}, [], random.Random(0), OffPolicyLoop.save_files
    busy, moments = [], []

    def noting(loop, checkpoint):
        expected[loop.steps] = loop.replay.buffer[:].to_dict() if loop.steps else None
        save_files(loop, checkpoint)

    def inspect():
        found = RunFolder("run").checkpoints()
        moments.append(steps_kept()[-1] if found else -1)
        for checkpoint in found:
            if (steps := read_checkpoint(checkpoint)["steps"]) > 0:
                torch.testing.assert_close(rows_of(checkpoint), expected[steps], rtol=0, atol=0)
        if moments[-1] > 0 and draw.random() < 0.04:
            copies.append(shutil.copytree("run", f"copy-{len(copies)}"))

    def inspected(usual):
        def call(*arguments, **named):
            if not busy:
                busy.append(True)
                inspect()
                busy.clear()
            return usual(*arguments, **named)

        return call

    with monkeypatch.context() as patch:
        patch.setattr(OffPolicyLoop, "save_files", noting)
        for name in ("fsync", "rename", "replace", "unlink", "rmdir"):
            patch.setattr(os, name, inspected(getattr(os, name)))
        canter.train("dqn", ENVS + env, out="run", **{**DQN, "steps": 64, "prioritized": True})
    assert moments == sorted(moments)
    assert set(moments) == {-1, 0, 16, 32, 48, 64}
    assert len(copies) >= 3
    for copy in copies:
        resume(copy, steps=steps_kept(copy)[-1] + 16)
        latest = [path / "replay/state.json" for path in RunFolder(copy).checkpoints()]
        assert len(load_buffer(latest[-1].parent)) == min(steps_kept(copy)[-1], 40)
        named = "".join(path.read_text() for path in latest)
        assert all(path.name in named for path in Path(copy, "checkpoints/rows").iterdir())
        assert not Path(copy, "checkpoints/.partial").exists()


def scored(monkeypatch, scores):
    """Evaluations give the score of their round."""
    monkeypatch.setattr(Driver, "_play", lambda driver, _: [{"return": float(scores[driver.loop.steps // 16 - 1])}])


@pytest.mark.parametrize("seed", range(4))
def test_the_best_checkpoint_outlives_pruning_and_going_back(monkeypatch, seed):
    draw = random.Random(seed)
    scored(monkeypatch, scores := [draw.randrange(100) + 3 * index for index in range(16)])
    canter.train("dqn", ENVS + "discrete", out="run", **{**DQN, "steps": 32, "eval_every": 16, "eval_episodes": 1})
    for rounds in (4, 5, 8, 9, 13):
        if draw.random() < 0.6:
            shutil.rmtree(RunFolder("run").checkpoints()[-1])
            scores[steps_kept()[-1] // 16] = draw.randrange(100)
        summary = resume("run", steps=16 * rounds).summary
        best = max((score, 16 * number) for number, score in enumerate(scores[:rounds], 1))
        assert (summary["best_return_mean"], summary["best_step"]) == best
        assert Saved.open("run", best=True).state["steps"] == best[1]
        assert len(steps_kept()) <= 3
        assert [path.parent for path in sorted(Path("run").glob("*/*/replay"))] == RunFolder("run").checkpoints()[-2:]


def test_a_best_checkpoint_that_the_user_removed_is_not_claimed(monkeypatch):
    scored(monkeypatch, [9, 1, 1, 2, 1])
    canter.train("a2c", ENVS + "discrete", out="run", **{**ON, "graphs": False, "eval_every": 16})
    shutil.rmtree("run/checkpoints/step-000000016")
    with pytest.warns(UserWarning, match="step-000000016, is gone"):
        resume("run", steps=80)
    assert json.loads(Path("run/summary.json").read_text())["best_step"] == Saved.open("run", True).state["steps"] == 64


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("name", ["a2c", "sac-dict", "mappo", "bc", "grpo"])
def test_neither_a_resumed_run_nor_a_loaded_agent_maps_a_file_that_windows_could_then_not_remove(
    monkeypatch, tmp_path, name
):
    def mapped():
        return [line for line in Path("/proc/self/maps").read_text().splitlines() if str(tmp_path / "run") in line]

    furnish(tmp_path)
    monkeypatch.setattr("canter.data.files._WORTH_MAPPING", 0)
    algorithm, env, settings = RUNS[name]
    run = canter.train(algorithm, env, out="run", **settings, **{} if name == "grpo" else {"graphs": False})
    saved, seen = Saved.open(run), []
    assert mapped() or name == "mappo"  # Only a lone learner's weights are ever mapped.
    del saved
    agent = canter.load(run)
    resume(run, steps=run.summary["steps"] + 1, watch=lambda _: seen.append(mapped()))
    assert (seen, agent is not None) == ([[]], True)


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX modes")
@pytest.mark.parametrize("umask", [0o002, 0o077])
def test_everything_that_is_written_follows_the_umask(tmp_path, umask):
    furnish(tmp_path)
    before = os.umask(umask)
    try:
        run = canter.train("dqn", ENVS + "discrete", out="out/dqn", **DQN)
        collect(run, steps=8)
        export(canter.load(run), Path("out/policy.pt2"))
        canter.train("grpo", "inputs/model", out="out/grpo", **{**RUNS["grpo-lora"][2], "steps": 1})
    finally:
        os.umask(before)
    modes = {path: stat.S_IMODE(path.stat().st_mode) for path in Path("out").rglob("*")}
    assert modes == {path: (0o777 if path.is_dir() else 0o666) & ~umask for path in modes}
