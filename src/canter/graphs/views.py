"""A tensor without its values: where its elements lie in a numbered buffer."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, UntypedStorage

Shape = tuple[int, ...]
COUNTING = -1  # A buffer that holds 0, 1, 2, ... and takes no memory.
GENERATOR = 0  # The buffer that holds the state of torch's default generator.


class View(NamedTuple):
    """The offset and the strides count elements."""

    buffer: int
    offset: int
    shape: Shape
    strides: Shape
    dtype: torch.dtype

    def __repr__(self) -> str:
        return tuple.__repr__(self)  # Short, since tapes are compared and cached by their text.

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def span(self) -> tuple[int, int]:
        """The first byte that it touches, and the one after the last."""
        low = high = self.offset
        for size, stride in zip(self.shape, self.strides, strict=True):
            if not size:
                return 0, 0
            if stride < 0:
                low += (size - 1) * stride
            else:
                high += (size - 1) * stride
        return low * self.dtype.itemsize, (high + 1) * self.dtype.itemsize

    @property
    def is_contiguous(self) -> bool:
        wanted = contiguous_strides(self.shape)
        return all(n == 1 or a == b for n, a, b in zip(self.shape, self.strides, wanted, strict=True))

    def laid_out(self, shape: Iterable[int], strides: Iterable[int], shift: int = 0) -> "View":
        return View(self.buffer, self.offset + shift, tuple(shape), tuple(strides), self.dtype)

    def broadcasting(self) -> "View":
        """With a stride of 0 along each dimension of 1."""
        return self.laid_out(self.shape, [step * (n != 1) for n, step in zip(self.shape, self.strides, strict=True)])

    def expand(self, shape: Shape) -> "View":
        if shape == self.shape:
            return self
        return self.laid_out(shape, (0,) * (len(shape) - len(self.shape)) + self.broadcasting().strides)

    def permute(self, dims: Sequence[int]) -> "View":
        return self.laid_out([self.shape[dim] for dim in dims], [self.strides[dim] for dim in dims])

    def narrow(self, dim: int, start: int, length: int, step: int = 1) -> "View":
        stride = self.strides[dim]
        return self.laid_out(put(self.shape, dim, length), put(self.strides, dim, stride * step), start * stride)

    def select(self, dim: int, index: int) -> "View":
        return self.laid_out(put(self.shape, dim), put(self.strides, dim), index * self.strides[dim])

    def unsqueeze(self, *dims: int) -> "View":
        """`dims` are the new dimensions' places in the result."""
        shape, strides = list(self.shape), list(self.strides)
        for dim in sorted(dims):
            shape.insert(dim, 1)
            strides.insert(dim, 0)
        return self.laid_out(shape, strides)

    def reshape(self, shape: Sequence[int]) -> "View":
        """For a contiguous view."""
        return self.laid_out(shape, contiguous_strides(shape))

    def on(self, storage: UntypedStorage, start: int = 0) -> Tensor:
        """The tensor, given the storage in which the buffer begins at byte `start`."""
        offset = self.offset + start // self.dtype.itemsize
        return torch.empty(0, dtype=self.dtype, device="cpu").set_(storage, offset, self.shape, self.strides)


def put(values: Shape, dim: int, *new: int) -> Shape:
    """`values`, with `new` in place of the one at `dim`."""
    return (*values[:dim], *new, *values[dim + 1 :])


def contiguous_strides(shape: Sequence[int]) -> Shape:
    return tuple(math.prod(shape[dim + 1 :]) for dim in range(len(shape)))


def broadcast(first: Shape, second: Shape) -> Shape:
    if first == second or not second:
        return first
    rank = max(len(first), len(second))
    first, second = ((1,) * (rank - len(shape)) + shape for shape in (first, second))
    return tuple(b if a == 1 else a for a, b in zip(first, second, strict=True))


def overlap(first: tuple[int, int], second: tuple[int, int]) -> bool:
    return first[0] < second[1] and second[0] < first[1]


def views_in(value: object) -> list[View]:
    """Every view in nested tuples."""
    if isinstance(value, View):
        return [value]
    return [view for item in value for view in views_in(item)] if isinstance(value, tuple) else []
