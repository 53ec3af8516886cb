"""Random numbers, made from the default generator's own stream in the way that torch makes them.

A replay so draws what the function would have, and seeding, saving and restoring the generator all apply to it.
"""

import torch

from canter.graphs.elementary import cos_and_sin, log, log1p, sqrt
from canter.graphs.expressions import FLOATS, Expr, checked, load, where
from canter.graphs.lowering.builder import Builder, Unsupported, rule
from canter.graphs.lowering.reductions import extreme
from canter.graphs.nodes import Routine
from canter.graphs.views import Shape

_BLOCK = 16  # torch makes normal numbers in blocks of 16, or one at a time if there are fewer.
_WIDE_RANGE = 1 << 28  # From here on, an integer takes two words.


def _shape(builder: Builder, generator: object) -> Shape:
    """torch fills other layouts in other orders, and a user's own generator is not ours to read."""
    if generator is not None or not builder.out.is_contiguous:
        raise Unsupported
    return builder.out.shape


def _drawn(builder: Builder, routine: str, shape: Shape, dtype: torch.dtype) -> Expr:
    view = builder.temporary(shape, dtype)
    builder.add(Routine(routine, [builder.generator], [view, builder.generator]))
    return load(view)


def _bits(builder: Builder, shape: Shape, wide: bool) -> Expr:
    """32 random bits for each element, or 64, as an int64."""
    if not wide:
        return _drawn(builder, "words", shape, torch.int32).to(torch.int64) & 0xFFFFFFFF
    pairs = _drawn(builder, "words", (*shape, 2), torch.int32).view
    high, low = (load(pairs.select(len(shape), index)).to(torch.int64) for index in (0, 1))
    return high << 32 | low & 0xFFFFFFFF


def _unit(builder: Builder, shape: Shape, dtype: torch.dtype) -> Expr:
    """Uniform on [0, 1)."""
    if dtype is torch.float32:
        return (_drawn(builder, "words", shape, torch.int32) & (1 << 24) - 1).to(dtype) * 2.0**-24
    return (_bits(builder, shape, True) & (1 << 53) - 1).to(dtype) * 2.0**-53


@rule("rand", "rand_like")
def _rand(builder: Builder, _: object, *, generator: object = None, **options: object) -> Expr:
    return _unit(builder, _shape(builder, generator), builder.out.dtype)


@rule("uniform")
def _uniform(builder: Builder, x: Expr, low: float = 0, high: float = 1, *, generator: object = None) -> Expr:
    value = _unit(builder, _shape(builder, generator), x.dtype) * (x.like(high) - low) + low
    return where(value.eq(high), low, value)


def _normal_blocks(builder: Builder, blocks: int, used: int, dtype: torch.dtype) -> Expr:
    """Box and Muller's pairs, from each block's two halves. `used` numbers are drawn, which may be more."""
    unit = builder.keep(_unit(builder, (used,), dtype)).view.reshape((blocks, 2, _BLOCK // 2))
    radius, result = sqrt(log(1 - load(unit.select(1, 0))) * -2), builder.temporary(unit.shape, dtype)
    for half, factor in enumerate(cos_and_sin(load(unit.select(1, 1)))):
        builder.store(result.select(1, half), radius * factor)
    return load(result.reshape((blocks * _BLOCK,)))


@rule("randn", "randn_like")
def _randn(builder: Builder, _: object, *, generator: object = None, **options: object) -> Expr:
    shape, size, dtype = _shape(builder, generator), builder.out.size, builder.out.dtype
    if size < _BLOCK:
        return _drawn(builder, "normals", shape, torch.float64)
    result, whole = builder.temporary((size,), dtype), size - size % _BLOCK
    builder.store(result.narrow(0, 0, whole), _normal_blocks(builder, size // _BLOCK, size, dtype))
    if whole < size:  # The last block is drawn afresh, and overlaps the one before.
        builder.store(result.narrow(0, size - _BLOCK, _BLOCK), _normal_blocks(builder, 1, _BLOCK, dtype))
    return load(result.reshape(shape))


@rule("normal.", "normal.float_float")
def _normal(builder: Builder, *args: object, generator: object = None, **options: object) -> Expr:
    numbers = [arg for arg in args if isinstance(arg, int | float)]
    mean, deviation = numbers + [0, 1][len(numbers) :]
    return _randn(builder, None, generator=generator) * deviation + mean


@rule("normal.Tensor_Tensor")
def _normal_around(builder: Builder, mean: Expr, deviation: Expr, *, generator: object = None) -> Expr:
    noise = _randn(builder, None, generator=generator).to(builder.out.dtype)
    return noise * checked(deviation, deviation >= 0) + mean


@rule("exponential")
def _exponential(builder: Builder, x: Expr, rate: float = 1, *, generator: object = None) -> Expr:
    return _waiting_time(builder, _shape(builder, generator), x.dtype) * (1 / rate)


def _waiting_time(builder: Builder, shape: Shape, dtype: torch.dtype) -> Expr:
    """-log(1 - u). Whichever of u and 1 - u is the smaller keeps its precision in `dtype`."""
    unit = _unit(builder, shape, torch.float64)
    return -where(unit < 0.5, log1p(-unit.to(dtype)), log((1 - unit).to(dtype)))


@rule("multinomial")
def _multinomial(builder: Builder, p: Expr, count: int, replace: bool = False, *, generator: object = None) -> Expr:
    if count != 1 or generator is not None or not p.view.is_contiguous:
        raise Unsupported
    total = builder.sum(checked(p, (p >= 0) & (p < torch.inf)), [p.ndim - 1])
    builder.keep(checked(total, total > 0))
    race = builder.keep(p / _waiting_time(builder, p.shape, p.dtype))
    return extreme(builder, "max", race, p.ndim - 1)[1]


@rule("bernoulli.")
def _bernoulli(builder: Builder, p: Expr, *, generator: object = None) -> Expr:
    return _unit(builder, _shape(builder, generator), p.dtype) < checked(p, (p >= 0) & (p <= 1))


@rule("randint")
def _randint(builder: Builder, *args: object, generator: object = None, **options: object) -> Expr:
    low, high = [0, *[arg for arg in args if isinstance(arg, int)]][-2:]
    if builder.out.dtype in FLOATS or high - low >= 1 << 63:
        raise Unsupported
    bits = _bits(builder, _shape(builder, generator), high - low >= _WIDE_RANGE)
    return bits.apply("urem", high - low) + low


@rule("randperm")
def _randperm(builder: Builder, count: int, *, generator: object = None, **options: object) -> Expr:
    if count >= (2**32 - 1) // 20:  # torch shuffles longer ones in another way.
        raise Unsupported
    return _drawn(builder, "permutation", _shape(builder, generator), torch.int64)
