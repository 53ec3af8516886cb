import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tensordict import TensorDict

from canter.data import from_bytes, to_bytes
from canter.data.encoding import DTYPES
from canter.errors import InputError


def bits(tensor):
    return tensor.contiguous().reshape(-1).view(torch.uint8).tolist() if tensor.numel() else []


@pytest.mark.filterwarnings("ignore:ComplexHalf")
@pytest.mark.parametrize("dtype", DTYPES.values())
def test_every_dtype_keeps_its_bits(dtype):
    whole = torch.randint(2 if dtype is torch.bool else 256, (3, 4 * dtype.itemsize), dtype=torch.uint8).view(dtype)
    for tensor in (whole, whole.T, whole[1, 2], whole[:0], whole[1:, ::2], whole[:1].expand(2, 4)):
        back = from_bytes(to_bytes(tensor))
        assert (back.dtype, back.shape, bits(back)) == (dtype, tensor.shape, bits(tensor))


def test_the_format_is_fixed():
    encoded = b"CT\x01\x04" + b"\x01\0\0\0" + b"\x02\0\0\0\0\0\0\0" + b"\x01\0\xfe\xff"
    assert to_bytes(torch.tensor([1, -2], dtype=torch.int16)) == encoded
    from_bytes(encoded).zero_()
    assert from_bytes(encoded).tolist() == [1, -2]


def test_lazy_views_and_gradients():
    tensor = torch.randn(3, dtype=torch.complex64, requires_grad=True).conj()
    assert torch.equal(from_bytes(to_bytes(tensor)), tensor)


def test_trees():
    data = TensorDict(agents=TensorDict(x=torch.randn(2, 3), batch_size=[2, 3]), name="a", batch_size=[2])
    back = from_bytes(to_bytes({"data": data, 1: (np.arange(3)[::-1], b"\0", None)}))
    assert (back["data"]["agents"].shape, list(back["data"]["name"])) == ((2, 3), ["a", "a"])
    assert torch.equal(back["data"]["agents", "x"], data["agents", "x"])
    assert (back[1][0].tolist(), *back[1][1:]) == ([2, 1, 0], b"\0", None)


@pytest.mark.parametrize(
    "odd, name", [({1}, "set"), (torch.eye(2).to_sparse(), "sparse"), (np.array(["a"]), "ndarray")]
)
def test_what_cannot_be_encoded_is_refused_by_name(odd, name):
    with pytest.raises(TypeError, match=f"/odd.*{name}"):
        to_bytes({"odd": odd})
    with pytest.raises(TypeError, match=name):
        to_bytes(odd)


@given(st.sampled_from([torch.ones(2, 3), {"a": torch.ones(2), "b": [1]}]), st.data())
def test_damaged_bytes_give_a_clear_error(value, data):
    encoded = to_bytes(value)
    cut = data.draw(st.integers(0, len(encoded) - 1))
    for damaged in (encoded[:cut], encoded + b"\0", b"XX" + encoded[2:]):
        with pytest.raises(InputError, match="cannot be decoded"):
            from_bytes(damaged)
    with pytest.raises(InputError, match="newer Canter"):
        from_bytes(b"CT\x02" + encoded[3:])
