import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from canter.modules import TanhNormal
from canter.modules.squashed import draw_and_score


@given(st.integers(1, 9), st.integers(1, 4), st.sampled_from([0.0, 1.0, 20.0]), st.booleans())
def test_gives_what_the_distribution_gives(rows, width, size, twice):
    torch.manual_seed(rows)
    inputs = (size * torch.randn(rows, width)).requires_grad_(), (0.2 + torch.rand(rows, width)).requires_grad_()
    weights, results = torch.randn(rows, width), []
    for fused in (True, False):
        torch.manual_seed(0)
        distribution = TanhNormal(*inputs)
        action, log_prob = (
            draw_and_score(distribution) if fused else (a := distribution.rsample(), distribution.log_prob(a))
        )
        assert ("_Draw" in action.grad_fn.name()) == fused
        grads = torch.autograd.grad((weights * action).sum() + weights[:, 0] @ log_prob, inputs, create_graph=twice)
        if twice:
            grads = torch.autograd.grad(sum(grad.sum() for grad in grads), inputs)
        results.append((action, log_prob, grads))
    assert_close(*results, rtol=1e-3, atol=1e-3)
