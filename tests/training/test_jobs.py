"""Seeds side by side: the same results as in turn, and nothing lost to a signal or to one seed's failure."""

import os
import signal
import subprocess
import sys
import threading
import time
import warnings
from pathlib import Path

import pytest
import torch

import canter
from canter.errors import InputError
from canter.processes.remote import WorkerError
from canter.training import jobs
from canter.training.runs.config import make_config
from canter.training.runs.folder import RunFolder
from tests import own_tasks
from tests.training.algorithms.test_graphs import weights

SMALL = {"steps": 96, "num_envs": 2, "rollout_steps": 8, "hidden": [4], "eval_episodes": 2, "graphs": False}
posix = pytest.mark.skipif(sys.platform == "win32", reason="sends signals")


@pytest.fixture(autouse=True)
def _in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


class Raising:
    """Keeps state, as a curriculum does."""

    def __init__(self):
        self.pay = 0

    def __call__(self, training):
        self.pay += 1
        training.call_envs("set_pay", self.pay)
        training.log("pid", os.getpid())


def test_the_results_are_those_of_one_at_a_time():
    rows = {1: [], 2: []}
    settings = {**SMALL, "seeds": [5, 0, 2], "hook": Raising(), "lr": lambda remaining: remaining / 100}
    alone, together = (
        canter.train("a2c", lambda: own_tasks.Paying(), jobs=count, callback=rows[count].append, **settings)
        for count in rows
    )
    assert [run.path.name for run in together] == ["seed-5", "seed-0", "seed-2"]
    for first, second in zip(alone, together, strict=True):
        torch.testing.assert_close(weights(first), weights(second), rtol=0, atol=0)
    seen = [sorted((row["seed"], row["step"], row["return"]) for row in each) for each in rows.values()]
    assert seen[0] == seen[1]
    assert len(seen[0]) == 18
    assert {row["pid"] for row in rows[1]} == {os.getpid()}
    assert len({row["pid"] for row in rows[2]} - {os.getpid()}) == 3


def test_they_do_train_at_once_and_what_they_say_comes_out_here(capsys):
    def meet(training):
        if training.steps == 16:
            Path(f"here-{training.settings.seed}").touch()
            for _ in range(6000):
                if len(list(Path().glob("here-*"))) == 2:
                    print("met", training.settings.seed)
                    return warnings.warn(f"from {training.settings.seed}", FutureWarning, stacklevel=1)
                time.sleep(0.01)

    def enough(row):
        return row["seed"] == 1 and row["step"] >= 32

    with pytest.warns(FutureWarning) as told:
        runs = canter.train("a2c", "CartPole-v1", seeds=[0, 1], jobs=2, hook=meet, callback=enough, **SMALL)
    assert sorted(str(warning.message) for warning in told) == ["from 0", "from 1"]
    assert sorted(capsys.readouterr().out.splitlines()) == ["met 0", "met 1"]
    assert [run.summary["steps"] for run in runs] == [96, 32]


class Picky(Exception):
    def __init__(self, first, second):
        super().__init__(f"{first} and {second}")


def fails_with(error):
    def hook(training):
        if training.settings.seed == 1 and training.steps == 48:
            raise error() if error else os.kill(os.getpid(), signal.SIGKILL)

    return {"hook": hook}


def refuses(row):
    if (row["seed"], row["step"]) == (1, 48):
        raise LookupError("in the callback")


@pytest.mark.parametrize(
    "count, fault, kind, message, saved",
    [
        (1, fails_with(lambda: KeyError("as asked")), KeyError, "as asked", 48),
        (2, fails_with(lambda: KeyError("as asked")), KeyError, "as asked", 48),
        (2, fails_with(lambda: Picky(1, 2)), WorkerError, "seed-1 raised Picky: 1 and 2", 48),
        (2, {"callback": refuses}, LookupError, "in the callback", 48),
        pytest.param(2, fails_with(None), WorkerError, "seed-1 was killed by SIGKILL", 0, marks=posix),
    ],
)
def test_a_seed_that_fails_stops_no_other(count, fault, kind, message, saved):
    with pytest.warns(UserWarning, match="seed-1 has failed"), pytest.raises(kind, match=message) as raised:
        canter.train("a2c", "CartPole-v1", seeds=[1, 0, 2, 3], jobs=count, out="run", **fault, **SMALL)
    assert "seed-1. Of the 4 runs, 3 have finished" in raised.value.__notes__[-1]
    if count > 1 and kind is KeyError:
        assert "in hook" in str(raised.value.__cause__)
    assert RunFolder("run/seed-1").latest()[1]["steps"] == saved
    assert [run.summary["steps"] for run in canter.resume("run", hook=None, jobs=1)] == [96] * 4


def test_a_run_that_cannot_start_leaves_nothing():
    with pytest.raises(InputError, match="Did you mean 'CartPole-v1'"):
        canter.train("a2c", "CartPol-v1", seeds=[0, 1], jobs=2, out="run", **SMALL)
    assert not list(Path().iterdir())


def test_what_cannot_be_sent_is_refused_or_stays_here(monkeypatch):
    lock = threading.Lock()
    monkeypatch.setattr(jobs, "usable_cores", lambda: 4)
    with pytest.raises(InputError, match=r"cannot be sent to another process.*jobs=1"):
        canter.train("a2c", lambda: own_tasks.Paying(note=lock), seeds=[0, 1], jobs=2, **SMALL)
    with pytest.warns(UserWarning, match="one at a time"):
        assert len(canter.train("a2c", lambda: own_tasks.Paying(note=lock), seeds=[0, 1], **SMALL)) == 2


@pytest.mark.parametrize(
    "algorithm, env, settings, threads, room",
    [
        ("ppo", "E", {}, 1, 12),
        ("ppo", "E", {"workers": 2}, 1, 4),
        ("sac", "E", {"workers": 1}, 4, 2),
        ("sac", "E", {}, 16, 1),
        ("sac", "E", {"device": "cuda:1"}, 1, 1),
        ("ppo", "unity:editor", {}, 1, 1),
        ("grpo", "model", {"prompts": "p", "reward": "a:b"}, 1, 1),
    ],
)
def test_the_room_that_the_cores_have(algorithm, env, settings, threads, room, monkeypatch):
    monkeypatch.setattr(jobs, "usable_cores", lambda: 12)
    assert jobs._room_for(make_config(algorithm, env, overrides=settings).settings, threads) == room


SCRIPT = f"""
import gymnasium, numpy as np, torch
import canter

print("top")

class Task(gymnasium.Env):
    observation_space, action_space = gymnasium.spaces.Box(0, 1, (2,)), gymnasium.spaces.Discrete(2)
    def reset(self, seed=None, options=None):
        return np.zeros(2, np.float32), {{}}
    def step(self, action):
        return np.zeros(2, np.float32), 7.0, True, False, {{}}

class Encoder(torch.nn.Linear):
    def __init__(self, space):
        super().__init__(2, 3)

gymnasium.register("Task-v0", Task)
runs = canter.train("a2c", "Task-v0", encoder=Encoder, seeds=[0, 1], jobs=2, workers=1, **{SMALL})
print(*[run.summary["eval_return_mean"] for run in runs])
"""


def test_a_script_needs_no_guard():
    Path("script.py").write_text(SCRIPT)
    done = subprocess.run([sys.executable, "script.py"], capture_output=True, text=True)
    assert (done.stderr, done.stdout) == ("", "top\n7.0 7.0\n")


@posix
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_saves_every_running_seed(number):
    words = "train a2c CartPole-v1 --steps 1e9 --num-envs 2 --hidden 4 --eval-episodes 1 --no-graphs --seeds 0 1 2"
    command = [sys.executable, "-m", "canter", *words.split(), "--jobs", "2", "--out", "run"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, start_new_session=True, **pipes) as process:
        try:
            assert any(line.startswith("seed-1  step") for line in process.stdout)
            os.killpg(process.pid, number)  # As a terminal does, and so to the fork server too.
            _, errors = process.communicate(timeout=60)
        finally:
            process.kill()
    steps = [RunFolder(f"run/seed-{seed}").latest()[1]["steps"] for seed in (0, 1)]
    assert (process.returncode, errors) == (130, f"Saved at step {min(steps)}. Carry on with: canter resume run\n")
    assert min(steps) > 0
    assert not RunFolder("run/seed-2").checkpoints()
    runs = canter.resume("run", jobs=1, callback=lambda row: True, steps=max(steps) + 64)
    assert [run.summary["steps"] > before for run, before in zip(runs, [*steps, 0], strict=True)] == [True] * 3
