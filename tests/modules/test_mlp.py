import copy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

from canter.modules import MLP

SHAPES = {
    "batch": st.sampled_from([(), (1,), (7,), (12,), (33,), (2, 9), (600,)]),
    "widths": st.lists(st.sampled_from([1, 3, 16, 37, 64]), min_size=2, max_size=5),
    "activation": st.sampled_from([nn.Tanh, nn.ReLU]),
}


def plain(mlp):
    return nn.Sequential(*mlp)


def gradients(network, x):
    y = network(x)
    grads = torch.autograd.grad((y * y.detach().cos()).mean(), [x, *network.parameters()])
    return y, torch.cat([grad.flatten() for grad in grads])


@given(**SHAPES, last=st.booleans())
def test_mlp_equals_its_layers(batch, widths, activation, last):
    mlp = MLP(widths[0], widths[-1], num_cells=widths[1:-1], activation_class=activation, activate_last_layer=last)
    x = torch.randn(*batch, 2 * widths[0])[..., ::2].requires_grad_()
    assert_close(gradients(mlp, x), gradients(plain(mlp), x))
    with torch.no_grad():
        assert_close(mlp(x), plain(mlp)(x))


def test_higher_derivatives_transforms_and_frozen_weights():
    network, x = MLP(3, 2, depth=2), torch.randn(5, 3)
    reference = plain(network)
    for function in (
        lambda f: torch.autograd.functional.hessian(lambda x: f(x).sum(), x),
        lambda f: torch.autograd.functional.jacobian(f, x, vectorize=True),
        lambda f: torch.func.vmap(torch.func.jacfwd(f))(x),
        lambda f: torch.autograd.functional.jacobian(f.requires_grad_(False), x),
    ):
        assert_close(function(network), function(reference))
    with torch.autocast("cpu"):
        assert network(x).dtype is torch.bfloat16


def test_backward_twice_with_a_retained_graph():
    mlp, x = MLP(3, 2, depth=2), torch.randn(5, 3, requires_grad=True)
    loss = mlp(x).sum()
    assert_close(torch.autograd.grad(loss, x, retain_graph=True), torch.autograd.grad(loss, x))


def test_weights_changed_in_place_before_backward_are_noticed():
    mlp = MLP(3, 2, depth=1)
    loss = mlp(torch.randn(5, 3)).sum()
    with torch.no_grad():
        mlp[2].weight.add_(1)
    with pytest.raises(RuntimeError, match="inplace"):
        loss.backward()


def test_hooks_and_other_layers_are_honoured():
    mlp, x = MLP(3, 2, depth=1), torch.randn(4, 3)
    mlp[1].register_forward_hook(lambda module, inputs, output: output * 0)
    assert_close(mlp(x), mlp[2].bias.expand(4, 2))
    other = MLP(3, 2, depth=1, activation_class=nn.ELU, norm_class=nn.LayerNorm, norm_kwargs={"normalized_shape": 32})
    assert_close(other(x), plain(other)(x))


def test_input_size_is_inferred_and_then_enforced():
    mlp = MLP(out_features=(2, 3), num_cells=[8])
    assert mlp(torch.randn(5, 4), torch.randn(5, 1)).shape == (5, 2, 3)
    assert copy.deepcopy(mlp)[0].in_features == 5
    with pytest.raises(RuntimeError, match="4 features"):
        mlp(torch.randn(5, 4))


@pytest.mark.parametrize("options", [{}, {"depth": 2}, {"num_cells": [4, 5], "dropout": 0.0, "bias_last_layer": False}])
def test_torchrl_weights_load(torchrl, options):
    theirs, ours, x = torchrl.modules.MLP(3, 2, **options), MLP(3, 2, **options), torch.randn(4, 3)
    ours.load_state_dict(theirs.state_dict())
    assert_close(ours(x), theirs(x))
