"""Building a function's graph without `capture`'s own check, so that a test is the judge."""

import torch
from torch.utils import _pytree as pytree

from canter.graphs.build import code_for
from canter.graphs.recording import record


class Built:
    def __init__(self, function, *example):
        self.recording = record(lambda leaves: function(*leaves), example)
        assert self.recording.tape.refusal is None
        self.recording.tape.undo()
        self.code = code_for(self.recording.tape)
        self.program = self.code.bind(self.recording.tape)

    @property
    def through_torch(self):
        return [self.recording.tape.ops[step.work].name for step in self.code.plan.steps if isinstance(step.work, int)]

    def __call__(self, *inputs):
        for own, given in zip(self.recording.inputs, inputs, strict=True):
            own.copy_(given)
        self.program()
        return [result.clone() for result in self.recording.results]


def assert_replays(function, make_inputs, native=True, rtol=2e-5, atol=2e-5):
    """On other inputs than it was recorded with, and from the same seed, the replay gives what torch gives."""
    built, inputs = Built(function, *make_inputs()), make_inputs()
    copies = [x.clone(memory_format=torch.contiguous_format) for x in inputs]
    state = torch.get_rng_state()
    expected = [x.detach() for x in pytree.tree_leaves(function(*[x.detach() for x in copies]))]
    after = torch.rand(3), torch.randn(3)
    torch.set_rng_state(state)
    torch.testing.assert_close(built(*inputs), expected, rtol=rtol, atol=atol, equal_nan=True)
    torch.testing.assert_close((torch.rand(3), torch.randn(3)), after)
    torch.testing.assert_close(built.recording.inputs, copies, rtol=rtol, atol=atol, equal_nan=True)
    if native is not None:
        assert bool(built.through_torch) != native, built.through_torch
    return built


def with_gradients(function):
    """The function's results, and then the gradients of a mix of them by each floating input."""

    def both(*inputs):
        leaves = [x.requires_grad_() for x in inputs if x.is_floating_point()]
        results = pytree.tree_leaves(function(*inputs))
        live = [y for y in results if y.requires_grad]
        weights = [torch.arange(y.numel(), dtype=y.dtype).cos().view(y.shape) for y in live]
        grads = torch.autograd.grad(live, leaves, weights, allow_unused=True)
        return [*results, *[grad for grad in grads if grad is not None]]

    return both


SPECIAL = [0.0, -0.0, 1.0, -1.0, 1e-30, -1e-30, 1e30, -1e30, 100.0, -100.0, torch.inf, -torch.inf, torch.nan]


def with_special_values(x, share=0.3):
    picks = torch.tensor(SPECIAL, dtype=x.dtype)[torch.randint(len(SPECIAL), x.shape)]
    return torch.where(torch.rand(x.shape) < share, picks, x)
