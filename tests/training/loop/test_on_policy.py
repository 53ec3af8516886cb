"""Each algorithm learns tiny tasks, on which a random policy scores at most 2.5 of 4."""

import gymnasium
import numpy as np
import pytest
import torch

import canter
from canter.envs import TransformedEnv, VecNorm
from canter.errors import DivergedError, InputError
from canter.training.api import evaluate
from canter.training.runs.folder import RunFolder
from tests import toy_envs

QUICK = {"num_envs": 8, "rollout_steps": 16, "lr": 0.01, "gamma": 0.5, "hidden": (16,), "eval_episodes": 20}


@pytest.mark.parametrize("env", [toy_envs.discrete, toy_envs.continuous, toy_envs.mixed, toy_envs.Masked])
@pytest.mark.parametrize("algorithm, steps", [("ppo", 3000), ("a2c", 6000), ("reinforce", 6000)])
def test_learns(tmp_path, algorithm, steps, env):
    run = canter.train(algorithm, env, steps=steps, log_std_init=-1.5, out=tmp_path, **QUICK)
    assert run.summary["eval_return_mean"] > 3.6
    # The saved agent speaks the env's own language: the env refuses any action outside its space.
    agent, plain = canter.load(run), env()
    observation, total = plain.reset(seed=0)[0], 0
    for _ in range(4):
        observation, reward, *_ = plain.step(agent.act(observation))
        total += reward
    assert total > 3.3


def test_tuple_observations(tmp_path):
    agent = canter.load(canter.train("ppo", "Blackjack-v1", steps=8000, out=tmp_path, **{**QUICK, "gamma": 1}))
    assert [agent.act((total, 10, 0)) for total in (20, 21)] == [0, 0]
    with pytest.raises(InputError, match="has 1 items, fewer than its space"):
        agent.act((20,))


def test_a_canter_env_with_its_own_normaliser(tmp_path):
    def make():
        return TransformedEnv(toy_envs.Walk(), VecNorm(["x"], ["scaled"]))

    run = canter.train("ppo", make, steps=500, out=tmp_path, eval_max_steps=20, **QUICK)
    assert evaluate(run, env=make, episodes=20)["eval_return_mean"] == run.summary["eval_return_mean"]
    assert canter.load(run).act({"x": np.zeros(1), "scaled": np.zeros(1)}).shape == (1,)


def test_the_same_seed_gives_the_same_run(tmp_path):
    def weights(name, seed):
        run = canter.train("ppo", gymnasium.make("CartPole-v1"), steps=600, seed=seed, out=tmp_path / name, **QUICK)
        return torch.cat([tensor.flatten() for tensor in canter.load(run).policy.state_dict().values()])

    first = weights("a", 0)
    assert torch.equal(first, weights("b", 0))
    assert not torch.equal(first, weights("c", 1))


def test_the_normaliser_is_saved_and_acting_does_not_move_it(tmp_path):
    agent = canter.load(canter.train("ppo", lambda: toy_envs.Counting(5), steps=1280, out=tmp_path, **QUICK))
    moments = agent.policy.encoder.moments
    agent.act(np.array([1000.0]))
    assert (moments.count, moments.mean.item(), moments.var.item()) == (
        1280,
        pytest.approx(2),
        pytest.approx(2),
    )


def test_a_nan_reward_stops_the_run_and_the_last_checkpoint_stands(tmp_path):
    with pytest.raises(DivergedError, match=r"\('next', 'reward'\) became NaN by step 2432.*step-000002304"):
        canter.train("a2c", toy_envs.Poisoned, steps=9000, checkpoint_seconds=0, out=tmp_path, **QUICK)
    assert RunFolder(tmp_path).latest()[1]["steps"] == 2304
    assert all(parameter.isfinite().all() for parameter in canter.load(tmp_path).policy.parameters())


def test_a_diverging_loss_is_named(tmp_path):
    with pytest.raises(DivergedError, match=r"'(loss_\w+|grad_norm)' became"):
        canter.train("ppo", toy_envs.continuous, steps=9000, out=tmp_path, **{**QUICK, "lr": 1e30})
