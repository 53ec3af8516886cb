import copy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

from canter.kernels.policy import mean_squared_error
from canter.modules import MLP
from canter.modules.kernel_autograd import chain_gradient, through_kernel
from canter.modules.packed import PackedMLP
from canter.objectives import FlatAdam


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


def test_stale_graphs_and_moved_parameters_are_noticed():
    network, x = nn.Linear(3, 1), torch.randn(4, 3, requires_grad=True)
    optimizer, stale = FlatAdam(network.parameters()), network(x).sum()
    optimizer.minimize(network(x).sum())
    with pytest.raises(RuntimeError, match="inplace"):
        stale.backward()
    network.double()
    with pytest.raises(RuntimeError, match="moved"):
        optimizer.step()


def test_walking_a_chain_of_kernels_equals_autograd():
    networks = [PackedMLP(MLP(3, 2, depth=2))] * 2
    networks[1] = copy.deepcopy(networks[0])
    walked, plain = (FlatAdam(network.parameters(), 0.01) for network in networks)
    for _ in range(3):
        x, target = torch.randn(70, 3), torch.randn(70, 2)
        chain = through_kernel(mean_squared_error, None, networks[0](x), target, 0.5)
        assert chain_gradient(chain)[0] is networks[0].flat
        assert chain_gradient(chain * 2) is None
        norm = walked.minimize(chain, networks[0](x).mean())
        (0.5 * (networks[1](x) - target).square().mean() + networks[1](x).mean()).backward()
        assert norm == pytest.approx(plain.step(), rel=1e-5)
        plain.zero_grad()
    assert_close(networks[0].flat, networks[1].flat)
