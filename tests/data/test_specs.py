import pytest
import torch
from tensordict import TensorDict

from canter.data import (
    Binary,
    Bounded,
    Categorical,
    Composite,
    MultiCategorical,
    NonTensor,
    OneHot,
    Unbounded,
)

SPECS = [
    Bounded(-1, 2, (3,)),
    Bounded([0, -torch.inf, -torch.inf], [torch.inf, 5, torch.inf]),
    Bounded(-3.4e38, 3.4e38, (2,)),
    Bounded(0, 255, (2, 2), dtype=torch.uint8),
    Bounded(0, 2**63 - 1, (1,), dtype=torch.int64),
    Unbounded((2,), dtype=torch.float64),
    Unbounded((), dtype=torch.int32),
    Categorical(4),
    Categorical(2, (1,), dtype=torch.bool),
    OneHot(3),
    MultiCategorical([2, 5]),
    Binary(3),
]


@pytest.mark.parametrize("spec", SPECS, ids=repr)
def test_every_operation_keeps_to_the_spec(spec):
    drawn = spec.rand((50,))
    assert drawn.shape == (50, *spec.shape)
    assert spec.is_in(drawn)
    assert drawn.double().isfinite().all()
    assert drawn.double().std(0).min() > 0
    assert torch.equal(spec.project(drawn), drawn)
    assert spec.is_in(spec.project(torch.randn(50, *spec.shape) * 300))
    assert (spec.zero().shape, spec.zero().dtype) == (spec.shape, spec.dtype)
    assert not spec.zero().any()
    wide = spec.expand(4, *spec.shape)
    assert wide.is_in(wide.rand())
    assert not wide.is_in(spec.rand((3,)))
    assert spec.clone() == spec != wide
    assert spec.to("meta").zero().is_meta


@pytest.mark.parametrize(
    "spec, value",
    [
        (Bounded(0, 1, (1,)), torch.tensor([1.5])),
        (Bounded(0, 1, (1,)), torch.tensor([0.5], dtype=torch.float64)),
        (Unbounded((1,)), torch.tensor([torch.nan])),
        (Categorical(3), torch.tensor(3)),
        (OneHot(2), torch.tensor([True, True])),
        (OneHot(2), torch.tensor([False, False])),
        (MultiCategorical([2, 5]), torch.tensor([2, 2])),
        (Binary(1), torch.tensor([2], dtype=torch.int8)),
    ],
)
def test_non_members(spec, value):
    assert not spec.is_in(value)


@pytest.mark.parametrize(
    "spec, value, nearest",
    [
        (Bounded(-1, 2, (3,)), [-5, 0.5, 9], [-1, 0.5, 2]),
        (Bounded(0, 9, (3,), dtype=torch.int64), [-1, 2.6, 11], [0, 3, 9]),
        (Unbounded((2,)), [-1e6, 0.5], [-1e6, 0.5]),
        (Categorical(4, (3,)), [-1, 1.6, 7], [0, 2, 3]),
        (MultiCategorical([2, 5]), [9, 9], [1, 4]),
        (Binary(3), [-1, 0.4, 0.6], [0, 0, 1]),
        (OneHot(3), [0.1, 0.7, 0.2], [False, True, False]),
    ],
)
def test_projection_gives_the_nearest_member(spec, value, nearest):
    assert spec.project(torch.tensor(value)).tolist() == nearest


def test_integer_draws_are_uniform_and_include_both_bounds():
    counts = (Bounded(-1, 2, (), dtype=torch.int64).rand((8000,)) + 1).bincount()
    assert counts.tolist() == pytest.approx([2000] * 4, rel=0.08)


def test_changing_dtype_converts_the_bounds():
    assert Bounded(0, 1, (2,), dtype=torch.float64).to(torch.float32) == Bounded(0, 1, (2,))


@pytest.mark.parametrize(
    "make, message",
    [
        (lambda: Bounded(1, 0), "low must not exceed high"),
        (lambda: Categorical(0), "at least one choice"),
        (lambda: OneHot(3, (2,)), "must end in n=3"),
        (lambda: Bounded([0, 0], 1, (3,)), r"\[2\] cannot expand to \[3\]"),
        (Binary, "needs n or a shape"),
    ],
)
def test_impossible_specs_are_refused(make, message):
    with pytest.raises(ValueError, match=message):
        make()


def test_composite():
    spec = Composite({"a": Bounded(0, 1, (2,)), ("b", "c"): Categorical(3), "text": NonTensor((), example_data="hi")})
    wide = spec.expand(4)
    assert wide.keys(True, True) == ["a", ("b", "c"), "text"]
    assert (wide["b"].shape, wide["a"].shape) == ((4,), (4, 2))
    assert wide.is_in(wide.rand())
    assert spec.zero()["text"] == "hi"
    assert not wide.is_in(wide.rand().exclude("a"))
    outside = TensorDict({"a": torch.tensor([2.0, 0.5]), ("b", "c"): torch.tensor(7), "text": "x"})
    assert spec.is_in(spec.project(outside))
    assert (spec.project(outside)["a"].tolist(), spec.project(outside)["b", "c"]) == ([1, 0.5], 2)
    assert spec.project(outside) is outside
    copy = spec.clone()
    del copy["b", "c"]
    assert ("b", "c") in spec
    assert ("b", "c") not in copy
    with pytest.raises(ValueError, match=r"'d'.*batch size"):
        wide["d"] = Unbounded((3,))
