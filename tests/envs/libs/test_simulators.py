import copy
import ctypes.util
import os
import subprocess
import sys

import gymnasium
import numpy as np
import pytest
import torch

from canter.envs import DMControlEnv, GymEnv, GymWrapper, check_env_specs
from canter.envs.libs.atari import AtariFrames
from canter.envs.libs.gym import make_gymnasium
from canter.errors import InputError, MissingExtraError
from canter.training.sources.envs import make_env
from tests.toy_envs import Counting


@pytest.fixture
def suite():
    return pytest.importorskip("dm_control.suite")


@pytest.fixture
def ale():
    return pytest.importorskip("ale_py")


@pytest.mark.parametrize(
    "domain, task, skip", [("cheetah", "run", 1), ("walker", "walk", 3), ("acrobot", "swingup", 2)]
)
def test_dm_control_gives_the_simulators_own_steps(suite, domain, task, skip):
    env = DMControlEnv(domain, task, frame_skip=skip, time_limit=0.1)
    check_env_specs(env)
    env.set_seed(5)
    data = env.rollout(25, break_when_any_done=False)
    bare = suite.load(domain, task, {"random": 5, "time_limit": 0.1})
    step = bare.reset()
    for row in data:
        step, reward = bare.reset() if step.last() else step, 0
        for key, value in step.observation.items():
            np.testing.assert_array_equal(row[key], value)
        for _ in range(skip):
            if not step.last():
                step = bare.step(row["action"].numpy())
                reward += step.reward
        for key, value in step.observation.items():
            np.testing.assert_array_equal(row["next", key], value)
        assert row["next", "reward"].item() == reward
        assert row["next", "truncated"].item() == row["next", "done"].item() == step.last()
    assert data["next", "done"].any()
    assert not data["next", "terminated"].any()


def test_a_dm_control_task_that_ends_itself_terminates(suite):
    env = DMControlEnv("lqr", "lqr_2_1")
    data = env.reset()
    with env.physics.reset_context():  # Puts the mass at rest on its goal.
        pass
    data = env.step(data.set("action", env.action_spec.zero()))
    assert [data["next", flag].item() for flag in ("done", "terminated", "truncated")] == [True, True, False]
    with pytest.raises(RuntimeError, match="Call reset"):
        env.step(data)


@pytest.mark.parametrize("task", ["lqr_2_1", "lqr_6_2"])
def test_lqr_is_one_system_with_unlimited_actions(suite, task):
    first, second = (DMControlEnv("lqr", task) for _ in range(2))
    assert not torch.equal(first.reset()["position"], second.reset()["position"])
    second.set_seed(3)
    np.testing.assert_array_equal(first.physics.model.jnt_stiffness, second.physics.model.jnt_stiffness)
    assert (first.action_spec.high == torch.inf).all()
    assert (first.action_spec.low == -torch.inf).all()
    assert first.rollout(20)["next", "reward"].min() > -10


def test_a_diverged_simulation_raises_and_a_copy_is_its_own(suite, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # MuJoCo may write a log.
    env = DMControlEnv("pendulum", "swingup")
    data = env.rollout(2)[-1].exclude("next")
    twin = copy.deepcopy(env)
    assert (twin.step(data.clone()) == env.step(data.clone())).all()
    twin.physics.data.qvel[:] = np.nan
    with pytest.raises(suite.control.PhysicsError, match="BADQ"):
        twin.step(data)
    assert env.step(data)["next", "velocity"].isfinite().all()


def test_the_command_lines_names(suite):
    assert make_env("dmc:ball_in_cup-catch").task_name == "catch"
    with pytest.raises(InputError, match="dmc:DOMAIN-TASK"):
        make_env("dmc:cheetah_run")


def test_dm_control_names_the_nearest_task(suite):
    with pytest.raises(InputError, match="Did you mean 'cheetah'"):
        DMControlEnv("cheeta", "run")
    with pytest.raises(InputError, match="Did you mean 'run'"):
        DMControlEnv("cheetah", "runs")


RENDER = """
import sys, torch
from canter.envs import DMControlEnv, check_env_specs
assert not {"dm_control", "mujoco", "ale_py", "envpool", "pygame"} & set(sys.modules)
small = {"height": 24, "width": 32}
env = DMControlEnv("cartpole", "swingup", from_pixels=True, frame_skip=20, render_kwargs=small)
check_env_specs(env)
pixels = env.rollout(3)["next", "pixels"]
assert env.observation_keys == ["pixels"] and pixels.shape == (3, 24, 32, 3) and pixels.dtype is torch.uint8
assert (pixels[0] != pixels[2]).any() and (pixels[2].numpy() == env.physics.render(24, 32, 0)).all()
both = DMControlEnv("cartpole", "swingup", from_pixels=True, pixels_only=False, render_kwargs=small)
assert set(both.reset().keys()) >= {"pixels", "position", "velocity"}
"""


@pytest.mark.skipif(not ctypes.util.find_library("OSMesa"), reason="needs libosmesa6")
def test_dm_control_renders_without_a_display(suite):
    # In a process of its own, since MUJOCO_GL is read once.
    variables = {key: value for key, value in os.environ.items() if key != "PYOPENGL_PLATFORM"}
    result = subprocess.run(
        [sys.executable, "-c", RENDER], env={**variables, "MUJOCO_GL": "osmesa"}, capture_output=True
    )
    assert result.returncode == 0, result.stderr.decode()


@pytest.mark.parametrize(
    "module, make, extra",
    [
        ("dm_control.suite", lambda: DMControlEnv("cheetah", "run"), "dmc"),
        ("ale_py", lambda: GymEnv("ALE/Pong-v5"), "atari"),
    ],
)
def test_a_missing_simulator_names_its_extra(monkeypatch, module, make, extra):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(MissingExtraError, match=f"'{extra}' extra"):
        make()


def test_atari_gives_gymnasiums_own_screens(ale):
    env = GymEnv("ALE/Pong-v5", categorical_action_encoding=True)
    env.set_seed(3)
    data = env.rollout(30)
    assert env.observation_keys == ["pixels"]
    assert data["pixels"].dtype is torch.uint8
    bare = gymnasium.make("ALE/Pong-v5")
    np.testing.assert_array_equal(data["pixels"][0], bare.reset(seed=3)[0])
    for row in data:
        np.testing.assert_array_equal(row["next", "pixels"], bare.step(row["action"].item())[0])


def test_frame_skip_replaces_ataris_own(ale):
    env = GymEnv("ALE/Pong-v5", frame_skip=2, from_pixels=True)
    env.rollout(5)
    assert env.unwrapped.ale.getEpisodeFrameNumber() == 10


@pytest.mark.parametrize("game", ["Backgammon", "VideoCheckers"])
def test_a_game_without_an_idle_action_starts_untouched(ale, game):
    env = AtariFrames(make_gymnasium(f"ALE/{game}-v5", frameskip=1, obs_type="grayscale"))
    assert env.unwrapped.get_action_meanings()[0] == "FIRE"
    assert env.reset(seed=0)[1]["episode_frame_number"] == env.env.reset(seed=0)[1]["episode_frame_number"]


def test_atari_preprocessing(ale):
    def game():
        return make_gymnasium("ALE/SpaceInvaders-v5", frameskip=1, obs_type="grayscale")

    def shrunk(screen):  # 420 x 3,360 is a whole number of both old and new pixels.
        return screen.repeat(2, 0).repeat(21, 1).reshape(84, 5, 84, 40).mean((1, 3))

    env, bare = AtariFrames(game()), game()
    stack, info = env.reset(seed=0)
    screen, _ = bare.reset(seed=0)
    assert 1 <= info["episode_frame_number"] <= 30
    for _ in range(info["episode_frame_number"]):
        screen = bare.step(0)[0]
    assert np.abs(stack - shrunk(screen)).max() < 0.51
    rewards = []
    for _ in range(100):
        before, (stack, reward, *_) = stack, env.step(1)
        steps = [bare.step(1) for _ in range(4)]
        assert env.observation_space.contains(stack)
        np.testing.assert_array_equal(stack[:3], before[1:])
        assert np.abs(stack[3] - shrunk(np.maximum(steps[2][0], steps[3][0]))).max() < 0.51
        assert reward == sum(step[1] for step in steps)
        rewards.append(reward)
    assert max(rewards) > 1


@pytest.mark.parametrize("only, keys", [(True, {"pixels"}), (False, {"pixels", "observation"})])
def test_from_pixels_renders_any_env(monkeypatch, only, keys):
    pytest.importorskip("pygame")
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    monkeypatch.setenv("SDL_AUDIODRIVER", "dummy")
    with GymEnv("CartPole-v1", from_pixels=True, pixels_only=only) as env:
        check_env_specs(env)
        pixels = env.rollout(6, lambda data: torch.tensor([0, 1]))["next", "pixels"]
        assert set(env.observation_keys) == keys
        np.testing.assert_array_equal(pixels[-1], env.render())
        assert (pixels[0] != pixels[-1]).any()


def test_from_pixels_needs_a_render_mode():
    with pytest.raises(InputError, match="render_mode='rgb_array'"):
        GymWrapper(Counting(), from_pixels=True)


def test_frame_skip_adds_rewards_and_stops_at_the_end():
    data = GymWrapper(Counting(5), frame_skip=2).rollout(9)
    assert data["next", "observation"].flatten().tolist() == [2, 4, 5]
    assert data["next", "reward"].flatten().tolist() == [2, 2, 1]


def test_making_a_simulator_logs_nothing(suite, caplog):
    DMControlEnv("cheetah", "run")
    assert not [record for record in caplog.records if record.levelname == "WARNING"]
