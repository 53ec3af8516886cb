"""Envs and transforms as people write them: with loose dtypes, stale flags and state in the data."""

import gymnasium
import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModule
from torch.testing import assert_close

from canter.data import Bounded, Categorical, Composite, Unbounded
from canter.data.keys import leaves_of
from canter.envs import (
    Compose,
    EnvBase,
    GymEnv,
    InitTracker,
    ObservationNorm,
    RewardSum,
    SerialEnv,
    StepCounter,
    Transform,
    TransformedEnv,
    VecNorm,
)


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


def test_a_batch_tells_the_specs_of_one_env():
    env = SerialEnv(2, lambda: GymEnv("Pendulum-v1"))
    assert env.action_spec_unbatched == env.envs[0].action_spec
    assert env.full_action_spec_unbatched == env.envs[0].full_action_spec
    assert env.observation_spec_unbatched == env.envs[0].observation_spec
    assert GymEnv("CartPole-v1").action_spec_unbatched.space.n == 2


def test_keywords_of_a_reset_reach_the_simulator_once():
    env = TransformedEnv(Halves().append_transform(StepCounter()), InitTracker())
    assert (env.reset(start=3)["x"].item(), env.reset()["x"].item()) == (3, 0)

    keywords = {"seed": 4, "options": {"low": 0.1, "high": 0.2}}
    expected, _ = gymnasium.make("CartPole-v1").reset(**keywords)
    for env in (GymEnv("CartPole-v1"), GymEnv("CartPole-v1").append_transform(StepCounter())):
        assert flat(env.reset(**keywords)["observation"]) == expected.tolist()
        assert env.reset()["observation"].max() < 0.1
        with pytest.raises(TypeError, match="GymEnv's reset takes no 'sead'"):
            env.reset(sead=4)
    with pytest.raises(TypeError, match="Use set_seed"):
        SerialEnv(2, Halves).reset(seed=0)


def test_step_and_maybe_reset_equals_a_rollout():
    env = SerialEnv(2, [lambda: Halves(1), lambda: Halves(1.5)]).append_transform(StepCounter())
    policy = TensorDictModule(lambda memory: (memory * 0, memory + 1), ["memory"], ["action", ("next", "memory")])
    given = TensorDict(memory=torch.zeros(2, 1), batch_size=2)
    data, steps = env.reset(given), []
    for _ in range(5):
        step, data = env.step_and_maybe_reset(policy(data))
        steps.append(step)
    expected = env.rollout(5, policy, tensordict=given, break_when_any_done=False)
    assert_close(leaves_of(torch.stack(steps, 1)), leaves_of(expected))


def test_a_fake_tensordict_is_laid_out_as_a_transition():
    env = SerialEnv(2, lambda: GymEnv("CartPole-v1")).append_transform(RewardSum())
    env.check_env_specs(seed=0)
    assert_close(leaves_of(env.fake_tensordict()), leaves_of(env.rollout(1)[:, 0].zero_()))


def test_a_simulators_own_attributes_are_reached_through_its_wrappers():
    env = GymEnv("Pendulum-v1", g=3.0).append_transform(StepCounter())
    assert env.g == 3
    with pytest.raises(AttributeError, match="'TransformedEnv' object has no attribute 'gg'"):
        _ = env.gg


def test_a_transform_may_change_the_input_and_output_specs_whole():
    class Renaming(Transform):
        def transform_input_spec(self, spec):
            spec["full_action_spec", "action"] = Bounded(0, 9, (1,))
            return spec

        def transform_output_spec(self, spec):
            spec["full_reward_spec", "reward"] = Bounded(0, 1, (1,))
            return spec

    env = TransformedEnv(Halves(), Renaming())
    assert (env.action_spec.high, env.reward_spec.high) == (9, 1)


@pytest.mark.parametrize("kind", [RewardSum, StepCounter, InitTracker])
def test_a_transform_of_episodes_refuses_stored_data(kind):
    with pytest.raises(RuntimeError, match="cannot be applied to stored data"):
        kind()(Halves().rollout(2))


def test_a_clone_takes_its_statistics_to_another_env():
    env = TransformedEnv(Halves(), Compose(VecNorm(["x"], ["normal"]), StepCounter(5)))
    env.rollout(5)
    other = TransformedEnv(Halves(), env.transform.clone())
    assert_close(other.eval().rollout(9)["normal"], env.eval().rollout(9)["normal"])
    assert other.transform[0].moments is not env.transform[0].moments
    with pytest.raises(AttributeError):
        env.transform = StepCounter()


def test_transforms_that_were_refused_can_be_used_again():
    counter, env = StepCounter(2), TransformedEnv(Halves())
    with pytest.raises(KeyError, match="'y'"):
        env.append_transform(Compose(counter, VecNorm(["y"])))
    assert len(env.append_transform(counter).rollout(5)) == 2


@pytest.mark.parametrize("wrong", [StepCounter, torch.nn.Tanh()])
def test_only_a_transform_can_be_appended(wrong):
    for env in (Halves(), TransformedEnv(Halves())):
        with pytest.raises(TypeError, match=f"Expected a Transform, not {type(wrong).__name__}"):
            env.append_transform(wrong)


def test_statistics_can_keep_dimensions():
    env = TransformedEnv(GymEnv("Pendulum-v1"), ObservationNorm())
    env.set_seed(0)
    seen = env.base_env.rollout(10)["observation"]
    env.set_seed(0)
    env.transform.init_stats(10, reduce_dim=(0, -1), keep_dims=(1,))
    assert_close(env.transform.loc, (-seen.mean() / seen.std()).reshape(1))
    assert_close(env.transform.scale, (1 / seen.std()).reshape(1))
    with pytest.raises(ValueError, match="must be among"):
        env.transform.init_stats(10, keep_dims=(1,))


def test_a_seed_may_be_any_whole_number():
    env, starts = GymEnv("CartPole-v1"), []
    for seed in (3, torch.tensor(3), torch.tensor([3]).numpy()[0]):
        env.set_seed(seed)
        starts.append(flat(env.reset()["observation"]))
    assert starts[0] == starts[1] == starts[2]
    for seed in (-1, 0.5):
        with pytest.raises(ValueError, match="A seed must be a whole number"):
            env.set_seed(seed)


def test_a_vector_envs_first_reset_may_be_partial():
    env = GymEnv("CartPole-v1", num_envs=2)
    data = env.reset(TensorDict(_reset=torch.tensor([True, False]), batch_size=2))
    assert env.rand_step(data)["next", "observation"].all()
