"""Hooks, and settings that follow a schedule."""

import math

import numpy as np
import pytest
from gymnasium.vector import SyncVectorEnv

import canter
from canter.envs import GymWrapper, StepCounter, TransformedEnv
from canter.errors import InputError
from canter.training.api import Saved, resume
from canter.training.runs.config import make_config
from canter.training.settings.schedules import scheduled
from tests.own_tasks import QUICK, Doubled, Paying, halving, logs_steps, same

X = np.float32([1, 0.5])


@pytest.mark.parametrize("algorithm", ["ppo", "dqn", "iql"])
def test_a_hook_logs_evaluates_saves_and_stops(algorithm, runs):
    seen = []

    def hook(training):
        seen.append((training.steps, training.agent, training.agent.act(X), training.evaluate(3), training.save()))
        training.log("mine", np.float32(training.steps / 2))
        if len(seen) == 3:
            training.stop()

    run = runs(algorithm, hook=hook, steps=1000)
    assert [(row["step"], row["mine"]) for row in runs.rows(run)] == [(each[0], each[0] / 2) for each in seen]
    steps, _, action, evaluated, checkpoint = seen[-1]
    assert (run.summary["steps"], Saved.open(run).checkpoint) == (steps, checkpoint)
    assert (evaluated["eval_episodes"], evaluated["eval_return_mean"]) == (3, 4)
    assert canter.load(run).act(X) == pytest.approx(action, abs=1e-7)
    assert seen[0][1].act(X) == pytest.approx(seen[0][2], abs=1e-7)  # Training has left the first copy alone.
    with pytest.raises(InputError, match="hook, <hook>, has no name"):
        resume(run)


@pytest.mark.parametrize("algorithm", ["ppo", "sac"])
def test_a_hook_that_only_looks_changes_no_weight(algorithm, runs):
    def look(training):
        training.evaluate(1)
        training.agent.value(X)

    first, second = (runs.weights(runs(algorithm, hook=hook)) for hook in (look, logs_steps))
    assert same(first, second)


def test_a_named_hook_goes_on_in_a_resumed_run(runs):
    run = runs("a2c", hook="tests.own_tasks:logs_steps")
    resume(run, steps=96)
    resume(run, steps=128, hook=None)
    assert [row.get("twice") for row in runs.rows(run)] == [64, 128, 192, None]


@pytest.mark.parametrize(
    "env, workers",
    [
        (Paying, 0),
        (Paying, 2),
        (lambda: SyncVectorEnv([Paying] * 2), 0),
        (lambda: TransformedEnv(GymWrapper(Doubled(Paying(), 1)), StepCounter()), 1),
    ],
)
def test_a_hook_calls_each_env(env, workers, runs):
    def hook(training):
        pay = training.steps // 32
        assert training.call_envs("set_pay", pay=pay + 1) == [pay] * 2
        assert training.call_envs("pay") == [pay + 1] * 2
        assert training.metrics["episode_length"] == 4
        with pytest.raises(KeyError, match="as asked"):
            training.call_envs("fail")
        with pytest.raises(InputError, match="no 'set_pey'"):
            training.call_envs("set_pey", 1)

    run = runs("a2c", env, hook=hook, steps=96, workers=workers)
    assert [row["return"] for row in runs.rows(run)] == [4, 8, 12]


def test_an_agent_can_be_sent_to_envs_in_workers(runs):
    class Opposed(Paying):
        def ask(self, opponent):
            return opponent.act(X)

    def hook(training):
        np.testing.assert_allclose(training.call_envs("ask", training.agent), [training.agent.act(X)] * 2, atol=1e-6)
        training.log("asked", 1)

    assert all("asked" in row for row in runs.rows(runs("ppo", Opposed, hook=hook, workers=1)))


@pytest.mark.parametrize("graphs", [False, True])
@pytest.mark.parametrize("algorithm", ["ppo", "td3", "bc"])
def test_a_rate_that_is_set_takes_effect_and_is_kept(algorithm, graphs, runs):
    actions = []

    def hook(training):
        actions.append(training.agent.act(X).item())
        if len(actions) == 4:
            training.set(lr=0)
        if len(actions) == 7:
            training.set(steps=training.steps)

    settings = {"validation_fraction": 0} if algorithm == "bc" else {}
    run = runs(algorithm, hook=hook, steps=999, lr=0.01, graphs=graphs, normalize_observations=False, **settings)
    assert len(actions) == 7
    assert actions[2] != actions[3] == actions[6]
    assert Saved.open(run).config.settings.lr == 0


def test_a_set_entropy_bonus_reaches_the_graph(runs):
    rows = runs.rows(runs("ppo", hook=lambda training: training.set(entropy_coeff=0.5), steps=96, graphs=True))
    assert [row["loss_entropy"] / row["entropy"] for row in rows] == pytest.approx([-0.003, -0.5, -0.5])


@pytest.mark.parametrize(
    "hook, cause",
    [
        (lambda training: training.set(gamma=0.5), "gamma cannot change during a run. These can: steps"),
        (lambda training: training.set(lr=-1), "lr must be"),
        (lambda training: training.set(lr="nowhere:schedule"), "no module named 'nowhere'"),
        (lambda training: training.set(hook=lambda training: None), "hook cannot change"),
        (lambda training: training.log("x", np.ones(2)), "finite number"),
        (lambda training: training.log("step", 1), "Cannot log 'step'"),
        (lambda training: training.log("x", math.nan), "finite number"),
        (lambda training: training.evaluate(0), "at least one episode"),
    ],
)
def test_what_a_hook_cannot_do_is_refused_and_training_is_saved(hook, cause, runs, tmp_path):
    with pytest.raises(InputError, match=cause):
        runs("a2c", hook=hook)
    assert Saved.open(tmp_path / "runs/run-1").state["steps"] == 32


@pytest.mark.parametrize(
    "text, values",
    [
        ("linear:0.4", [0.4, 0.1, 0]),
        ("lin_0.4", [0.4, 0.1, 0]),
        ("Linear: 0.4 : 0.8", [0.4, 0.7, 0.8]),
        ("cosine:0.5:0.1", [0.5, 0.1 + 0.2 * (1 - 0.5**0.5), 0.1]),
        ("exponential:1.6:0.1", [1.6, 0.2, 0.1]),
        ("constant:0.3", [0.3] * 3),
        ("tests.own_tasks:halving", [0.01, 0, 0]),
    ],
)
def test_named_schedules(text, values, tmp_path):
    (file := tmp_path / "my.toml").write_text(f'lr = "{text}"')
    lr = make_config("ppo", "E-v0", file=file, overrides={"lr": text} if "tasks" in text else {}).settings.lr
    assert [scheduled("lr", lr, remaining, falls=True) for remaining in (1, 0.25, 0)] == pytest.approx(values)


@pytest.mark.parametrize(
    "value", ["linear:", "linear:1:2:3", "exponential:1", "step:1", "linear", "linear:-1", lambda remaining: -1]
)
def test_a_bad_schedule_is_refused_before_training(value, runs, tmp_path):
    with pytest.raises(InputError, match="lr"):
        runs("a2c", lr=value)
    assert not (tmp_path / "runs").exists()


@pytest.mark.parametrize(
    "algorithm, more, saved",
    [("a2c", {}, 96), ("sac", {}, 72), ("sac", {"rollout_steps": 1}, 65), ("iql", {}, 80)],
)
def test_a_schedule_that_fails_loses_no_training(algorithm, more, saved, runs, tmp_path):
    with pytest.raises(InputError, match="The schedule of lr gave -"):
        runs(algorithm, lr=lambda remaining: (remaining - 0.5) / 100, steps=128, **more)
    assert Saved.open(max((tmp_path / "runs").iterdir())).state["steps"] == saved


@pytest.mark.parametrize("algorithm", [name for name in QUICK if name != "bc"])
def test_a_schedule_equals_the_annealing_that_it_describes(algorithm, runs):
    settings = {"steps": 60} if algorithm in ("cql", "iql", "td3_bc") else {}
    by_flag = runs.weights(runs(algorithm, lr=0.01, anneal=True, **settings))
    assert same(by_flag, runs.weights(runs(algorithm, lr=lambda remaining: 0.01 * remaining, anneal=True, **settings)))
    assert not same(by_flag, runs.weights(runs(algorithm, lr=halving, anneal=True, **settings)))


def test_the_clip_and_the_entropy_bonus_follow_schedules_in_a_graph(runs):
    def clip(remaining):
        return float(remaining > 0.5)

    rows = runs.rows(runs("ppo", steps=128, entropy_coeff="linear:0.4", clip_epsilon=clip, graphs=True))
    assert [row["loss_entropy"] / row["entropy"] for row in rows] == pytest.approx([-0.4, -0.3, -0.2, -0.1])
    assert [row["clip_fraction"] > 0.9 for row in rows] == [False, False, True, True]


@pytest.mark.parametrize("graphs", [False, True])
def test_target_kl_ends_a_rounds_epochs(graphs, runs):
    def gradient_steps(**settings):
        run = runs("ppo", epochs=20, lr=0.02, anneal=False, graphs=graphs, **settings)
        return Saved.open(run).state["trainer"]["optimizer"]["actor.layers.0.weight"]["step"], runs.rows(run)

    taken, rows = gradient_steps(target_kl=1e-4)
    assert taken < 20
    assert all(row["kl"] > 1.5e-4 for row in rows)
    assert gradient_steps(target_kl=1e6)[0] == 80


def test_a_clipped_value_moves_less(runs):
    def moved(**settings):
        fixed = {"steps": 32, "epochs": 30, "normalize_rewards": False, "normalize_observations": False}
        after, before = (
            canter.load(runs("ppo", lr=lr, env_kwargs={"pay": 9}, **fixed, **settings)) for lr in (0.01, 0)
        )
        return after.value(X) - before.value(X)

    assert 0.05 < moved(clip_value=0.1) < moved() / 3


@pytest.mark.parametrize(
    "settings, cause",
    [
        ({"hook": lambda local, outer: True}, "hook, <lambda>, must take one argument"),
        ({"lr": lambda: 0.1}, "lr, <lambda>, must take one argument"),
        ({"lr": lambda remaining: np.ones(2)}, "not a number"),
        ({"clip_epsilon": lambda remaining: 2}, "from 0 to 1"),
    ],
)
def test_a_function_of_the_wrong_form_is_refused_before_training(settings, cause, runs, tmp_path):
    with pytest.raises(InputError, match=cause):
        runs("ppo", **settings)
    assert not (tmp_path / "runs").exists()
