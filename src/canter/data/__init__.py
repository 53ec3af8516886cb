"""Specs, replay and datasets."""

from canter.data.composite import Composite
from canter.data.non_tensor import NonTensor
from canter.data.specs import Binary, Bounded, Categorical, MultiCategorical, OneHot, TensorSpec, Unbounded

__all__ = [
    "Binary",
    "Bounded",
    "Categorical",
    "Composite",
    "MultiCategorical",
    "NonTensor",
    "OneHot",
    "TensorSpec",
    "Unbounded",
]
