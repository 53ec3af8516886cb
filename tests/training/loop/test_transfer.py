"""Starting from another run's weights."""

import numpy as np
import pytest
import torch
from gymnasium import wrappers

import canter
from canter.errors import InputError
from canter.training.api import Saved, resume
from tests.own_tasks import Dense, Paying, discrete

SEEN = np.float32([[0, 0.5], [1, 0.1], [3, 0.9]])


def at_its_start(runs, algorithm, **settings):
    """The agent and the weights of a run's first checkpoint."""
    run = runs(algorithm, steps=1, lr=0, **settings)
    (last,) = [path for path in (run.path / "checkpoints").glob("step-*") if int(path.name[5:])]
    last.rename(run.path / "aside")
    return canter.load(run), runs.weights(run)


@pytest.mark.parametrize(
    "first, second, taken",
    [
        ("bc", "ppo", "the policy, the normaliser of observations, its deviations."),
        ("ppo", "a2c", "its deviations, the critic, the scale of rewards."),
        ("ppo", "bc", "its deviations."),
        ("dqn", "dqn", "the normaliser of observations."),
        ("cql", "sac", "the critics, the entropy's weight."),
        ("sac", "redq", "observations, the entropy's weight."),
        ("iql", "td3", "the critics."),
    ],
)
def test_a_run_starts_as_the_other_ended_and_says_what_it_took(first, second, taken, runs, capsys):
    donor = runs(first, lr=0.02, hidden=(5, 6), activation="elu", layer_norm=True)
    agent, weights = at_its_start(runs, second, init=donor)
    assert capsys.readouterr().err.strip().splitlines()[-1].endswith(taken)
    np.testing.assert_array_equal(agent.act_batch(SEEN), canter.load(donor).act_batch(SEEN))
    for name, tensor in weights.items():
        source = name.removeprefix("target_").replace("student", "actor")
        assert torch.equal(tensor, weights[source])
    if "critic" in taken and first != "iql":
        assert agent.value(SEEN[0]) == canter.load(donor).value(SEEN[0])


@pytest.mark.parametrize("algorithm, workers", [("ppo", 0), ("ppo", 1), ("td3", 0)])
def test_the_first_steps_are_already_the_other_policys(algorithm, workers, runs):
    class Scored(Paying):
        def step(self, action):
            observation, _, *rest = super().step(action)
            return observation, float(action[0]), *rest

    settings = {"steps": 1024, "lr": 0.02} if algorithm == "ppo" else {"steps": 400, "lr": 0.02}
    donor = runs(algorithm, Scored, **settings)
    assert runs.rows(runs(algorithm, Scored, init=donor, workers=workers))[0]["return"] > 2.5


def test_an_encoder_and_the_envs_statistics_come_along_and_resuming_needs_no_donor(runs, capsys):
    def make():
        return wrappers.NormalizeObservation(Paying())

    donor = runs("a2c", make, encoder=Dense, lr=0.02)
    run = runs("ppo", make, init=donor, lr=0)
    assert "the env's statistics" in capsys.readouterr().err
    assert torch.equal(*(runs.weights(each)["actor.encoder.1.weight"] for each in (run, donor)))
    counts = [Saved.open(each).state["trainer"]["env"]["worker0"]["normalizers"][0]["count"] for each in (run, donor)]
    assert counts[0] > 1.9 * counts[1]
    donor.path.rename(donor.path.with_name("gone"))
    assert resume(run, env=make, steps=96).summary["steps"] == 96


def test_what_is_given_or_skipped_is_not_taken(runs):
    donor = runs("ppo", lr=0.02)
    _, weights = at_its_start(runs, "ppo", init=donor, log_std_init=-2, init_skip="critics")
    assert weights["actor.log_std.0"] == -2
    assert not torch.equal(weights["critic.layers.0.weight"], runs.weights(donor)["critic.layers.0.weight"])


@pytest.mark.parametrize(
    "algorithm, env, settings, cause",
    [
        ("ppo", discrete, {"hidden": (9,)}, r"actor.layers.0.weight has shape \[8, 2\], not \[9, 2\]"),
        ("ppo", "CartPole-v1", {}, r"actor.layers.0.weight has shape \[8, 2\], not \[8, 4\]"),
        ("ppo", discrete, {"encoder": Dense}, "actor.layers.0.weight"),
        ("ppo", discrete, {"activation": "relu"}, "activation = 'tanh', not 'relu'"),
        ("dqn", discrete, {}, "has a stochastic policy, and this algorithm a greedy one"),
        ("ppo", discrete, {"init": "nowhere"}, "init must name a run folder"),
    ],
)
def test_a_mismatch_is_named(algorithm, env, settings, cause, runs, tmp_path):
    donor = runs("a2c", discrete)
    with pytest.raises(InputError, match=cause):
        runs(algorithm, env, **{"init": donor, **settings})
    assert list((tmp_path / "runs").iterdir()) == [donor.path]


def test_each_group_starts_from_its_own(runs):
    adversary = pytest.importorskip("mpe2.simple_adversary_v4")
    donor = runs("ppo", adversary.parallel_env, lr=0.02, normalize_observations=False)
    first, second = canter.load(donor), canter.load(runs("ppo", adversary.parallel_env, init=donor, lr=0))
    observations, _ = adversary.parallel_env().reset(seed=0)
    for agent, seen in observations.items():
        group = agent.rpartition("_")[0]
        np.testing.assert_array_equal(first[group].probabilities(seen), second[group].probabilities(seen))


@pytest.mark.parametrize("scaled, taken", [(True, "its deviations."), (False, "the critic.")])
def test_a_critic_is_taken_only_if_its_values_have_the_same_units(scaled, taken, runs, capsys):
    runs("a2c", init=runs("a2c", normalize_rewards=False), normalize_rewards=scaled)
    assert capsys.readouterr().err.strip().endswith(taken)


@pytest.mark.parametrize(
    "wrapper, cause", [(wrappers.NormalizeObservation, "under NormalizeObservation"), (wrappers.ClipAction, "bounds")]
)
def test_a_wrapper_that_the_policy_would_miss_is_told_of(wrapper, cause, runs):
    donor = runs("a2c", wrappers=[wrapper])
    with pytest.warns(UserWarning, match=cause):
        runs("a2c", init=donor)


def test_whether_the_encoder_is_shared_is_inherited(runs):
    run = runs("a2c", init=runs("a2c", encoder=Dense, share_encoder=False))
    assert any(name.startswith("critic.encoder.") for name in runs.weights(run))
