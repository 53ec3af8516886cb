"""A subclass's methods are the ones called, wherever its env is used."""

import numpy as np
import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModule
from torch import nn

from canter.collectors import Collector
from canter.envs import (
    CatTensors,
    Compose,
    DoubleToFloat,
    GymEnv,
    InitTracker,
    ParallelEnv,
    SerialEnv,
    StepCounter,
    TorchEnv,
    Transform,
    TransformedEnv,
    VecNorm,
)


class Own:
    def step(self, tensordict):
        stepped = super().step(tensordict)
        return stepped.set(("next", "reward"), torch.full_like(stepped["next", "reward"], 7))

    def reset(self, tensordict=None, **kwargs):
        fresh = super().reset(tensordict, **kwargs)
        return fresh.set("observation", torch.full_like(fresh["observation"], 0.5))


class OwnGym(Own, GymEnv):
    pass


class OwnTorch(Own, type(TorchEnv.make("Pendulum-v1"))):
    pass


@pytest.mark.parametrize(
    "make",
    [
        lambda: OwnGym("Pendulum-v1"),
        lambda: OwnGym("Pendulum-v1", num_envs=2),
        lambda: OwnTorch(2),
        lambda: SerialEnv(2, lambda: OwnGym("Pendulum-v1")),
        lambda: ParallelEnv(2, lambda: OwnGym("Pendulum-v1")),
    ],
)
def test_step_and_reset_are_called_in_batches_and_under_transforms(make):
    with Collector(TransformedEnv(make(), InitTracker()), frames_per_batch=12, max_frames_per_traj=2) as collector:
        batch = collector.next()
    assert (batch["next", "reward"] == 7).all()
    assert torch.equal((batch["observation"] == 0.5).all(-1, True), batch["is_init"])
    assert batch["is_init"].sum() == 6


def test_a_method_that_is_put_on_one_env_is_called():
    env = GymEnv("Pendulum-v1")
    step = env.step
    env.step = lambda data: step(data).set(("next", "terminated"), torch.ones(1, dtype=torch.bool))
    assert env.rollout(5).shape == (1,)


def test_the_policys_state_is_cleared_by_an_overridden_reset():
    env = SerialEnv(2, [lambda n=n: OwnGym("Pendulum-v1", max_episode_steps=n) for n in (2, 9)])

    def policy(tensordict):
        count = tensordict.get("count", torch.zeros(2))
        return tensordict.update({"action": torch.zeros(2, 1), "count": count, ("next", "count"): count + 1})

    assert env.rollout(4, policy, break_when_any_done=False)["count"].tolist() == [[0, 1, 0, 1], [0, 1, 2, 3]]


def test_random_actions_are_the_envs_own_under_transforms_and_before_the_policy():
    class Env(GymEnv):
        def rand_action(self, tensordict=None):
            return super().rand_action(tensordict).set("action", torch.full((1,), 0.25))

    env, policy = (
        TransformedEnv(Env("Pendulum-v1"), StepCounter()),
        TensorDictModule(nn.Linear(3, 1), ["observation"], ["action"]),
    )
    first, second = Collector(env, policy, frames_per_batch=3, total_frames=6, init_random_frames=3)
    assert (first["action"] == 0.25).all()
    assert not (second["action"] == 0.25).any()
    assert env.rand_action(env.reset())["action"] == 0.25


def test_every_reader_is_called():
    class Env(GymEnv):
        def read_action(self, action):
            return super().read_action(action * 0)

        def read_obs(self, observations):
            return super().read_obs(np.float32([1, 2, observations[2]]))

        def read_done(self, terminated=None, truncated=None, done=None):
            return False, False, True, True

    plain, env = GymEnv("Pendulum-v1"), SerialEnv(1, lambda: Env("Pendulum-v1"))
    env.seed_members([3]), plain.set_seed(3)
    steps, still = env.rollout(5)[0], plain.rollout(1, lambda data: data.set("action", torch.zeros(1)))
    assert steps["next", "terminated"].tolist() == [[True]]
    assert steps["observation"][0, :2].tolist() == [1, 2]
    assert steps["next", "observation"].tolist() == [[1, 2, still["next", "observation"][0, 2]]]


def test_a_built_in_transform_still_works_beneath_a_subclass():
    class Counter(StepCounter):
        def _step(self, tensordict, next_tensordict):
            following = super()._step(tensordict, next_tensordict)
            return following.set("reward", following["step_count"].float())

    class Cast(DoubleToFloat):
        def _apply_transform(self, value):
            return super()._apply_transform(value) * 0

    steps = TransformedEnv(GymEnv("Pendulum-v1"), Compose(Counter(3), Cast(["observation"]))).rollout(9)
    assert steps["next", "reward"].flatten().tolist() == [1, 2, 3]
    assert not steps["observation"].any()


def test_what_a_reset_is_given_can_be_prepared():
    seen = []

    class Env(GymEnv):
        def _reset(self, tensordict):
            seen.append(tensordict["level"].item())
            return super()._reset(tensordict)

    class Level(Transform):
        def _reset_env_preprocess(self, tensordict):
            return tensordict.set("level", torch.tensor(4))

    TransformedEnv(Env("Pendulum-v1"), Level()).reset()
    assert seen == [4]


@pytest.mark.parametrize(
    "base, method, use",
    [
        (GymEnv, "step_and_maybe_reset", lambda kind: kind("CartPole-v1").rollout(2)),
        (GymEnv, "_output_transform", lambda kind: kind("CartPole-v1")),
        (GymEnv, "read_reward", lambda kind: kind("CartPole-v1", num_envs=2)),
        (Compose, "_call", lambda kind: GymEnv("CartPole-v1").append_transform(kind())),
        (VecNorm, "_call", lambda kind: GymEnv("CartPole-v1").append_transform(kind())),
        (CatTensors, "_step", lambda kind: GymEnv("CartPole-v1").append_transform(kind())),
    ],
)
def test_an_override_that_would_not_be_called_is_refused(base, method, use):
    with pytest.raises(TypeError, match=f"Mine overrides {method}"):
        use(type("Mine", (base,), {method: lambda self, *args: TensorDict(), "__module__": __name__}))


def test_a_helper_with_such_a_name_is_no_override():
    class Env(GymEnv):
        def maybe_reset(self):
            return 3

        def _step(self, tensordict):
            return super()._step(tensordict).set("reward", torch.ones(1) * self.maybe_reset())

    assert Env("CartPole-v1").rollout(1)["next", "reward"] == 3
