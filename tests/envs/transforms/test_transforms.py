import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch.testing import assert_close

from canter.data import Unbounded
from canter.envs import (
    Compose,
    DoubleToFloat,
    GymEnv,
    GymWrapper,
    InitTracker,
    ObservationNorm,
    RewardSum,
    SerialEnv,
    StepCounter,
    Transform,
    TransformedEnv,
    VecNorm,
    check_env_specs,
)
from tests.toy_envs import Counting, Walk


def flat(tensor):
    return tensor.squeeze(-1).tolist()


def bookkeeping(env):
    return TransformedEnv(env, Compose(StepCounter(3), RewardSum(), InitTracker()))


@pytest.mark.parametrize("inside", [False, True])
def test_bookkeeping_follows_each_row(inside):
    makers = [lambda n=n: bookkeeping(GymWrapper(Counting(n))) if inside else GymWrapper(Counting(n)) for n in (2, 9)]
    env = SerialEnv(2, makers) if inside else bookkeeping(SerialEnv(2, makers))
    check_env_specs(env)
    data = env.rollout(5, break_when_any_done=False)
    assert flat(data["step_count"]) == [[0, 1, 0, 1, 0], [0, 1, 2, 0, 1]]
    assert flat(data["next", "episode_reward"]) == [[1, 2, 1, 2, 1], [1, 2, 3, 1, 2]]
    assert flat(data["is_init"]) == [[1, 0, 1, 0, 1], [1, 0, 0, 1, 0]]
    assert flat(data["next", "truncated"]) == [[0] * 5, [0, 0, 1, 0, 0]]
    assert flat(data["next", "terminated"]) == [[0, 1, 0, 1, 0], [0] * 5]


def test_step_counter_adds_truncation_to_an_env_without_it():
    env = TransformedEnv(TransformedEnv(Walk(), StepCounter()), StepCounter(2))
    check_env_specs(env)
    assert flat(env.rollout(9, lambda data: torch.zeros(1))["next", "truncated"]) == [0, 1]


def test_double_to_float():
    simulator = Counting(action_space=spaces.Box(0, 1, (1,), np.float64))
    simulator.observation_space = spaces.Box(0, 9, (1,), np.float64)
    env = TransformedEnv(GymWrapper(simulator), DoubleToFloat())
    check_env_specs(env)
    data = env.rollout(2)
    assert data["action"].dtype is data["next", "observation"].dtype is torch.float32
    assert simulator.actions[-1].dtype == np.float64


def test_a_transform_of_ones_own():
    class Repeat(Transform):
        def _apply_transform(self, value):
            return value.add_(1).repeat_interleave(2, -1)

        def _inv_apply_transform(self, value):
            return value * 0 + 1

    env = TransformedEnv(Walk(), Repeat(["x"], ["twice"], in_keys_inv=["action"]))
    check_env_specs(env)
    data = env.rollout(9)
    assert data["next", "twice"].tolist() == [[2, 2], [3, 3], [4, 4]]
    assert flat(data["next", "x"]) == [1, 2, 3]
    assert (data["action"] != 1).all()


def test_a_transform_on_tensordicts():
    class Change(Transform):
        def _reset(self, tensordict, fresh):
            return fresh.set("change", -torch.ones_like(fresh["observation"]))

        def _step(self, tensordict, following):
            return following.set("change", following["observation"] - tensordict["observation"])

        def transform_observation_spec(self, spec):
            spec["change"] = Unbounded(spec["observation"].shape)
            return spec

    env = TransformedEnv(SerialEnv(2, [lambda n=n: GymWrapper(Counting(n)) for n in (2, 3)]), Change())
    check_env_specs(env)
    assert flat(env.rollout(4, break_when_any_done=False)["change"]) == [[-1, 1, -1, 1], [-1, 1, 1, -1]]


@pytest.mark.parametrize("standard", [False, True])
def test_observation_norm_measures_and_saves_its_statistics(standard):
    env, other = (TransformedEnv(GymWrapper(Counting(10)), ObservationNorm(standard_normal=standard)) for _ in "ab")
    with pytest.raises(RuntimeError, match="init_stats"):
        env.reset()
    env.transform.init_stats(100)
    other.load_state_dict(env.state_dict())
    seen = other.rollout(100, break_when_any_done=False)["observation"]
    assert_close(torch.std_mean(seen), (torch.tensor(1.0), torch.tensor(0.0)))


def test_vec_norm_counts_only_real_observations():
    norm = VecNorm(["observation"], ["scaled"], decay=1.0)
    data = TransformedEnv(SerialEnv(2, [lambda n=n: GymWrapper(Counting(n)) for n in (2, 5)]), norm).rollout(
        9, break_when_any_done=False
    )
    seen = torch.cat([data["next", "observation"].flatten(), data["observation"][data["observation"] == 0]]).double()
    assert_close((norm.moments[0].var[0], norm.moments[0].mean[0]), torch.var_mean(seen, correction=0))


def test_vec_norm_is_frozen_in_evaluation_and_can_be_saved():
    env, other = (TransformedEnv(GymEnv("Pendulum-v1"), VecNorm()) for _ in "ab")
    env.rollout(50)
    other.load_state_dict(env.state_dict())
    follower = TransformedEnv(GymEnv("Pendulum-v1"), env.transform.frozen_copy())
    fixed = TransformedEnv(GymEnv("Pendulum-v1"), env.transform.to_observation_norm())
    results = []
    for each in (env.eval(), other.eval(), follower, fixed):
        each.set_seed(0)
        results.append(each.rollout(5)["next", "observation"])
    assert_close(results[1:], results[:1] * 3)
    assert env.transform.moments[0].count < 52


def test_misuse_is_named():
    with pytest.raises(KeyError, match="Did you mean 'observation'"):
        TransformedEnv(GymEnv("CartPole-v1"), VecNorm(["observations"]))
    counter = StepCounter()
    TransformedEnv(Walk(), counter)
    with pytest.raises(ValueError, match="already part"):
        TransformedEnv(Walk(), counter)
