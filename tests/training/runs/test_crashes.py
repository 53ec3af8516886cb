"""Training that is killed, or runs out of disk."""

import multiprocessing
import random
import sys
import time

import pytest

import canter
from canter.cli.main import main
from canter.training.api import resume
from canter.training.runs.folder import RunFolder, read_checkpoint

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="forks, and sets resource limits")
TINY = {"num_envs": 2, "rollout_steps": 4, "hidden": (8,), "eval_episodes": 0, "checkpoint_seconds": 0}


def test_a_run_killed_at_twenty_random_moments_resumes_every_time(tmp_path):
    canter.train("a2c", "CartPole-v1", steps=8, out=tmp_path, **TINY)
    context, delays, folder, reached = multiprocessing.get_context("fork"), random.Random(0), RunFolder(tmp_path), 8
    for _ in range(20):
        # Every iteration saves, so nearly all the time goes into writing checkpoints.
        started = context.Event()
        process = context.Process(target=lambda s=started: resume(tmp_path, steps=10**6, watch=lambda _: s.set()))
        process.start()
        resumed = started.wait(60)
        time.sleep(delays.uniform(0, 0.03))
        process.kill()
        process.join()
        assert resumed
        steps = [read_checkpoint(path)["steps"] for path in folder.checkpoints()]
        assert steps[-1] > reached
        reached = steps[-1]
    assert resume(tmp_path, steps=reached + 8).summary["steps"] == reached + 8


def test_a_full_disk_is_named_and_the_last_checkpoint_stands(tmp_path, capsys):
    import resource

    canter.train("a2c", "CartPole-v1", steps=8, out=tmp_path, **{**TINY, "hidden": (512, 512)})
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    # The kernel then refuses a write part of the way through, as a full disk does.
    resource.setrlimit(resource.RLIMIT_FSIZE, (4 << 20, limits[1]))
    try:
        status = main(["resume", str(tmp_path), "--steps", "64"])
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    (line,) = capsys.readouterr().err.splitlines()
    assert status == 1
    assert "Could not save a checkpoint" in line
    assert "step-000000008 still stands" in line
    assert sorted(path.name for path in (tmp_path / "checkpoints").iterdir()) == ["step-000000000", "step-000000008"]
    assert resume(tmp_path).summary["steps"] == 64
