import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import distributions as reference
from torch.testing import assert_close

from canter.modules import IndependentNormal, MaskedCategorical, OneHotCategorical, TanhNormal
from canter.modules.distributions import Categorical, MultiCategorical, draw_and_score


@given(st.sampled_from([(), (6,), (2, 3)]), st.sampled_from([1, 2, 5, 40]))
def test_categorical_equals_torchs(batch, options):
    logits = (torch.randn(*batch, options) * 3).requires_grad_()
    results = []
    for dist in (Categorical(logits), reference.Categorical(logits=logits)):
        torch.manual_seed(1)
        action = dist.sample()
        log_prob = dist.log_prob(action)
        grad = torch.autograd.grad(log_prob.square().sum(), logits, retain_graph=True)
        results.append((action, log_prob, grad, dist.entropy(), dist.mode, dist.probs))
    assert_close(*results)


def test_categorical_has_second_derivatives_and_checks_its_actions():
    logits, action = torch.randn(4, 3), torch.tensor([0, 1, 2, 0])
    hessians = [
        torch.autograd.functional.hessian(lambda x, kind=kind: kind(logits=x).log_prob(action).sum(), logits)
        for kind in (Categorical, reference.Categorical)
    ]
    assert_close(*hessians)
    with pytest.raises(IndexError):
        Categorical(logits).log_prob(action + 1)
    with pytest.raises(ValueError, match=r"\[4, 1\]"):
        Categorical(logits).log_prob(action[:, None])


def test_normals_equal_torchs():
    loc, scale, x = torch.randn(5, 2), torch.rand(5, 2) + 0.5, torch.rand(5, 2) * 2.8 + 1.1
    normal = reference.Normal(loc, scale)
    assert_close(IndependentNormal(loc, scale).log_prob(x), normal.log_prob(x).sum(-1))
    assert_close(IndependentNormal(loc, scale).entropy(), normal.entropy().sum(-1))
    squashed = reference.TransformedDistribution(
        normal, [reference.TanhTransform(), reference.AffineTransform(2.5, 1.5)]
    )
    assert_close(TanhNormal(loc, scale, low=1, high=4).log_prob(x), squashed.log_prob(x).sum(-1))


@pytest.mark.parametrize("low, high", [(-1.0, 1.0), (0.1, 0.7)])
def test_tanh_normal_on_a_bound_is_finite(low, high):
    loc, scale = torch.zeros(2, requires_grad=True), torch.ones(2, requires_grad=True)
    log_prob = TanhNormal(loc, scale, low=low, high=high).log_prob(torch.tensor([low, high]))
    assert all(x.isfinite().all() for x in (log_prob, *torch.autograd.grad(log_prob, [loc, scale])))


def test_tanh_normal_scores_its_saturated_samples_exactly():
    dist = TanhNormal(torch.full((20_000, 1), 20.0), torch.ones(20_000, 1))
    assert dist.log_prob(dist.rsample()).mean().item() == pytest.approx(37.2, abs=0.05)
    assert dist.log_prob(dist.sample()).mean().item() == pytest.approx(37.2, abs=0.05)


@pytest.mark.parametrize("safe", [False, True])
@pytest.mark.parametrize("bounds", [{}, {"low": -2.0, "high": 6.0}])
def test_safe_tanh_means_what_it_does_in_torchrl(torchrl, safe, bounds):
    results, (low, high) = [], bounds.values() or (-1.0, 1.0)
    for family in (TanhNormal, torchrl.modules.TanhNormal):
        loc = torch.tensor([[0.3], [-30.0], [30.0], [0.0]], requires_grad=True)
        value = torch.tensor([[0.5], [low], [high], [9.0]], requires_grad=True)
        dist = family(loc, torch.ones(4, 1), safe_tanh=safe, **bounds)
        torch.manual_seed(1)
        sample, log_prob = dist.rsample(), dist.log_prob(value)
        assert ((low < sample) & (sample < high)).all() == log_prob.isfinite().all() == safe
        results.append((sample, torch.autograd.grad(sample.sum(), loc), log_prob.isfinite()))
        results[-1] += (log_prob, torch.autograd.grad(log_prob.sum(), [loc, value])) if safe else (log_prob[0],)
    assert_close(*results, rtol=1e-4, atol=1e-5)


def test_by_default_a_sample_may_reach_a_bound():
    assert TanhNormal(torch.tensor([30.0]), torch.ones(1)).sample() == 1


@given(st.sampled_from([(), (3,)]), st.sampled_from([0.0, 1.0, 20.0]), st.sampled_from([-1.0, 0.5]), st.booleans())
def test_drawing_and_scoring_at_once_gives_what_the_distribution_gives(draws, size, low, twice):
    inputs = (size * torch.randn(5, 2)).requires_grad_(), (0.2 + torch.rand(5, 2)).requires_grad_()
    weights, results = torch.randn(5, 2), []
    for draw in (draw_and_score, lambda dist, shape: (x := dist.rsample(shape), dist.log_prob(x))):
        torch.manual_seed(0)
        action, log_prob = draw(TanhNormal(*inputs, low=low), draws)
        total = (weights * action).sum() + (weights[:, 0] * log_prob).sum()
        grads = torch.autograd.grad(total, inputs, create_graph=twice)
        if twice:
            grads = torch.autograd.grad(sum(grad.sum() for grad in grads), inputs)
        results.append((action, log_prob, grads))
    assert_close(*results, rtol=1e-3, atol=1e-3)


def test_a_draw_with_a_tiny_scale_is_scored_exactly():
    results = []
    for scale in (1e-3, 1e-9):
        torch.manual_seed(0)
        results.append(draw_and_score(TanhNormal(torch.ones(50, 1), scale))[1] + torch.tensor(scale).log())
    assert_close(*results, atol=0.01, rtol=0)


def test_masked_choices_are_never_made_and_keep_gradients_finite():
    logits = torch.tensor([[0.0, 9.0, 0.0]] * 500, requires_grad=True)
    dist = MaskedCategorical(logits, mask=torch.tensor([True, False, True]))
    assert set(dist.sample().tolist()) == {0, 2}
    assert 1 not in dist.mode
    assert_close(dist.entropy(), torch.full((500,), 2.0).log())
    assert torch.autograd.grad(dist.entropy().sum() + dist.log_prob(dist.sample()).sum(), logits)[0].isfinite().all()


def test_one_hot_and_multi_categorical():
    probs = torch.tensor([0.2, 0.8])
    dist = OneHotCategorical(probs=probs)
    assert_close(dist.sample((5000,)).float().mean(0), probs, atol=0.02, rtol=0)
    assert_close(dist.log_prob(torch.eye(2)), probs.log())
    both = MultiCategorical(torch.tensor([0.2, 0.8, 0.5, 0.4, 0.1]).log(), [2, 3])
    assert both.mode.tolist() == [1, 0]
    assert both.log_prob(torch.tensor([0, 1])).exp().item() == pytest.approx(0.08)
