import copy
import io
import pickle
import subprocess
import sys

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

from canter.objectives import FlatAdam
from tests.device_emulator import Tape, second_device


def losses(networks, x, step):
    # The second network is left out of every third step.
    return [network(x).square().mean() for network in networks[: 1 if step % 3 == 1 else 2]]


@given(st.sampled_from([None, 0.05, 100.0]), st.sampled_from([torch.float32, torch.float64]), st.booleans())
def test_equals_clipping_and_torchs_adam(max_norm, dtype, in_one_call):
    ours = nn.ModuleList([nn.Linear(3, 5), nn.Linear(3, 1)]).to(dtype)
    theirs = copy.deepcopy(ours)
    flat, plain = (
        FlatAdam(ours.parameters(), 0.01, max_grad_norm=max_norm),
        torch.optim.Adam(theirs.parameters(), 0.01),
    )
    for step in range(8):
        x = torch.randn(4, 3, dtype=dtype)
        if in_one_call:
            norm = flat.minimize(*losses(ours, x, step))
        else:
            flat.zero_grad()
            sum(losses(ours, x, step)).backward()
            norm = flat.step()
        plain.zero_grad()
        sum(losses(theirs, x, step)).backward()
        assert float(norm) == pytest.approx(
            nn.utils.clip_grad_norm_(theirs.parameters(), max_norm or torch.inf).item(), rel=1e-4
        )
        plain.step()
    assert_close(ours.state_dict(), theirs.state_dict())


def test_state_carries_over():
    first, x = nn.Linear(3, 1), torch.randn(4, 3)
    optimizer = FlatAdam(first.parameters())
    optimizer.minimize(first(x).square().sum())
    second = copy.deepcopy(first)
    restored = FlatAdam(second.parameters())
    restored.load_state_dict(optimizer.state_dict())
    optimizer.minimize(first(x + 1).sum())
    restored.minimize(second(x + 1).sum())
    assert_close(first.state_dict(), second.state_dict(), rtol=0, atol=0)


def test_stale_graphs_are_noticed():
    network, x = nn.Linear(3, 1), torch.randn(4, 3, requires_grad=True)
    optimizer, stale = FlatAdam(network.parameters()), network(x).sum()
    optimizer.minimize(network(x).sum())
    with pytest.raises(RuntimeError, match="inplace"):
        stale.backward()


class Reference(torch.optim.AdamW):
    """`clip_grad_norm_` and torch's AdamW, behind FlatAdam's interface."""

    def __init__(self, params, lr=1e-3, max_grad_norm=None, weight_decay=0.0):
        super().__init__(params, lr, weight_decay=weight_decay)
        self.limit = max_grad_norm or torch.inf

    def minimize(self, loss):
        self.zero_grad()
        loss.backward()
        norm = nn.utils.clip_grad_norm_([p for group in self.param_groups for p in group["params"]], self.limit)
        self.step()
        return norm


def layers(device="cpu"):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 2)).to(device)


def error(network):
    return (network(torch.linspace(-1, 2, 15).view(5, 3).to(network[0].weight)) - 1).square().mean()


def train(network, optimizer, steps=3):
    return [float(optimizer.minimize(error(network))) for _ in range(steps)]


def agree(scenario):
    assert_close(scenario(FlatAdam), scenario(Reference), rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_groups_have_their_own_settings_and_are_clipped_together(device):
    def scenario(kind):
        network = layers(device)
        groups = [{"params": network[0].weight, "lr": 0.1, "betas": (0.5, 0.9)}, {"params": [network[0].bias]}]
        optimizer = kind(groups, 0.01, max_grad_norm=0.2, weight_decay=0.3)
        norms = train(network, optimizer)
        optimizer.add_param_group({"params": network[2].parameters(), "weight_decay": 0.0, "eps": 0.1})
        return norms, train(network, optimizer), network.state_dict()

    agree(scenario)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "name, options",
    [("StepLR", {"step_size": 2}), ("OneCycleLR", {"max_lr": 0.2, "total_steps": 9}), ("LinearLR", {})],
)
def test_schedulers(name, options):
    def scenario(kind):
        network = layers()
        optimizer = kind(network.parameters(), 0.1)
        scheduler = getattr(torch.optim.lr_scheduler, name)(optimizer, **options)
        for _ in range(6):
            train(network, optimizer, 1)
            scheduler.step()
        return network.state_dict()

    agree(scenario)


def rebind(network):
    network[2].weight.data = network[2].weight.data.clamp(-0.1, 0.1)


def transpose(network):
    network[2].weight.data = network[2].weight.data.T.contiguous().T


def spread(network):
    network[2].weight.data = network[2].weight.data.repeat_interleave(2, 1)[:, ::2]


@pytest.mark.parametrize("early", [False, True])
@pytest.mark.parametrize("change", [rebind, transpose, spread, lambda network: network.requires_grad_(True)])
def test_parameters_may_be_rebound_laid_out_anew_or_unfrozen(change, early):
    def scenario(kind):
        network = layers()
        network[0].requires_grad_(False)
        if early:
            change(network)
        optimizer = kind(network.parameters(), 0.1)
        train(network, optimizer)
        change(network)
        return train(network, optimizer), network.state_dict()

    agree(scenario)


def test_a_layer_in_two_optimisers():
    def scenario(kind):
        network = layers()
        optimizers = kind(network.parameters(), 0.1), kind(network[2].parameters(), 0.01)
        return [train(network, optimizer) for optimizer in optimizers * 2], network.state_dict()

    agree(scenario)


@pytest.mark.parametrize("target", [torch.float64, "meta"])
def test_moments_follow_their_parameters(target):
    results = []
    with second_device():
        for where in ("cpu", target):
            network = layers()
            optimizer = FlatAdam(network.parameters(), 0.1, max_grad_norm=0.5)
            train(network, optimizer)
            for param in network.parameters():
                torch.utils.swap_tensors(param, nn.Parameter(param.detach().clone().to(where)))
            optimizer.lr = 0.05
            train(network, optimizer)
            results.append([param.cpu().float() for param in network.parameters()])
    assert_close(*results)


def test_expanded_transposed_and_sparse_gradients_and_mixed_dtypes():
    def scenario(kind):
        torch.manual_seed(0)
        a, b, c = (nn.Parameter(torch.randn(3, 4, dtype=dtype)) for dtype in (torch.float32, torch.float64, None))
        optimizer, x = kind([a, b, c], 0.1), torch.randn(4, 3)
        for _ in range(3):
            rows = nn.functional.embedding(torch.tensor([0, 2, 0]), c, sparse=kind is FlatAdam)
            norm = optimizer.minimize(a.sum() + (b.T * x).sum() + rows.square().sum())
        return a, b, c, norm

    agree(scenario)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision(dtype):
    weight = nn.Parameter(torch.zeros(400, dtype=dtype))
    weight.grad = torch.full_like(weight, 4096)
    assert FlatAdam([weight], 0.5, max_grad_norm=20).step() == 81920
    assert_close(weight.detach(), torch.full_like(weight, -0.5))


def test_step_leaves_gradients_and_storage_alone():
    network = layers()
    addresses = [param.data_ptr() for param in network.parameters()]
    optimizer = FlatAdam([*network.parameters(), network[0].weight], max_grad_norm=1e-3)
    assert optimizer.step() == 0
    error(network).backward()
    before = [param.grad.clone() for param in optimizer.params]
    assert type(optimizer.step()) is float
    assert_close([param.grad for param in network.parameters()], before, rtol=0, atol=0)
    assert [param.data_ptr() for param in network.parameters()] == addresses
    optimizer.zero_grad(set_to_none=False)
    assert not any(param.grad.any() for param in network.parameters())
    optimizer.zero_grad()
    assert all(param.grad is None for param in network.parameters())


def test_closures_and_hooks():
    network, calls = layers(), []
    optimizer, expected = FlatAdam(network.parameters(), 0.1), error(network)
    optimizer.register_step_pre_hook(lambda *_: calls.append("before"))
    optimizer.register_step_post_hook(lambda *_: calls.append("after"))

    def closure():
        (loss := error(network)).backward()
        return loss

    with torch.no_grad():
        assert optimizer.step(closure) == expected > error(network)
    train(network, optimizer, 1)
    assert calls == ["before", "after"] * 2


def saved_and_loaded(state):
    torch.save(state, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


@pytest.mark.parametrize("writer, reader", [(FlatAdam, FlatAdam), (FlatAdam, Reference), (Reference, FlatAdam)])
def test_state_dicts_pass_to_and_from_torch(writer, reader):
    first = layers()
    first[0].bias.requires_grad_(False)
    optimizer = writer(first.parameters(), 0.1, weight_decay=0.2)
    train(first, optimizer)
    second = copy.deepcopy(first)
    restored = reader(second.parameters())
    restored.load_state_dict(saved_and_loaded(optimizer.state_dict()))
    assert_close(train(first, optimizer), train(second, restored), rtol=1e-5, atol=1e-5)
    assert_close(first.state_dict(), second.state_dict())


def test_the_first_releases_state_dict_loads():
    first, second = layers(), layers()
    for network in (first, second):
        network[0].weight.requires_grad_(False)
    optimizer, restored = Reference(first.parameters(), 0.1), FlatAdam(second.parameters(), 0.1)
    train(first, optimizer)
    second.load_state_dict(first.state_dict())
    lists = {name: [state[name] for state in optimizer.state.values()] for name in ("exp_avg", "exp_avg_sq")}
    restored.load_state_dict({"step": [3, 3, 3], **lists})
    assert_close(train(first, optimizer), train(second, restored), rtol=1e-5, atol=1e-5)
    with pytest.raises(ValueError, match="shapes"):
        FlatAdam(layers().parameters()).load_state_dict({"step": [3, 3, 3], **lists})


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_copies_go_their_own_way(duplicate):
    network = layers()
    optimizer = FlatAdam(network.parameters(), 0.1, max_grad_norm=0.1)
    train(network, optimizer)
    pairs = [(network, optimizer), duplicate((network, optimizer))]
    for _, each in pairs:
        each.lr = 0.3
    assert train(*pairs[0]) == train(*pairs[1])


@pytest.mark.parametrize(
    "change",
    [
        lambda optimizer, _: setattr(optimizer, "lr", 0.3),
        lambda optimizer, _: optimizer.param_groups[1].update(lr=0.3),
        lambda optimizer, _: torch.optim.lr_scheduler.ConstantLR(optimizer),
        lambda optimizer, start: optimizer.load_state_dict(start),
    ],
)
def test_a_recorded_step_sees_changes(change):
    results = []
    for replayed in (False, True):
        network, x = layers(), torch.ones(2, 3)
        optimizer = FlatAdam([{"params": network[i].parameters()} for i in (0, 2)], 0.1, max_grad_norm=0.5)
        start, optimizer.lr = optimizer.state_dict(), 0.01
        with Tape() as tape:
            assert isinstance(optimizer.minimize(network(x).sum()), torch.Tensor)
        change(optimizer, start)
        for _ in range(2):
            tape.replay() if replayed else optimizer.minimize(network(x).sum())
        results.append((network.state_dict(), optimizer.state_dict()))
    assert_close(*results)


@pytest.mark.xfail(torch.__version__ < "2.12", reason="its Dynamo guards on every value of a subclass of dict")
def test_a_step_within_compiled_code():
    torch.compiler.reset()
    results = []
    for wrap in (lambda step: step, lambda step: torch.compile(step, fullgraph=True, backend="aot_eager")):
        network = layers()
        optimizer = FlatAdam(network.parameters(), max_grad_norm=0.1, weight_decay=0.5)
        step = wrap(optimizer.step)
        for i in range(3):
            optimizer.lr = 0.1 / (1 + i)
            optimizer.zero_grad()
            error(network).backward()
            with torch.compiler.set_stance("fail_on_recompile" if i else "default"):
                norm = step()
        results.append((float(norm), network.state_dict()))
    assert isinstance(norm, torch.Tensor)
    assert_close(*results, rtol=1e-5, atol=1e-5)


def test_dynamo_is_not_imported():
    code = """
import sys, canter, torch
canter.train
from canter.objectives import FlatAdam
weight = torch.ones(2, requires_grad=True)
optimizer = FlatAdam([weight], max_grad_norm=1)
optimizer.minimize(weight.sum())
weight.sum().backward()
optimizer.step()
optimizer.zero_grad()
optimizer.load_state_dict(optimizer.state_dict())
assert "torch._dynamo" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", code], check=True)


def test_a_loss_that_misses_the_parameters_or_a_reshaped_one_is_named():
    network = layers()
    optimizer = FlatAdam(network.parameters())
    with pytest.raises(ValueError, match="none of this optimiser's parameters"):
        optimizer.minimize(error(layers()))
    network[2].bias.data = torch.zeros(1)
    with pytest.raises(RuntimeError, match=r"shape \[2\] now has shape \[1\]"):
        optimizer.minimize(network[2].bias.sum())


def state_of(kind, params=None, **options):
    optimizer = kind(params or layers().parameters(), **options)
    for param in optimizer.param_groups[0]["params"]:
        param.grad = torch.ones_like(param)
    optimizer.step()
    return optimizer.state_dict()


def group(param=None, **options):
    return {"params": [nn.Parameter(torch.ones(2)) if param is None else param], **options}


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda optimizer: optimizer.add_param_group(group(lr=-1)), "lr"),
        (lambda optimizer: optimizer.add_param_group(group(betas=(0.9, 1))), "betas"),
        (lambda optimizer: optimizer.add_param_group(group(max_grad_norm=1)), "max_grad_norm"),
        (lambda optimizer: optimizer.add_param_group(group(nn.Parameter(torch.ones(2) * 1j))), "complex"),
        (lambda optimizer: optimizer.add_param_group(group(nn.UninitializedParameter())), "lazy"),
        (lambda optimizer: optimizer.add_param_group(group(optimizer.params[0])), "more than one"),
        (lambda optimizer: optimizer.load_state_dict(state_of(torch.optim.Adam, amsgrad=True)), "amsgrad"),
        (lambda optimizer: optimizer.load_state_dict(state_of(torch.optim.Adam, weight_decay=0.1)), "decoupled"),
        (lambda optimizer: optimizer.load_state_dict(state_of(FlatAdam, [group()])), "groups of"),
        (lambda optimizer: optimizer.load_state_dict(state_of(FlatAdam, optimizer.params[::-1], lr=0)), "shapes"),
    ],
)
def test_a_refused_call_changes_nothing(call, message):
    optimizer = FlatAdam(layers().parameters())
    before = optimizer.state_dict()
    with pytest.raises(ValueError, match=message):
        call(optimizer)
    assert_close(optimizer.state_dict(), before)
