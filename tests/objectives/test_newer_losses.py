"""Distributional critics, joint batches and discrete actions: against TorchRL, and against the equations."""

import copy
import importlib

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tensordict.nn import TensorDictModule
from torch import nn

from canter import objectives
from canter.modules import MLP, BatchRenorm1d, MaskedCategorical, ProbabilisticActor, QValueActor, QValueModule
from canter.objectives.returns import project, quantile_huber
from tests.objectives.off_policy_cases import build, drift, gradients_by_name, transitions


def discrete(name, library="canter", **options):
    torch.manual_seed(1)
    data, modules, losses = (importlib.import_module(f"{library}.{x}") for x in ("data", "modules", "objectives"))
    kind, spec = getattr(losses, name), data.Categorical(4)
    if name == "DiscreteCQLLoss":
        return kind(modules.QValueActor(MLP(3, 4, depth=1), spec=spec), action_space="categorical", **options)
    logits = TensorDictModule(MLP(3, 4, depth=1), ["observation"], ["logits"])
    actor = modules.ProbabilisticActor(
        logits, ["logits"], spec=spec, distribution_class=torch.distributions.Categorical
    )
    writes = "action_value" if name == "DiscreteSACLoss" else "state_action_value"
    critics = [TensorDictModule(MLP(3, 4, depth=1), ["observation"], [writes]) for _ in range(2)]
    if name == "DiscreteSACLoss":
        return kind(actor, critics, action_space="categorical", num_actions=4, **options)
    value = TensorDictModule(MLP(3, 1, depth=1), ["observation"], ["state_value"])
    return kind(actor, critics, value, action_space="categorical", **options)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "name, options",
    [
        ("DiscreteSACLoss", {"alpha_init": 0.3, "target_entropy_weight": 0.6}),
        ("DiscreteCQLLoss", {"delay_value": False}),
        ("DiscreteIQLLoss", {"expectile": 0.8, "temperature": 2.0}),
        ("TD3BCLoss", {"policy_noise": 0.0, "alpha": 1.5, "bounds": (-1, 1)}),
    ],
)
def test_terms_and_gradients_are_torchrls(name, options, torchrl):
    def made(library):
        if name != "TD3BCLoss":
            return drift(discrete(name, library, **options))
        parts = build("TD3Loss", listed=True)
        kind = getattr(importlib.import_module(f"{library}.objectives"), name)
        return drift(kind(parts.actor_network, list(parts.qvalue_network), **options))

    ours, theirs = made("canter"), made("torchrl")
    batch = transitions("TD3Loss" if name == "TD3BCLoss" else "DQNLoss")
    found, wanted = ours(batch.clone()), theirs(batch.clone())
    names = [key for key, _ in wanted.items() if key.startswith("loss")]
    assert names == [key for key in names if key in found]
    for key in names:
        torch.testing.assert_close(found[key], wanted[key], msg=lambda told, key=key: f"{key}: {told}")
        own, other = gradients_by_name(ours, found[key]), gradients_by_name(theirs, wanted[key])
        assert any(grad.any() for grad in own.values())
        for weight in own:
            torch.testing.assert_close(own[weight], other[weight], msg=lambda told, at=weight: f"{at}: {told}")


@given(st.integers(0, 999), st.integers(1, 6), st.integers(1, 6))
def test_the_quantile_loss_is_its_equation(seed, count, targets):
    torch.manual_seed(seed)
    quantiles, wanted = (3 * torch.randn(5, count)).requires_grad_(), 3 * torch.randn(5, targets)
    errors, levels = wanted[:, None] - quantiles[..., None], (torch.arange(count)[:, None] + 0.5) / count
    huber = nn.functional.huber_loss(errors, torch.zeros_like(errors), reduction="none")
    plain, found = ((levels - (errors < 0).float()).abs() * huber).mean((1, 2)), quantile_huber(quantiles, wanted)
    torch.testing.assert_close(found, plain)
    torch.testing.assert_close(*[torch.autograd.grad(x.sum(), quantiles) for x in (found, plain)])


@given(st.integers(0, 999), st.integers(2, 9))
def test_a_projection_keeps_the_mass_and_the_clipped_mean(seed, count):
    torch.manual_seed(seed)
    chances, values, atoms = torch.randn(4, count).softmax(-1), 3 * torch.randn(4, count), torch.linspace(-2, 2, count)
    values[0] = atoms  # On an atom, floor and ceiling are one.
    projected = project(chances, values, 2)
    assert (projected >= -1e-7).all()
    torch.testing.assert_close(projected[0], chances[0])
    torch.testing.assert_close(projected.sum(-1), torch.ones(4))
    torch.testing.assert_close(projected @ atoms, (chances * values.clamp(-2, 2)).sum(-1))


def wide(width, *layers):
    class Joined(nn.Sequential):
        def forward(self, *inputs):
            return super().forward(torch.cat(inputs, -1))

    networks = [Joined(*copy.deepcopy(layers), nn.Linear(5, width)) for _ in range(2)]
    return [TensorDictModule(each, ["observation", "action"], ["state_action_value"]) for each in networks]


def next_draw(actor, batch):
    distribution = actor.get_dist(batch["next"].clone())
    action = distribution.rsample()
    return action, distribution.log_prob(action)[:, None]


def test_tqc_drops_the_highest_of_the_pooled_quantiles():
    actor, critics, batch = build("SACLoss").actor_network, wide(4), transitions("SACLoss")
    returns = objectives.Quantiles(dropped=1)
    loss = objectives.SACLoss(actor, critics, alpha_init=0.3, returns=returns).make_value_estimator(gamma=0.9)
    action, log_prob = next_draw(actor, batch)
    pooled = torch.cat([each.module(batch["next", "observation"], action) for each in critics], -1).sort().values[:, :6]
    target = batch["next", "reward"] + 0.9 * ~batch["next", "terminated"] * (pooled - 0.3 * log_prob)
    wanted = sum(quantile_huber(each.module(batch["observation"], batch["action"]), target).mean() for each in critics)
    torch.testing.assert_close(loss(batch)["loss_qvalue"], wanted)


def test_categorical_critics_learn_the_distribution_with_the_least_mean():
    actor, critics, batch = build("SACLoss").actor_network, wide(7), transitions("SACLoss")
    loss = objectives.SACLoss(actor, critics, alpha_init=0.3, returns=objectives.Atoms(3.0))
    (action, log_prob), atoms = next_draw(actor, batch), torch.linspace(-3, 3, 7)
    first, second = (each.module(batch["next", "observation"], action).softmax(-1) for each in critics)
    chances = torch.where((first @ atoms < second @ atoms)[:, None], first, second)
    moved = batch["next", "reward"] + 0.9 * ~batch["next", "terminated"] * (atoms - 0.3 * log_prob)
    target = project(chances, moved, 3)
    outputs = [each.module(batch["observation"], batch["action"]) for each in critics]
    wanted = sum(nn.functional.cross_entropy(output, target) for output in outputs)
    torch.testing.assert_close(loss.make_value_estimator(gamma=0.9)(batch)["loss_qvalue"], wanted)


def test_crossq_normalises_both_steps_together_and_only_in_the_critics_loss():
    actor, critics, batch = build("SACLoss").actor_network, wide(1, BatchRenorm1d(5)), transitions("SACLoss")
    twins = copy.deepcopy(critics)
    loss = objectives.CrossQLoss(actor, critics, alpha_init=0.3, loss_function="l2").make_value_estimator(gamma=0.9)
    action, log_prob = next_draw(actor, batch)
    both = torch.cat([batch["observation"], batch["next", "observation"]]), torch.cat([batch["action"], action])
    now, later = torch.stack([each.module(*both) for each in twins]).chunk(2, 1)
    target = batch["next", "reward"] + 0.9 * ~batch["next", "terminated"] * (later.amin(0) - 0.3 * log_prob)
    torch.testing.assert_close(loss(batch)["loss_qvalue"], (now - target).square().mean((1, 2)).sum())
    assert [int(each.module[0].num_batches_tracked) for each in critics] == [1, 1]
    assert all(each.module[0].training for each in critics)


def test_renormalisation_starts_as_batch_norm_and_then_agrees_with_the_running_statistics():
    norm, x = BatchRenorm1d(3, momentum=0.5, warmup_steps=2), 1.5 * torch.randn(64, 3) + 1
    for _ in range(2):
        torch.testing.assert_close(norm(x), nn.functional.batch_norm(x, None, None, training=True))
    acting = copy.deepcopy(norm).eval()(x)
    torch.testing.assert_close(norm(x), acting)
    with pytest.raises(ValueError, match="One sample has no statistics"):
        norm(x[0])


def test_quantile_dqn_bootstraps_from_the_allowed_action_with_the_best_mean():
    class Head(nn.Linear):
        def forward(self, x):
            return (quantiles := super().forward(x).unflatten(-1, (4, 3))).mean(-1), quantiles

    head, batch = Head(3, 12), transitions("DQNLoss")
    batch["action_mask"] = batch["next", "action_mask"] = torch.tensor([True, False, True, True]).expand(12, 4)
    network = TensorDictModule(head, ["observation"], ["action_value", "action_quantiles"])
    actor = QValueActor(network, action_space="categorical", action_mask_key="action_mask")
    assert any(isinstance(module, QValueModule) for module in actor.modules())
    means, following = head(batch["next", "observation"])
    best = means.masked_fill(~batch["action_mask"], -torch.inf).argmax(-1)
    target = batch["next", "reward"] + 0.9 * ~batch["next", "terminated"] * following[range(12), best]
    wanted = 3 * quantile_huber(head(batch["observation"])[1][range(12), batch["action"]], target).mean()
    torch.testing.assert_close(objectives.QuantileDQNLoss(actor).make_value_estimator(gamma=0.9)(batch)["loss"], wanted)


def test_discrete_sac_wants_no_more_entropy_than_a_mask_allows():
    logits = TensorDictModule(nn.Linear(3, 4), ["observation"], ["logits"])
    actor = ProbabilisticActor(
        logits, {"logits": "logits", "mask": "action_mask"}, distribution_class=MaskedCategorical
    )
    critic = TensorDictModule(nn.Linear(3, 4), ["observation"], ["action_value"])
    batch = transitions("DQNLoss").set("action", torch.zeros(12, dtype=torch.int64))
    batch["action_mask"] = batch["next", "action_mask"] = torch.tensor([True, False, False, False]).expand(12, 4)
    terms = objectives.DiscreteSACLoss(actor, critic, action_space="categorical", alpha_init=2.0)(batch)
    assert (terms["entropy"], terms["loss_alpha"]) == (0, 0)
    assert all(term.isfinite() for term in terms.values())
