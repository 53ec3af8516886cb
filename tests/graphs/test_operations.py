"""Each native operation, held to torch."""

import math

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from canter.graphs import capture
from tests.graphs.replaying import Built, assert_replays, with_gradients, with_special_values

UNARY = {
    **{
        name: getattr(torch, name)
        for name in ["exp", "expm1", "log", "log1p", "tanh", "atanh", "erf", "sqrt", "rsqrt", "reciprocal"]
    },
    **{
        name: getattr(torch, name)
        for name in ["sigmoid", "neg", "abs", "sign", "relu", "floor", "ceil", "round", "trunc", "square"]
    },
    **{
        name: getattr(torch, name)
        for name in ["sin", "cos", "atan", "sinh", "log2", "nan_to_num", "isnan", "isinf", "isfinite"]
    },
    **{
        name: getattr(F, name)
        for name in ["silu", "mish", "elu", "celu", "selu", "softplus", "leaky_relu", "hardtanh", "relu6"]
    },
    **{name: getattr(F, name) for name in ["hardsigmoid", "hardswish", "logsigmoid", "softsign"]},
    "softplus, beta": lambda x: F.softplus(x, 2, 5),
    "elu in place": lambda x: F.elu(x * 1, 0.5, inplace=True),
    "clamp": lambda x: (x.clamp(-1, 0.5), x.clamp_min(0.1), x.clamp(max=2)),
    "powers": lambda x: [x**p for p in (0, 1, 2, 3, -1, -2, 1.7)] + [0.9**x],
    "numbers": lambda x: (2 - x, 3 / x, x / 7, x * 1e39),
}
BINARY = {
    **{
        name: getattr(torch, name)
        for name in ["add", "sub", "mul", "div", "maximum", "minimum", "eq", "ne", "lt", "le", "gt", "ge", "atan2"]
    },
    "alpha": lambda a, b: (torch.add(a, b, alpha=0.3), torch.sub(a, b, alpha=2)),
    "addcmul": lambda a, b: (torch.addcmul(a, a, b, value=-0.5), torch.addcdiv(b, a, b, value=2)),
    "where": lambda a, b: (torch.where(a > b, a, b), torch.where(a > 0, 1.5, b), a.masked_fill(b < 0, -math.inf)),
    "clamp": lambda a, b: a.clamp(b, b + 1),
    "logical": lambda a, b: (a.logical_and(b), a.logical_or(b), a.logical_xor(b), a.logical_not()),
    "logaddexp": torch.logaddexp,
    "xlogy": torch.xlogy,
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("name", UNARY)
def test_functions_keep_their_precision_and_their_special_values(name, dtype):
    def inputs():
        return [with_special_values(torch.randn(7, 61, dtype=dtype) * 10 ** (3 * torch.rand(7, 61) - 2))]

    tight = 2e-6 if dtype is torch.float32 else 1e-7 if name == "selu" else 1e-12
    assert_replays(UNARY[name], inputs, rtol=tight, atol=1e-37 if "softplus" not in name else 1e-30)


@pytest.mark.parametrize("name", BINARY)
def test_functions_of_two_broadcast_and_keep_special_values(name):
    assert_replays(BINARY[name], lambda: [with_special_values(torch.randn(shape)) for shape in ((9, 1, 37), (11, 1))])


def test_gelu_and_its_slope_are_right_to_rounding_everywhere():
    def both(x):
        return F.gelu(x), torch.ops.aten.gelu_backward(torch.ones_like(x), x)

    x = torch.cat([torch.linspace(-9, 9, 200_001), torch.tensor([1e4, 1e30, -1e4, -1e30, math.nan])])
    replay = capture(both, "cpu", cpu=True)
    value, slope = [replay(x) for _ in range(6)][-1]
    assert replay.latest.replays
    true_value, true_slope = both(x.double())
    scale = x.double().abs().clamp(min=1)
    torch.testing.assert_close(value / scale, true_value / scale, rtol=0, atol=2.5e-7, equal_nan=True)
    torch.testing.assert_close(slope.double(), true_slope, rtol=0, atol=4e-7, equal_nan=True)
    assert not value[x < -6].any()


def test_exp_and_log_reach_the_ends_of_float32():
    assert_replays(torch.exp, lambda: [torch.linspace(-110, 95, 5000)], rtol=1e-6, atol=3e-45)
    assert_replays(torch.log, lambda: [torch.logspace(-45, 38.5, 5000)], rtol=1e-6, atol=1e-7)


@pytest.mark.parametrize("name", sorted(UNARY.keys() - {"isnan", "isinf", "isfinite", "numbers"}))
def test_backward_passes(name):
    assert_replays(with_gradients(UNARY[name]), lambda: [torch.randn(5, 19) * 2], rtol=1e-4)


def labels(*shape, high=5):
    return lambda: torch.randint(high, shape)


def normal(*shape):
    return lambda: torch.randn(shape)


def tied(*shape):
    return lambda: with_special_values(torch.randint(-3, 3, shape).float(), 0.1)


DIFFERENTIABLE = {
    "gelu": (lambda x: (F.gelu(x), F.gelu(x, approximate="tanh")), normal(5, 33)),
    "prelu": (F.prelu, normal(5, 7), normal(7)),
    "lerp": (lambda a, b, w: (a.lerp(b, w), a.lerp(b, 0.7)), normal(21), normal(21), normal(21)),
    "distances": (
        lambda a, b: [
            f(a, b, reduction=r)
            for f in (F.mse_loss, F.l1_loss, F.smooth_l1_loss, F.huber_loss)
            for r in ("none", "mean", "sum")
        ],
        normal(6, 5),
        normal(6, 5),
    ),
    "sums": (
        lambda x: (x.sum(), x.sum(1), x.mean((0, 2), True), x.sum(-1), x.mean(0), x[0, 0, 0].sum()),
        normal(5, 19, 3),
    ),
    "extremes": (lambda x: (x.amax(1), x.amin((0, 2)), x.max(), x.min(0).values, x.max(-1, True)[0]), normal(5, 19, 3)),
    "moments": (
        lambda x: (x.std(), x.var(1), *torch.std_mean(x, 0), *torch.var_mean(x, 1, correction=0)),
        normal(9, 21),
    ),
    "norms": (lambda x: (x.norm(), x.norm(1, 1), F.normalize(x), x.logsumexp(0)), normal(9, 21)),
    "softmax": (lambda x: [f(x, d) for f in (F.softmax, F.log_softmax) for d in range(3)], normal(33, 18, 2)),
    "cross entropy": (
        lambda x, y: [F.cross_entropy(x, y, reduction=r, ignore_index=2) for r in ("none", "mean", "sum")],
        normal(19, 5),
        labels(19),
    ),
    "cumsum": (lambda x: (x.cumsum(0), x.cumsum(1), x[0].cumsum(0)), normal(19, 21)),
    "layer norm": (
        lambda x, w, b: (F.layer_norm(x, [33], w, b), F.layer_norm(x, [4, 33])),
        normal(3, 4, 33),
        normal(33),
        normal(33),
    ),
    "rms norm": (lambda x, w: F.rms_norm(x, [33], w), normal(3, 4, 33), normal(33)),
    "batch norm": (lambda x, w, b: F.batch_norm(x, None, None, w, b, True), normal(9, 5, 3), normal(5), normal(5)),
    "cat": (
        lambda a, b: (torch.cat([a, b, a[:0]]), torch.cat([a, b], -1), torch.stack([a, b], 1)),
        normal(5, 3),
        normal(5, 3),
    ),
    "slices": (lambda x: (x[1] * 2, x[:, 1:-1:2] * 2, x[..., -2] * 2, *x.unbind(1), *x.chunk(2, -1)), normal(4, 7, 6)),
    "moves": (
        lambda x: (x.flip(0, 1), x.roll((2, -1), (0, 1)), x.repeat(2, 1, 3), F.pad(x, (1, 2, 0, 1)), x.tril(1)),
        normal(5, 19),
    ),
    "gather": (
        lambda x, i: (x.gather(1, i), x.T.gather(0, i.T), x.take_along_dim(i[:1], 1)),
        normal(37, 5),
        labels(37, 3),
    ),
    "index_select": (
        lambda x, i: (x.index_select(0, i), x.index_select(1, i), x[:, 0].index_select(0, i)),
        normal(5, 37),
        labels(21),
    ),
    "indexing": (
        lambda x, i: (x[i], x[:, i - 5], x[i, :, i[0]], x[:, i, i], x[i[0], 1]),
        normal(5, 6, 7),
        labels(3, 4),
    ),
    "embedding": (lambda w, i: F.embedding(i, w, padding_idx=1), normal(5, 19), labels(3, 11)),
    "scatter_add": (
        lambda x, i, s: (x.scatter_add(1, i, s), x.index_add(1, i[0], s, alpha=2)),
        normal(19, 5),
        labels(19, 9),
        normal(19, 9),
    ),
    "index_put": (lambda x, i, s: x.index_put((i,), s, accumulate=True), normal(5, 19), labels(9), normal(9, 19)),
    "sort": (lambda x: (*x.sort(), *x.sort(0, True)), normal(19, 7)),
    "vectors": (lambda a, v: (a @ v, v @ v, torch.outer(v, v)), normal(7, 33), normal(33)),
    "bmm": (
        lambda c, a, b: (a @ b.mT, torch.baddbmm(c, a, b.mT, beta=0.5, alpha=2)),
        normal(3, 1, 21),
        normal(3, 17, 9),
        normal(3, 21, 9),
    ),
}
EXACT = {
    "places of extremes": (lambda x: (x.argmax(), x.argmin(0), *x.max(1), *x.min(0), x.amax(0), x.max()), tied(21, 37)),
    "stable sort": (lambda x: (*x.sort(stable=True), *x.sort(dim=0, descending=True, stable=True)), tied(21, 37)),
    "softmax": (lambda x: (x.softmax(1), x.log_softmax(1), x.logsumexp(1)), tied(200, 3)),
    "any and all": (
        lambda x: ((x > 1).any(1), (x < 2).all(0), x.any(), x.all(), (x > 0).sum(), (x > 0).amax(0)),
        tied(21, 5),
    ),
    "scatter": (
        lambda x, i, s: (x.scatter(1, i, s), x.scatter(0, i, 2.5), x.index_copy(1, i[0], s)),
        normal(19, 5),
        labels(19, 5),
        normal(19, 5),
    ),
    "one_hot": (lambda i: F.one_hot(i, 5), labels(19, 2)),
    "products": (lambda x: (x.prod(1), x.cumprod(0), x.prod()), lambda: torch.rand(7, 5) + 0.5),
    "made": (
        lambda x: (
            torch.arange(3, 40, 3) + x,
            torch.arange(0, 1, 0.1),
            torch.full((3,), 2.5),
            torch.tensor([1, 2]).add_(x),
        ),
        labels(),
    ),
    "casts": (
        lambda x: [
            x.to(a).to(b)
            for a in (torch.int8, torch.bool, torch.int32, torch.float64)
            for b in (torch.uint8, torch.float32, torch.int64)
        ],
        lambda: torch.randn(37) * 40,
    ),
    "mask": (lambda x: x.clone().index_put_((x[:, 0] > 0,), torch.tensor(3.0)), normal(19, 3)),
    "out": (lambda x: torch.add(x, 1, out=torch.empty(0)) + torch.mm(x, x, out=torch.empty(5, 5)), normal(5, 5)),
    "remainder": (lambda a, b: (a % b, a.fmod(b)), normal(37), normal(37)),
}


@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_operations_with_their_gradients(name):
    function, *makers = DIFFERENTIABLE[name]
    assert_replays(with_gradients(function), lambda: [make() for make in makers])


@pytest.mark.parametrize("name", EXACT)
def test_other_operations(name, processor):
    function, *makers = EXACT[name]
    assert_replays(function, lambda: [make() for make in makers])


@pytest.mark.parametrize("dtype", [torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8])
def test_integers_stay_exact_to_their_last_bit(dtype, processor):
    limits = torch.iinfo(dtype)

    def function(a, b):
        small = b % 70 - 3 * dtype.is_signed
        divisor = torch.where(small == 0, 5, small)
        arithmetic = a + b, a - b, a * b, -a, a.abs(), a**2, a // divisor, a % divisor, a.fmod(divisor)
        bits = a & b, a | b, a ^ b, ~a, a >> 3, a << 5, a >> small, a << small, a.div(divisor, rounding_mode="trunc")
        return *arithmetic, *bits, a < b, a.maximum(b), a.sum(), a.cumsum(0), a.argmin(), a.sort()[0], a.clamp(3, 99)

    assert_replays(function, lambda: list(torch.randint(limits.min, limits.max, (2, 77), dtype=dtype)), rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(
    "m, k, n", [(1, 64, 64), (100, 4, 64), (37, 19, 83), (130, 70, 1), (64, 33, 2), (3, 200, 17), (9, 1, 5)]
)
def test_products_of_every_shape_and_layout(m, k, n, dtype, processor):
    def layer(x, weight, bias):
        return F.linear(x, weight, bias).tanh(), x.T.contiguous().T @ weight.T.contiguous(), x[:, ::2] @ weight.T[::2]

    assert_replays(
        with_gradients(layer), lambda: [torch.randn(s, dtype=dtype) * 0.5 for s in ((m, k), (n, k), (n,))], atol=1e-4
    )


def test_a_large_product_is_the_same_on_any_number_of_threads(monkeypatch):
    monkeypatch.setattr("canter.graphs.build._prefers_blas", lambda *_: False)
    inputs, results, sizes = [torch.randn(301, 170), torch.randn(170, 203)], [], set()
    try:
        for threads in (1, 3):
            torch.set_num_threads(threads)
            built = assert_replays(lambda a, b: (a @ b).relu(), lambda: inputs, atol=1e-4)
            results.append(built(*inputs))
            sizes.add(b"GOMP_parallel" in built.code.plan.code)
    finally:
        torch.set_num_threads(1)
    torch.testing.assert_close(*results, rtol=0, atol=0)
    assert sizes == {False, True}


def test_a_large_product_goes_to_blas_where_that_is_faster(monkeypatch):
    monkeypatch.setattr("canter.graphs.build._blas_wins", lambda *_: True)
    built = assert_replays(
        lambda a: (a @ a, a[:9] @ a[:, :40]), lambda: [torch.randn(171, 171)], native=False, atol=1e-4
    )
    assert built.through_torch == ["mm"]


def test_a_long_sum_keeps_its_precision():
    assert_replays(lambda x: (x.sum(), x.view(-1, 2).sum(0)), lambda: [torch.rand(3_000_000) + 5], rtol=1e-6)


@pytest.mark.parametrize("kind", [nn.GRUCell, nn.LSTMCell, nn.GRU, nn.LSTM])
def test_recurrent_cells(kind):
    cell = kind(5, 19)

    def function(x):
        output = cell(x if kind in (nn.GRU, nn.LSTM) else x[0])
        output = output[0] if isinstance(output, tuple) else output
        return output, torch.autograd.grad(output.square().sum(), list(cell.parameters()))

    assert_replays(function, lambda: [torch.randn(3, 7, 5)])


@pytest.mark.parametrize("training", [True, False])
def test_batch_norm_keeps_its_running_statistics(training):
    def function(x, mean, variance):
        weight = torch.ones(5, requires_grad=True)
        y = F.batch_norm(x.requires_grad_(), mean, variance, weight, None, training, 0.3)
        return y, torch.autograd.grad(y.cos().sum(), [x, weight])

    assert_replays(function, lambda: [torch.randn(21, 5), torch.randn(5), torch.rand(5) + 0.1])


DRAWS = {
    "uniform": lambda x: (torch.rand(700), torch.rand(3, dtype=torch.float64), torch.empty(5).uniform_(-2, 3)),
    "normal": lambda x: [torch.randn(size) for size in (1, 2, 15, 16, 17, 100, 1300, 4)],
    "scaled normal": lambda x: (torch.empty(33).normal_(1, 2), torch.normal(x, x), torch.randn_like(x.double())),
    "exponential": lambda x: torch.empty(999).exponential_(2),
    "integers": lambda x: (torch.randint(7, (33,)), torch.randint(-5, 2**40, (9,)), torch.randint(2**28, (9,))),
    "permutation": lambda x: (torch.randperm(700), torch.randperm(1)),
    "choices": lambda x: (torch.multinomial(x, 1), torch.bernoulli(x), torch.distributions.Categorical(x).sample()),
}


@pytest.mark.parametrize("name", DRAWS)
def test_random_numbers_are_torchs_own(name, processor):
    assert_replays(DRAWS[name], lambda: [torch.rand(21, 5)])


def test_other_operations_go_through_torch_and_share_the_random_stream():
    def function(x, weight):
        hidden = F.dropout(F.conv2d(x + torch.rand_like(x), weight).relu(), 0.3)
        return F.max_pool2d(hidden, 2).half().sum(1) + torch.rand(1), x.topk(2)[0], torch.linalg.inv(weight[0, 0])

    built = assert_replays(
        with_gradients(function), lambda: [torch.randn(2, 3, 9, 9), torch.randn(4, 3, 3, 3)], False, 1e-3, 1e-3
    )
    assert "convolution" in built.through_torch
    assert "relu" not in built.through_torch


@pytest.mark.parametrize("options", [{}, {"weight_decay": 0.1, "betas": (0.0, 0.9), "maximize": True}])
@pytest.mark.parametrize("kind", [torch.optim.Adam, torch.optim.AdamW])
def test_fused_adam(kind, options):
    params = [nn.Parameter(torch.ones(5, 7)) for _ in range(2)]
    optimizers = [kind([param], lr=0.1, fused=True, **options) for param in params]

    def step(grad, side):
        params[side].grad = grad
        optimizers[side].step()
        return params[side]

    for side in (0, 1):
        step(torch.ones(5, 7), side)
    built = Built(lambda grad: step(grad, 0), torch.ones(5, 7))
    for grad in torch.randn(9, 5, 7):
        torch.testing.assert_close(built(grad)[0], step(grad, 1))
    assert not built.through_torch


def test_neighbours_are_fused_unread_work_is_dropped_and_memory_is_reused():
    def function(x, weight, bias):
        x.exp().sum()
        for _ in range(10):
            x = (F.linear(x, weight, bias) * 0.5 + 1).tanh()
        return x

    plan = assert_replays(function, lambda: [torch.randn(s) * 0.2 for s in ((96, 64), (64, 64), (64,))]).code.plan
    assert len(plan.steps) == 11  # One transposition, and a step for each layer.
    assert plan.size <= 4 * (2 * 96 + 64) * 64
