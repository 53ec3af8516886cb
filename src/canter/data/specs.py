"""Specs: the shape, dtype and set of values of one leaf."""

import copy
from collections.abc import Callable, Sequence
from types import EllipsisType
from typing import Any, SupportsInt, TypeVar

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor
from torch.nn.functional import one_hot

Shape = int | Sequence[int]
Device = torch.device | str | None
_Part = int | slice | EllipsisType | Tensor | list[int] | None
Index = _Part | tuple[_Part, ...]
SpecT = TypeVar("SpecT", bound="TensorSpec")


def as_size(shape: Shape | None) -> torch.Size:
    if shape is None:
        return torch.Size()
    return torch.Size([shape] if isinstance(shape, int | np.integer) else shape)


def expanded(shape: torch.Size, wanted: tuple[Any, ...]) -> torch.Size:
    """The shape that `expand(*wanted)` gives, by the rules of `Tensor.expand`."""
    target = as_size(wanted[0] if len(wanted) == 1 else wanted)
    try:
        return torch.empty(shape, device="meta").expand(target).shape
    except RuntimeError:
        raise ValueError(f"A spec of shape {list(shape)} cannot expand to {list(target)}.") from None


class TensorSpec:
    """What all leaf specs share. Members have `shape`, of `ndim` dimensions, and `dtype`, and are made on `device`.

    The defaults are the CPU and torch's default dtype. The `shape` given to `rand` and `zero` goes in front of the
    spec's, and `clone` makes a deep copy.
    """

    def __init__(self, shape: Shape | None, device: Device, dtype: torch.dtype | None) -> None:
        self.shape = as_size(shape)
        self.device = torch.device(device or "cpu")
        self.dtype = dtype or torch.get_default_dtype()

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def space(self: SpecT) -> SpecT:
        """The spec itself, so that TorchRL's `spec.space.low` and `spec.space.n` work."""
        return self

    def rand(self, shape: Shape = ()) -> Tensor:
        """A random member."""
        return self._rand(as_size(shape) + self.shape).to(self.dtype)

    def zero(self, shape: Shape = ()) -> Tensor:
        return torch.zeros(as_size(shape) + self.shape, dtype=self.dtype, device=self.device)

    def is_in(self, value: Tensor) -> bool:
        """Whether `value`, which may have extra leading dimensions, has this dtype and only members."""
        fits = value.ndim >= self.ndim and value.shape[value.ndim - self.ndim :] == self.shape
        return fits and value.dtype == self.dtype and bool(self._members(value).all())

    def project(self, value: Tensor) -> Tensor:
        """The member nearest to `value`."""
        return self._project(value).to(self.dtype)

    def expand(self: SpecT, *shape: Shape) -> SpecT:
        """A copy with a larger `shape`, given whole: `spec.expand(8, *spec.shape)`."""
        spec = self.clone()
        spec.shape = expanded(self.shape, shape)
        return spec

    def __getitem__(self: SpecT, index: Index) -> SpecT:
        """The spec of a member's part at `index`."""
        part = reshaped(self, lambda tensor: tensor[index])
        if isinstance(self, OneHot) and part.shape[-1:] != (self.n,):
            raise IndexError(f"The last dimension of {self} cannot be indexed.")
        return part

    def clone(self: SpecT) -> SpecT:
        return copy.deepcopy(self)

    def to(self: SpecT, dest: torch.dtype | torch.device | str) -> SpecT:
        """A copy on the device `dest`, or of that dtype."""
        spec = self.clone()
        if isinstance(dest, torch.dtype):
            spec.dtype = dest
        else:
            spec.device = torch.device(dest)
        return spec

    def _rand(self, shape: torch.Size) -> Tensor:
        raise NotImplementedError

    def _members(self, value: Tensor) -> Tensor:
        return self._project(value) == value  # Never so for NaN.

    def _project(self, value: Tensor) -> Tensor:
        return value

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, TensorSpec) or type(other) is not type(self):
            return False
        return (self.shape, self.dtype, self.device) == (other.shape, other.dtype, other.device) and all(
            torch.equal(mine, theirs) if isinstance(mine, Tensor) else mine == theirs
            for mine, theirs in zip(fields_of(self).values(), fields_of(other).values(), strict=True)
        )

    def __repr__(self) -> str:
        fields = {**fields_of(self), "shape": list(self.shape), "dtype": self.dtype}
        return f"{type(self).__name__}({', '.join(f'{k}={_brief(v)}' for k, v in fields.items())})"


def fields_of(spec: TensorSpec) -> dict[str, Any]:
    """The constructor's arguments, besides shape, device and dtype."""
    if isinstance(spec, Bounded):
        return {"low": spec.low, "high": spec.high}
    if isinstance(spec, MultiCategorical):
        return {"nvec": spec.nvec}
    return {"n": spec.n} if isinstance(spec, Categorical | OneHot) else {}


def reshaped(spec: SpecT, change: Callable[[Tensor], Tensor]) -> SpecT:
    """The spec of its members after a `change` that only picks or moves elements."""
    result = spec.clone()
    result.shape = change(torch.zeros((), dtype=torch.bool).expand(spec.shape)).shape
    for name in vars(spec).keys() & {"_low", "_high", "_nvec"}:
        setattr(result, name, change(getattr(spec, name).expand(spec.shape)).clone())
    return result


def first_element(spec: SpecT, dims: int) -> SpecT:
    """The spec of the first element along the leading `dims` dimensions."""
    return reshaped(spec, lambda tensor: tensor[(0,) * dims])


def _brief(value: object) -> str:
    if not isinstance(value, Tensor):
        return str(value)
    flat = value.cpu().double().flatten().numpy() if value.is_floating_point() else value.cpu().flatten().numpy()
    if flat.size and (flat == flat[0]).all():
        return f"{flat[0]:g}"
    return np.array2string(flat, separator=", ", threshold=8, precision=4, max_line_width=1000)


class Bounded(TensorSpec):
    """Values from `low` to `high`, both included. A bound may be infinite."""

    def __init__(
        self,
        low: ArrayLike | Tensor,
        high: ArrayLike | Tensor,
        shape: Shape | None = None,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(shape, device, dtype)
        self._low, self._high = (torch.as_tensor(bound, dtype=self.dtype).clone() for bound in (low, high))
        own = torch.broadcast_tensors(self._low, self._high)[0].shape  # `broadcast_shapes` would import SymPy.
        if shape is None:
            self.shape = own
        expanded(own, (self.shape,))
        if not (self.low <= self.high).all():
            raise ValueError(f"low must not exceed high, but low={_brief(self.low)}, high={_brief(self.high)}.")

    @property
    def low(self) -> Tensor:
        return self._low.to(self.device, self.dtype).expand(self.shape)

    @property
    def high(self) -> Tensor:
        return self._high.to(self.device, self.dtype).expand(self.shape)

    def _rand(self, shape: torch.Size) -> Tensor:
        low, high = self.low, self.high
        if not self.dtype.is_floating_point:
            share = torch.rand(shape, dtype=torch.float64, device=self.device)
            offset = (share * (high.double() - low.double() + 1)).floor()
            return (low.double() + offset).long().clamp(low.long(), high.long())
        share = torch.rand(shape, dtype=self.dtype, device=self.device)
        value = low * (1 - share) + high * share
        if not (low.is_cpu and low.isfinite().all() and high.isfinite().all()):  # Looking would wait for a GPU.
            normal = torch.randn_like(share)
            open_ended = torch.where(
                low.isfinite(), low + normal.abs(), torch.where(high.isfinite(), high - normal.abs(), normal)
            )
            value = torch.where(low.isfinite() & high.isfinite(), value, open_ended)
        return value.clamp(low, high)

    def _members(self, value: Tensor) -> Tensor:
        return (value >= self.low) & (value <= self.high)

    def _project(self, value: Tensor) -> Tensor:
        if value.is_floating_point() and not self.dtype.is_floating_point:
            value = value.round()
        return value.clamp(self.low, self.high)


class Unbounded(TensorSpec):
    """Any value of the dtype but NaN."""

    def __init__(self, shape: Shape = (1,), device: Device = None, dtype: torch.dtype | None = None) -> None:
        super().__init__(shape, device, dtype)

    def _rand(self, shape: torch.Size) -> Tensor:
        if self.dtype.is_floating_point:
            return torch.randn(shape, dtype=self.dtype, device=self.device)
        if self.dtype is torch.bool:
            return torch.randint(2, shape, device=self.device)
        limits = torch.iinfo(self.dtype)
        return torch.randint(limits.min, min(limits.max + 1, 2**63 - 1), shape, device=self.device)


class _Indices(TensorSpec):
    # Whole numbers from 0 up to, but not including, `_count()`.

    def _count(self) -> int | Tensor:
        raise NotImplementedError

    def _rand(self, shape: torch.Size) -> Tensor:
        return (torch.rand(shape, dtype=torch.float64, device=self.device) * self._count()).long()

    def _project(self, value: Tensor) -> Tensor:
        whole = value.round() if value.is_floating_point() else value
        return whole.long().clamp_min(0).clamp_max(self._count() - 1)


def _positive(n: SupportsInt) -> int:
    if int(n) < 1:
        raise ValueError(f"A discrete spec needs at least one choice, but n={n}.")
    return int(n)


def _ending_in(n: int, shape: Shape | None) -> torch.Size:
    size = as_size(n if shape is None else shape)
    if size[-1:] != (n,):
        raise ValueError(f"The shape must end in n={n}, but is {list(size)}.")
    return size


class Categorical(_Indices):
    """One of `n` choices, as an index."""

    def __init__(
        self, n: int, shape: Shape | None = None, device: Device = None, dtype: torch.dtype = torch.int64
    ) -> None:
        super().__init__(shape, device, dtype)
        self.n = _positive(n)

    def _count(self) -> int:
        return self.n


class MultiCategorical(_Indices):
    """Several choices, each an index below its entry of `nvec`."""

    def __init__(
        self,
        nvec: ArrayLike | Tensor,
        shape: Shape | None = None,
        device: Device = None,
        dtype: torch.dtype = torch.int64,
    ) -> None:
        self._nvec = torch.atleast_1d(torch.as_tensor(nvec, dtype=torch.int64)).clone()
        _positive(self._nvec.min())
        super().__init__(self._nvec.shape if shape is None else shape, device, dtype)
        expanded(self._nvec.shape, (self.shape,))

    @property
    def nvec(self) -> Tensor:
        return self._nvec.to(self.device).expand(self.shape)

    def _count(self) -> Tensor:
        return self.nvec


class Binary(_Indices):
    """`n` bits."""

    def __init__(
        self,
        n: int | None = None,
        shape: Shape | None = None,
        device: Device = None,
        dtype: torch.dtype = torch.int8,
    ) -> None:
        if n is None and shape is None:
            raise ValueError("Binary needs n or a shape.")
        super().__init__(shape if n is None else _ending_in(n, shape), device, dtype)

    @property
    def n(self) -> int:
        return self.shape[-1] if self.shape else 1

    def _count(self) -> int:
        return 2


class OneHot(TensorSpec):
    """One of `n` choices, as a vector with a single 1."""

    def __init__(
        self, n: int, shape: Shape | None = None, device: Device = None, dtype: torch.dtype = torch.bool
    ) -> None:
        self.n = _positive(n)
        super().__init__(_ending_in(self.n, shape), device, dtype)

    def _rand(self, shape: torch.Size) -> Tensor:
        return one_hot(torch.randint(self.n, shape[:-1], device=self.device), self.n)

    def _project(self, value: Tensor) -> Tensor:
        return one_hot(value.double().argmax(-1), self.n)
