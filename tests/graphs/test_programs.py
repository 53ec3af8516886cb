"""Random programs of the native operations, with views, aliases and writes in place, held to torch."""

import os
import random

import pytest
import torch
from torch.nn import functional as F

from canter.graphs import machine
from canter.graphs.plan import make_plan
from canter.graphs.views import views_in
from tests.graphs.replaying import Built, assert_replays, with_gradients, with_special_values

SIZES = 1, 1, 2, 3, 4, 5, 8, 16, 17, 33
SEEDS = range(int(os.environ.get("CANTER_TEST_PROGRAMS", "25")))


def some_view(x, pick):
    if not x.ndim:
        return x.expand(pick.choice(SIZES))
    dim, other = pick.randrange(x.ndim), pick.randrange(x.ndim)
    start = pick.randrange(x.shape[dim] + 1) if pick.random() < 0.5 else 0
    return pick.choice(
        [
            lambda: x.transpose(dim, other),
            lambda: x[(slice(None),) * dim + (slice(start, None, pick.choice((1, 1, 2, 5))),)],
            lambda: x.select(dim, pick.randrange(x.shape[dim])) if x.shape[dim] else x,
            lambda: x.unsqueeze(dim) if x.ndim < 4 else x,
            lambda: x.reshape(-1),
            lambda: x.reshape(x.shape[::-1]),
            lambda: x.expand(2, *x.shape) if x.ndim < 3 else x,
        ]
    )()


def partner(x, pool, pick):
    """A tensor that broadcasts to `x`: often one that shares its memory, or was made from it."""
    fitting = [
        y
        for y in pool
        if y.ndim <= x.ndim and all(a in (1, b) for a, b in zip(y.shape[::-1], x.shape[::-1], strict=False))
    ]
    return pick.choice(fitting)


def some_index(x, dim, shape, pick):
    return (torch.arange(torch.Size(shape).numel()) * pick.randrange(1, 9) % x.shape[dim]).view(shape)


def exact_step(x, y, pick):
    """Operations that round as torch's do, so that comparisons and infinities cannot come out otherwise."""
    dim = pick.randrange(x.ndim) if x.ndim else 0
    choices = [
        lambda: x + y,
        lambda: x * y,
        lambda: y - x,
        lambda: x.relu(),
        lambda: -x.abs(),
        lambda: x.clamp(-2, 3),
        lambda: torch.maximum(x, y),
        lambda: torch.where(x > y, x, y * 2),
        lambda: (x <= y).to(x.dtype),
        lambda: x.clone(),
        lambda: x.contiguous(),
        lambda: torch.full_like(x, 2),
        lambda: x.double().to(x.dtype) if x.is_floating_point() else x // 3,
        lambda: torch.stack([x, y.expand_as(x)], dim) if x.ndim < 4 else x,
    ]
    if x.ndim and x.numel():
        choices += [
            lambda: x.amax(dim, pick.random() < 0.5),
            lambda: x - x.min(dim, True).values,
            lambda: torch.cat([x, y.expand_as(x)], dim),
            lambda: x.flip(dim),
            lambda: x.roll(pick.randrange(-3, 4), dim),
            lambda: x.sort(dim=dim, stable=True)[0],
            lambda: x.gather(dim, x.argmax(dim, True)),
            lambda: x.index_select(dim, some_index(x, dim, [pick.choice(SIZES)], pick)),
            lambda: x[(slice(None),) * dim + (some_index(x, dim, [3], pick),)],
            lambda: x.scatter(dim, x.argmin(dim, True), 1),
        ]
    return pick.choice(choices)()


def smooth_step(x, y, pick):
    dim = pick.randrange(x.ndim) if x.ndim else 0
    choices = [
        lambda: (x * y).tanh(),
        lambda: x.sigmoid() + y,
        lambda: F.gelu(x) - y.mean() if y.numel() else x,
        lambda: F.softplus(x).log1p(),
        lambda: x / (y.square() + 1),
        lambda: x.sum(dim, pick.random() < 0.5) / 4,
        lambda: x + torch.rand(x.shape, dtype=x.dtype),
    ]
    if x.ndim and x.numel():
        width = pick.choice(SIZES)
        choices += [
            lambda: x.softmax(dim),
            lambda: x.log_softmax(dim) * y.sigmoid(),
            lambda: x.mean(dim, True) * y.tanh() + x,
            lambda: x.cumsum(dim).tanh(),
            lambda: F.layer_norm(x, x.shape[-1:], eps=0.1),
            lambda: F.linear(x, torch.rand(width, x.shape[-1]).to(x) - 0.5, torch.rand(width).to(x)).tanh(),
            lambda: (x @ x.mT if x.ndim > 1 else x @ x).tanh(),
            lambda: (x.mT @ y.expand_as(x) if x.ndim > 1 else x).sigmoid(),
            lambda: x.scatter_add(dim, some_index(x, dim, x.shape, pick), y.expand_as(x)),
            lambda: torch.cat([x, y.expand_as(x)], dim),
        ]
    return pick.choice(choices)()


def write_in_place(x, y, pick):
    if any(stride == 0 and size > 1 for size, stride in zip(x.shape, x.stride(), strict=True)):
        return x
    if y is not x and y.untyped_storage().data_ptr() == x.untyped_storage().data_ptr():
        y = y.clone()  # torch leaves a partial overlap undefined.
    return pick.choice([x.add_, x.mul_, x.copy_, x.sub_, lambda _: x.zero_(), lambda y: x.masked_fill_(y > 0, 3)])(y)


def program(seed, step, writes):
    def run(*inputs):
        pick, pool = random.Random(seed), list(inputs)
        for _ in range(30):
            x = pool[-1] if pick.random() < 0.5 else pick.choice(pool)
            kind = pick.random()
            if kind < 0.3:
                made = some_view(x, pick)
            else:
                made = (write_in_place if writes and kind < 0.5 else step)(x, partner(x, pool, pick), pick)
            if made.numel() < 5000:
                pool.append(made)
        return [*pick.sample(pool, 3), pool[-1]]

    return run


def shapes_for(seed):
    pick = random.Random(-seed)
    shape = [pick.choice(SIZES) for _ in range(pick.randint(1, 3))]
    return shape, shape, shape[-1:], [size if pick.random() < 0.5 else 1 for size in shape], []


def check(seed, function, make, **tolerances):
    torch.manual_seed(seed)
    built = assert_replays(function, lambda: [make(shape) for shape in shapes_for(seed)], native=None, **tolerances)
    # Only long sorts, and some operations on empty tensors, are left to torch.
    ops = [built.recording.tape.ops[step.work] for step in built.code.plan.steps if isinstance(step.work, int)]
    assert all(op.name.startswith("sort") or not all(view.size for view in views_in(op)) for op in ops), ops


@pytest.mark.parametrize("seed", SEEDS)
def test_programs_with_special_values_and_writes_in_place(seed, processor):
    check(
        seed,
        program(seed, exact_step, True),
        lambda shape: with_special_values(torch.randn(shape), 0.05),
        rtol=0,
        atol=0,
    )


@pytest.mark.parametrize("seed", SEEDS)
def test_programs_of_large_integers(seed):
    check(seed, program(seed, exact_step, True), lambda shape: torch.randint(-(2**62), 2**62, shape), rtol=0, atol=0)


@pytest.mark.parametrize("seed", SEEDS)
def test_programs_with_their_gradients(seed, processor):
    check(seed, with_gradients(program(seed, smooth_step, False)), torch.randn, rtol=2e-3, atol=2e-3)


@pytest.mark.parametrize("seed", SEEDS)
def test_smooth_programs_with_writes_in_place(seed):
    check(
        seed,
        program(seed, smooth_step, True),
        lambda shape: torch.randn(shape, dtype=torch.float64),
        rtol=1e-4,
        atol=1e-4,
    )


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("triple", ["aarch64-unknown-linux-gnu", "arm64-apple-macosx13.0.0", "x86_64-pc-windows-msvc"])
def test_programs_compile_for_other_machines(triple, seed):
    function = program(seed, exact_step, True) if seed % 2 else with_gradients(program(seed, smooth_step, False))
    tape = Built(function, *map(torch.randn, shapes_for(seed))).recording.tape
    target = machine.Target(triple, "x86-64" if triple.startswith("x86") else "generic", "")
    code = make_plan(tape.ops, tape.sizes, tape.storages, (), target, lambda _: False).code
    if "linux" in triple:
        assert code[18] == 183  # ELF's number for AArch64.
    assert b"run" in code
