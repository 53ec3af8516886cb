"""`capture(function, "cpu", cpu=True)` as a user meets it."""

import contextlib
import copy
import itertools
import math
import os
import pickle
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
import torch
from tensordict import TensorDict
from torch import nn

from canter.data import LazyTensorStorage, PrioritizedSampler, ReplayBuffer
from canter.graphs import GraphWarning, build, cache, cpu, cpu_graphs, machine
from canter.graphs.autograd import Differentiable
from canter.graphs.lowering.builder import RULES
from canter.modules import MLP, capture
from canter.objectives import FlatAdam

pytestmark = pytest.mark.filterwarnings("error::canter.graphs.GraphWarning")


def captured(function, warmup=1):
    """The captured function, and a list that grows whenever its Python runs."""
    calls = []

    def counted(*args, **kwargs):
        calls.append(None)
        return function(*args, **kwargs)

    return capture(counted, "cpu", warmup, cpu=True), calls


def replaying(function, *args):
    fast, calls = captured(function)
    for _ in range(5):
        fast(*args)
    before = len(calls)
    fast(*args)
    assert len(calls) == before
    return fast


def test_replays_run_no_python_but_see_new_inputs_and_hand_over_their_results():
    function, calls = captured(lambda batch, power=1: {"y": (batch["x"] + batch["more"][0]) ** power, "n": power}, 3)
    results = [function({"x": torch.full((2,), float(i)), "more": [torch.ones(1)]}, power=2) for i in range(8)]
    assert [(result["y"][0].item(), result["n"]) for result in results] == [((i + 1) ** 2, 2) for i in range(8)]
    assert len(calls) == 4
    assert function({"x": torch.ones(3), "more": [torch.ones(1)]})["y"].tolist() == [2, 2, 2]


def test_tensordicts_and_strided_tensors_go_in_and_out():
    def function(data):
        return TensorDict({"sum": data["a"] + data["next", "b"]}, data.batch_size)

    fast, calls = captured(function)
    for _ in range(5):
        data = TensorDict({"a": torch.randn(4, 3).T, "next": {"b": torch.randn(3, 1).expand(3, 4)}}, [3])
        assert (fast(data) == function(data)).all()
    assert len(calls) == 2


def test_changes_to_arguments_reach_the_caller_even_where_they_share_memory():
    def function(a, b):
        a.add_(1)
        return b * 2

    fast, x = replaying(function, torch.zeros(2), torch.zeros(2)), torch.zeros(2)
    assert fast(x, torch.ones(2)).tolist() == [2, 2]
    assert x.tolist() == [1, 1]
    assert fast(x, x).tolist() == [4, 4]


@pytest.mark.parametrize(
    "function",
    [
        lambda x, a: x * a + (1 - a) / 3 - 2**a,
        lambda x, a: torch.add(x, x, alpha=-a).addcmul(x, x, value=a).lerp(x, a),
        lambda x, a: x.clamp(1 - a, 1 + a).clamp(-1.5, a) + torch.full_like(x, a) + torch.where(x > a, a, x),
        lambda x, a: (x.long() * a, x.double() * a, x.sum() * a),
        lambda x, a: x * a if a > -1 else x,
        lambda x, a: (*torch._foreach_lerp([x], [x * 2], a), *torch._foreach_add([x], [x], alpha=1 - a)),
        lambda x, a: (torch.full((2,), fill_value=a), x.half() * 1000 * (a * 1e-7) * 1000),
    ],
)
def test_a_float_that_changes_makes_no_new_graph(function):
    fast, calls = captured(function)
    for step in range(30):
        x, value = torch.randn(5) * 3, 0.1 + step / 7
        torch.testing.assert_close(fast(x, value), function(x, value))
    assert len(calls) == 2


@pytest.mark.parametrize("function", [lambda x, a: x * math.exp(a), lambda x, a: x * len(a.hex()), lambda x, a: (x, a)])
def test_a_float_that_python_reads_is_a_constant(function):
    fast, calls = captured(function)
    for value in [0.5, 2.25] * 10:
        torch.testing.assert_close(fast(torch.ones(2), value), function(torch.ones(2), value))
    assert len(calls) <= 7


def test_a_numpy_float_is_an_input_even_beside_a_float_that_python_reads():
    fast, calls = captured(lambda x, fixed, a: x * math.exp(fixed) + a)
    for value in np.linspace(0, 1, 20, dtype=np.float32):
        torch.testing.assert_close(fast(torch.ones(2), 0.0, value), torch.ones(2) + value)
    assert len(calls) == 3


def test_tensors_returned_inside_an_object_stay_the_callers():
    fast = capture(lambda x: torch.distributions.Normal(x + 1, 1), "cpu", cpu=True)
    with pytest.warns(GraphWarning, match="in an object"):
        results = [fast(torch.full((2,), i)) for i in map(float, range(12))]
    assert [result.mean[0] for result in results] == list(range(1, 13))


def test_the_deviation_of_large_numbers_does_not_overflow():
    x = torch.randn(4, 5)
    torch.testing.assert_close(replaying(torch.std, x)(x * 1e25), (x * 1e25).std())


def test_the_number_of_graphs_is_bounded():
    fast, _ = captured(lambda x, n: x + n)
    for n in range(40):
        for _ in range(3):
            assert fast(torch.zeros(()), n) == n
    assert len(fast._graphs) == cpu.MOST_GRAPHS
    with pytest.warns(GraphWarning, match="sets of shapes and constants"):
        assert [fast(torch.zeros(()), n) for n in range(300)] == list(range(300))
    assert len(fast._signatures) <= 256


def test_the_seed_governs_a_replay_and_a_saved_stream_goes_on():
    def function(x):
        return x + torch.randn(3), torch.randn(40), torch.randint(9, (4,))

    fast, x = replaying(function, torch.zeros(3)), torch.zeros(3)
    torch.manual_seed(5)
    first, state, rest = fast(x), torch.get_rng_state(), [fast(x) for _ in range(30)]
    torch.manual_seed(5)
    torch.testing.assert_close([function(x) for _ in range(31)], [first, *rest])
    torch.set_rng_state(state)
    torch.testing.assert_close(fast(x), rest[0], rtol=0, atol=0)


def test_a_generator_of_the_users_own_is_followed():
    generator = torch.Generator()
    fast = replaying(lambda: torch.rand(3, generator=generator) + 1)
    generator.manual_seed(3)
    torch.testing.assert_close(fast(), torch.rand(3, generator=torch.Generator().manual_seed(3)) + 1)


CHANGES = {
    "data": lambda net: setattr(net[0].weight, "data", torch.randn(4, 4)),
    "transposed": lambda net: setattr(net[0].weight, "data", net[0].weight.data.T),
    "parameter": lambda net: setattr(net[3], "bias", nn.Parameter(net[3].bias.detach() + 1)),
    "assigned": lambda net: net.load_state_dict({k: v + 1 for k, v in net.state_dict().items()}, assign=True),
    "cast and back": lambda net: [p.data.mul_(2) for p in net.double().float().parameters()],
    "shared memory": lambda net: net.share_memory()[0].weight.data.mul_(2),
    "layer": lambda net: net.__setitem__(0, nn.Linear(4, 4)),
    "more layers": lambda net: net.append(nn.Tanh()),
    "mode": lambda net: net.eval(),
    "attribute": lambda net: setattr(net[2], "negative_slope", 0.9),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_module_that_has_changed_is_followed(change):
    network, x = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.LeakyReLU(), nn.Linear(4, 1)), torch.randn(9, 4)
    fast, calls = captured(network)
    before = [fast(x) for _ in range(4)][-1]
    CHANGES[change](network)
    for _ in range(6):
        torch.testing.assert_close(fast(x), network(x).detach())
    assert not torch.allclose(fast(x), before)
    assert len(calls) == 4


def test_memory_that_moves_beneath_a_graph_is_followed():
    weight, x = nn.Parameter(torch.ones(3)), torch.ones(3)

    def backward(x):
        weight.grad = None
        (weight * x).sum().backward()

    fast = replaying(backward, x)
    weight.grad.share_memory_()
    fast(x * 2)
    assert weight.grad.tolist() == [2, 2, 2]


def test_weights_may_be_shared_between_a_replayed_forward_pass_and_its_backward_pass():
    network, x = nn.Sequential(nn.Linear(3, 8), nn.Linear(8, 1)), torch.randn(4, 3)
    fast = Differentiable(lambda x: network(x).square().sum(), owner=network)
    expected = torch.autograd.grad(fast.function(x), network[0].weight)
    for _ in range(6):
        fast(x).backward()
    loss = fast(x)
    network.share_memory()
    _ = [torch.full((8,), math.nan) for _ in range(99)]  # These take the memory that was freed.
    torch.testing.assert_close(torch.autograd.grad(loss, network[0].weight), expected)


def test_tensors_and_numbers_that_the_function_names_are_followed():
    weight, held, scale, x = torch.ones(2), {"bias": [torch.zeros(2)]}, 1.0, torch.ones(2)
    fast = replaying(lambda x: (x * weight + held["bias"][0]) * scale, x)
    weight = torch.full((2,), 3.0)
    assert [fast(x)[0] for _ in range(4)] == [3] * 4
    held["bias"][0] = torch.ones(2)
    assert [fast(x)[0] for _ in range(4)] == [4] * 4
    scale = 2.0
    assert fast(x)[0] == 8


def trained(wrap, make_optimizer, between=lambda step, network, optimizer: None, steps=12):
    torch.manual_seed(0)
    network = nn.Sequential(nn.Linear(3, 8), nn.LayerNorm(8), nn.GELU(), nn.Linear(8, 1))
    optimizer = make_optimizer(network.parameters())

    def update(x):
        optimizer.zero_grad()
        (loss := (network(x + torch.randn_like(x)) - 1).square().mean()).backward()
        nn.utils.clip_grad_norm_(network.parameters(), 0.5)
        optimizer.step()
        return loss

    update, losses = wrap(update), []
    for step in range(steps):
        losses.append(update(torch.randn(16, 3)).detach())
        between(step, network, optimizer)
    return losses, network.state_dict(), [p.grad for p in network.parameters()]


@pytest.mark.parametrize(
    "make",
    [
        lambda params: FlatAdam(params, 0.01, weight_decay=0.1),
        lambda params: torch.optim.SGD(params, 0.1, momentum=0.9),
        lambda params: torch.optim.Adam(params, 0.01, fused=True),
    ],
)
@pytest.mark.parametrize("change", ["nothing", "rate", "freeze", "state"])
def test_a_whole_update_trains_as_it_would_eagerly(make, change):
    def between(step, network, optimizer):
        if change == "rate":
            optimizer.param_groups[0]["lr"] *= 0.8 if step > 4 else 1
        elif change == "freeze":
            network[0].requires_grad_(step not in range(4, 9))
        elif change == "state" and step == 6:
            optimizer.state.clear()

    # torch's optimisers hand the rate to their operations as a number.
    eager = change == "rate" and not isinstance(make([nn.Parameter(torch.ones(1))]), FlatAdam)
    with pytest.warns(GraphWarning, match="not the same in every call") if eager else contextlib.nullcontext():
        found = trained(lambda f: capture(f, "cpu", 1, cpu=True), make, between)
    torch.testing.assert_close(found, trained(lambda f: f, make, between), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("name", ["Adam", "AdamW", "NAdam", "Adamax", "Adagrad", "RMSprop"])
def test_torchs_optimisers_are_replayed_as_they_come(name):
    make, counts = partial(getattr(torch.optim, name), lr=0.01, weight_decay=0.1), []

    def wrap(update):
        fast, calls = captured(update, 2)
        counts.append(calls)
        return fast

    torch.testing.assert_close(trained(wrap, make), trained(lambda f: f, make), rtol=1e-4, atol=1e-5)
    assert len(counts[0]) == 3


def test_adam_with_foreach_runs_eagerly_and_says_so():
    make = partial(torch.optim.Adam, foreach=True)
    with pytest.warns(GraphWarning, match="item"):
        found = trained(lambda f: capture(f, "cpu", cpu=True), make)
    torch.testing.assert_close(found, trained(lambda f: f, make))


@pytest.mark.parametrize("kind", [torch.optim.Adam, torch.optim.SGD])
def test_a_rate_in_a_tensor_may_change(kind):
    def make(params):
        return kind(params, torch.tensor(0.01))

    def between(step, network, optimizer):
        optimizer.param_groups[0]["lr"].mul_(0.8)

    found = trained(lambda f: capture(f, "cpu", cpu=True), make, between)
    torch.testing.assert_close(found, trained(lambda f: f, make, between), rtol=1e-4, atol=1e-5)


def test_a_replayed_step_takes_a_gradient_that_is_broadcast():
    weight = nn.Parameter(torch.zeros(3))
    optimizer = FlatAdam([weight], 1.0)
    for _ in range(25):
        optimizer.minimize(weight.sum())
    torch.testing.assert_close(weight.detach(), torch.full((3,), -25.0))


def test_gradients_are_left_for_a_step_outside_and_add_up_if_they_are_not_cleared():
    network = nn.Linear(3, 1)
    fast, x = capture(lambda x: network(x).sum().backward(), "cpu", 1, cpu=True), torch.ones(1, 3)
    for repeats in [1] * 5 + [6] * 3 + [1, 2]:
        network.zero_grad()
        for _ in range(repeats):
            fast(x)
        assert network.bias.grad.item() == repeats


def test_autograd_learns_that_a_replay_has_changed_a_weight():
    weight = nn.Parameter(torch.ones(2))
    fast = replaying(torch.no_grad()(lambda: weight.mul_(2)))
    stale = weight.square().sum()
    fast()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        stale.backward()


class Counting(nn.Linear):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return super().forward(x)


SEEN = []


class Listing(nn.Linear):
    def forward(self, x):
        SEEN.append(len(x))
        return super().forward(x)


@pytest.mark.parametrize("kind", ["counter", "list", "hook", "backward hook", "gradient hook", "later hook"])
def test_what_a_module_does_in_python_is_never_lost(kind):
    layer = {"counter": Counting, "list": Listing}.get(kind, nn.Linear)(2, 1)
    network, seen = nn.Sequential(nn.Linear(2, 2), layer), SEEN
    fast = capture(lambda x: torch.autograd.grad(network(x).sum(), list(network.parameters())), "cpu", cpu=True)
    for _ in range(8 if kind == "later hook" else 0):
        fast(torch.ones(3, 2))
    seen.clear()
    register = {"backward hook": layer.register_full_backward_hook, "gradient hook": layer.weight.register_hook}
    if "hook" in kind:
        register.get(kind, layer.register_forward_hook)(lambda *_: seen.append(None))
    with pytest.warns(GraphWarning, match="hook" if "hook" in kind else "changes '(calls|SEEN)'") as caught:
        [fast(torch.ones(3, 2)) for _ in range(200)]
    assert (layer.calls if kind == "counter" else len(seen)) == 200
    assert len(caught) == 1


REFUSED = {
    "_local_scalar_dense": lambda x: x * x.sum().item(),
    "nonzero": lambda x: x.nonzero().sum() + x,
    "index.Tensor": lambda x: x[x > 0].sum() + x,
    "numpy": lambda x: torch.from_numpy(np.cos(x.numpy())),
    "tolist": lambda x: x + max(x.tolist()),
    "NumPy or from Python": lambda x: x + (np.random.rand() > 2),
    "sparse": lambda x: x.to_sparse().to_dense(),
    "seeds": lambda x: (torch.manual_seed(1), x + torch.rand(4))[1],
}


@pytest.mark.parametrize("cause", REFUSED)
def test_what_cannot_be_captured_runs_eagerly_and_says_why_once(cause):
    fast, inputs = capture(REFUSED[cause], "cpu", cpu=True), torch.randn(100, 4)
    with pytest.warns(GraphWarning, match=cause) as caught:
        found = [fast(x) for x in inputs]
    torch.testing.assert_close(found, [REFUSED[cause](x) for x in inputs])
    assert len(caught) == 1


def test_python_state_that_reaches_the_operations_is_noticed():
    state, counts = {"total": torch.zeros(())}, itertools.count(1)

    def counting(x):
        return x * next(counts)

    def rebinding(x):
        state["total"] = state["total"] + x
        return state["total"]

    for function, cause in ((counting, "mul.Tensor is not the same"), (rebinding, "add.Tensor reads a tensor")):
        fast = capture(function, "cpu", cpu=True)
        with pytest.warns(GraphWarning, match=cause):
            assert [fast(torch.ones(())) for _ in range(20)] == list(range(1, 21))


def validated(scale):
    """Importing TorchRL or compiling anything turns torch's checks off for the whole process."""
    return torch.distributions.Normal(0, scale, validate_args=True)


def test_a_branch_on_a_tensor_holds_until_it_goes_the_other_way():
    def function(scale):
        return validated(scale).log_prob(torch.ones(2)) if scale.sum() < 9 else scale

    fast = replaying(function, torch.ones(2))
    for scale in (torch.full((2,), 2.0), torch.full((2,), 7.0)):
        torch.testing.assert_close(fast(scale), function(scale))
    with pytest.raises(ValueError, match="scale"):
        fast(-torch.ones(2))


def test_a_distribution_is_validated_after_a_write_too():
    count = torch.zeros(())
    fast = replaying(lambda scale: (count.add_(1), validated(scale).entropy()), torch.ones(2))
    with pytest.raises(ValueError, match="distribution"):
        fast(-torch.ones(2))


def test_a_bad_index_raises_and_touches_no_memory():
    table, counts = torch.arange(5.0), torch.zeros(5)
    pure = replaying(lambda i: table[i] + torch.rand(2), torch.tensor([0, 1]))
    writing = replaying(lambda i: counts.add_(1).index_add_(0, i, torch.ones(2)), torch.tensor([0, 1]))
    for fast in (pure, writing):
        with pytest.raises(IndexError):
            fast(torch.tensor([1, 10**9]))
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        replaying(lambda i: 7 // i, torch.tensor([1, 2]))(torch.tensor([1, 0]))


def test_a_graph_that_disagrees_is_dropped_and_its_operation_named(monkeypatch, tmp_path):
    monkeypatch.setenv("CANTER_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(build, "_loaded", {})
    monkeypatch.setitem(RULES, "sigmoid", lambda _, x: x * 0.25 + 0.5)
    total = torch.zeros(9)
    fast = capture(lambda x: total.add_((x * 2).exp().sigmoid().log()), "cpu", cpu=True)
    inputs = torch.randn(9, 9)
    with pytest.warns(GraphWarning, match="sigmoid gives another result"):
        found = torch.stack([fast(x) for x in inputs])
    torch.testing.assert_close(found, (inputs * 2).exp().sigmoid().log().cumsum(0))


def test_rounding_that_adam_blows_up_is_no_disagreement():
    network = nn.Sequential(nn.Linear(7, 33), nn.BatchNorm1d(33), nn.Linear(33, 1))  # The first bias has no effect.
    optimizer = FlatAdam(network.parameters(), 0.1)
    replaying(lambda x: optimizer.minimize(network(x).square().mean()), torch.randn(65, 7))


@pytest.mark.parametrize("prioritized", [False, True])
def test_replay_is_written_and_sampled_inside_a_graph(prioritized):
    def run(wrap):
        torch.manual_seed(0)
        sampler = PrioritizedSampler(50, 0.7, 0.5) if prioritized else None
        buffer = ReplayBuffer(storage=LazyTensorStorage(50), sampler=sampler, batch_size=8, compilable=prioritized)
        buffer.extend(torch.zeros(3))

        def step(rows):
            buffer.extend(rows)
            sample, info = buffer.sample(return_info=True)
            buffer.update_priority(info["index"], sample.abs())
            return sample

        step = wrap(step)
        return [step(torch.randn(7)) for _ in range(20)], buffer[:], buffer.write_count

    torch.testing.assert_close(run(lambda f: capture(f, "cpu", cpu=True)), run(lambda f: f))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu")])
def test_each_mode_of_torch_gets_what_it_would(mode):
    network, x = MLP(3, 2, depth=1), torch.randn(4, 3)
    fast = replaying(network, x)
    with mode():
        for _ in range(4):
            torch.testing.assert_close(fast(x), network(x))
    torch.testing.assert_close(fast(x), network(x))


def test_graphs_nest_copy_and_can_be_turned_off():
    inner, calls = captured(torch.exp)
    outer, x = replaying(lambda x: inner(x) + 1, torch.ones(2)), torch.zeros(2)
    assert outer(x).tolist() == [2, 2]
    with cpu_graphs(False):
        before = len(calls)
        assert outer(x).tolist() == [2, 2]
        assert len(calls) == before + 1
    fast = capture(nn.ReLU(), "cpu", cpu=True)
    for clone in (fast, copy.deepcopy(fast), pickle.loads(pickle.dumps(fast))):
        assert [clone(x + i)[0] for i in range(6)] == list(range(6))


def test_compiled_code_inside_is_recorded_as_it_is_written():
    inner = torch.compile(lambda x: x.sin() * 2, backend="eager", fullgraph=True)
    x = torch.randn(5)
    torch.testing.assert_close(replaying(inner, torch.ones(5))(x), x.sin() * 2)


def test_threads_may_share_a_captured_function():
    weight, barrier = torch.randn(64, 64), threading.Barrier(4)
    fast = replaying(lambda x: x @ weight, torch.ones(64, 64))

    def work(value):
        barrier.wait()
        x = torch.full((64, 64), float(value))
        return all(torch.allclose(fast(x), x @ weight, atol=1e-3) for _ in range(200))

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(work, range(4)))


@pytest.fixture
def fresh_cache(monkeypatch, tmp_path):
    """Runs a captured function as a new process would, and returns how many graphs that compiled."""
    monkeypatch.setenv("CANTER_CACHE_DIR", str(tmp_path / "cache"))
    compiled, compile_text = [], machine.compile_text
    monkeypatch.setattr(machine, "compile_text", lambda *args: compiled.append(None) or compile_text(*args))

    def run():
        monkeypatch.setattr(build, "_loaded", {})
        compiled.clear()
        network, x = MLP(3, 2, depth=1), torch.randn(4, 3)
        torch.testing.assert_close(replaying(network, x)(x), network(x))
        return len(compiled)

    return run


def test_code_is_cached_by_graph_processor_and_versions(fresh_cache, monkeypatch):
    assert [fresh_cache(), fresh_cache()] == [1, 0]
    monkeypatch.setattr(cache, "_versions", lambda: b"later")
    assert fresh_cache() == 1
    triple, name, features = machine.processor()
    monkeypatch.setattr(machine, "processor", lambda: (triple, name, features + ",-sse4a" * ("x86" in triple) + ","))
    assert fresh_cache() == 1


@pytest.mark.parametrize("damage", [lambda b: b[:-9], lambda b: b[:-900] + b"\xcc" * 900, lambda b: b""])
def test_a_damaged_cache_is_built_again(fresh_cache, damage):
    fresh_cache()
    for file in cache.folder().iterdir():
        file.write_bytes(damage(file.read_bytes()))
    assert [fresh_cache(), fresh_cache()] == [1, 0]


def test_a_cache_that_cannot_be_written_only_costs_time(fresh_cache, tmp_path):
    (tmp_path / "cache").write_text("a file where the folder would be")
    assert [fresh_cache(), fresh_cache()] == [1, 1]


@pytest.mark.skipif(not hasattr(os, "fork"), reason="there is no fork")
def test_a_forked_worker_on_one_thread_can_use_its_parents_graph():
    code = """
import os, signal, torch
from canter.graphs import build, capture
build._prefers_blas = lambda *_: False
torch.set_num_threads(2)
f, x = capture(lambda x: x @ x, "cpu", cpu=True), torch.ones(256, 256)
[f(x) for _ in range(6)]
if not (child := os.fork()):
    signal.alarm(20)
    torch.set_num_threads(1)
    os._exit(int(f(x).min() != 256))
assert os.waitpid(child, 0)[1] == 0
"""
    subprocess.run([sys.executable, "-c", code], check=True)


def test_it_needs_no_compiler():
    code = """
import torch, warnings
from canter.modules import capture
warnings.simplefilter("error")
calls = []
f = capture(lambda x: calls.append(1) or x.sin() * 2, "cpu", cpu=True)
assert all(torch.allclose(f(x), x.sin() * 2) for x in torch.randn(9, 5)) and len(calls) == 4
"""
    subprocess.run([sys.executable, "-c", code], check=True, env={**os.environ, "PATH": "", "CC": "", "CXX": ""})
