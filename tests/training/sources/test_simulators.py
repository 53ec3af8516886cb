"""Training in simulators on tensors, and with critics that see more than the actor."""

from functools import partial

import gymnasium
import numpy as np
import pytest
import torch

import canter
from canter.collectors import Collector
from canter.data import load_buffer
from canter.errors import InputError
from canter.training.runs.folder import RunFolder
from tests import simulators
from tests.device_emulator import Emulator, second_device
from tests.fixture_envs import STICK, VECTOR, Noise

ROUNDS = {"steps": 20_000, "rollout_steps": 8, "epochs": 4, "minibatches": 2, "lr": 0.01, "hidden": (16,), "gamma": 0.5}


@pytest.mark.parametrize("make", [simulators.Direct, partial(simulators.Mjlab, auto_reset=False), simulators.ManiSkill])
def test_a_simulator_is_trained_and_evaluated_in_as_it_is(make, tmp_path):
    env = make(64)
    made = type(env).made
    run = canter.train("ppo", env, out=tmp_path, eval_every=10_000, eval_episodes=64, **ROUNDS)
    assert (type(env).made, env.is_closed) == (made, False)
    assert run.summary["eval_episode_length_mean"] == 4.5
    assert run.summary["eval_return_mean"] > 3.9
    assert run.summary.get("eval_success_mean") == (0.5 if isinstance(env, simulators.ManiSkill) else None)
    assert canter.evaluate(canter.resume(run, env=env, steps=22_000), env=env, episodes=64)["eval_return_mean"] > 3.9
    seen, agent = env.reset()[0], canter.load(run)
    assert np.abs(agent.act_batch(seen)[:, 0] - env.cue.numpy()).mean() < 0.15


def test_a_function_makes_one_simulator_and_it_is_closed(runs):
    made = []
    runs("sac", lambda: made.append(simulators.Direct()) or made[-1], eval_every=16)
    assert [env.is_closed for env in made] == [True]
    with pytest.raises(InputError, match="neither workers nor ray"):
        runs("ppo", simulators.Direct, workers=1)


@pytest.mark.parametrize("algorithm", ["ppo", "sac"])
def test_the_host_reads_nothing_of_a_simulator_within_a_batch(algorithm, runs, monkeypatch):
    with second_device() as device:
        monkeypatch.setattr(Collector, "_run", device.unread()(Collector._run))
        env = simulators.Managed(2, device.name, compute_final_obs=True)
        rows = runs.rows(runs(algorithm, env, num_envs=2, graphs=True, steps=96))
    assert all(3 <= row["episode_length"] <= 4 for row in rows)
    assert rows[-1]["episodes"] == 48 // 3 + 48 // 4


def test_ppo_solves_cartpole_in_1024_envs_on_a_device(tmp_path, monkeypatch):
    with second_device() as device:
        monkeypatch.setattr(Collector, "_run", device.unread()(Collector._run))
        replays, settings = (
            Emulator.replays,
            {"steps": 400_000, "rollout_steps": 16, "epochs": 2, "hidden": (32,), "lr": 0.02},
        )
        run = canter.train("ppo", "torch:CartPole-v1", device=device.name, out=tmp_path, eval_episodes=0, **settings)
    assert Emulator.replays - replays > 700
    assert canter.evaluate(run, env="CartPole-v1", episodes=20)["eval_return_mean"] >= 475


def test_logged_returns_are_those_of_whole_episodes(runs):
    rows = runs.rows(runs("a2c", "torch:CartPole-v1", steps=2000, graphs=True))
    assert all(row["return"] == row["episode_length"] >= 8 for row in rows if "return" in row)
    assert rows[-1]["episodes"] > 20


def groups():
    spaces = {"policy": VECTOR, "critic": gymnasium.spaces.Box(-5, 5, (5,)), "debug": VECTOR}
    return Noise(gymnasium.spaces.Dict(spaces), STICK)


@pytest.mark.parametrize("memory", [{}, {"memory": "gru", "memory_size": 2, "sequence_length": 4}])
@pytest.mark.parametrize("algorithm, critic", [("ppo", "critic"), ("sac", "critics.1")])
def test_each_group_goes_to_its_own_networks(algorithm, critic, memory, runs, tmp_path):
    run = canter.resume(runs(algorithm, groups, graphs=True, **memory), env=groups, steps=96)
    weights, agent, (seen, _) = runs.weights(run), canter.load(run), groups().reset(seed=0)
    assert weights["actor.layers.0.weight"].shape[1] == (8 if memory else 3)
    assert weights[f"{critic}.layers.0.weight"].shape[1] == 5 + 2 * (algorithm == "sac")
    assert weights["critic_encoder.moments.count"] == 96
    assert agent.value(seen) != agent.value({**seen, "critic": -seen["critic"]})
    actions = [agent.reset() or agent.act(each) for each in (seen, {"policy": seen["policy"]}, seen["policy"])]
    assert np.ptp(actions, 0).max() == 0
    with pytest.raises(InputError, match="critics see"):
        agent.value(seen["policy"])
    if not memory:
        canter.export(run, tmp_path / "policy.pt2")
        exported = torch.export.load(tmp_path / "policy.pt2").module()(torch.from_numpy(seen["policy"])[None])
        np.testing.assert_allclose(exported[0], actions[0], rtol=1e-5)


def test_settings_choose_other_keys(runs):
    weights = runs.weights(runs("ppo", groups, actor_keys=["policy", "debug"], critic_keys=["policy", "critic"]))
    assert [weights[f"{name}.layers.0.weight"].shape[1] for name in ("actor", "critic")] == [6, 8]
    with pytest.raises(InputError, match=r"critic_keys names 'critik'.*'critic'"):
        runs("ppo", groups, critic_keys="critik")


@pytest.mark.parametrize("graphs", [True, False])
def test_the_rate_follows_the_kl_and_a_resumed_run_keeps_it(graphs, runs):
    settings = {"steps": 320, "graphs": graphs, "desired_kl": 0.01, "epochs": 4}
    slow, fast = (runs("ppo", lr=lr, **settings) for lr in (1e-3, 0.5))
    assert runs.rows(slow)[-1]["lr"] > 3e-3
    assert runs.rows(fast)[-1]["lr"] < 0.1
    fixed = runs("ppo", lr=1e-3, anneal=False, **{**settings, "desired_kl": 0})
    assert runs.rows(slow)[-1]["kl"] > 5 * runs.rows(fixed)[-1]["kl"]
    assert runs.rows(canter.resume(fast, steps=352))[-1]["lr"] < 0.2


def test_rsl_rls_preset_takes_a_simulator(tmp_path):
    run = canter.train(
        "ppo", simulators.Direct(8), preset="rsl_rl", steps=200, out=tmp_path, graphs=False, eval_episodes=8
    )
    assert run.summary["steps"] == 2 * 8 * 24


@pytest.mark.parametrize(
    "settings", [{"central_critic": True}, {"memory": "gru", "env_kwargs": {"continuous_actions": False}}]
)
def test_ppo_trains_the_groups_of_a_vmas_scenario(settings, runs):
    pytest.importorskip("vmas")
    run = runs("ppo", "vmas:simple_tag", max_episode_steps=5, minibatches=0, **settings)
    assert list(canter.load(run)) == ["adversary", "agent"]
    assert canter.evaluate(canter.resume(run, steps=200), episodes=2)["eval_episode_length_mean"] == 5
    with pytest.raises(InputError, match=r"env_kwargs do not fit.*colour"):
        runs("ppo", "vmas:balance", env_kwargs={"colour": 1})


def test_no_span_of_steps_runs_on_past_an_evaluation(runs):
    simulator = simulators.Managed(compute_final_obs=True)
    run = runs("sac", simulator, n_steps=3, rollout_steps=1, eval_every=20, steps=100)
    rows = load_buffer(RunFolder(run).checkpoints()[-1] / "replay")[:]
    assert torch.equal(rows["next", "policy"][..., 0] - rows["policy"][..., 0], rows["steps_to_next_obs"].float())
    assert not simulator.is_closed


def test_seeds_take_turns_in_a_simulator_and_learners_need_a_function(runs):
    assert len(runs("a2c", simulators.Direct(2), seeds=[0, 1])) == 2
    with pytest.raises(InputError, match="Pass a function"):
        runs("a2c", simulators.Direct(2), learners=2)


def test_a_longer_time_limit_replaces_that_of_an_env_on_tensors(runs):
    assert runs("a2c", "torch:Pendulum-v1", max_episode_steps=210).summary["eval_episode_length_mean"] == 210
