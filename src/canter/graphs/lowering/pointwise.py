"""Operations on each element: arithmetic, comparisons, activations and distances, with their backward passes."""

import math
from collections.abc import Callable
from functools import partial, reduce

import torch

from canter.graphs.elementary import erf, exp, expm1, gelu_slope, log, log1p, normal_cdf, sigmoid, sqrt, tanh
from canter.graphs.expressions import (
    FLOATS,
    Expr,
    Number,
    Operand,
    checked,
    clamp,
    is_nan,
    maximum,
    minimum,
    of_dtype,
    positions,
    where,
)
from canter.graphs.lowering.builder import RULES, Builder, Unsupported, rule

_TANH_GELU = math.sqrt(2 / math.pi), 0.044715


def common_dtype(*operands: Operand | None) -> torch.dtype:
    """torch's promotion: tensors with dimensions decide, unless a 0-d tensor or a number is of a higher kind."""

    def kind(dtype: torch.dtype) -> int:
        return 2 if dtype.is_floating_point else int(dtype is not torch.bool)

    tensors = [x for x in operands if isinstance(x, Expr)]
    of_number = {bool: torch.bool, int: torch.int64, float: torch.get_default_dtype()}
    if any(isinstance(x, complex) for x in operands):
        raise Unsupported
    ranks = [x.dtype for x in tensors if x.ndim], [x.dtype for x in tensors if not x.ndim]
    numbers = [of_number[type(x)] for x in operands if type(x) in of_number]
    found = [reduce(torch.promote_types, dtypes) for dtypes in (*ranks, numbers) if dtypes]
    return reduce(lambda first, later: later if kind(later) > kind(first) else first, found)


def _register(table: dict[str, Callable[..., Expr]], operands: int, real: bool = False) -> None:
    """The first `operands` arguments are brought to one dtype, which with `real` is a floating one."""

    def lowered(function: Callable[..., Expr], builder: Builder, *args: Operand, **options: object) -> Expr:
        dtype = common_dtype(*args[:operands])
        if real and dtype not in FLOATS:
            dtype = builder.out.dtype if builder.out.dtype in FLOATS else torch.get_default_dtype()
        working = torch.uint8 if dtype is torch.bool else dtype
        value = function(*[of_dtype(x, dtype).to(working) for x in args[:operands]], *args[operands:], **options)
        return value if value.dtype is torch.bool else value.to(dtype)

    for names, function in table.items():
        RULES.update(dict.fromkeys(names.split(), partial(lowered, function)))


def _sign(x: Expr) -> Expr:
    return (x > 0).to(x.dtype) - (x < 0).to(x.dtype)


def _rounding(name: str, x: Expr, decimals: int = 0) -> Expr:
    if decimals:
        raise Unsupported
    return x.apply(name) if x.dtype in FLOATS else x


def _nan_to_num(x: Expr, nan: float | None = None, posinf: float | None = None, neginf: float | None = None) -> Expr:
    if x.dtype not in FLOATS:
        return x
    largest = torch.finfo(x.dtype).max
    finite = where(x.eq(math.inf), largest if posinf is None else posinf, x)
    return where(is_nan(x), nan or 0, where(x.eq(-math.inf), -largest if neginf is None else neginf, finite))


def _softplus(x: Expr, beta: float = 1, threshold: float = 20) -> Expr:
    soft = log1p(exp(x * beta))
    return where(x * beta > threshold, x, soft if beta == 1 else soft / beta)


def _gelu(x: Expr, approximate: str = "none") -> Expr:
    if approximate == "none":
        return x * normal_cdf(x)
    return x * 0.5 * (1 + tanh((x + x * x * x * _TANH_GELU[1]) * _TANH_GELU[0]))


def _gelu_backward(grad: Expr, x: Expr, approximate: str = "none") -> Expr:
    if approximate == "none":
        return grad * gelu_slope(x)
    scale, cubic = _TANH_GELU
    y = tanh((x + x * x * x * cubic) * scale)
    return grad * ((1 + y) * 0.5 + x * 0.5 * (1 - y * y) * (1 + x * x * (3 * cubic)) * scale)


def _elu(x: Expr, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Expr:
    return where(x > 0, x * scale, expm1(x * input_scale) * (alpha * scale))


def _elu_backward(grad: Expr, alpha: float, scale: float, input_scale: float, is_result: bool, x: Expr) -> Expr:
    below = x + alpha * scale if is_result else exp(x * input_scale) * (alpha * scale)
    return where(x <= 0, grad * input_scale * below, grad * scale)


def _mish_backward(grad: Expr, x: Expr) -> Expr:
    y = tanh(log1p(exp(x)))
    return grad * (y + x * sigmoid(x) * (1 - y * y))


def _logaddexp(a: Expr, b: Expr) -> Expr:
    return where(a.eq(b) & abs(a).eq(math.inf), a, maximum(a, b) + log1p(exp(-abs(a - b))))


def _lerp(start: Expr, end: Expr, weight: Expr) -> Expr:
    near = abs(weight) < 0.5
    return where(near, weight, weight - 1).apply("fmuladd", end - start, where(near, start, end))


def _remainder(a: Expr, b: Expr, truncate: bool = False) -> Expr:
    rest = a.apply("rem", b if a.dtype in FLOATS else _divisor(b))
    return rest if truncate else where(rest.ne(0) & (rest < 0).ne(b < 0), rest + b, rest)


def _divisor(b: Expr) -> Expr:
    """One that no lane can trap on: dividing the least integer by -1 does, as 0 does."""
    return where(checked(b, b.ne(0)).eq(0) | (b.eq(-1) & (b < 0)), 1, b)


def _whole_quotient(a: Expr, b: Expr, rounding_mode: str = "floor") -> Expr:
    if a.dtype in FLOATS:
        raise Unsupported
    quotient = where(b.eq(-1) & (b < 0), -a, a / _divisor(b))
    inexact = (quotient * b).ne(a) & (a < 0).ne(b < 0)
    return quotient if rounding_mode == "trunc" else quotient - inexact.to(a.dtype)


def _shift(a: Expr, bits: Expr, left: bool) -> Expr:
    width = 8 * a.dtype.itemsize
    beyond = a.like(0) if left or a.dtype is torch.uint8 else a >> width - 1
    return where((bits < 0) | (bits >= width), beyond, a << (bits & width - 1) if left else a >> (bits & width - 1))


_LIBRARY = "sin cos tan asin acos atan sinh cosh asinh acosh log2 log10 exp2 erfc lgamma"
_register(
    {
        "exp": exp,
        "expm1": expm1,
        "log": log,
        "log1p": log1p,
        "tanh": tanh,
        "atanh": lambda x: (log1p(abs(x) * 2 / (1 - abs(x))) * 0.5).apply("copysign", x),
        "erf": erf,
        "sqrt": sqrt,
        "rsqrt": lambda x: 1 / sqrt(x),
        "reciprocal": lambda x: 1 / x,
        "sigmoid": sigmoid,
        "silu": lambda x: x / (1 + exp(-x)),
        "mish": lambda x: x * tanh(log1p(exp(x))),
        "gelu": _gelu,
        "elu": _elu,
        "celu": lambda x, alpha=1: _elu(x, alpha, 1, 1 / alpha),
        "softplus": _softplus,
        "leaky_relu": lambda x, slope=0.01: where(x > 0, x, x * slope),
        "hardsigmoid": lambda x: clamp(x + 3, 0, 6) / 6,
        "hardswish": lambda x: x * clamp(x + 3, 0, 6) / 6,
        "elu_backward": _elu_backward,
        **{name: partial(lambda name, x: x.apply(name), name) for name in _LIBRARY.split()},
    },
    operands=1,
    real=True,
)
_register(
    {
        "neg": lambda x: -x,
        "abs": abs,
        "sign sgn": _sign,
        "relu": lambda x: maximum(x, 0),
        "hardtanh": lambda x, low=-1, high=1: clamp(x, low, high),
        "threshold": lambda x, threshold, value: where(x <= threshold, value, x),
        "isnan": is_nan,
        "isinf": lambda x: abs(x).eq(math.inf) if x.dtype in FLOATS else x.ne(x),
        "nan_to_num": _nan_to_num,
        "round": partial(_rounding, "rint"),
        **{name: partial(_rounding, name) for name in ("floor", "ceil", "trunc")},
    },
    operands=1,
)
_register(
    {
        "add": lambda a, b, alpha=1: a + b * alpha,
        "sub": lambda a, b, alpha=1: a - b * alpha,
        "rsub": lambda a, b, alpha=1: b - a * alpha,
        "mul": lambda a, b: a * b,
        "maximum clamp_min": maximum,
        "minimum clamp_max": minimum,
        "remainder": _remainder,
        "fmod": partial(_remainder, truncate=True),
        "floor_divide div.Tensor_mode div.Scalar_mode": _whole_quotient,
        "bitwise_and": lambda a, b: a & b,
        "bitwise_or": lambda a, b: a | b,
        "bitwise_xor": lambda a, b: a ^ b,
        "lshift bitwise_left_shift": partial(_shift, left=True),
        "rshift bitwise_right_shift": partial(_shift, left=False),
        "eq": Expr.eq,
        "ne": Expr.ne,
        **{name: getattr(Expr, f"__{name}__") for name in ("lt", "le", "gt", "ge")},
    },
    operands=2,
)
_register(
    {
        "div.Tensor div.Scalar div.out": lambda a, b: a / b,
        "logaddexp": _logaddexp,
        "xlogy": lambda a, b: where(a.eq(0) & b.eq(b), 0, a * log(b)),
        "atan2": lambda a, b: a.apply("atan2", b),
        "copysign": lambda a, b: a.apply("copysign", b),
        "prelu_kernel": lambda x, slope: where(x > 0, x, x * slope),
        "log_sigmoid_backward": lambda grad, x, _: grad * sigmoid(-x),
        "tanh_backward": lambda grad, y: grad * (1 - y * y),
        "sigmoid_backward": lambda grad, y: grad * (1 - y) * y,
        "threshold_backward": lambda grad, x, threshold: where(x <= threshold, 0, grad),
        "hardtanh_backward": lambda grad, x, low, high: where((x > low) & (x < high), grad, 0),
        "leaky_relu_backward": lambda grad, x, slope, is_result: where(x > 0, grad, grad * slope),
        "silu_backward": lambda grad, x: grad * sigmoid(x) * (1 + x * (1 - sigmoid(x))),
        "mish_backward": _mish_backward,
        "gelu_backward": _gelu_backward,
        "softplus_backward": lambda grad, x, beta, limit: where(x * beta > limit, grad, grad * sigmoid(x * beta)),
        "hardsigmoid_backward": lambda grad, x: where((x > -3) & (x < 3), grad / 6, 0),
        "hardswish_backward": lambda grad, x: where(x <= -3, 0, where(x >= 3, grad, grad * (x / 3 + 0.5))),
    },
    operands=2,
    real=True,
)
_register({"addcmul": lambda a, b, c, value=1: a + b * value * c}, operands=3)
_register({"addcdiv": lambda a, b, c, value=1: a + b * value / c, "lerp": _lerp}, operands=3, real=True)
for _name, _function in {"and": Expr.__and__, "or": Expr.__or__, "xor": Expr.__xor__}.items():
    RULES[f"logical_{_name}"] = partial(lambda join, _, a, b: join(a.to(torch.bool), b.to(torch.bool)), _function)
RULES["logical_not"] = lambda _, x: ~x.to(torch.bool)
RULES["bitwise_not"] = lambda _, x: ~x


@rule("clamp")
def _clamp(builder: Builder, x: Expr, low: Operand | None = None, high: Operand | None = None) -> Expr:
    dtype = common_dtype(x, low, high)
    return clamp(x.to(dtype), *[None if limit is None else of_dtype(limit, dtype) for limit in (low, high)])


@rule("pow")
def _pow(builder: Builder, base: Operand, exponent: Operand) -> Expr:
    x = of_dtype(base, common_dtype(base, exponent))
    if not isinstance(exponent, Expr) and x.dtype is not torch.bool:
        if exponent in (0, 1, 2, 3, 4):
            return reduce(Expr.__mul__, [x] * int(exponent)) if exponent else x.like(1)
        if x.dtype in FLOATS and exponent in (0.5, -0.5, -1, -2):
            return {0.5: sqrt(x), -0.5: 1 / sqrt(x), -1: 1 / x, -2: 1 / (x * x)}[exponent]
    if x.dtype not in FLOATS:
        raise Unsupported
    return x.apply("pow", exponent)


@rule("where.self", "where.self_out")
def _where(builder: Builder, condition: Expr, chosen: Expr, other: Expr) -> Expr:
    return where(condition.to(torch.bool), chosen.to(builder.out.dtype), other)


@rule("masked_fill")
def _masked_fill(builder: Builder, x: Expr, mask: Expr, value: Operand) -> Expr:
    return where(mask, x.like(value), x)


@rule("log_sigmoid_forward")
def _log_sigmoid_forward(builder: Builder, x: Expr) -> tuple[Expr, Expr]:
    return minimum(x, 0) - log1p(small := exp(-abs(x))), small


@rule("prelu_kernel_backward")
def _prelu_backward(builder: Builder, grad: Expr, x: Expr, slope: Expr) -> tuple[Expr, Expr]:
    return where(x > 0, grad, grad * slope), where(x > 0, 0, grad * x)


@rule("clone", "to_copy", "alias_copy", "lift_fresh_copy")
def _clone(builder: Builder, x: Expr, **_: object) -> Expr:
    return x


@rule("copy", "fill", "full_like", "full")
def _fill(builder: Builder, _: object, value: Operand, *flags: bool, **options: object) -> Operand:
    return value


rule("zero", "zeros", "zeros_like", "new_zeros")(lambda *_, **__: 0)
rule("ones", "ones_like", "new_ones")(lambda *_, **__: 1)
rule("empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided")(lambda *_, **__: None)
RULES["scalar_tensor"] = lambda _, value, **__: value
RULES["new_full"] = lambda _, like, size, value, **__: value


@rule("arange")
def _arange(builder: Builder, *limits: Number, **_: object) -> Expr:
    start, step = limits[0] if len(limits) > 1 else 0, limits[2] if len(limits) > 2 else 1
    index = positions(builder.out.shape, 0)
    return (index.to(torch.float64) if builder.out.dtype in FLOATS else index) * step + start


@rule("local_scalar_dense")
def _expect(builder: Builder, flag: Expr, found: bool) -> None:
    """Python branched on this flag, so the graph holds only while it has the value that it had."""
    builder.keep(checked(flag, flag if found else ~flag))


def reduced(builder: Builder, losses: Expr, reduction: int) -> Expr:
    """By torch's codes: 0 for none, 1 for the mean and 2 for the sum."""
    if not reduction:
        return losses
    return builder.as_output((builder.mean if reduction == 1 else builder.sum)(losses, range(losses.ndim)))


def _huber(error: Expr, delta: float = 1) -> Expr:
    return where(abs(error) < delta, error * error * 0.5, (abs(error) - delta / 2) * delta)


def _smooth_l1(error: Expr, beta: float = 1) -> Expr:
    return where(abs(error) < beta, error * error * 0.5 / beta, abs(error) - beta / 2)


def _distance(name: str, loss: Callable[..., Expr], slope: Callable[..., Expr]) -> None:
    @rule(name)
    def forward(builder: Builder, x: Expr, target: Expr, reduction: int = 1, *width: float) -> Expr:
        return reduced(builder, loss(x.to(builder.out.dtype) - target, *width), reduction)

    @rule(f"{name}_backward")
    def backward(builder: Builder, grad: Expr, x: Expr, target: Expr, reduction: int, *width: float) -> Expr:
        return slope(x - target, *width) * grad * (1 / math.prod(x.shape) if reduction == 1 else 1)


_distance("mse_loss", lambda error: error * error, lambda error: error * 2)
_distance("huber_loss", _huber, lambda error, delta: clamp(error, -delta, delta))
_distance("smooth_l1_loss", _smooth_l1, lambda error, beta: clamp(error / beta, -1, 1))


def _each(name: str, builder: Builder, *args: object, **options: object) -> None:
    """The operation on each tensor of a list, with the same or their own further arguments."""
    for i, target in enumerate(list(builder.outputs)):
        own = [arg[i] if isinstance(arg, list) else arg for arg in args]
        builder.outputs = [target]
        value = RULES["div.Tensor" if name == "div" else name](builder, *own, **options)
        assert isinstance(value, Expr | int)
        builder.store(target, value)


_FOREACH = "add sub mul div neg abs sqrt lerp pow reciprocal copy zero maximum minimum clamp_min clamp_max"
RULES.update({f"foreach_{name}": partial(_each, name) for name in _FOREACH.split()})
