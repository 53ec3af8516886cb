"""Transforms of images, frames, rewards and actions, and the primer."""

import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.wrappers import TransformObservation
from hypothesis import given
from hypothesis import strategies as st
from tensordict import TensorDict
from tensordict.nn import TensorDictModule

import canter.envs
from canter.data import Bounded, Categorical, Composite, NonTensor, Unbounded
from canter.envs import (
    ActionMask,
    CatFrames,
    CatTensors,
    Compose,
    FrameSkipTransform,
    GrayScale,
    GymWrapper,
    ObservationNorm,
    Resize,
    RewardClipping,
    RewardScaling,
    SerialEnv,
    StepCounter,
    TensorDictPrimer,
    ToTensorImage,
    TransformedEnv,
    check_env_specs,
)
from tests.toy_envs import Counting, Masked, Walk


def seen_as(env, space, function):
    return GymWrapper(TransformObservation(env, function, space))


def noisy_screen(length=3):
    space = spaces.Box(0, 255, (12, 10, 3), "uint8", seed=length)
    return seen_as(Counting(length), space, lambda _: space.sample())


def counters(*lengths):
    return SerialEnv(len(lengths), [lambda n=n: GymWrapper(Counting(n)) for n in lengths])


def played(env, *transforms, steps=6, policy=None):
    env = TransformedEnv(env, Compose(*transforms))
    check_env_specs(env)
    data = env.rollout(steps, policy, break_when_any_done=False)
    for step in data.unbind(-1):
        assert env.observation_spec.is_in(step)
        assert env.observation_spec.is_in(step["next"])
        assert env.full_reward_spec.is_in(step["next"])
    return data


@pytest.mark.parametrize(
    "make",
    [
        lambda lib: [lib.ToTensorImage()],
        lambda lib: [lib.ToTensorImage(from_int=False), lib.GrayScale()],
        lambda lib: [lib.ToTensorImage(), lib.CatFrames(3, -3)],
        lambda lib: [lib.CatFrames(2, -1, out_keys=["stack"], padding="constant", padding_value=9)],
        lambda lib: [lib.RewardScaling(0.5, 3.0), lib.RewardClipping(-1, 2.5)],
        lambda lib: [lib.RewardScaling(0.5, 4.0, standard_normal=True), lib.FrameSkipTransform(3)],
        lambda lib: [lib.StepCounter(), lib.InitTracker(), lib.CatTensors(["step_count", "is_init"], del_keys=False)],
    ],
)
def test_transforms_match_torchrl(torchrl, make):
    found = []
    for lib in (canter.envs, torchrl.envs):
        space = spaces.Box(0, 255, (12, 10, 3), "uint8")
        base = lib.GymWrapper(TransformObservation(Counting(3), lambda _, space=space: space.sample(), space))
        env = lib.TransformedEnv(base, lib.Compose(*make(lib)))
        space.seed(0)
        found.append(env.rollout(5, break_when_any_done=False).exclude("action"))
    assert set(found[0].keys(True, True)) == set(found[1].keys(True, True))
    for key, value in found[1].items(True, True):
        torch.testing.assert_close(found[0][key], value, msg=lambda text, key=key: f"{key}: {text}")


@pytest.mark.parametrize("interpolation", ["bilinear", "bicubic", "area", "nearest"])
def test_images_can_stay_uint8(interpolation):
    def pipeline(dtype):
        env = SerialEnv(2, [lambda: noisy_screen(2), lambda: noisy_screen(3)])
        steps = ToTensorImage(dtype=dtype), GrayScale(), Resize(5, 4, interpolation), CatFrames(4, -3)
        return played(env, *steps)["next", "pixels"]

    small, floats = pipeline(torch.uint8), pipeline(None)
    assert (small.dtype, small.shape) == (torch.uint8, (2, 6, 4, 5, 4))
    assert (small - floats * 255).abs().max() < 1.2


@pytest.mark.parametrize("size", [(5, 4), (30, 17)])
def test_resize_matches_pillow(size):
    pillow = pytest.importorskip("PIL.Image")
    image = torch.rand(16, 12)
    expected = np.array(pillow.fromarray(image.numpy()).resize(size[::-1], pillow.Resampling.BILINEAR))
    np.testing.assert_allclose(Resize(*size)(TensorDict(pixels=image[None]))["pixels"][0], expected, atol=1e-5)


def test_cat_frames_restarts_only_the_rows_that_ended():
    # The norm overwrites the stack under its own key, and must not feed back into it.
    data = played(counters(2, 4), CatFrames(3, -1, ["observation"]), ObservationNorm(0.0, 10.0), steps=4)
    assert (data["observation"] / 10).tolist() == [
        [[0, 0, 0], [0, 0, 1], [0, 0, 0], [0, 0, 1]],
        [[0, 0, 0], [0, 0, 1], [0, 1, 2], [1, 2, 3]],
    ]
    assert (data["next", "observation"][0, 1] / 10).tolist() == [0, 1, 2]


def test_cat_frames_is_not_changed_through_what_it_returned():
    env = TransformedEnv(GymWrapper(Counting(9)), CatFrames(3, -1, ["observation"]))
    data = env.reset()
    data["observation"].fill_(7)
    env.rand_step(data)["next", "observation"].fill_(7)
    assert env.rand_step(data.exclude("next"))["next", "observation"].tolist() == [0, 1, 2]


@given(st.lists(st.integers(1, 5), min_size=1, max_size=3), st.integers(1, 4), st.sampled_from(["same", "constant"]))
def test_cat_frames_gives_the_same_on_stored_data(lengths, count, padding):
    def transform():
        return CatFrames(count, -1, ["observation"], padding=padding, padding_value=-1)

    live = TransformedEnv(counters(*lengths), transform()).rollout(7, break_when_any_done=False)
    stored = transform()(counters(*lengths).rollout(7, break_when_any_done=False))
    for key in ("observation", ("next", "observation")):
        assert torch.equal(stored[key], live[key])


def test_cat_tensors_hides_entries_that_the_env_still_needs():
    def act(data):
        return torch.tensor([[2.0], [1.0]])

    data = played(Walk([2]), StepCounter(), CatTensors(), steps=4, policy=act)
    assert not {"x", "step_count"} & {*data.keys(), *data["next"].keys()}
    assert data["observation_vector"].dtype is torch.float32
    assert data["observation_vector"].tolist() == [[[0, 0], [1, 2]] * 2, [[0, 0], [1, 1], [2, 2], [0, 0]]]


def test_cat_tensors_of_scalars_and_stored_data():
    def env():
        return SerialEnv(2, lambda: GymWrapper(Masked(), categorical_action_encoding=True))

    def transform():
        return CatTensors(["cue", "action_mask"], "both", unsqueeze_if_oor=True, sort=False, del_keys=False)

    data = played(env(), transform())
    assert torch.equal(data["both"], torch.cat([data["cue"][..., None], data["action_mask"]], -1))
    assert torch.equal(transform()(data.exclude("both"))["both"], data["both"])
    with pytest.raises(ValueError, match=r"'cue'.*unsqueeze_if_oor"):
        TransformedEnv(env(), CatTensors())


@given(st.lists(st.integers(1, 7), min_size=1, max_size=3), st.integers(1, 5))
def test_frame_skip_gives_each_row_what_it_would_get_alone(lengths, skip):
    env = TransformedEnv(counters(*lengths), Compose(StepCounter(), FrameSkipTransform(skip)))
    data = env.rollout(6, break_when_any_done=False)
    for row, length in zip(data, lengths, strict=True):
        alone = GymWrapper(Counting(length), frame_skip=skip).rollout(6, break_when_any_done=False)
        for key in ("observation", ("next", "observation"), ("next", "reward"), ("next", "done")):
            assert torch.equal(row[key], alone[key])
        assert torch.equal(row["next", "step_count"], alone["next", "observation"].long())


def test_reward_transforms_keep_their_specs_true():
    data = played(Walk(), RewardClipping(-1, 1), FrameSkipTransform(2), policy=lambda data: torch.ones(1), steps=2)
    assert data["next", "reward"].flatten().tolist() == [-2, -1]
    env = TransformedEnv(Walk(), RewardClipping(clamp_max=0.5, out_keys=["clipped"]))
    assert env.full_reward_spec["clipped"] == Bounded(-torch.inf, 0.5, (1,))
    assert RewardScaling(1, 2)(TensorDict(reward=torch.tensor([3])))["reward"].tolist() == [7.0]


@pytest.mark.parametrize("categorical", [False, True])
def test_random_actions_obey_a_mask_of_any_name(categorical):
    def make():
        space = spaces.Dict(legal=spaces.MultiBinary(3))
        return GymWrapper(TransformObservation(Masked(), lambda x: {"legal": x["action_mask"]}, space), categorical)

    data = played(SerialEnv(2, make), ActionMask(mask_key="legal"), steps=30)
    chosen = data["action"] if categorical else data["action"].argmax(-1)
    assert data["legal"].gather(-1, chosen[..., None]).all()
    assert chosen.unique().tolist() == [0, 1, 2]


def test_primer_defaults():
    calls = iter(range(100))
    defaults = {"a": 2.0, ("deep", "b"): lambda: torch.tensor([next(calls)])}
    primer = TensorDictPrimer({"a": Unbounded((2,)), ("deep", "b"): Categorical(100, (1,))}, default_value=defaults)
    env = TransformedEnv(counters(2, 3), Compose(primer, TensorDictPrimer(c=Bounded(4, 5, (2, 1)), random=True)))
    data = env.rollout(4, break_when_any_done=False)
    assert torch.equal(data["a"], torch.full((2, 4, 2), 2.0))
    assert (
        data["deep", "b"][..., 0].tolist() == data["next", "deep", "b"][..., 0].tolist() == [[0, 0, 1, 1], [0, 0, 0, 2]]
    )
    assert data["c"].shape == (2, 4, 1)
    assert data["c"].unique().numel() == 4
    assert ((data["c"] >= 4) & (data["c"] <= 5)).all()
    assert (data["c"].diff(dim=1) != 0).tolist() == data["next", "done"][:, :-1].tolist()  # Drawn at resets alone.
    check_env_specs(env)


@pytest.mark.parametrize("whole", [False, True])
def test_one_function_primes_every_key_and_is_given_the_mask(whole):
    masks = []

    def prime(reset):
        masks.append(reset.tolist())
        rows = torch.arange(2) if whole else reset.nonzero()[:, 0]
        return TensorDict({"n": rows[:, None] + 10 * len(masks), "text": [f"row {i}" for i in rows]}, len(rows))

    specs = Composite(n=Unbounded((2, 1)), text=NonTensor((2,), example_data=""), shape=[2])
    env = TransformedEnv(counters(3, 2), TensorDictPrimer(specs, default_value=prime, single_default_value=True))
    data = env.rollout(4, break_when_any_done=False)
    assert masks == [[True, True], [False, True], [True, False]]
    assert data["n"][..., 0].tolist() == [[10, 10, 10, 30], [11, 11, 21, 21]]
    assert data["text"] == [["row 0"] * 4, ["row 1"] * 4]


@pytest.mark.parametrize("inside", [False, True])
def test_a_policy_updates_what_is_primed(inside):
    def primed(env):
        return TransformedEnv(env, TensorDictPrimer(state=Unbounded((1,)), default_value=5.0))

    members = [lambda n=n: primed(GymWrapper(Counting(n))) for n in (2, 3)]
    env = SerialEnv(2, members) if inside else primed(counters(2, 3))
    policy = TensorDictModule(lambda x: (x + 1, env.action_spec.rand()), ["state"], [("next", "state"), "action"])
    data = env.rollout(4, policy, break_when_any_done=False)
    assert data["state"][..., 0].tolist() == [[5, 6, 5, 6], [5, 6, 7, 5]]
    assert torch.equal(data["next", "state"], data["state"] + 1)
    assert env.step(policy(env.reset()))["next", "state"].tolist() == [[6], [6]]


@pytest.mark.parametrize(
    "make, message",
    [
        (lambda: CatFrames(2, 0), "not negative"),
        (lambda: CatFrames(2, -4), "no dim -4"),
        (lambda: CatFrames(2, -1, ["pixel"]), "Did you mean 'pixels'"),
        (lambda: CatFrames(2, -1, ["reward"]), "reads observations"),
        (lambda: Compose(StepCounter(), CatTensors()), "cannot join"),
        (lambda: GrayScale(), "ToTensorImage"),
        (lambda: Resize(8), "ToTensorImage"),
        (lambda: Resize(8, interpolation="linear"), "bilinear"),
        (lambda: ToTensorImage(True, dtype=torch.uint8), "floating"),
        (lambda: FrameSkipTransform(0), "at least 1"),
        (lambda: RewardClipping(1, -1), "in order"),
        (lambda: RewardScaling(0, 0, standard_normal=True), "finite"),
        (lambda: ActionMask(), "'action_mask'"),
        (lambda: ActionMask(mask_key="pixels"), r"needs \[2\]"),
        (lambda: TensorDictPrimer(a=Unbounded(), default_value={"b": 1}), "the keys"),
        (lambda: TensorDictPrimer(a=Unbounded(), default_value=torch.ones(3)), r"'a' has shape \[3\]"),
        (lambda: TensorDictPrimer(a=Unbounded(), default_value=lambda _: {}, single_default_value=True), "'a'"),
    ],
)
def test_bad_arguments_are_named(make, message):
    with pytest.raises((ValueError, KeyError), match=message):
        TransformedEnv(noisy_screen(), make()).reset()
