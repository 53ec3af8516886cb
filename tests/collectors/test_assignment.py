"""What is set on a collector, its policy or its env's transforms afterwards takes effect, or is refused."""

import inspect

import pytest
import torch
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import nn

from canter import modules
from canter.collectors import Collector, MultiSyncCollector
from canter.data import Bounded, Categorical, Unbounded
from canter.envs import GymEnv, TransformedEnv, transforms
from canter.modules import Actor, ProbabilisticActor, QValueActor, TanhNormal


def pendulum():
    return GymEnv("Pendulum-v1")


def constant(value):
    layer = nn.Linear(3, 1)
    layer.load_state_dict({"weight": torch.zeros(1, 3), "bias": torch.tensor([value])})
    return layer


def actions(collector):
    return set(collector.next()["action"].flatten().tolist())


def test_a_collector_follows_its_policy_even_once_that_is_replayed():
    with Collector(pendulum, Actor(constant(1.0)), frames_per_batch=110, total_frames=110) as collector:
        assert actions(collector) == {1.0}
        collector.total_frames = -1
        collector.policy.module = constant(0.5)
        assert actions(collector) == {0.5}
        collector.policy = TensorDictSequential(Actor(constant(-1.0)))
        collector.update_policy_weights_()
        assert actions(collector) == {-1.0}
        collector.policy.module[0] = Actor(constant(0.25))
        assert actions(collector) == {0.25}
        with pytest.raises(TypeError, match="must be callable"):
            collector.policy = "best"
        assert actions(collector) == {0.25}
        for name in ("frames_per_batch", "env", "device", "max_frames_per_traj"):
            with pytest.raises(AttributeError, match=name):
                setattr(collector, name, 5)


def test_workers_take_a_policy_of_the_same_form():
    with MultiSyncCollector([pendulum], Actor(constant(1.0)), frames_per_batch=2) as collector:
        collector.policy = Actor(constant(0.5))
        assert actions(collector) == {0.5}
        with pytest.raises(AttributeError, match="same form"):
            collector.policy = Actor(nn.Sequential(constant(1.0), nn.Tanh()))
        with pytest.raises(AttributeError, match="exploration_type"):
            collector.exploration_type = None


@pytest.mark.parametrize("name", ["EGreedyModule", "AdditiveGaussianModule", "OrnsteinUhlenbeckProcessModule"])
def test_exploration_refuses_a_new_schedule(name):
    module = getattr(modules, name)(Bounded(-1, 1, (1,)))
    for argument in (*inspect.signature(type(module)).parameters, "eps", "sigma"):
        with pytest.raises(AttributeError, match=argument):
            setattr(module, argument, 0.5)


def attached(transform):
    TransformedEnv(pendulum(), transform)
    return transform


def normal_actor():
    body = TensorDictModule(lambda x: (x, x.exp()), ["observation"], ["loc", "scale"])
    return ProbabilisticActor(body, ["loc", "scale"], distribution_class=TanhNormal)


@pytest.mark.parametrize(
    "make, name",
    [
        (normal_actor, "distribution_class"),
        (normal_actor, "return_log_prob"),
        (lambda: QValueActor(nn.Linear(3, 2), spec=Categorical(2)), "action_mask_key"),
        (lambda: modules.RandomPolicy(Categorical(2)), "action_spec"),
        (lambda: modules.MLP(3, 2), "out_features"),
        (lambda: modules.MultiAgentMLP(3, 2, 2, centralized=False, share_params=True), "share_params"),
        (transforms.ActionMask, "mask_key"),
        (transforms.CatTensors, "out_key"),
        (lambda: attached(transforms.CatFrames(2, -1, ["observation"])), "N"),
        (lambda: attached(transforms.TensorDictPrimer(memory=Unbounded(2))), "primers"),
        (lambda: TransformedEnv(pendulum()), "base_env"),
    ],
)
def test_what_only_a_constructor_reads_is_refused(make, name):
    with pytest.raises(AttributeError, match=f"Setting {name} would have no effect"):
        setattr(make(), name, 3)


def test_transforms_follow_their_settings():
    norm, clip = transforms.VecNorm(["observation"]), transforms.RewardClipping(-1, 1)
    clip.in_keys = clip.out_keys = ["observation"]
    env = TransformedEnv(pendulum(), transforms.Compose(norm, clip, counter := transforms.StepCounter(50)))
    norm.decay, clip.clamp_min, counter.max_steps = 0.0, 0.5, 4
    steps = env.rollout(10)
    assert len(steps) == 4
    assert (steps["observation"] == 0.5).all()  # Without a memory, each is its own mean.


def test_resize_refuses_a_height_that_it_would_not_use():
    with pytest.raises(ValueError, match="also h=3"):
        transforms.Resize((8, 8), 3)
