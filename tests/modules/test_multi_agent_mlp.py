import pytest
import torch

from canter.modules import MultiAgentMLP


@pytest.mark.parametrize("centralized", [False, True])
@pytest.mark.parametrize("share_params", [False, True])
def test_outputs_and_gradients_match_torchrl(torchrl, centralized, share_params):
    options = {"centralized": centralized, "share_params": share_params, "depth": 2, "num_cells": 8}
    ours, theirs = MultiAgentMLP(4, 2, 3, **options), torchrl.modules.MultiAgentMLP(4, 2, 3, **options)
    for index, network in enumerate(ours.networks):
        weights = theirs.params.data.flatten_keys().items()
        network.load_state_dict({name: value if share_params else value[index] for name, value in weights})
    x = torch.randn(5, 6, 3, 4, requires_grad=True)
    outputs = ours(x[..., :1], x[..., 1:]), theirs(x)
    torch.testing.assert_close(*outputs)
    torch.testing.assert_close(*(torch.autograd.grad(y[..., 0, :].sum(), x)[0] for y in outputs))
    weight = torch.randn(5, 6, 3, 2)
    for y in (ours(x), theirs(x)):
        (y * weight).sum().backward()
    for name, parameter in theirs.params.flatten_keys().items():
        grads = [network.get_parameter(name).grad for network in ours.networks]
        torch.testing.assert_close(grads[0] if share_params else torch.stack(grads), parameter.grad)
    assert sum(p.numel() for p in ours.parameters()) == sum(p.numel() for p in theirs.parameters())


def test_lazy_width_and_wrong_shapes():
    network = MultiAgentMLP(None, 2, 3, centralized=True, share_params=False)
    assert network(torch.zeros(3, 7)).shape == (3, 2)
    with pytest.raises(ValueError, match=r"\[..., 3, features\], not \[7, 3\]"):
        network(torch.zeros(7, 3))
