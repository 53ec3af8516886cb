import functools
import json
import os
import signal
import subprocess
import sys

import pytest
import torch

import canter
from canter.collectors import WorkerError
from canter.envs import GymEnv, TransformedEnv, VecNorm
from canter.errors import InputError
from canter.training.api import resume
from canter.training.runs.folder import RunFolder
from tests import toy_envs
from tests.worker_envs import Faulty, family, running, wait_until

QUICK = {"num_envs": 4, "rollout_steps": 32, "eval_episodes": 10}


def saved(run):
    return RunFolder(run).latest()[1]["trainer"]


def test_ppo_learns_with_workers_and_a_seed_repeats(tmp_path):
    runs = [
        canter.train("ppo", toy_envs.discrete, out=tmp_path / name, workers=2, steps=2048, lr=0.01, **QUICK)
        for name in "ab"
    ]
    assert runs[0].summary["eval_return_mean"] == 4
    torch.testing.assert_close(saved(runs[0])["weights"], saved(runs[1])["weights"], rtol=0, atol=0)


def test_normalisers_in_workers_are_saved_and_resumed_with_any_number_of_them(tmp_path):
    def make():
        return TransformedEnv(GymEnv("CartPole-v1", categorical_action_encoding=True), VecNorm(["observation"]))

    def counts():
        states = saved(tmp_path)["env"].values()
        return [value.item() for state in states for name, value in state["transform"].items() if "count" in name]

    run = canter.train("a2c", make, out=tmp_path, workers=3, steps=1, **QUICK)
    assert run.summary["steps"] == 6 * 32  # Four envs become two for each worker.
    assert len(first := counts()) == 6
    assert min(first) > 30
    resume(tmp_path, env=make, steps=200, workers=2)
    assert min(counts()) > 60
    resume(tmp_path, env=make, steps=400, workers=0)
    assert min(counts()) > 90


def test_a_batched_env_is_split_among_the_workers(tmp_path):
    assert (
        canter.train("a2c", "compiled:CartPole-v1", out=tmp_path, workers=2, steps=1, **QUICK).summary["steps"] == 128
    )


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")
def test_a_dead_worker_stops_the_run_unless_it_may_be_restarted(tmp_path):
    options = {**QUICK, "workers": 1, "steps": 512, "eval_episodes": 0}
    with pytest.raises(WorkerError, match="Worker 0 was killed by SIGKILL"):
        canter.train("a2c", functools.partial(Faulty, "kill", 50), out=tmp_path / "a", **options)
    with pytest.warns(RuntimeWarning, match="Restart 1 of 1"):
        run = canter.train(
            "a2c", functools.partial(Faulty, "kill", 50, folder=tmp_path), out=tmp_path / "b", restarts=1, **options
        )
    assert run.summary["steps"] == 512
    with pytest.raises(InputError, match="restarts replaces workers"):
        canter.train("a2c", "CartPole-v1", out=tmp_path / "c", restarts=1)


@pytest.mark.skipif(sys.platform == "win32", reason="needs process groups")
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_to_the_whole_group_saves_and_exits_cleanly(number, tmp_path):
    command = [sys.executable, "-m", "canter", "train", "a2c", "CartPole-v1", "--workers", "2", "--out", tmp_path]
    metrics = tmp_path / "metrics.jsonl"
    with subprocess.Popen([*command, "--steps", "200000"], stderr=subprocess.PIPE, start_new_session=True) as run:
        try:
            wait_until(lambda: run.poll() is not None or (metrics.exists() and b"\n" in metrics.read_bytes()), 300)
            processes = family([run.pid])
            os.killpg(run.pid, number)
            errors = run.communicate(timeout=120)[1].decode()
        finally:
            run.kill()
    assert run.returncode == 130, errors
    assert "Traceback" not in errors
    steps = RunFolder(tmp_path).latest()[1]["steps"]
    assert f"Saved at step {steps}" in errors
    assert steps >= json.loads(metrics.read_text().splitlines()[-1])["step"]
    wait_until(lambda: not running(processes))
