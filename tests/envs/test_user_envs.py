"""Envs and transforms as people write them: with loose dtypes, stale flags and state in the data."""

import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModule

from canter.data import Bounded, Categorical, Composite, Unbounded
from canter.envs import EnvBase, GymEnv, SerialEnv, Transform, TransformedEnv


class Halves(EnvBase):
    """Counts in halves from a whole number. Its first reward is a whole number too."""

    def __init__(self, end=9, action_spec=None, dtype=None):
        super().__init__()
        self.end = end
        self.observation_spec = Composite(x=Unbounded((1,), dtype=dtype))
        self.action_spec = action_spec or Bounded(-1, 1, (1,))

    def _reset(self, tensordict, start=0):
        return TensorDict(x=torch.tensor([start]))

    def _step(self, tensordict):
        x = tensordict["x"] + 0.5
        return TensorDict(x=x, reward=torch.tensor([0 if x < 1 else 0.25]), done=x >= self.end)

    def _set_seed(self, seed):
        pass


def flat(tensor):
    return tensor.flatten().tolist()


def test_a_column_that_starts_with_whole_numbers_keeps_later_fractions():
    data = Halves().rollout(4)
    assert flat(data["x"]) == [0, 0.5, 1, 1.5]
    assert flat(data["next", "reward"]) == [0, 0.25, 0.25, 0.25]
    assert data["x"].dtype == data["next", "reward"].dtype == torch.float32


def test_a_batch_refuses_to_cut_a_fraction():
    with pytest.raises(ValueError, match="'x' from env 0 is float32, and does not fit a batch of int64"):
        SerialEnv(2, lambda: Halves(dtype=torch.int64)).rollout(2)


@pytest.mark.parametrize("flag", ["terminated", "truncated"])
def test_an_episode_ends_where_an_env_or_a_transform_sets_only_the_cause(flag):
    class Reusing(Halves):
        def _step(self, tensordict):  # Its input's "done" goes back with it.
            x = tensordict["x"] + 0.5
            return tensordict.update({"x": x, "reward": x, flag: x >= 1})

    class Ending(Transform):
        def _step(self, tensordict, next_tensordict):
            return next_tensordict.set(flag, next_tensordict["x"] >= 1)

    for env in (Reusing(), TransformedEnv(Halves(), Ending())):
        data = env.rollout(3, break_when_any_done=False)
        assert (flat(data["x"]), flat(data["next", "done"])) == ([0, 0.5, 0], [False, True, False])
        assert env.rand_step(env.reset().set("x", torch.ones(1)))["next", "done"]


def test_recurrent_state_that_a_rollout_was_given_is_cleared_at_a_reset():
    policy = TensorDictModule(lambda memory: (torch.zeros(1), memory + 1), ["memory"], ["action", ("next", "memory")])
    given = TensorDict(memory=torch.tensor([5.0]), goal=torch.tensor([7.0]))
    data = Halves(end=1).rollout(5, policy, tensordict=given, break_when_any_done=False)
    assert (flat(data["memory"]), flat(data["goal"])) == ([5, 6, 0, 1, 0], [7] * 5)


def test_stepping_the_same_tensordict_again_gives_a_new_outcome():
    env = Halves()
    env.state_spec = env.observation_spec.clone()
    data = env.reset()
    first = env.rand_step(data)["next"]
    second = env.rand_step(data.set("x", torch.tensor([3.0])))["next"]
    assert (first["x"].item(), second["x"].item()) == (0.5, 3.5)


def test_a_fraction_is_not_taken_for_an_index():
    env = GymEnv("CartPole-v1", categorical_action_encoding=True)
    for call in (lambda act: env.rollout(2, act), lambda act: env.step(act(env.reset()))):
        call(lambda data: data.set("action", torch.tensor(1.0)))
        with pytest.raises(ValueError, match=r"'action' is an index, so it must be a whole number, not 0\.9"):
            call(lambda data: data.set("action", torch.tensor(0.9)))


def test_members_of_a_batch_keep_their_own_bounds():
    def batch(*specs):
        return SerialEnv(2, Halves, create_env_kwargs=[{"action_spec": spec} for spec in specs])

    assert batch(Bounded(0, 1, (1,)), Bounded(4, 5, (1,))).action_spec == Bounded([[0], [4]], [[1], [5]])
    with pytest.raises(ValueError, match=r"Envs 0 and 1 cannot be batched: 'action' is Categorical\(n=3"):
        batch(Categorical(3), Categorical(5))
