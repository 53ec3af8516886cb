"""Critics of any width, on batches of any shape, against calling each network."""

import pytest
import torch
from torch.testing import assert_close

from canter import objectives
from canter.modules import MLP, ValueOperator
from canter.modules.program import BatchShape
from canter.objectives.critics import Critics
from tests.objectives import off_policy_cases
from tests.objectives import test_policy_gradient as on_policy


@pytest.mark.parametrize("stacked", [False, True])
@pytest.mark.parametrize("size", [(6,), (3, 4), (3, 1)])
@pytest.mark.parametrize("atoms, wide", [(1, False), (1, True), (4, False), (4, True)])
def test_values_keep_time_and_atoms(monkeypatch, atoms, wide, size, stacked):
    networks = [MLP(5, atoms, depth=1) for _ in range(3)]
    operators = [ValueOperator(network, ["observation", "action"]) for network in networks]
    critics = Critics(None, operators, "action", "state_action_value", wide=wide)
    if stacked:  # As when compiled.
        monkeypatch.setattr(critics, "stacks", lambda action: True)
        monkeypatch.setattr("canter.objectives.critics.runs_eagerly", lambda: False)
    observation, actions = torch.randn(*size, 3), torch.randn(2, *size, 2, requires_grad=True)
    expected = torch.stack([network(observation.expand(2, *size, 3), actions) for network in networks])
    expected = expected if wide or atoms > 1 else expected[..., 0]
    state = critics.encode({"observation": observation}, BatchShape(size))
    assert_close(critics.values_of_many(state, actions), expected)
    assert_close(critics.values(state, actions[0]), expected[:, 0])
    assert_close(critics.values(state, actions[0], [1]), expected[1:2, 0])
    assert_close(critics.values_of_some(state, actions[1], torch.tensor([2, 0])), expected[[2, 0], 1])
    frozen = critics.values(state, actions[0], frozen=True)
    frozen.sum().backward()
    assert all(parameter.grad is None for network in networks for parameter in network.parameters())
    assert_close(actions.grad, torch.autograd.grad(expected[:, 0].sum(), actions)[0])


@pytest.mark.parametrize("size", [(4,), (3, 4)])
@pytest.mark.parametrize(
    "name, options", [*((name, {}) for name in off_policy_cases.LOSSES), ("CQLLoss", {"max_q_backup": True})]
)
def test_off_policy_losses_refuse_a_wide_critic(monkeypatch, name, options, size):
    def widened(inputs, outputs, **rest):
        return MLP(inputs, (4, 4) if name == "DQNLoss" else 4 if inputs == 5 else outputs, **rest)

    monkeypatch.setattr(off_policy_cases, "MLP", widened)
    with pytest.raises(ValueError, match=f"{name} needs one value per sample.*quantiles or atoms"):
        off_policy_cases.build(name, **options)(off_policy_cases.transitions(name, size))


@pytest.mark.parametrize("name", on_policy.LOSSES)
def test_on_policy_losses_refuse_a_wide_critic(name):
    actor, _ = on_policy.networks()
    with pytest.raises(ValueError, match=r"\[16, 1\], but the critic gives \[16, 4\]"):
        getattr(objectives, name)(actor, ValueOperator(MLP(3, 4)))(on_policy.batch(actor))
