import copy

import gymnasium
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import canter
from canter.data import Bounded, Unbounded
from canter.envs import CompiledEnv, GymEnv, check_env_specs
from canter.errors import InputError
from canter.training.api import evaluate
from canter.training.sources.envs import make_batch, make_env

names = pytest.mark.parametrize("name", ["CartPole-v1", "Pendulum-v1"])


@names
@given(seed=st.integers(0, 2**32 - 1))
def test_each_step_is_gymnasiums(name, seed):
    ours, theirs = CompiledEnv.make(name), gymnasium.make(name)
    ours.set_seed(seed)
    data = ours.rollout(25)
    np.testing.assert_allclose(data["observation"][0], theirs.reset(seed=seed)[0], atol=1e-6)
    assert_follows(data, theirs)


def assert_follows(data, env):
    actions, following = data["action"].numpy(), data["next"].numpy()
    for t, action in enumerate(actions):
        observation, reward, terminated, truncated, _ = env.step(action)
        np.testing.assert_allclose(following["observation"][t], observation, atol=1e-5)
        assert following["reward"][t, 0] == pytest.approx(reward, rel=1e-5)
        flags = [following[flag][t, 0] for flag in ("terminated", "truncated", "done")]
        assert flags == [terminated, truncated, terminated or truncated]
        if len(observation) == 4:  # A balanced pole amplifies rounding errors, so each step starts level.
            env.unwrapped.state = following["observation"][t].astype(np.float64)


@pytest.mark.parametrize(
    "name, policy, length",
    [
        ("CartPole-v1", lambda x: (x @ torch.tensor([0.1, 0.5, 10, 2]) > 0).long(), 500),
        ("CartPole-v1", lambda x: (x @ torch.tensor([0, 0, 10.0, 2]) > -1).long(), None),  # Leaves the track.
        ("Pendulum-v1", lambda x: 5 * x[2:].sign(), 200),  # Beyond the limits of torque and speed.
    ],
)
def test_whole_episodes_are_gymnasiums(name, policy, length):
    ours, theirs = CompiledEnv.make(name), gymnasium.make(name)
    ours.set_seed(1)
    theirs.reset(seed=1)
    data = ours.rollout(600, lambda data: policy(data["observation"]))
    assert len(data) == length if length else data["next", "observation"][-1, 0].abs() > 2.4
    assert_follows(data, theirs)


@given(st.floats(-0.35, 0.35) | st.floats(-7, 7), st.floats(-3, 3), st.integers(0, 1))
def test_cartpoles_state_is_exact_at_any_angle(angle, spin, action):
    ours, theirs = CompiledEnv.make("CartPole-v1"), gymnasium.make("CartPole-v1").unwrapped
    data = ours.reset().set("action", torch.tensor(action))
    ours.state[0] = theirs.state = np.array([0.1, -0.2, angle, spin])
    ours.step(data)
    theirs.step(action)
    np.testing.assert_allclose(ours.state[0], theirs.state, rtol=0, atol=1e-14)


@names
def test_specs_are_gymnasiums(name):
    ours, theirs = make_env(f"compiled:{name}"), GymEnv(name, categorical_action_encoding=True)
    assert ours.row_layout.specs == theirs.row_layout.specs
    check_env_specs(ours)
    check_env_specs(make_batch(f"compiled:{name}", 3))


def test_rows_reset_on_their_own_and_seeds_repeat():
    env = CompiledEnv.make("CartPole-v1", 64)
    env.set_seed(0)
    data = env.rollout(60, break_when_any_done=False)
    before, after, done = data["observation"], data["next", "observation"], data["next", "done"][..., 0]
    assert torch.equal((before[:, 1:] != after[:, :-1]).any(-1), done[:, :-1])
    torch.testing.assert_close(after[..., 0], before[..., 0] + 0.02 * before[..., 1])
    starts = torch.cat([before[:, 0], before[:, 1:][done[:, :-1]]])
    assert len(starts.unique(dim=0)) == len(starts) > 100
    twin = copy.deepcopy(env)
    assert torch.equal(twin.reset()["observation"], env.reset()["observation"])
    env.set_seed(0)
    assert (env.rollout(60, break_when_any_done=False) == data).all()


def start(state, observation, rng):
    observation[0, 1] = rng.integers(1, 1000)


def walk(state, action, observation, rng):
    state[int(action[1])] += action[0]
    observation[0, 0] = state[0]
    return -state[0], state[0] >= 3


def own(step=walk, **options):
    specs = {"observation_spec": Unbounded((1, 2)), "action_spec": Bounded(0, 2, (2,))}
    return CompiledEnv(start, step, state_size=1, num_envs=2, **specs, **options)


def test_a_users_own_functions():
    data = own(max_steps=3).rollout(5, lambda data: torch.tensor([[2.0, 0], [0.5, 0]]), break_when_any_done=False)
    assert data["next", "observation"][..., 0, 0].tolist() == [[2, 4, 2, 4, 2], [0.5, 1, 1.5, 0.5, 1]]
    assert torch.equal(data["next", "reward"], -data["next", "observation"][..., 0])
    assert data["next", "terminated"].nonzero()[:, :2].tolist() == [[0, 1], [0, 3]]
    assert data["next", "truncated"].nonzero()[:, :2].tolist() == [[1, 2]]
    assert data["observation"][..., 1].unique().numel() > 2


def test_mistakes_are_errors():
    with pytest.raises(IndexError):
        own().rollout(1, lambda data: torch.ones(2, 2))
    with pytest.raises(InputError, match=r"cannot compile step\(.*-> \(reward, terminated\)"):
        own(lambda state, action, observation, rng: 1.0).rollout(1)
    with pytest.raises(InputError, match="Did you mean 'CartPole-v1'"):
        make_env("compiled:CartPole")
    env = CompiledEnv.make("CartPole-v1", 2)
    data, state = env.reset(), env.state.copy()
    with pytest.raises(ValueError, match="from 0 to 1"):
        env.step(data.set("action", torch.tensor([1, 2])))
    np.testing.assert_array_equal(env.state, state)


def test_a_run_on_the_compiled_env_plays_in_gymnasium(tmp_path):
    settings = {"steps": 16_000, "num_envs": 64, "rollout_steps": 16, "batch_size": 256, "epochs": 6, "lr": 3e-3}
    run = canter.train("ppo", "compiled:CartPole-v1", out=tmp_path, eval_episodes=0, **settings)
    assert evaluate(run, episodes=5, env="CartPole-v1")["eval_return_mean"] > 100
    env = gymnasium.make("CartPole-v1")
    assert env.action_space.contains(canter.load(run).act(env.reset(seed=0)[0]))
