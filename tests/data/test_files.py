import json

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from canter.data.files import load_state, save_state
from canter.errors import InputError

FORMAT = {"kind": "thing", "version": 1}
PLAIN = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(),
    lambda inner: (
        st.lists(inner)
        | st.tuples(inner, inner)
        | st.dictionaries(st.sampled_from(["tensor", "dict", 1, ("a", "b")]), inner)
    ),
    max_leaves=8,
)


@given(PLAIN)
def test_plain_data_round_trips(tmp_path, state):
    save_state(tmp_path, state, **FORMAT)
    assert load_state(tmp_path, **FORMAT) == state
    assert len(list(tmp_path.iterdir())) == 2


def test_tensors_round_trip_even_if_they_share_memory(tmp_path):
    base = torch.randn(4, 3)
    state = {
        "a": base,
        "same": base,
        "view": base.T[1:],
        "a/0": base.bfloat16(),
        "list": [base > 0, np.arange(3)],
    }
    save_state(tmp_path, state, **FORMAT)
    torch.testing.assert_close(load_state(tmp_path, **FORMAT), state)


def test_an_object_is_refused_by_name_and_the_old_save_stands(tmp_path):
    save_state(tmp_path, 1, **FORMAT)
    with pytest.raises(TypeError, match="state/odd"):
        save_state(tmp_path, {"odd": object()}, **FORMAT)
    assert load_state(tmp_path, **FORMAT) == 1


@pytest.mark.parametrize("pattern", ["*.json", "*.safetensors"])
@pytest.mark.parametrize("damage", [lambda raw: raw[:-9], lambda raw: raw.replace(b"777", b"778"), lambda raw: b""])
def test_damage_is_noticed(tmp_path, pattern, damage):
    save_state(tmp_path, [777, torch.tensor(list(b"777"), dtype=torch.uint8)], **FORMAT)
    (path,) = tmp_path.glob(pattern)
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(InputError, match="damaged"):
        load_state(tmp_path, **FORMAT)


def test_other_kinds_and_newer_versions_are_refused(tmp_path):
    save_state(tmp_path, 1, kind="thing", version=2)
    assert json.loads((tmp_path / "state.json").read_text())["version"] == 2
    with pytest.raises(InputError, match="Upgrade"):
        load_state(tmp_path, **FORMAT)
    with pytest.raises(InputError, match="not a checkpoint"):
        load_state(tmp_path, kind="checkpoint", version=2)
