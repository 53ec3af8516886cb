import subprocess
import sys

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.utils.env_checker import data_equivalence
from hypothesis import given
from hypothesis import strategies as st

from canter.data.columns import to_row
from canter.envs import GymEnv, GymWrapper, SerialEnv, check_env_specs
from canter.errors import InputError
from tests.toy_envs import Counting

LEAVES = st.sampled_from(
    [
        spaces.Discrete(3, start=-1),
        spaces.Discrete(2),
        spaces.Box(-1, 1, (2,)),
        spaces.Box(-np.inf, np.inf, (), np.float64),
        spaces.Box(0, 255, (2, 2), np.uint8),
        spaces.MultiDiscrete([[2, 3], [4, 5]]),
        spaces.MultiDiscrete([2, 3], start=[5, -5]),
        spaces.MultiBinary((2, 2)),
    ]
)
SPACES = st.recursive(
    LEAVES,
    lambda inner: (
        st.lists(inner, min_size=1, max_size=3).map(spaces.Tuple)
        | st.dictionaries(st.sampled_from(["a", "b", "reward"]), inner, min_size=1).map(spaces.Dict)
    ),
    max_leaves=4,
)


class Echo(gymnasium.Env):
    def __init__(self, space):
        self.observation_space = self.action_space = space

    def reset(self, *, seed=None, options=None):
        return self.observation_space.sample(), {}

    def step(self, action):
        assert self.action_space.contains(action)
        return action, 0.0, False, False, {}


@given(SPACES, st.booleans())
def test_any_space_round_trips(space, categorical):
    env = SerialEnv(2, lambda: GymWrapper(Echo(space), categorical))
    check_env_specs(env)
    data, member = env.rand_step(env.reset()), env.envs[0]
    sent, echoed = member.action_codec.read(to_row(data), 1), member.observation_codec.read(to_row(data["next"]), 1)
    assert data_equivalence(sent, echoed, exact=True)


@pytest.mark.parametrize("categorical", [False, True])
def test_discrete_start(categorical):
    simulator = Counting(60, action_space=spaces.Discrete(3, start=-1))
    chosen = GymWrapper(simulator, categorical).rollout(60)["action"]
    assert simulator.actions == ((chosen if categorical else chosen.argmax(-1)) - 1).tolist()
    assert set(simulator.actions) == {-1, 0, 1}


@pytest.mark.parametrize("name", ["CartPole-v1", "Pendulum-v1", "Blackjack-v1", "FrozenLake-v1"])
def test_real_envs(name):
    env = GymEnv(name)
    check_env_specs(env, seed=0)
    assert env.unwrapped.spec.id == name


def test_bad_input_is_named():
    with pytest.raises(InputError, match="Did you mean 'CartPole-v1'"):
        GymEnv("Cartpol-v1")
    with pytest.raises(InputError, match=r"text.*not supported"):
        GymWrapper(Echo(spaces.Text(3)))
    liar = Counting()
    liar.observation_space = spaces.Box(0, 9, (3,))
    with pytest.raises(InputError, match=r"observation has shape \[1\]"):
        GymWrapper(liar).reset()


def test_a_missing_simulator_names_its_extra():
    code = "import sys; sys.modules['mujoco'] = None; import canter.envs; canter.envs.GymEnv('HalfCheetah-v5')"
    assert (
        "needs Canter's 'mujoco' extra"
        in subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr
    )
