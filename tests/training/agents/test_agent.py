"""What a loaded agent tells besides one action."""

import copy
import pickle

import numpy as np
import pytest
import torch
from gymnasium import spaces

import canter
from canter.errors import InputError
from tests import toy_envs
from tests.own_tasks import QUICK, Paying, discrete

SEEN = np.float32([[0, 0.5], [1, 0.1], [3, 0.9]])


@pytest.mark.parametrize("algorithm", QUICK)
def test_a_batch_gets_the_actions_that_each_would(algorithm, runs):
    agent = canter.load(runs(algorithm))
    singly = [agent.act(each) for each in SEEN]
    for batch in (SEEN, list(SEEN), torch.from_numpy(SEEN), SEEN.tolist()):
        np.testing.assert_allclose(agent.act_batch(batch), singly, atol=1e-6)
    for twin in (copy.deepcopy(agent), pickle.loads(pickle.dumps(agent))):
        np.testing.assert_allclose(twin.act(SEEN[0]), singly[0], atol=1e-6)
    with pytest.raises(InputError, match="shape"):
        agent.act_batch(SEEN[0])


def test_a_batch_of_dicts_under_masks(runs):
    agent = canter.load(runs("ppo", toy_envs.mixed))
    actions = agent.act_batch(np.float32([[1], [-1]]), mask=[{"pick": [1, 0, 0, 0, 1]}, {"pick": [0, 1, 0, 1, 0]}])
    assert actions["pick"].tolist() == [[0, 2], [1, 1]]
    assert [part.shape for part in actions["rest"]] == [(2, 1), (2,)]
    chances = agent.probabilities(np.float32([1]), mask={"pick": [1, 1, 0, 1, 1]})
    assert [choice.sum() for choice in (*chances["pick"], chances["rest"][0])] == pytest.approx([1] * 3)
    assert (chances["pick"][1][0], chances["rest"][1]) == (0, None)


@pytest.mark.parametrize(
    "algorithm, settings",
    [
        ("ppo", {"steps": 4096, "num_envs": 8, "batch_size": 64, "epochs": 8}),
        ("dqn", {"steps": 1200, "target_interval": 16, "updates_per_step": 1, "batch_size": 32}),
        ("td3", {"steps": 2400, "noise": 0.5, "tau": 0.2, "updates_per_step": 1, "batch_size": 32, "anneal": True}),
    ],
)
def test_values_are_returns_in_the_envs_own_units(algorithm, settings, runs):
    env = {"pay": 3.0, "discrete": algorithm == "dqn"}
    run = runs(algorithm, Paying, env_kwargs=env, gamma=0.5, lr=0.01, hidden=(32,), graphs=True, **settings)
    agent = canter.load(run)
    assert [agent.value(each) for each in SEEN] == pytest.approx([5.625, 5.25, 3], abs=0.35)
    if algorithm == "dqn":
        q = agent.q_values(SEEN[2], mask=[1, 0, 1])
        assert q.tolist() == pytest.approx([3, -np.inf, 3], abs=0.35)
        assert agent.q_values(SEEN[2], 2) == q[2]
    elif algorithm == "td3":
        assert agent.q_values(SEEN[2], np.float32([0.5])).tolist() == pytest.approx([3, 3], abs=0.35)


@pytest.mark.parametrize("algorithm", ["ppo", "dqn"])
def test_probabilities_are_those_of_exploring(algorithm, runs):
    agent = canter.load(runs(algorithm, discrete, lr=0.05))
    torch.manual_seed(0)
    drawn = agent.act_batch(SEEN[:1].repeat(20_000, 0), deterministic=False)
    assert agent.probabilities(SEEN[0]) == pytest.approx(np.bincount(drawn, minlength=3) / 20_000, abs=0.012)


def test_what_an_agent_has_not_learnt_is_said(runs):
    for algorithm, method, cause in [
        ("bc", "value", "no critic"),
        ("ppo", "q_values", "no Q-values"),
        ("sac", "probabilities", "continuous"),
    ]:
        with pytest.raises(InputError, match=cause):
            getattr(canter.load(runs(algorithm)), method)(SEEN[0])
    with pytest.raises(InputError, match=r"The action has shape \[2\]"):
        canter.load(runs("sac")).q_values(SEEN[0], spaces.Box(-1, 1, (2,)).sample())


def test_a_batch_of_unlike_things_is_refused(runs):
    agent = canter.load(runs("a2c", eval_episodes=0))
    for batch in ([SEEN[0], SEEN[0, :1]], (SEEN, {})):
        with pytest.raises(InputError, match="of one shape"):
            agent.act_batch(batch)
