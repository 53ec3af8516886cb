import json

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from canter.data.datasets.unity.demo import read_demo, read_unity_demo
from canter.data.datasets.unity.sensors import Sensor
from canter.data.datasets.unity.wire import parse
from canter.envs import UnityMLAgentsEnv
from canter.errors import InputError
from tests.envs.libs.unity import wire
from tests.envs.libs.unity.conftest import stand_in  # noqa: F401

pytest.importorskip("google.protobuf")
# For each recording: its alignment, and how many transitions that leaves.
RECORDINGS = {
    "Expert3DBall.demo": ("after", 548),
    "ExpertBasic.demo": ("after", 72),
    "ExpertBouncer.demo": ("after", 95),
    "ExpertFood.demo": ("before", 3732 - 3),
    "ExpertGridWorld.demo": ("before", 52 - 13),
}


@pytest.fixture(params=RECORDINGS)
def recording(request, shared):
    folder = shared / "unity" / "demos"
    return folder / request.param, json.loads((folder / "expected.json").read_text())[request.param]


def check_records(expected, sensors, reward, done, truncated, forbidden):
    """All of a recording's records, a row each."""
    stored = [x.transpose(0, 2, 3, 1) if x.ndim == 4 else x for x in sensors]
    assert [list(x.shape) for x in stored] == [[expected["records"], *x] for x in expected["observation_shapes"]]
    assert [x.sum(dtype=np.float64) for x in stored] == pytest.approx(expected["observation_sums"], rel=1e-12)
    assert [x[0].flatten()[:8].tolist() for x in stored] == expected["first_record"]["observations_first_8"]
    assert reward.sum(dtype=np.float64) == pytest.approx(expected["reward_sum"], rel=1e-12)
    assert np.flatnonzero(done).tolist() == expected["done_indices"]
    assert truncated.sum() == expected["max_step_records"]
    assert forbidden == expected["forbidden_actions_in_decision_records"]
    if "image_layout" in expected:
        assert sensors[0].sum((0, 2, 3), dtype=np.float64) == pytest.approx(expected["image_channel_sums"], rel=1e-12)
        assert sensors[0][0, :, 32, 42].tolist() == expected["first_record"]["pixel_row32_col42"]


def test_recordings_decode_to_their_expected_values(recording):
    path, expected = recording
    demo = read_demo(path)
    seen, outcomes, actions = dict(demo.observations), demo.outcomes, demo.actions["action"]
    forbidden = (~seen.pop("action_mask", np.ones(1, bool))).sum()
    check_records(expected, list(seen.values()), *(outcomes[k] for k in ("reward", "done", "truncated")), forbidden)
    assert {name: getattr(demo.meta, name) for name in expected["meta"]} == expected["meta"]
    behavior = demo.behavior
    assert (behavior.name, behavior.continuous) == (expected["behavior_name"], expected["continuous_size"])
    assert list(behavior.branches) == expected["discrete_branches"]
    assert (len(set(demo.agent_ids)), demo.agent_ids[0]) == (expected["distinct_agent_ids"], expected["first_agent_id"])
    assert np.ravel(actions.sum(0, dtype=np.float64)) == pytest.approx(expected["action_sums"], rel=1e-12)
    assert np.ravel(actions[0]).tolist() == expected["first_record"]["action"]
    assert np.flatnonzero(~demo.has_action).tolist() == expected["records_without_action"]
    assert (demo.alignment(), len(read_unity_demo(path))) == RECORDINGS[path.name]


def test_recordings_replay_over_grpc(recording, stand_in):  # noqa: F811
    path, expected = recording
    with UnityMLAgentsEnv(stand_in("replay", path, journal=False).path, probe_steps=0) as env:
        steps = env.rollout(expected["records"] - 1)
    name = expected["behavior_name"]
    first, rest = steps[name][:1, 0], steps["next", name][:, 0]
    keys = [key for key in first.keys(True, True) if "observation" in key]
    sensors = [torch.cat([first[key], rest[key]]).numpy() for key in keys]
    signals = [np.append(0, rest[key].numpy()) for key in ("reward", "done", "truncated")]
    forbidden = sum(int((~part["action_mask"]).sum()) for part in (first, rest) if "action_mask" in part)
    check_records(expected, sensors, *signals, forbidden)


def test_the_guessed_alignment_is_the_one_that_the_recordings_bear_out(shared):
    def both(name):
        return [read_unity_demo(shared / "unity" / "demos" / name, alignment=how) for how in ("auto", "after")]

    broken = [(~d["action_mask"].gather(1, d["action"][:, None])).sum().item() for d in both("ExpertGridWorld.demo")]
    assert broken[0] == 0 < broken[1]
    # The laser that an action fires shows in the observation that follows it.
    fired = [d["next", "observation", "1"][d["action"][:, 3] == 1, 3].mean() for d in both("ExpertFood.demo")]
    assert fired[0] > 0.6 > 0.2 > fired[1]


def made_demo(version=1, **changes):
    """Two episodes of a newer recorder, with mixed actions and a camera. Record i has the reward i."""
    pairs = []
    for i, (done, action) in enumerate([(False, 0), (False, 1), (True, 2), (False, 0), (False, 3)]):
        camera = wire.observation([3, 1, 2], pngs=wire.png([[[i, 51]]] * 3), name="eye")
        sensors = [camera, wire.observation([1], changes.get("values", [i]), name="clock")]
        info = wire.agent_info(8, sensors, reward=i, done=done, truncated=done, group_reward=2 * i)
        pairs.append((info, wire.reals(6, [action / 4]) + wire.numbers(7, [action, changes.get("choice", 0)])))
    return wire.demo(wire.brain("Made?team=0", 1, [4, 2]), pairs, version)


def test_transitions_under_each_alignment(tmp_path):
    (path := tmp_path / "made.demo").write_bytes(made_demo() + b"\x08\x01 stray bytes")
    data = read_unity_demo(path)
    assert data["observation", "clock"].flatten().tolist() == [0, 1, 3]
    assert data["discrete_action"].tolist() == [[1, 0], [2, 0], [3, 0]]
    assert data["continuous_action"].flatten().tolist() == [0.25, 0.5, 0.75]
    assert data["next", "reward"].flatten().tolist() == [1, 2, 4]
    assert data["next", "group_reward"].flatten().tolist() == [2, 4, 8]
    assert data["next", "truncated"].flatten().tolist() == [False, True, False]
    assert not data["next", "terminated"].any()
    assert data["collector", "traj_ids"].tolist() == [0, 0, 1]
    torch.testing.assert_close(data["next", "observation", "eye"][2], torch.tensor([[[4 / 255, 0.2]]] * 3))
    assert read_unity_demo(path, alignment="after")["discrete_action"][:, 0].tolist() == [0, 1, 2, 0]
    with pytest.raises(InputError, match="Did you mean 'before'"):
        read_unity_demo(path, alignment="befor")


def test_cut_off_and_foreign_files_are_refused_with_an_offset(tmp_path):
    whole, path = made_demo(), tmp_path / "bad.demo"
    offsets = []
    for size in range(len(whole)):
        path.write_bytes(whole[:size])
        with pytest.raises(InputError, match=r"at offset \d+") as caught:
            read_unity_demo(path)
        offsets.append(int(str(caught.value).split("offset ")[1].split(",")[0]))
    assert offsets == sorted(offsets)
    assert len(set(offsets)) == 7  # The header, the parameters and five records.
    for data, message in [
        (wire.png([[[0] * 99]] * 3), "offset 0"),
        (b"version https://git-lfs.github.com/spec/v1\n" * 4, "offset 0"),
        (bytes(100), "offset 0"),
        (made_demo(version=2), "version is 2"),
        (made_demo(values=[1, 2]), f"offset {sorted(set(offsets))[2]}, .* holds 2 values"),
        (made_demo(choice=2), "is not an action"),
    ]:
        path.write_bytes(data)
        with pytest.raises(InputError, match=message):
            read_unity_demo(path)
    with pytest.raises(InputError, match="Cannot read"):
        read_unity_demo(tmp_path / "absent.demo")


@given(st.lists(st.tuples(st.integers(0, len(made_demo()) - 1), st.integers(0, 255)), min_size=1, max_size=4))
def test_damaged_bytes_give_data_or_a_clear_error(tmp_path_factory, damage):
    data = bytearray(made_demo())
    for position, value in damage:
        data[position] = value
    (path := tmp_path_factory.getbasetemp() / "damaged.demo").write_bytes(data)
    try:
        outcome = len(read_unity_demo(path)) <= 4
    except InputError as error:
        outcome = "offset" in str(error)
    assert outcome


@pytest.mark.parametrize(
    "sent, version, shape",
    [
        (wire.observation([3, 3, 4], pngs=wire.png([[[0] * 3] * 3] * 3)), "3.0.0", (4, 3, 3)),
        (wire.observation([6, 5, 4], axes=[2, 2, 1]), "3.0.0", (4, 6, 5)),
        (wire.observation([6, 5, 4], axes=[1, 2, 2]), "2.0.1", (6, 5, 4)),
        (wire.observation([84, 84, 3]), "4.0.0", (3, 84, 84)),
        (wire.observation([6, 5, 4]), "3.0.0-exp.1", (6, 5, 4)),
        (wire.observation([6, 5, 4]), "2.3.0", (4, 6, 5)),
    ],
    ids=["png", "axes last", "axes first", "shape", "new package", "old package"],
)
def test_evidence_for_an_images_axis_order(sent, version, shape):
    assert Sensor.of(parse("Observation", sent), version).shape == shape


def test_a_png_signature_among_the_pixels_does_not_split_the_image():
    spelt = np.frombuffer(b"\x89PNG\r\n\x1a\nIEND", np.uint8).reshape(1, 4, 3).transpose(2, 0, 1)
    sent = parse("Observation", wire.observation([6, 1, 4], pngs=wire.png(spelt.tolist()) * 2))
    decoded = Sensor.of(sent, "3.0.0").decode([sent])
    np.testing.assert_allclose(decoded[0] * 255, np.concatenate([spelt, spelt]), atol=1e-4)
