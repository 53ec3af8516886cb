"""The parts that SAC's relatives are made of, coloured noise, and what auto picks."""

import itertools

import gymnasium
import numpy as np
import pytest
import torch

import canter
from canter.cli.main import main
from canter.errors import InputError
from canter.training.agents.noise import ColoredNoise
from canter.training.algorithms.auto import choose
from canter.training.runs.folder import RunFolder
from tests import fixture_envs, own_tasks
from tests.make_fixtures import ENVS, GAMES


@pytest.mark.parametrize(
    "output, norm, target",
    list(itertools.product(["scalar", "quantile", "categorical"], ["before", "after"], [True, False])),
)
def test_the_parts_combine(output, norm, target, runs):
    parts = {"critic_output": output, "batch_norm": norm, "target_network": target, "joint_batch": not target}
    run = runs("sac", unit_weights="hidden", normalize_rewards=True, **parts)
    agent, weights = canter.load(run), runs.weights(run)
    assert agent.q_values([1, 2]).shape == (2,)
    assert agent.value([1, 2]) == agent.q_values([1, 2]).min()
    assert any(name.startswith("target_critics") for name in weights) == target
    first, last = (x.norm(dim=1) for name, x in weights.items() if name.startswith("critics.1") and x.ndim == 2)
    torch.testing.assert_close(first, torch.ones(8))
    assert not torch.allclose(last, torch.ones(1))


@pytest.mark.parametrize(
    "algorithm, settings",
    [
        ("xqc", {"alpha": 1e-6, "fixed_alpha": True}),
        ("tqc", {"alpha": 1e-6, "fixed_alpha": True, "dropped_quantiles": 0}),
        ("dqn", {"quantiles": 4, "dueling": True, "target_interval": 16}),
        ("pqn", {"steps": 8000}),
    ],
)
def test_values_are_in_the_units_of_the_rewards(algorithm, settings, runs):
    env = lambda: own_tasks.Paying(pay=3.0, length=2, discrete=algorithm in ("dqn", "pqn"))  # noqa: E731
    agent = canter.load(
        runs(algorithm, env, graphs=True, gamma=0.5, lr=0.01, anneal=True, **{"steps": 2000, **settings})
    )
    assert agent.value(env().reset()[0]) == pytest.approx(4.5, abs=0.4)


def test_discrete_sac_keeps_to_its_mask_and_tells_its_chances(runs):
    agent, env = canter.load(runs("sac", ENVS + "masked")), fixture_envs.masked()
    seen, _ = env.reset(seed=0)
    chances, allowed = agent.probabilities(seen), seen["action_mask"].astype(bool)
    assert chances[allowed].sum() == pytest.approx(1)
    assert np.array_equal(np.isfinite(agent.q_values(seen)), allowed)
    assert agent.value(seen) == agent.q_values(seen)[chances.argmax()]


@pytest.mark.parametrize("algorithm", ["tqc", "crossq", "xqc"])
def test_parts_for_continuous_actions_are_refused_on_discrete_ones(algorithm, runs):
    with pytest.raises(InputError, match="needs continuous actions"):
        runs(algorithm, "CartPole-v1")


@pytest.mark.parametrize("color", [0.5, 1.0, 2.0])
def test_noise_is_standard_normal_and_has_its_colour(color):
    noise, state, steps = ColoredNoise(2, color), None, []
    for _ in range(1024):
        value, state = noise(torch.zeros(300, 2), state)
        steps.append(value.flatten())
    series = torch.stack(steps)
    assert [series[0].std(), series[-1].std()] == pytest.approx([1, 1], abs=0.1)
    power = torch.fft.rfft(series * torch.hann_window(1024)[:, None], dim=0).abs().square().mean(1)
    assert (power[4:8].mean() / power[64:128].mean()).log() / np.log(16) == pytest.approx(color, abs=0.3)


def test_impala_is_fifteen_convolutions_that_train_and_export(runs, tmp_path):
    run = runs("ppo", ENVS + "pixels", vision="impala", graphs=True)
    assert sum(x.ndim == 4 for x in runs.weights(run).values()) == 15
    canter.export(run, tmp_path / "policy.pt2")
    frames = torch.randint(256, (5, 2, 8, 8), dtype=torch.uint8)
    assert (
        torch.export.load(tmp_path / "policy.pt2").module()(frames).tolist()
        == canter.load(run).act_batch(frames.numpy()).tolist()
    )


def test_minatar_is_found_by_name_and_seen_through_convolutions(runs):
    pytest.importorskip("minatar")
    assert runs.weights(runs("pqn", "MinAtar/Breakout-v1"))["actor.images.0.layers.0.weight"].shape == (16, 4, 3, 3)


@pytest.mark.parametrize(
    "env, given, algorithm",
    [
        ("CartPole-v1", {}, "ppo"),
        ("CartPole-v1", {"steps": "5e4"}, "dqn"),
        ("Pendulum-v1", {}, "sac"),
        ("Pendulum-v1", {"steps": 2_000_000}, "ppo"),
        ("Pendulum-v1", {"wrappers": "DiscretizeAction(bins=5)", "steps": 1000}, "dqn"),
        (lambda: gymnasium.make_vec("Pendulum-v1", 4), {}, "ppo"),
        (ENVS + "many_parts", {"steps": 1000}, "ppo"),
        ("CartPole-v1", {"prioritized": True}, "dqn"),
        ("Pendulum-v1", {"dataset": "somewhere", "memory": "gru"}, "bc"),
        (GAMES, {}, "ppo"),
        ("tests.fixture_games:parallel_env", {}, "ppo"),
        ("Pendulum-v1", {"dataset": "somewhere"}, "iql"),
    ],
)
def test_auto_goes_by_the_spaces(env, given, algorithm):
    assert choose(env, given).algorithm == algorithm


def test_auto_says_why_and_the_run_is_of_what_it_chose(tmp_path, capsys):
    flags = ["--steps", "48", "--warmup-steps", "16", "--hidden", "4", "--no-graphs", "--eval-episodes", "1"]
    assert not main(["train", "auto", ENVS + "goals", "--out", str(tmp_path), *flags])
    config = RunFolder(tmp_path).config()
    assert (config.algorithm, config.settings.her) == ("sac", True)
    assert "auto chose sac with her: the env has goals" in capsys.readouterr().err


def test_auto_runs_no_code_that_a_file_names(tmp_path, monkeypatch):
    (tmp_path / "marking.py").write_text("raise SystemExit")
    (tmp_path / "settings.toml").write_text('wrappers = ["marking:Wrapper"]')
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(InputError, match="never chooses code"):
        canter.train("auto", "CartPole-v1", config=tmp_path / "settings.toml")


def test_weights_pass_only_where_they_mean_the_same(runs, capsys):
    plain, wide = runs("sac"), runs("xqc", value_limit=50, atoms=7)
    for algorithm, donor in [("xqc", plain), ("crossq", plain), ("redq", wide)]:
        with pytest.raises(InputError, match="has a policy with batch_norm"):
            runs(algorithm, init=donor)
    for settings, taken in [({}, True), ({"value_limit": 5}, False)]:
        capsys.readouterr()
        runs("xqc", init=wide, **settings)
        assert ("the critics" in capsys.readouterr().err) == taken


def test_a_stack_of_boards_keeps_its_convolutions(runs):
    assert runs.weights(runs("pqn", ENVS + "flags", frame_stack=3))["actor.images.0.layers.0.weight"].shape[1] == 6


@pytest.mark.parametrize(
    "settings", [{"memory": "lstm", "memory_size": 8192, "batch_size": 10**6}, {"quantiles": 1024, "critics": 9}]
)
def test_what_cannot_fit_is_refused(settings, runs):
    with pytest.raises(InputError, match=r"memory_size=8192|quantiles=1024"):
        runs("tqc", **{"batch_size": 4096, **settings})
