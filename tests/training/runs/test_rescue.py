"""A run that meets a fault keeps its training, and never saves what is not finite."""

import contextlib
import functools
import importlib
import math
import os
import shutil
import signal
import sys
from types import SimpleNamespace

import psutil
import pytest
import torch
from gymnasium.wrappers import NormalizeObservation

import canter
from canter.cli.main import main
from canter.collectors import WorkerError
from canter.data import load_buffer, to_bytes
from canter.data.files import save_state
from canter.envs import GymWrapper, TransformedEnv, VecNorm
from canter.errors import CanterError, DivergedError
from canter.training.algorithms.sac import SAC
from canter.training.api import Saved, resume
from canter.training.loop.driver import Driver
from canter.training.runs.folder import RunFolder
from canter.training.runs.migrations import CHECKPOINT_FORMAT
from tests.fixture_envs import discrete
from tests.make_fixtures import ENVS, OFF, ON, RUNS, furnish
from tests.training.algorithms.test_graphs import weights
from tests.worker_envs import Faulty, running, wait_until

LOOPS = {name: RUNS[name] for name in ("a2c", "dqn-prioritized", "mappo", "iql", "bc-group", "grpo")}
LOOPS["sac-each-step"] = "sac", ENVS + "continuous", {**OFF, "rollout_steps": 1, "warmup_steps": 0}
STEPPERS = {
    "pettingzoo": ("tests.fixture_games", "Crowd.step"),
    "inputs/model": ("tests.toy_models", "vowels"),
    "": ("tests.fixture_envs", "Noise.step"),
}
posix = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")


@pytest.fixture(autouse=True)
def _in_scratch(tmp_path, monkeypatch):
    furnish(tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))


def train(name, out, **changes):
    algorithm, env, settings = LOOPS[name]
    own = {"steps": 4} if name == "grpo" else {"steps": 256 if name == "mappo" else 128, "graphs": False}
    return canter.train(algorithm, env, out=out, **{**settings, **own, "eval_episodes": 1, **changes})


def rig(monkeypatch, name, fault):
    """While the result is `on`, the outcome of each step of the env, or each reward, goes through `fault`."""
    module, path = next(found for start, found in STEPPERS.items() if LOOPS[name][1].startswith(start))
    usual, switch = (
        functools.reduce(getattr, path.split("."), importlib.import_module(module)),
        SimpleNamespace(on=False),
    )

    @functools.wraps(usual)
    def rigged(*arguments, **named):
        outcome = usual(*arguments, **named)
        return fault(outcome) if switch.on else outcome

    monkeypatch.setattr(f"{module}.{path}", rigged)
    return switch


def at_row(number, act):
    rows = []
    return lambda row: rows.append(row) or (len(rows) == number and act())


def jam(*_):
    raise ZeroDivisionError("the gripper jammed")


def assert_saved_as(run, expected):
    assert Saved.open(run).state["steps"] == expected.summary["steps"]
    torch.testing.assert_close(weights(run), weights(expected), rtol=0, atol=0)


@pytest.mark.parametrize(
    "name, where",
    [
        (name, where)
        for name, (*_, settings) in LOOPS.items()
        for where in ("env", "evaluation", "callback")
        if where != "env" or "dataset" not in settings
    ],
)
def test_an_exception_is_raised_once_the_last_whole_round_is_saved(monkeypatch, name, where):
    stopped, switch = train(name, "stopped", callback=at_row(3, lambda: True)), rig(monkeypatch, name, jam)
    reached, arm, play = stopped.summary["steps"], functools.partial(setattr, switch, "on", True), Driver._play
    options = {"callback": at_row(3, arm if where == "env" else jam)}
    with monkeypatch.context() as patch:
        if where == "evaluation":
            options = {"eval_every": reached}
            patch.setattr(Driver, "_play", lambda *given: arm() or play(*given))
        with pytest.raises(Exception, match="the gripper jammed") as raised:
            train(name, "run", **options)
    assert raised.value.__notes__[-1] == f"Saved at step {reached}. Carry on with: canter resume run"
    assert_saved_as("run", stopped)
    assert RunFolder("run").metrics()[-1]["step"] == reached
    switch.on = False
    assert resume("run", steps=reached + 1).summary["steps"] > reached


def test_a_failed_last_evaluation_is_made_up_by_resuming(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(Driver, "_play", jam)
        with pytest.raises(ZeroDivisionError) as raised:
            train("a2c", "run")
    assert raised.value.__notes__ == ["Saved at step 128. Carry on with: canter resume run"]
    assert resume("run").summary["eval_return_mean"] == train("a2c", "whole").summary["eval_return_mean"]


def test_a_failed_step_of_grpo_takes_the_same_prompts_again(monkeypatch):
    stopped, switch = train("grpo", "stopped", callback=at_row(1, lambda: True)), rig(monkeypatch, "grpo", jam)
    with pytest.raises(Exception, match="the gripper jammed"):
        train("grpo", "run", callback=at_row(1, functools.partial(setattr, switch, "on", True)))
    assert str(Saved.open("run").state["trainer"]["env"]) == str(Saved.open(stopped).state["trainer"]["env"])


def test_an_exception_inside_an_update_saves_nothing_half_made(monkeypatch):
    with pytest.raises(ZeroDivisionError) as raised:
        train("sac-each-step", "run", callback=at_row(3, lambda: monkeypatch.setattr(SAC, "update", jam)))
    assert "could not be saved as it stood" in raised.value.__notes__[-1]
    assert [path.name for path in RunFolder("run").checkpoints()] == ["step-000000000"]


def normalised(fault):
    return TransformedEnv(GymWrapper(Faulty(fault, at=20)), VecNorm(["observation"]))


@posix
@pytest.mark.parametrize("algorithm, fault", [("a2c", "raise"), ("dqn", "kill")])
def test_a_failed_worker_leaves_the_rounds_before_and_its_envs_statistics(algorithm, fault):
    settings = {
        **(ON if algorithm == "a2c" else {**OFF, "final_epsilon": 1}),
        "workers": 2,
        "graphs": False,
        "eval_episodes": 0,
        "anneal": False,
    }
    make = functools.partial(normalised, None)
    stopped = canter.train(algorithm, make, out="stopped", **{**settings, "steps": 32})
    settings["steps"] = 10**6  # So that no row is logged.
    with pytest.raises((WorkerError, ZeroDivisionError), match=r"blew up|SIGKILL"):
        canter.train(algorithm, functools.partial(normalised, fault), out="run", **settings)
    assert_saved_as("run", stopped)
    for worker, learnt in Saved.open("run").state["trainer"]["env"].items():
        torch.testing.assert_close(learnt, Saved.open(stopped).state["trainer"]["env"][worker])


def terminate_all(watched):
    """As a scheduler does, to this process and to those of its workers."""
    workers = [psutil.Process(int(path.name.split("-")[1])) for path in watched.glob("started-*")]
    workers = [worker for worker in workers if worker.pid != os.getpid()]
    assert workers
    for process in [*workers, psutil.Process()]:
        process.terminate()
    wait_until(lambda: not running(workers))


@posix
@pytest.mark.parametrize("restarts", [0, 1])
def test_sigterm_to_the_trainer_and_its_workers_saves(tmp_path, restarts):
    settings = {**OFF, "workers": 2, "restarts": restarts, "graphs": False, "eval_episodes": 0}
    make = functools.partial(Faulty, folder=tmp_path)
    with pytest.raises(KeyboardInterrupt, match="Saved at step 32"):
        canter.train("dqn", make, out="run", callback=at_row(2, lambda: terminate_all(tmp_path)), **settings)
    assert resume("run", env=make, workers=0, restarts=0).summary["steps"] == 48


@posix
def test_a_signal_cuts_an_evaluation_short_and_its_echo_does_not_stop_the_save(monkeypatch):
    save = Driver.save
    monkeypatch.setattr(Driver, "_play", lambda *_: signal.raise_signal(signal.SIGTERM) or pytest.fail("it went on"))
    monkeypatch.setattr(Driver, "save", lambda d: (d.loop.steps and signal.raise_signal(signal.SIGTERM), save(d)))
    with pytest.raises(KeyboardInterrupt, match="Saved at step 32"):
        train("a2c", "run", eval_every=32)
    assert Saved.open("run").state["steps"] == 32


@posix
@pytest.mark.parametrize("nohup", [False, True])
def test_a_closed_terminal_saves_and_stops_unless_that_is_ignored(nohup):
    before = signal.signal(signal.SIGHUP, handler := signal.SIG_IGN if nohup else signal.SIG_DFL)

    def hang_up():
        assert signal.getsignal(signal.SIGHUP) is not signal.SIG_DFL
        signal.raise_signal(signal.SIGHUP)

    try:
        with contextlib.nullcontext() if nohup else pytest.raises(KeyboardInterrupt, match="Saved at step 32"):
            train("a2c", "run", callback=at_row(2, hang_up))
    finally:
        assert signal.signal(signal.SIGHUP, before) is handler
    assert Saved.open("run").state["steps"] == (128 if nohup else 32)


def spoilt(outcome, part):
    if not isinstance(outcome, tuple):
        return math.nan
    value = outcome[part]
    value = {**value, "pilot": value["pilot"] * math.nan} if isinstance(value, dict) else value * math.nan
    return *outcome[:part], value, *outcome[part + 1 :]


@pytest.mark.parametrize(
    "name, part",
    [
        ("a2c", 0),
        ("a2c", 1),
        ("dqn-prioritized", 1),
        ("mappo", 1),
        ("sac-each-step", 0),
        ("sac-each-step", 1),
        ("grpo", 1),
    ],
)
def test_a_nan_from_the_env_stops_the_run_with_the_rounds_before_it_saved(monkeypatch, name, part):
    stopped = train(name, "stopped", callback=at_row(3, lambda: True))
    switch = rig(monkeypatch, name, functools.partial(spoilt, part=part))
    with pytest.raises(CanterError, match=r"(?i)nan"):
        train(name, "run", callback=at_row(3, functools.partial(setattr, switch, "on", True)))
    assert_saved_as("run", stopped)


@pytest.mark.parametrize(
    "make",
    [
        lambda: TransformedEnv(GymWrapper(discrete()), VecNorm(["observation"])),
        lambda: NormalizeObservation(discrete()),
    ],
)
def test_a_nan_that_has_reached_the_envs_own_statistics_loses_no_training(monkeypatch, make):
    switch = rig(monkeypatch, "a2c", functools.partial(spoilt, part=0))
    settings = {**ON, "steps": 128, "graphs": False}
    stopped = canter.train("a2c", make, out="stopped", callback=at_row(3, lambda: True), **settings)
    with pytest.raises(CanterError, match=r"(?i)nan"):
        canter.train(
            "a2c", make, out="run", callback=at_row(3, functools.partial(setattr, switch, "on", True)), **settings
        )
    assert_saved_as("run", stopped)
    saved, expected = (to_bytes(Saved.open(run).state["trainer"]["env"]) for run in ("run", stopped))
    assert saved == expected


@pytest.mark.parametrize("name", LOOPS)
def test_weights_that_overflow_are_never_saved(name):
    with pytest.raises(DivergedError, match="The last good checkpoint is"):
        train(name, "run", lr=3e38, checkpoint_seconds=0)
    for checkpoint in RunFolder("run").checkpoints()[::-1]:
        assert all(
            tensor.abs().max() < 1e6 for group in weights("run") for tensor in (group or {}).values() if tensor.numel()
        )
        shutil.rmtree(checkpoint)


def test_the_best_of_a_run_whose_latest_weights_are_nan_still_loads():
    best = weights(train("a2c", "run", eval_every=16, steps=16))
    state = (saved := Saved.open("run")).state
    state["trainer"]["weights"]["actor.layers.0.bias"][0] = math.nan
    save_state(saved.checkpoint.with_name("step-000000032"), state, kind="checkpoint", version=CHECKPOINT_FORMAT)
    with pytest.raises(DivergedError, match=r"actor.layers.0.bias became NaN.*go back to step-000000016"):
        canter.load("run")
    torch.testing.assert_close([Saved.open("run", best=True).state["trainer"]["weights"]], best)


@pytest.mark.parametrize(
    "name, part", [("a2c", 0), ("a2c", 1), ("mappo", 0), ("mappo", 1), ("bc-group", 1), ("grpo", 1)]
)
def test_a_nan_in_evaluation_is_a_failure_in_one_line(monkeypatch, capsys, name, part):
    train(name, "run", steps=1)
    rig(monkeypatch, name, functools.partial(spoilt, part=part)).on = True
    capsys.readouterr()
    assert main(["eval", "run", "--episodes", "1"]) != 0
    out, (line,) = (said := capsys.readouterr()).out, said.err.splitlines()
    assert (out, "nan" in line.lower()) == ("", True)


def test_steps_that_await_their_returns_reach_the_buffer_after_a_resume():
    settings = {
        **OFF,
        "n_steps": 4,
        "gamma": 0.5,
        "buffer_size": 100,
        "num_envs": 1,
        "eval_episodes": 0,
        "graphs": False,
    }
    canter.train("dqn", Faulty, out="run", **{**settings, "steps": 8})
    resume("run", env=Faulty, steps=16)
    rows = load_buffer(RunFolder("run").checkpoints()[-1] / "replay")[:].reshape(-1)
    assert rows["observation"].flatten().tolist() == [0, 1, 2, 3, 4, 5, 6, 7, 0, 1, 2, 3, 4]
    assert rows["next", "observation"].flatten().tolist() == [4, 5, 6, 7, 8, 8, 8, 8, 4, 5, 6, 7, 8]
    assert rows["steps_to_next_obs"].tolist() == [4] * 5 + [3, 2, 1] + [4] * 5
    assert rows["next", "reward"].flatten().tolist() == [1.875] * 5 + [1.75, 1.5, 1] + [1.875] * 5
    assert not rows["next", "terminated"].any()
