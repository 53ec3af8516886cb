"""Estimators and on-policy losses compile whole, give eager's results, and compile once."""

import pytest
import torch
from torch.testing import assert_close

from canter import objectives
from canter.modules import MLP, ValueOperator
from canter.training.loop.hardware import has_cxx_compiler
from tests.objectives.test_policy_gradient import batch, networks, outputs_and_gradients
from tests.objectives.test_value import cartpole_batch, random_inputs


@pytest.fixture(autouse=True)
def _no_recompiles():
    torch.compiler.reset()
    with torch._dynamo.config.patch(error_on_recompile=True):
        yield


def compiled(function, **options):
    return torch.compile(function, fullgraph=True, **(options or {"backend": "aot_eager"}))


def estimates(value, *rest):
    return [
        *objectives.generalized_advantage_estimate(0.9, 0.8, value, *rest),
        objectives.td_lambda_return_estimate(0.9, torch.full_like(value, 0.8), *rest),
        objectives.td1_return_estimate(0.9, *rest),
        objectives.td0_return_estimate(0.9, *rest[:2], rest[3]),
    ]


def test_estimators():
    whole = compiled(estimates)
    for _ in range(2):
        inputs = [x.clone().requires_grad_(x.is_floating_point()) for x in random_inputs((3, 6, 1))]
        results = [torch.cat(function(*inputs)) for function in (estimates, whole)]
        assert_close(*[(y, torch.autograd.grad(y.square().sum(), inputs[:3])) for y in results])


def test_the_gae_module():
    critic = objectives.GAE(gamma=0.9, lmbda=0.8, value_network=ValueOperator(MLP(4, 1, depth=1)))
    whole = compiled(critic)
    for _ in range(2):
        data = cartpole_batch()
        assert_close(whole(data.clone())["advantage"], critic(data)["advantage"])


def test_a_frozen_tanh_layer():
    network = MLP(1, 1, activate_last_layer=True).requires_grad_(False)
    network.load_state_dict({"0.weight": torch.ones(1, 1), "0.bias": torch.zeros(1)})
    x = torch.cat([torch.linspace(-12, 12, 2001), torch.tensor([1e-20, torch.inf, -1e30, torch.nan])])[:, None]
    assert_close(compiled(network)(x), x.tanh(), atol=0, rtol=1e-6, equal_nan=True)


def check_loss(name, kind, wrap):
    modules = networks(kind, shared=True)
    loss = getattr(objectives, name)(*modules)
    whole = wrap(loss)
    for _ in range(2):
        data = batch(modules[0])
        assert_close(*(outputs_and_gradients(f, data, modules) for f in (loss, whole)), atol=1e-4, rtol=1e-4)
        if name == "ClipPPOLoss":
            loss.clip_epsilon.mul_(0.5)


@pytest.mark.parametrize(
    "name, kind",
    [("ClipPPOLoss", "masked"), ("ClipPPOLoss", "tanh"), ("A2CLoss", "normal"), ("ReinforceLoss", "one-hot")],
)
def test_losses(name, kind):
    check_loss(name, kind, compiled)


@pytest.mark.skipif(not has_cxx_compiler(), reason="needs a C++ compiler")
def test_a_loss_through_inductor():
    check_loss("ReinforceLoss", "categorical", lambda loss: compiled(loss, mode="reduce-overhead"))
