"""Changing an env's transforms, and those that no oracle can be held to step by step."""

import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import nn
from torch.testing import assert_close

from canter.data import Categorical
from canter.envs import (
    BatchSizeTransform,
    CatFrames,
    Compose,
    ExcludeTransform,
    GrayScale,
    GymEnv,
    InitTracker,
    NoopResetEnv,
    RandomCropTensorDict,
    RenameTransform,
    Resize,
    RewardScaling,
    RewardSum,
    SerialEnv,
    StepCounter,
    ToTensorImage,
    TransformedEnv,
    set_exploration_type,
)
from canter.modules import MLP, ConvNet, EGreedyModule, LSTMModule, QValueModule


def pendulum(*transforms, **options):
    return TransformedEnv(GymEnv("Pendulum-v1", **options), Compose(*transforms))


def test_an_env_follows_its_compose():
    env = pendulum(RewardSum(reset_keys=["_reset"]))
    held = env.transform
    env.append_transform(StepCounter(2))
    held.insert(0, RewardScaling(1.0, 0.0)).append(InitTracker())
    assert env.transform is held
    assert "is_init" in env.observation_keys
    assert env.rollout(9)["next", "episode_reward"].flatten().tolist() == [1, 2]
    held.clone().append(InitTracker())
    assert len(held) == 4


@pytest.mark.parametrize("insert", [TransformedEnv.insert_transform, lambda env, *args: env.transform.insert(*args)])
def test_an_insertion_that_fails_changes_nothing(insert):
    env, hiding = pendulum(CatFrames(2, -1, ["observation"]), StepCounter(3)), ExcludeTransform("observation")
    with pytest.raises(KeyError, match="CatFrames needs the key 'observation'"):
        insert(env, 0, hiding)
    assert (len(env.transform), hiding.parent, env.rollout(9)["observation"].shape) == (2, None, (3, 6))


def test_what_is_taken_out_still_reaches_the_transforms_that_keep_state_in_it():
    env = pendulum(
        StepCounter(3),
        RewardSum(),
        ExcludeTransform("step_count"),
        RenameTransform(["episode_reward", "reward"], [("so", "far"), "pay"], ["action"], ["torque"]),
    )
    env.check_env_specs()
    steps = env.rollout(6, break_when_any_done=False)
    assert (env.action_key, env.reward_key, "step_count" in steps.keys()) == ("torque", "pay", False)  # noqa: SIM118
    assert_close(steps["next", "so", "far"].view(2, 3), steps["next", "pay"].view(2, 3).cumsum(1))


def test_episodes_start_with_random_steps():
    counts = {pendulum(StepCounter(), NoopResetEnv(3)).reset()["step_count"].item() for _ in range(30)}
    assert counts == {0, 1, 2, 3}
    assert pendulum(StepCounter(), NoopResetEnv(4, random=False)).rollout(1)["step_count"] == 4
    with pytest.raises(RuntimeError, match="Lower noops"):
        pendulum(StepCounter(2), NoopResetEnv(2, random=False)).reset()
    with pytest.raises(ValueError, match="each member its own"):
        pendulum(NoopResetEnv(), num_envs=2)


def test_a_batch_is_reshaped():
    def grid():
        return SerialEnv(2, [lambda n=n: pendulum(StepCounter(n), num_envs=3) for n in (2, 3)])

    flat = TransformedEnv(grid(), BatchSizeTransform(reshape_fn=lambda data: data.reshape(-1)))
    rollouts = []
    for env in (flat, grid()):
        env.set_seed(0)
        rollouts.append(
            env.rollout(5, lambda td: td.set("action", td["observation"][..., :1]), break_when_any_done=False)
        )
    assert (flat.batch_size, flat.action_spec.high.shape) == ((6,), (6, 1))
    assert_close(rollouts[0].to_dict(), rollouts[1].flatten(0, 1).to_dict())
    with pytest.raises(ValueError, match="their order"):
        TransformedEnv(grid(), BatchSizeTransform(reshape_fn=lambda data: data.permute(1, 0)))


def test_crops_are_consecutive_and_keep_to_the_mask():
    steps = torch.arange(6).expand(200, 6)
    data = TensorDict(t=steps, mask=steps < torch.tensor([[3], [6]]).repeat(100, 1), batch_size=[200, 6])
    cropped = RandomCropTensorDict(2, sample_dim=1, mask_key="mask")(data)
    assert (cropped["t"].diff() == 1).all()
    assert [set(cropped["t"][start::2, 0].tolist()) for start in (0, 1)] == [{0, 1}, {0, 1, 2, 3, 4}]
    with pytest.raises(ValueError, match="from a trajectory of 3"):
        RandomCropTensorDict(4, mask_key="mask")(data)


@pytest.mark.filterwarnings("ignore")
def test_a_policy_is_exported_with_its_transforms(tmp_path):
    runtime = pytest.importorskip("onnxruntime")
    transforms = Compose(ToTensorImage(), Resize(12, interpolation="nearest"), GrayScale(), StepCounter())
    network, spec = nn.Sequential(ConvNet(1, num_cells=[4]), MLP(400, 3)), Categorical(3)
    greedy = TensorDictModule(network, ["pixels"], ["action_value"]), QValueModule(spec=spec), EGreedyModule(spec)
    whole = (
        TensorDictSequential(transforms[:-1], *greedy).requires_grad_(False).select_out_keys("action_value", "action")
    )
    first, second = torch.randint(256, (2, 20, 30, 3), dtype=torch.uint8)
    with set_exploration_type("DETERMINISTIC"):
        exported = torch.export.export(whole, args=(), kwargs={"pixels": first}, strict=False)
        torch.onnx.export(whole, kwargs={"pixels": first}, dynamo=True, verbose=False).save(tmp_path / "policy.onnx")
        wanted = whole(pixels=second)
    assert_close(exported.module()(pixels=second), wanted)
    found = runtime.InferenceSession(tmp_path / "policy.onnx").run(None, {"pixels": second.numpy()})
    assert_close(tuple(map(torch.as_tensor, found)), wanted)


def test_a_recurrent_policy_is_exported():
    lstm = LSTMModule(3, 4, num_layers=2, in_keys=["observation", "h", "c"], out_keys=["features", "h", "c"])
    policy = TensorDictSequential(lstm.make_python_based(), TensorDictModule(MLP(4, 1), ["features"], ["action"]))
    given = {
        "observation": torch.randn(3),
        "h": torch.randn(2, 4),
        "c": torch.randn(2, 4),
        "is_init": torch.tensor([False]),
    }
    assert_close(torch.export.export(policy, args=(), kwargs=given, strict=False).module()(**given), policy(**given))


@pytest.mark.parametrize("mode", ["nearest", "nearest-exact"])
def test_nearest_pixels_are_those_that_torch_picks(mode):
    for height, width, *size in torch.randint(1, 220, (300, 4)).tolist():
        image = torch.arange(height * width).view(1, 1, height, width).float()
        resized = Resize(*size, interpolation=mode)(TensorDict(pixels=image))["pixels"]
        assert torch.equal(resized, nn.functional.interpolate(image, size, mode=mode))
