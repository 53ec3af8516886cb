"""What a captured function reads and changes in Python, by way of objects, methods and arguments."""

import types
import weakref

import pytest
import torch
from torch import nn

from canter.graphs import GraphWarning, capture
from canter.graphs.effects import is_understood
from canter.objectives import FlatAdam
from tests.graphs.test_capture import captured, replaying

pytestmark = pytest.mark.filterwarnings("error::canter.graphs.GraphWarning")


class Plain:
    def __init__(self):
        self.scale, self.shift = 1, torch.zeros(2)

    def apply_to(self, x):
        return self._scaled(x) + self.shift

    def _scaled(self, x):
        return x * self.scale


class Slotted:
    __slots__ = ("scale", "shift")
    __init__, apply_to, _scaled = Plain.__init__, Plain.apply_to, Plain._scaled


class Inheriting(Plain):
    scale, shift = 1, torch.zeros(2)

    def __init__(self):
        pass


class Uncalled(Plain, nn.Module):
    def __init__(self):
        nn.Module.__init__(self)
        Plain.__init__(self)


@pytest.mark.parametrize("kind", [Plain, Slotted, Inheriting, Uncalled])
@pytest.mark.parametrize("passed", [False, True])
def test_the_attributes_that_a_method_reads_are_followed(kind, passed):
    thing, x = kind(), torch.ones(2)
    args = (x, thing) if passed else (x,)
    fast = replaying((lambda x, given: given.apply_to(x)) if passed else thing.apply_to, *args)
    thing.scale = 3
    assert [fast(*args)[0] for _ in range(4)] == [3] * 4
    thing.shift = torch.ones(2)
    assert [fast(*args)[0] for _ in range(4)] == [4] * 4


def test_settings_in_dicts_and_python_modules_are_followed():
    options, config, x = {"mode": "double"}, types.ModuleType("config"), torch.ones(2)
    config.shift = 0.0
    fast = replaying(lambda x: (x * 2 if options["mode"] == "double" else x) + config.shift, x)
    options["mode"] = "plain"
    assert [fast(x)[0] for _ in range(4)] == [1] * 4
    config.shift = 2.0
    assert fast(x)[0] == 3


def test_a_global_that_only_shares_an_attributes_name_is_not_watched():
    space = {"step": 0, "held": types.SimpleNamespace(step=2)}
    fast, calls = captured(eval("lambda x: x * held.step", space))
    for step in range(9):
        space["step"] = step
        fast(torch.ones(2))
    assert len(calls) == 2


def test_a_dead_weak_proxy_within_reach_does_no_harm():
    held = types.SimpleNamespace(parent=weakref.proxy(Plain()), scale=2)
    replaying(lambda x: x * held.scale, torch.ones(2))


def test_a_weight_that_is_cut_short_in_place_is_followed():
    weight = torch.ones(4)
    fast = replaying(lambda: weight.sum() + 0)
    weight.data = weight.data[:2]
    assert fast() == 2


class Tally:
    __slots__ = ("count",)


class Acting(nn.Module):
    def __init__(self):
        super().__init__()
        self.tally = Tally()
        self.tally.count = 0

    def act(self, x):
        self.tally.count += 1
        return x + 1


def test_a_counter_in_any_method_of_a_module_is_not_lost():
    module = Acting()
    fast = capture(module.act, "cpu", cpu=True)
    with pytest.warns(GraphWarning, match="changes 'tally'"):
        [fast(torch.ones(2)) for _ in range(20)]
    assert module.tally.count == 20


def test_a_count_that_decides_what_is_done_is_not_lost():
    state, target = types.SimpleNamespace(steps=0), torch.zeros(())

    def update(x):
        state.steps += 1
        if state.steps % 10 == 0:
            target.copy_(x)

    fast = capture(update, "cpu", cpu=True)
    with pytest.warns(GraphWarning, match="changes 'steps'"):
        [fast(x) for x in torch.arange(25.0)]
    assert target == 19


@pytest.mark.parametrize("kind", ["scheduler", "hook", "later hook"])
def test_what_an_optimisers_step_does_in_python_is_not_lost(kind):
    weight, seen = nn.Parameter(torch.ones(2)), []
    optimizer = FlatAdam([weight], 1.0)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 15)

    def update():
        optimizer.minimize(weight.sum())
        if kind == "scheduler":
            scheduler.step()

    fast = capture(update, "cpu", cpu=True)
    for _ in range(8 * (kind == "later hook")):
        fast()
    if "hook" in kind:
        optimizer.register_step_post_hook(lambda *_: seen.append(None))
    with pytest.warns(GraphWarning, match="hook" if "hook" in kind else "in Python"):
        [fast() for _ in range(20)]
    assert len(seen) == 20 if "hook" in kind else optimizer.lr == 0.1


def test_a_step_notices_a_parameter_that_gains_a_gradient():
    first, second = nn.Parameter(torch.ones(2)), nn.Parameter(torch.ones(2))
    first.grad = torch.ones(2)
    fast = replaying(torch.optim.SGD([first, second], 1.0).step)
    second.grad = torch.ones(2)
    fast()
    assert second.tolist() == [0, 0]


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("norm", [nn.utils.weight_norm, nn.utils.spectral_norm])
def test_torchs_norms_that_work_by_a_hook_are_replayed(norm):
    def run(wrap):
        torch.manual_seed(0)
        layer = norm(nn.Linear(3, 4))
        optimizer = FlatAdam(layer.parameters(), 0.1)
        update, calls = wrap(lambda x: optimizer.minimize(layer(x).sin().sum()))
        return [(update(x), layer(x))[1] for x in torch.randn(8, 5, 3)], len(calls)

    found, calls = run(captured)
    torch.testing.assert_close(found, run(lambda f: (f, []))[0], rtol=1e-4, atol=1e-4)
    assert calls == 2


def test_a_users_function_in_a_container_is_not_understood():
    module = nn.Identity()
    module.options = {"kinds": [torch.distributions.Normal]}
    assert is_understood(module)
    module.options["kinds"].append(Plain)
    assert not is_understood(module)
