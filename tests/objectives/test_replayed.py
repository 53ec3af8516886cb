"""A plain `loss(batch)` and its backward pass, replayed, against the same with graphs turned off."""

import copy
import pickle

import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModule
from torch import nn

import canter.graphs.cpu
from benchmarks import networks
from benchmarks.families import off_policy_losses, on_policy_losses
from benchmarks.workload import Library
from canter.graphs import cpu_graphs
from canter.modules import MLP, ProbabilisticActor, ValueOperator
from canter.objectives import ClipPPOLoss, FlatAdam

SETUPS = {**on_policy_losses.SETUPS, **off_policy_losses.SETUPS}


@pytest.fixture(autouse=True)
def _small(monkeypatch):
    for module in (networks, off_policy_losses):
        monkeypatch.setattr(module, "BATCH", 9)
        monkeypatch.setattr(module, "CELLS", 8)


def total(terms):
    return sum(term for name, term in terms.items() if name.startswith("loss"))


def replays(loss):
    return sum(graph.replays for _, graph in loss._replayed._graphs)


def both_ways(make, script, replayed=True):
    """What the script returns with graphs, which must have been used, is what it returns without."""
    results = []
    for enabled in (False, True):
        torch.manual_seed(0)
        loss, batch = make()
        with cpu_graphs(enabled):
            for _ in range(4):
                total(loss(batch.copy())).backward()
            loss.zero_grad()
            before = replays(loss)
            results.append((script(loss, batch), [p.grad for p in loss.parameters()], loss.state_dict()))
    torch.testing.assert_close(results[1], results[0], rtol=2e-4, atol=2e-5)
    assert (replays(loss) > before) == replayed


@pytest.mark.parametrize("name", SETUPS)
def test_every_loss_trains_as_it_would_eagerly(name):
    def script(loss, batch):
        optimizer, outputs = torch.optim.SGD(loss.parameters(), 0.01), []
        for _ in range(4):
            data = batch.copy().set("observation", torch.randn_like(batch["observation"]))
            terms = loss(data)
            optimizer.zero_grad()
            total(terms).backward()
            optimizer.step()
            outputs.append(
                (terms.to_dict(), {k: v.requires_grad for k, v in terms.items()}, data.get("td_error", None))
            )
        with torch.no_grad():
            return outputs, [loss(batch.copy()).to_dict() for _ in range(5)]

    both_ways(lambda: SETUPS[name](Library("canter"))[:2], script)


def ppo(*layers):
    actor = TensorDictModule(nn.Sequential(nn.Linear(3, 5), *layers, MLP(5, 2)), ["observation"], ["logits"])
    actor = ProbabilisticActor(actor, ["logits"], distribution_class=torch.distributions.Categorical)
    numbers = {name: torch.randn(7, 1) for name in ("advantage", "value_target")}
    leaves = {"observation": torch.randn(7, 3), "action": torch.randint(2, (7,)), "action_log_prob": -torch.rand(7)}
    return ClipPPOLoss(actor, ValueOperator(MLP(3, 1, depth=1))), TensorDict({**leaves, **numbers, "note": "text"}, [7])


def terms_apart(loss, batch):
    """The actor steps before the critic's term goes back, without retain_graph."""
    terms = loss(batch)
    (terms["loss_objective"] + terms["loss_entropy"]).backward()
    assert all(p.grad is None for p in loss.critic_network.parameters())
    torch.optim.SGD(loss.actor_network.parameters(), 0.1).step()
    terms["loss_critic"].backward()


def many_pending(loss, batch):
    totals = [total(loss(batch.copy().set("observation", batch["observation"] * i))) for i in range(7)]
    for i, each in enumerate(totals):
        (each * i).backward()


def kept_after_backward(loss, batch):
    kept = []
    for _ in range(20):
        kept.append(total(loss(batch)))
        kept[-1].backward()
    assert all(len(graph._memories) == 1 for _, graph in loss._replayed._graphs)
    return kept


def twice(loss, batch):
    value = total(loss(batch))
    value.backward(retain_graph=True)
    loss(batch.copy().set("observation", -batch["observation"]))
    value.backward()
    with pytest.raises(RuntimeError, match="second time"):
        value.backward()


def second_order(loss, batch):
    grads = torch.autograd.grad(total(loss(batch)), list(loss.parameters()), create_graph=True)
    sum(grad.square().sum() for grad in grads).backward()


def stale_weights(loss, batch):
    value = loss(batch)["loss_critic"]
    with torch.no_grad():
        loss.critic_network.module[2].weight.mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        value.backward()
    loss.zero_grad()


def settings_change(loss, batch):
    found = []
    for change in (
        lambda: setattr(loss, "entropy_coeff", 0.5),
        lambda: loss.clip_epsilon.fill_(0.01),
        lambda: loss.set_keys(advantage="value_target"),
        lambda: loss.critic_network.requires_grad_(False),
        loss.eval,
    ):
        change()
        for _ in range(5):
            found.append(total(loss(batch)))
            found[-1].backward()
    return found


def copies(loss, batch):
    total(loss(batch))
    clones = [copy.copy(loss), copy.deepcopy(loss), pickle.loads(pickle.dumps(loss))]
    for clone in clones:
        clone.critic_coeff = 3.0
    return [[total(clone(batch)) for _ in range(6)] for clone in clones]


def bad_action(loss, batch):
    total(loss(batch))
    with pytest.raises(IndexError, match="not one of"):
        loss(batch.copy().set("action", batch["action"] + 5))


@pytest.mark.parametrize(
    "layers", [(), (lambda: nn.BatchNorm1d(5, affine=False), nn.Dropout)], ids=["plain", "stateful"]
)
@pytest.mark.parametrize(
    "script",
    [terms_apart, many_pending, kept_after_backward, twice, second_order, stale_weights, settings_change, copies],
)
def test_autograd_behaves_as_it_does_eagerly(script, layers):
    both_ways(lambda: ppo(*[make() for make in layers]), script)


def test_a_bad_action_raises_the_same_error():
    both_ways(ppo, bad_action)


class Mine(nn.Module):
    def forward(self, x):
        return x * 2


def test_a_module_of_the_users_own_is_simply_called():
    both_ways(lambda: ppo(Mine()), twice, replayed=False)


def test_a_hook_that_comes_later_is_called_once_for_each_call():
    def script(loss, batch):
        calls = []
        loss.critic_network.module.register_forward_hook(lambda *_: calls.append(None))
        for _ in range(9):
            total(loss(batch)).backward()
        assert len(calls) == 9

    both_ways(ppo, script, replayed=False)


def test_a_batch_that_needs_gradients_gets_them():
    def script(loss, batch):
        total(loss(batch.set("observation", seen := batch["observation"].clone().requires_grad_()))).backward()
        return seen.grad

    both_ways(ppo, script, replayed=False)


def test_flat_adams_own_step_is_replayed_and_follows_its_settings():
    def script(loss, batch):
        optimizer = FlatAdam(loss.parameters(), 0.01, max_grad_norm=0.1)
        norms = []
        for step in range(60):
            optimizer.lr, optimizer.eps = 0.01 / (1 + step), 1e-3 if step < 25 else 1e-2
            norms.append(optimizer.minimize(total(loss(batch))))
        assert all(type(norm) is float for norm in norms)
        assert (replays(optimizer) > 10) == canter.graphs.cpu.are_enabled()
        return norms

    both_ways(ppo, script)
