"""Elementary functions in float32 without branches or calls, so that they run on whole vectors.

Each is within a few units in the last place, and treats NaN, the infinities and zero as the C library does.
float64 goes to that library.
"""

import math
from collections.abc import Callable, Sequence
from functools import wraps

import torch

from canter.graphs.expressions import Expr, bits_as, clamp, polynomial, where

_ROUNDER = 1.5 * 2**23  # Adding it leaves a float32 no bits for a fraction.
_LOG_2 = 0.693359375, -2.12194440e-4  # In two parts, the first with few bits so that its multiples are exact.
_SQRT_HALF_BITS = 0x3F3504F3
# tanh(x) = x P(x^2) / Q(x^2) on [-8, 8].
TANH_NUMERATOR = 1.529246657e-8, 2.193912769e-5, 3.574313511e-3, 0.1344679547, 1.0
TANH_DENOMINATOR = 8.547696492e-7, 3.415718929e-4, 2.61748045e-2, 0.4678012478, 1.0
# Minimax fits for `_rising`. An exponential would cost twice as much.
_NORMAL_CDF = (
    5.5,
    (2.274932339e-08, 6.352132572e-06, 1.688271687e-4, 4.677269763e-3, 0.03385278848, 0.3989422346),
    (1.197503792e-06, 7.364800498e-05, 1.884453264e-3, 0.02864595392, 0.2515222751, 1.0),
)
_GELU_SLOPE = (
    6.0,
    (1.908849919e-07, 3.585056921e-05, 2.418440543e-05, 0.01420917319, -0.0307434379, 0.7978845328),
    (8.887474639e-06, 1.93519939e-4, 3.528762939e-3, 0.04106470113, 0.2948056991, 1.0),
)
# Abramowitz and Stegun, formula 7.1.26.
_ERFC_SCALE, _ERFC = 0.3275911, (1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592, 0.0)


def _in_float32(function: Callable[[Expr], Expr]) -> Callable[[Expr], Expr]:
    @wraps(function)
    def either(x: Expr) -> Expr:
        return function(x) if x.dtype is torch.float32 else x.apply(function.__name__)

    return either


def _taylor(first: int, last: int, step: int = 1, sign: int = 1) -> list[float]:
    return [sign ** (k // step) / math.factorial(k) for k in range(last, first - 1, -step)]


def _rounded(x: Expr, scale: float) -> tuple[Expr, Expr]:
    """The whole number nearest to x * scale, as a float and as an integer."""
    shifted = x.apply("fmuladd", scale, _ROUNDER)
    return shifted - _ROUNDER, bits_as(shifted, torch.int32) - 0x4B400000


def _power_of_two(exponent: Expr) -> Expr:
    return bits_as((exponent + 127) << 23, torch.float32)


@_in_float32
def exp(x: Expr) -> Expr:
    x = clamp(x, -104, 89)
    count, exponent = _rounded(x, 1 / math.log(2))
    rest = count.apply("fmuladd", -_LOG_2[1], count.apply("fmuladd", -_LOG_2[0], x))
    half = exponent >> 1  # In two factors, which overflow and underflow as the result should.
    return polynomial(rest, *_taylor(0, 7)) * _power_of_two(half) * _power_of_two(exponent - half)


@_in_float32
def expm1(x: Expr) -> Expr:
    return where(abs(x) < 0.5, x * polynomial(x, *_taylor(1, 8)), exp(x) - 1)


@_in_float32
def log(x: Expr) -> Expr:
    subnormal = x < 2.0**-126
    bits = bits_as(where(subnormal, x * 2.0**23, x), torch.int32) - _SQRT_HALF_BITS
    exponent = (bits >> 23).to(x.dtype) - where(subnormal, x.like(23), 0)
    mantissa = bits_as((bits & 0x7FFFFF) + _SQRT_HALF_BITS, x.dtype)
    z = (mantissa - 1) / (mantissa + 1)  # log(m) = 2 atanh(z).
    found = exponent.apply("fmuladd", math.log(2), z * polynomial(z * z, 2 / 9, 2 / 7, 2 / 5, 2 / 3, 2))
    return where(x > 0, where(x < math.inf, found, x), where(x.eq(0), x.like(-math.inf), math.nan))


@_in_float32
def log1p(x: Expr) -> Expr:
    total = x + 1  # The last factor takes back what this rounds away.
    return where(total.eq(1) | x.eq(math.inf), x, log(total) * (x / (total - 1)))


@_in_float32
def tanh(x: Expr) -> Expr:
    x = clamp(x, -8, 8)
    square = x * x
    return clamp(x * polynomial(square, *TANH_NUMERATOR) / polynomial(square, *TANH_DENOMINATOR), -1, 1)


@_in_float32
def erf(x: Expr) -> Expr:
    terms = [(-1) ** k / (math.factorial(k) * (2 * k + 1)) * 2 / math.sqrt(math.pi) for k in range(7, -1, -1)]
    tail = polynomial(1 / polynomial(abs(x), _ERFC_SCALE, 1), *_ERFC) * exp(-(x * x))
    return where(abs(x) < 0.75, x * polynomial(x * x, *terms), (1 - tail).apply("copysign", x))


def _rising(x: Expr, limit: float, numerator: Sequence[float], denominator: Sequence[float]) -> Expr:
    """1/2 + x P(x^2) / Q(x^2), which beyond the `limit` is 0 or 1."""
    square = x * x
    fitted = x.apply("fmuladd", polynomial(square, *numerator) / polynomial(square, *denominator), 0.5)
    return where(x > limit, x.like(1), where(x < -limit, x.like(0), fitted))


def normal_cdf(x: Expr) -> Expr:
    """Its error is a few units in the last place of 1, much as that of torch's (1 + erf) / 2 is."""
    return _rising(x, *_NORMAL_CDF) if x.dtype is torch.float32 else (erf(x * math.sqrt(0.5)) + 1) * 0.5


def gelu_slope(x: Expr) -> Expr:
    """The normal CDF, plus x times the density."""
    if x.dtype is torch.float32:
        return x.apply("fmuladd", 0.0, _rising(x, *_GELU_SLOPE))  # NaN at the infinities, as in torch.
    return normal_cdf(x) + x * exp(x * x * -0.5) * (1 / math.sqrt(math.tau))


def sigmoid(x: Expr) -> Expr:
    return 1 / (1 + exp(-x))


def sqrt(x: Expr) -> Expr:
    return x.apply("sqrt")


def cos_and_sin(turns: Expr) -> tuple[Expr, Expr]:
    """Of an angle from 0 to 1 turn."""
    if turns.dtype is not torch.float32:
        return (turns * math.tau).apply("cos"), (turns * math.tau).apply("sin")
    count, quarter = _rounded(turns, 4)
    angle = (turns - count * 0.25) * math.tau
    cos, sin = polynomial(angle * angle, *_taylor(0, 8, 2, -1)), polynomial(angle * angle, *_taylor(1, 9, 2, -1))
    odd, sin = (quarter & 1).ne(0), angle * sin
    cos, sin = where(odd, -sin, cos), where(odd, cos, sin)
    opposite = (quarter & 2).ne(0)
    return where(opposite, -cos, cos), where(opposite, -sin, sin)
