"""The real mjlab, on a CPU. It pins a MuJoCo of its own, so `make mjlab` gives it an environment apart."""

import pytest
import torch
from torch.testing import assert_close

import canter
from canter.envs import IsaacLabWrapper

pytest.importorskip("mjlab.tasks")
LENGTH = 4


def cartpole(auto_reset):
    from mjlab.envs import ManagerBasedRlEnv
    from mjlab.tasks.registry import load_env_cfg

    config = load_env_cfg("Mjlab-Cartpole-Balance")
    config.scene.num_envs, config.auto_reset = 3, auto_reset
    config.episode_length_s = (LENGTH - 0.5) * config.decimation * config.sim.mujoco.timestep
    config.observations["actor"].enable_corruption = False
    return ManagerBasedRlEnv(config, device="cpu")


@pytest.mark.parametrize("auto_reset", [True, False])
def test_steps_are_the_simulators_own_and_never_the_next_episodes(auto_reset):
    env, bare = IsaacLabWrapper(cartpole(auto_reset)), cartpole(False)
    env.set_seed(1)
    steps = env.rollout(2 * LENGTH, lambda data: data.set("action", torch.ones(3, 1)), break_when_any_done=False)
    assert steps["next", "truncated"][0].flatten().tolist() == ([False] * (LENGTH - 1) + [True]) * 2
    assert_close(steps["critic"][:, 0], bare.reset(seed=1)[0]["critic"])
    for step in steps.unbind(1)[:LENGTH]:
        seen, reward, _, ended, _ = bare.step(torch.ones(3, 1))
        assert_close(step["next", "reward"][:, 0], reward)
        assert_close(step["next", "critic"], step["critic"] if auto_reset and ended.all() else seen["critic"])
    assert not torch.equal(steps["critic"][:, LENGTH], steps["next", "critic"][:, LENGTH - 1])


@pytest.mark.parametrize(
    "algorithm, settings",
    [("ppo", {"preset": "rsl_rl", "rollout_steps": 8}), ("sac", {"warmup_steps": 12, "batch_size": 8})],
)
def test_it_trains_as_it_is(algorithm, settings, tmp_path):
    env = cartpole(True)
    run = canter.train(algorithm, env, steps=48, hidden=[8], eval_episodes=3, out=tmp_path, **settings)
    assert run.summary["eval_episode_length_mean"] == LENGTH
    assert canter.load(run).act({"actor": env.reset()[0]["actor"][0].numpy()}).shape == (1,)
