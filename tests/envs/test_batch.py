"""Reaching a batch's members, members that differ, and what members share."""

import gc
import pickle

import pytest
import torch
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import nn
from torch.testing import assert_close

from canter.collectors import Collector
from canter.envs import (
    EnvCreator,
    GymEnv,
    ParallelEnv,
    PettingZooEnv,
    RenameTransform,
    SerialEnv,
    StepCounter,
    TransformedEnv,
    VecNorm,
    VmasEnv,
    set_gym_backend,
)
from canter.errors import InputError

batches = pytest.mark.parametrize("kind", [SerialEnv, ParallelEnv])


def pendulum(g=10.0):
    return GymEnv("Pendulum-v1", g=g)


def still(tensordict):
    return tensordict.set("action", torch.zeros(*tensordict.shape, 1))


@batches
def test_attributes_and_methods_are_each_members(kind):
    with kind(3, pendulum, create_env_kwargs=[{"g": g} for g in (1.0, 2.0, 3.0)]) as env:
        assert env.g == TransformedEnv(env).g == env.get_wrapper_attr("g") == [1, 2, 3]
        assert not hasattr(env, "nothing")
        assert [env[index].g for index in (1, -1, slice(2), [2, 0], torch.tensor([False, True, True]))] == [
            [2],
            [3],
            [1, 2],
            [3, 1],
            [2, 3],
        ]
        with pytest.raises(IndexError):
            env[[0, 0]]


@batches
def test_a_part_steps_the_same_members_and_leaves_the_rest(kind):
    with kind(4, pendulum) as env:
        env.set_seed(0)
        whole = env.rollout(2, still)
        env.set_seed(0)
        start, part = env.reset(), env[[3, 0]]
        assert_close(part.step(still(start[[3, 0]]))["next", "observation"], whole["next", "observation"][[3, 0], 0])
        part.close()
        after = env.step(still(start))["next", "observation"]
        assert_close(after, whole["next", "observation"][range(4), [1, 0, 0, 1]])


@batches
def test_members_with_different_keys_give_lazy_stacks(kind):
    def task(name, steps):
        env = TransformedEnv(pendulum(), RenameTransform(["observation"], [name], create_copy=True))
        return env.append_transform(StepCounter(steps))

    heads = [TensorDictModule(nn.Linear(3, 1), [name], ["action"]) for name in ("left", "right")]
    policy = TensorDictSequential(*heads, partial_tolerant=True)
    with kind(2, [lambda: task("left", 2), lambda: task("right", 9)]) as env:
        steps = env.rollout(4, policy, break_when_any_done=False, return_contiguous=False)
        assert (env._single_task, steps.shape) == (False, (2, 4))
        assert steps["step_count"][..., 0].tolist() == [[0, 1, 0, 1], [0, 1, 2, 3]]
        for own, head, other in zip(steps, heads, ("right", "left"), strict=True):
            assert_close(own["action"], head.module(own["observation"]))
            assert other not in {*own.keys(), *own["next"].keys()}
        assert env.rand_step(env.reset())["next"][1]["right"].shape == (3,)
        with pytest.raises(ValueError, match="Envs 0 and 1 cannot be batched: 'left'"):
            Collector(env, frames_per_batch=2).next()


def test_closing_and_starting_again():
    env = TransformedEnv(ParallelEnv(2, pendulum, mp_start_method="fork", pin_memory=False))
    assert not env.is_closed
    env.close(raise_if_closed=True)
    assert env.is_closed
    with pytest.raises(RuntimeError, match="closed already"):
        env.close(raise_if_closed=True)
    env.start()
    assert (env.rollout(2).shape, env.is_closed) == ((2, 2), False)
    env.base_env.close()
    assert env.is_closed
    assert type(ParallelEnv(1, pendulum, serial_for_single=True, mp_start_method="fork")) is SerialEnv


def test_the_envs_of_one_creator_share_a_normaliser_across_processes():
    creator = EnvCreator(lambda: TransformedEnv(pendulum(), VecNorm(["observation"], ["normal"], decay=1.0)))
    sums, folder = creator.state_dict()["_extra_state"], creator._folder.path
    with ParallelEnv(2, creator) as env:
        env.rollout(3)
        sums.zero_()
        steps = env.rollout(5)
    seen = torch.cat([steps["observation"][:, 0], steps["next", "observation"].flatten(0, 1)])
    assert sums["observation_count"] == 12
    late = creator()
    assert_close(late.transform.loc["observation"], seen.mean(0))
    assert_close(late.transform.scale["observation"], seen.std(0, correction=0))
    state, apart = copy_of(late.state_dict()), TransformedEnv(pendulum(), late.transform.clone())
    apart.rollout(4)
    assert sums["observation_count"] == 12
    late.rollout(4)
    late.load_state_dict(state)
    assert sums["observation_count"] == 12
    del creator, env, late
    gc.collect()
    assert not folder.exists()


def copy_of(state):
    return pickle.loads(pickle.dumps(state))


def test_a_normaliser_that_is_frozen_before_it_has_learnt_says_so():
    with pytest.warns(UserWarning, match="has seen no data"):
        TransformedEnv(pendulum(), VecNorm()).eval().rollout(2)


def test_specs_by_side_and_by_index():
    env = SerialEnv(3, pendulum).to("cpu")
    assert env.specs["input_spec", "full_action_spec", "action"] is env.input_spec["full_action_spec"]["action"]
    assert env.action_spec[0] == env.action_spec_unbatched
    assert env.observation_spec[1:]["observation"].shape == env.observation_spec[..., :2]["observation"].shape == (2, 3)
    assert (env.from_pixels, env.reset().device) == ([False] * 3, torch.device("cpu"))
    assert "Pendulum-v1" in GymEnv.available_envs
    with pytest.raises(InputError, match="must be 'gymnasium'"):
        set_gym_backend("gym")


def test_simulators_by_their_names():
    pytest.importorskip("mpe2"), pytest.importorskip("vmas")
    zoo = PettingZooEnv(task="mpe/simple_tag_v4", parallel=True, seed=1, num_adversaries=2, max_cycles=3)
    assert zoo.rollout(9)["adversary", "action"].shape == (3, 2)
    with pytest.raises(InputError, match="Did you mean 'simple_tag_v4'"):
        PettingZooEnv("simple_tag_v3", True)
    env = VmasEnv("balance", 2, continuous_actions=False, categorical_actions=False, n_agents=2, clamp_actions=True)
    env.check_env_specs()
    assert (env.n_agents, env.action_spec.shape, env.done_keys) == (2, (2, 2, 9), ["done", "terminated", "truncated"])
