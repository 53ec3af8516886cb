"""The losses' functions of tensors, against worked numbers."""

import math

import torch
from torch import tensor
from torch.testing import assert_close

from canter.objectives.cql import conservative_gap, lagrange_losses
from canter.objectives.dqn import greedy_value
from canter.objectives.iql import advantage_weight, expectile_loss
from canter.objectives.loss import distance_of
from canter.objectives.off_policy import td_priority, td_target
from canter.objectives.policy_gradient import clipped_value_loss, policy_gradient_loss
from canter.objectives.ppo import clipped_surrogate, standardised
from canter.objectives.soft import soft_value
from canter.objectives.td3 import smoothed_action


def check(found, *expected):
    assert_close(found, tensor(expected, dtype=torch.float32))


def test_td_target_and_priority():
    step = tensor([1.0, 1, 1]), tensor([8, 8, math.nan]), tensor([False, False, True])
    check(td_target(*step, 0.5, None), 5, 5, 1)
    check(td_target(*step, 0.5, tensor([1.0, 3, 2])), 5, 2, 1)
    q_values, target = tensor([[1.0, 5], [4, 2]]), tensor([4.0, 3])
    check(td_priority(q_values, target, squared=False), 3, 2)
    check(td_priority(q_values, target, squared=True), 9, 4)


def test_greedy_value():
    q_values, ranking = tensor([[1.0, 2, 3]]), tensor([[9.0, 8, 7]])
    check(greedy_value(q_values, q_values, None), 3)
    check(greedy_value(q_values, ranking, None), 1)
    check(greedy_value(q_values, ranking, tensor([[False, True, True]])), 2)


def test_soft_value():
    check(soft_value(tensor([3.0, 3]), tensor([-1.0, 2]), tensor(0.5)), 3.5, 2)


def test_smoothed_action():
    check(smoothed_action(tensor([0, 0, 0.9]), tensor([0.1, -2, 0.3]), 0.5, tensor(-1.0), tensor(1.0)), 0.1, -0.5, 1)


def test_conservative_gap():
    # 2 log(exp((3 - 1) / 2) + exp((4 - 0) / 2)) - 5.
    gap = conservative_gap(tensor([[[3.0], [4]]]), tensor([[1.0], [0]]), tensor([[5.0]]), 2)
    check(gap, [2 * math.log(math.e + math.e**2) - 5])


def test_each_lagrange_loss_moves_one_side():
    inputs = tensor(3.0, requires_grad=True), tensor(math.log(2), requires_grad=True)
    losses = lagrange_losses(*inputs)
    check(torch.stack(losses), 6, -3)
    grads = [torch.stack(torch.autograd.grad(loss, inputs, materialize_grads=True)) for loss in losses]
    check(torch.stack(grads), [2, 0], [0, -3])


def test_expectiles_and_advantage_weights():
    check(expectile_loss(tensor([2.0, -2]), 0.75), 3, 1)
    weight = advantage_weight(tensor([-1.0, 0, 9], requires_grad=True), 2)
    check(weight, math.exp(-2), 1, 100)
    assert not weight.requires_grad


def test_policy_gradients():
    check(policy_gradient_loss(tensor([-1.0, -2]), tensor([3.0, -1])), 3, -2)
    check(clipped_surrogate(tensor([2, 2, 0.5, 0.5]).log(), tensor([1.0, -1, 1, -1]), 0.2), -1.2, 2, -0.5, 0.8)


def test_clipped_value_loss():
    # A move toward the target counts only as far as the clip. One away from it counts in full.
    check(
        clipped_value_loss(tensor([2.0, -2, 0.5]), torch.zeros(3), torch.full([3], 3.0), 1, distance_of("l2")),
        4,
        25,
        6.25,
    )


def test_standardised():
    check(standardised(tensor([1.0, 3, 5]), None, ()), -1, 0, 1)
    check(standardised(tensor([1.0, 3, 5, 9]), tensor([True, True, True, False]), ()), -1, 0, 1, 3)
    check(standardised(tensor([[1.0, 3, 5], [0, 10, 20]]), None, [0]), [-1, 0, 1], [-1, 0, 1])
