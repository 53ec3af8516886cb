import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.wrappers import TransformObservation
from torch import nn

import canter
from canter.data import Bounded, Categorical, Unbounded
from canter.envs import ExplorationType, set_exploration_type
from canter.envs.libs.spaces import Codec, Part
from canter.modules.convnet import ConvNet
from canter.modules.program import BatchShape, flatten, run
from canter.training.agents.encoder import Encoder
from canter.training.agents.networks import make_network, stochastic_policy
from canter.training.agents.task import Task
from canter.training.agents.vision import Image, white_of
from canter.training.algorithms.registry import find_algorithm
from canter.training.loop.assembly import open_loop
from canter.training.settings.on_policy import PPOSettings
from canter.training.sources.envs import make_env
from tests.pixel_envs import Catch
from tests.toy_envs import Counting


def pixels(*shape):
    return Bounded(0, 255, shape, dtype=torch.uint8)


def test_ppo_learns_from_images_and_reports_unclipped_returns(tmp_path):
    settings = {"steps": 4_000, "rollout_steps": 16, "batch_size": 64, "epochs": 4, "lr": 2e-3, "eval_episodes": 30}
    done = canter.train("ppo", Catch(prize=7.0), out=tmp_path, clip_rewards=True, **settings)
    assert done.summary["eval_return_mean"] > 0.9 * 7
    agent, env = canter.load(done), Catch()
    observation, _ = env.reset(seed=1)
    for _ in range(3):
        observation, reward, *_ = env.step(agent.act(observation))
    assert reward == 1


def test_a_batch_holds_images_once_as_bytes_and_the_loss_sees_clipped_rewards():
    settings = PPOSettings(num_envs=4, rollout_steps=30, clip_rewards=True, normalize_rewards=False)
    with open_loop(find_algorithm("ppo"), Catch(prize=7.0), settings) as loop:
        experience, stored = loop.envs.collect(0), loop.envs.pool.collector.next()
    values, returns = experience.batches[""], [episode["return"] for episode in experience.episodes[""]]
    large = {key: value.dtype for key, value in stored.items(True, True) if value[0, 0].numel() > 3}
    assert large == {"observation": torch.uint8, ("next", "observation"): torch.uint8}
    samples = loop.learners[""].with_advantages(values)
    assert samples["_features"].data_ptr() == values["observation", "0"].data_ptr()
    assert max(returns) == 7
    assert samples["value_target"][values["next", "done"].flatten()].max().item() == pytest.approx(1)


def test_ppo_trains_on_pong_by_name(tmp_path):
    pytest.importorskip("ale_py")
    small = {"steps": 16, "num_envs": 2, "rollout_steps": 8, "hidden": [16], "eval_episodes": 1, "eval_max_steps": 70}
    done = canter.train("ppo", "ALE/Pong-v5", out=tmp_path, **small)
    assert canter.load(done).task.observation_specs == {"observation": pixels(4, 84, 84)}
    assert done.summary["eval_return_mean"] < 0  # It has lost a point.


def with_lane():
    space = spaces.Dict(lane=spaces.Box(0, 5, (1,)), view=spaces.Box(0, 255, (12, 12, 2), np.uint8))
    env = Catch()
    return TransformObservation(env, lambda x: {"lane": np.float32([env.lane]), "view": np.moveaxis(x, 0, -1)}, space)


def test_ppo_trains_on_an_image_beside_a_vector(tmp_path):
    done = canter.train("ppo", with_lane, out=tmp_path, steps=64, num_envs=2, rollout_steps=16, eval_episodes=0)
    assert canter.load(done).policy.encoder.moments.mean.shape == (1,)


@pytest.mark.parametrize("source", [Catch, with_lane])
def test_the_deterministic_policy_exports_with_a_free_batch_size(source):
    task = Task.of(make_env(source))
    policy = stochastic_policy(task, PPOSettings(), 0.0)

    class Acting(nn.Module):
        def __init__(self):
            super().__init__()
            self.policy, self.steps = policy, flatten(policy)

        def forward(self, leaves):
            values = run(self.steps, dict(leaves), BatchShape(()))
            return values["action"], values["_log_prob_0"]

    small, large = ({key: spec.rand([n]) for key, spec in task.observation_specs.items()} for n in (2, 5))
    batch = torch.export.Dim("batch")
    with set_exploration_type(ExplorationType.DETERMINISTIC), torch.no_grad():
        exported = torch.export.export(Acting(), (small,), dynamic_shapes=({key: {0: batch} for key in small},))
        torch.testing.assert_close(exported.module()(large), Acting()(large))


@pytest.mark.parametrize(
    "spec, planes",
    [
        (pixels(4, 84, 84), lambda x: x),
        (pixels(40, 50, 3), lambda x: x.permute(0, 3, 1, 2)),
        (pixels(2, 9, 10, 3), lambda x: x.permute(0, 1, 4, 2, 3).flatten(1, 2)),
        (pixels(8, 8), lambda x: x[:, None]),
        (Bounded(0, 1, (3, 9, 9)), lambda x: x),
    ],
)
def test_each_layout_of_image_reaches_the_convolutions_in_0_to_1(spec, planes):
    encoder = Encoder(Codec([Part("x", (), spec)]), {"x": white_of(spec)}, normalize=True, scale_bytes=False)
    network, seen = make_network(encoder, 3, PPOSettings(), extra_inputs=2), []
    network.trunk.networks[0][0].register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    images = spec.rand([2])
    assert network(encoder(images), torch.zeros(2, 2)).shape == (2, 3)
    torch.testing.assert_close(seen[0], planes(images) / spec.high.max())


@pytest.mark.parametrize("spec", [pixels(128), pixels(7, 7, 3), Unbounded((3, 20, 20)), Categorical(3, (9, 9))])
def test_other_observations_are_not_images(spec):
    assert Image.of(spec) is None


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"depth": 2, "num_cells": 4, "paddings": 1},
        {"num_cells": [4, 5], "kernel_sizes": [4, 2], "strides": [2, 1], "activation_class": nn.ReLU},
        {"num_cells": [4], "norm_class": nn.BatchNorm2d, "norm_kwargs": {"num_features": 4}, "aggregator_class": None},
    ],
)
def test_convnet_matches_torchrl(torchrl, options):
    ours, theirs = ConvNet(3, **options), torchrl.modules.ConvNet(3, **options)
    ours.load_state_dict(theirs.state_dict())
    for batch in [(2,), (2, 3)]:
        images = pixels(3, 12, 12).rand(batch)
        torch.testing.assert_close(ours(images), theirs(images / 255))
        torch.testing.assert_close(ours(images / 255), theirs(images / 255))


def test_convnet_finds_its_channels_and_checks_its_lists():
    assert ConvNet(num_cells=[2])(pixels(5, 4, 4).rand()).shape == (8,)
    with pytest.raises(ValueError, match="strides"):
        ConvNet(3, num_cells=[4, 4], strides=[1])


@pytest.mark.parametrize(
    "shape, high, peak, white",
    [((8, 8, 3), 255, 255, 255), ((8, 8, 3), 255, 10, None), ((8, 8), 10, 10, None), ((40, 40), 255, 4, 4)],
)
def test_bytes_are_pixels_only_if_their_values_say_so(shape, high, peak, white, tmp_path):
    def make():
        space = spaces.Box(0, high, shape, np.uint8)
        return TransformObservation(Counting(9), lambda count: np.full(shape, peak * (count[0] > 5), np.uint8), space)

    settings = {"steps": 8, "num_envs": 1, "rollout_steps": 8, "epochs": 1, "eval_episodes": 0, "graphs": False}
    agent = canter.load(canter.train("ppo", make, out=tmp_path / "run", normalize_observations=False, **settings))
    assert list(agent.task.images.values()) == ([white] if white else [])
    assert agent.policy.encoder(torch.full(shape, peak, dtype=torch.uint8)).max() == (255 if white else peak)
