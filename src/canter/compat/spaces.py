"""The classes of a spec's `space`, which in Canter is the spec itself."""

from canter.data import Bounded, Categorical, OneHot, Unbounded

__all__ = ["CategoricalBox", "ContinuousBox"]

CategoricalBox, ContinuousBox = Categorical | OneHot, Bounded | Unbounded
