import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tensordict import TensorDict
from tensordict.nn import CompositeDistribution, TensorDictModule, TensorDictSequential
from torch import distributions, nn
from torch.testing import assert_close

import canter.modules
from canter import objectives
from canter.envs import ExplorationType, set_exploration_type
from canter.modules import MLP, ActorValueOperator, NormalParamExtractor, ProbabilisticActor, ValueOperator
from canter.objectives import A2CLoss, ClipPPOLoss, ReinforceLoss

LOSSES = ["ClipPPOLoss", "A2CLoss", "ReinforceLoss"]
KINDS = ["categorical", "one-hot", "masked", "normal", "tanh", "composite"]


def networks(kind="categorical", shared=False, lib=canter.modules):
    torch.manual_seed(1)
    trunk = TensorDictModule(MLP(3, 5, activate_last_layer=True), ["observation"], ["hidden"])
    head, source = MLP(5 if shared else 3, 4, depth=1), ["hidden" if shared else "observation"]
    body, inputs, options = TensorDictModule(head, source, ["logits"]), ["logits"], {}
    if kind in ("normal", "tanh"):
        inputs = ["loc", "scale"]
        body = TensorDictModule(nn.Sequential(head, NormalParamExtractor()), source, inputs)
    elif kind == "masked":
        inputs = ["logits", "mask"]
    elif kind == "composite":
        split = TensorDictModule(lambda x: x.chunk(2, -1), ["logits"], [("params", name, "logits") for name in "ab"])
        body, inputs = TensorDictSequential(body, split), ["params"]
        options = {"distribution_map": dict.fromkeys("ab", distributions.Categorical)}
    families = [
        distributions.Categorical,
        lib.OneHotCategorical,
        lib.MaskedCategorical,
        lib.IndependentNormal,
        lib.TanhNormal,
        CompositeDistribution,
    ]
    actor = lib.ProbabilisticActor(
        TensorDictSequential(trunk, body) if shared else body,
        inputs,
        distribution_class=families[KINDS.index(kind)],
        distribution_kwargs=options,
        return_log_prob=True,
    )
    critic = lib.ValueOperator(MLP(5 if shared else 3, 1, depth=1), source)
    return actor, TensorDictSequential(trunk, critic) if shared else critic


def batch(actor, size=(16,)):
    """Data from a policy near the actor's."""
    mask = (torch.rand(*size, 4) < 0.6) | torch.tensor([True, False, False, False])
    data = TensorDict({"observation": torch.randn(*size, 3), "mask": mask}, size)
    with torch.no_grad(), set_exploration_type(ExplorationType.RANDOM):
        data = actor(data)
    data = data.exclude("logits", "loc", "scale", "params", "hidden")
    data.update({key: value + 0.3 * torch.randn(size) for key, value in data.items() if key.endswith("log_prob")})
    return data.update({key: torch.randn(*size, 1) for key in ("advantage", "value_target", "state_value")})


def outputs_and_gradients(loss, data, modules):
    torch.manual_seed(2)
    outputs = loss(data.clone())
    total = sum(value.sum() for name, value in outputs.items() if name.startswith("loss"))
    return dict(outputs.items()), torch.autograd.grad(total, list(nn.ModuleList(modules).parameters()))


def compare_with_torchrl(torchrl, name, kind, shared, **options):
    ours, theirs = networks(kind, shared), networks(kind, shared, torchrl.modules)
    data = batch(ours[0])
    assert_close(
        outputs_and_gradients(getattr(objectives, name)(*ours, **options), data, ours),
        outputs_and_gradients(getattr(torchrl.objectives, name)(*theirs, **options), data, theirs),
        atol=1e-4,
        rtol=1e-4,
    )


@pytest.mark.parametrize("shared", [False, True])
@pytest.mark.parametrize("name, kind", [(n, k) for n in LOSSES for k in KINDS if k != "composite"])
def test_equals_torchrls(torchrl, name, kind, shared):
    compare_with_torchrl(torchrl, name, kind, shared)


@pytest.mark.parametrize(
    "options",
    [
        {"normalize_advantage": True, "loss_critic_type": "l2", "critic_coeff": 0.5},
        {"clip_value": 0.3, "clip_epsilon": 0.1, "entropy_bonus": False},
        {"reduction": "sum", "loss_critic_type": "l1", "entropy_coeff": 0.3},
        {"separate_losses": True},
    ],
)
def test_ppo_options_equal_torchrls(torchrl, options):
    compare_with_torchrl(torchrl, "ClipPPOLoss", "categorical", True, **options)


def test_an_action_in_parts_is_scored_jointly():
    actor, critic = networks("composite")
    data = batch(actor)
    parts = [distributions.Categorical(logits=x) for x in actor(data.clone())["logits"].chunk(2, -1)]
    log_prob, advantage = parts[0].log_prob(data["a"]) + parts[1].log_prob(data["b"]), data["advantage"][:, 0]
    ratio = (log_prob - data["a_log_prob"] - data["b_log_prob"]).exp()
    ppo = ClipPPOLoss(actor, critic)(data)
    assert_close(ppo["loss_objective"], -torch.minimum(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage).mean())
    assert_close(ppo["entropy"], (parts[0].entropy() + parts[1].entropy()).mean().detach())
    assert_close(A2CLoss(actor, critic)(data)["loss_objective"], -(log_prob * advantage).mean())
    assert_close(ReinforceLoss(actor, critic)(data)["loss_actor"], -(log_prob * advantage).mean())


def fixed(size, **entries):
    """A uniform policy over two actions, a critic that returns the observation, and a batch for them."""
    body = TensorDictModule(lambda x: x.new_zeros(size, 2), ["observation"], ["logits"])
    actor = ProbabilisticActor(body, ["logits"], distribution_class=distributions.Categorical, return_log_prob=True)
    zeros = torch.zeros(size, 1)
    data = TensorDict(
        {"observation": zeros, "action": zeros[:, 0].long(), "advantage": zeros, "value_target": zeros},
        [size],
    )
    return (
        actor,
        ValueOperator(lambda x: x),
        data.update({key: torch.tensor(value) for key, value in entries.items()}),
    )


def test_worked_ppo():
    # The ratios are 2, 2, 0.5 and 0.5: clipped where the step has gone far enough, and not where it should go back.
    stored = [math.log(0.25)] * 2 + [0.0] * 2
    actor, critic, data = fixed(4, action_log_prob=stored, advantage=[1.0, -1.0, 1.0, -1.0])
    assert_close(
        ClipPPOLoss(actor, critic, reduction="none")(data)["loss_objective"],
        torch.tensor([-1.2, 2, -0.5, 0.8]),
    )
    outputs = ClipPPOLoss(actor, critic)(data)
    assert outputs["loss_objective"].item() == pytest.approx(1.1 / 4)
    assert outputs["loss_entropy"].item() == pytest.approx(-0.01 * math.log(2))
    assert outputs["clip_fraction"] == 1


def test_weights_and_masks():
    actor, critic, data = fixed(2, value_target=[2.0, 2.0], priority_weight=[1, 0.25])
    assert A2CLoss(actor, critic, loss_critic_type="l2")(data)["loss_critic"] == 2.5
    actor, critic, data = fixed(3, value_target=[1.0, 1.0, 10.0])
    data["collector", "mask"] = torch.tensor([True, True, False])
    assert A2CLoss(actor, critic, loss_critic_type="l2")(data)["loss_critic"] == 1


def test_masked_samples_change_no_output():
    actor, critic = networks()
    data, loss = batch(actor), ClipPPOLoss(actor, critic, normalize_advantage=True)
    expected = dict(loss(data[:9]).items())
    data["collector", "mask"] = torch.arange(16) < 9
    data["action_log_prob"][9:] = -1000
    assert_close(dict(loss(data).items()), expected)


@given(st.sampled_from([(1,), (9,), (3, 5)]), st.booleans(), st.sampled_from([0.0, 0.2, 1.0]))
def test_weights_of_one_change_nothing(size, normalize, epsilon):
    modules = networks()
    data = batch(modules[0], size)
    loss = ClipPPOLoss(*modules, normalize_advantage=normalize, clip_epsilon=epsilon, loss_critic_type="l2")
    unweighted = outputs_and_gradients(loss, data, modules)
    assert_close(unweighted, outputs_and_gradients(loss, data.set("priority_weight", torch.ones(size)), modules))


@pytest.mark.parametrize("weighted", [False, True])
def test_a_huge_clipped_ratio_has_a_finite_gradient(weighted):
    modules = networks()
    data = batch(modules[0]).update({"action_log_prob": torch.full((16,), -200.0), "advantage": torch.ones(16, 1)})
    data = data.set("priority_weight", torch.ones(16)) if weighted else data
    assert all(grad.isfinite().all() for grad in outputs_and_gradients(ClipPPOLoss(*modules), data, modules)[1])


@pytest.mark.parametrize("name", LOSSES)
def test_each_term_trains_only_its_own_network(name):
    actor, critic = networks("tanh")
    data = batch(actor).exclude("advantage", "value_target")
    data["next"] = {
        "observation": torch.randn(16, 3),
        "reward": torch.randn(16, 1),
        "done": torch.rand(16, 1) < 0.2,
    }
    for term, value in getattr(objectives, name)(actor, critic)(data).items():
        if term.startswith("loss"):
            grads = [
                torch.autograd.grad(value, list(net.parameters()), retain_graph=True, materialize_grads=True)
                for net in (actor, critic)
            ]
            assert [{bool(grad.any()) for grad in each} for each in grads] == (
                [{False}, {True}] if term in ("loss_critic", "loss_value") else [{True}, {False}]
            )


def test_a_shared_trunk_runs_once():
    trunk, calls = TensorDictModule(MLP(3, 3), ["observation"], ["hidden"]), []
    head = ProbabilisticActor(
        TensorDictModule(MLP(3, 4), ["hidden"], ["logits"]),
        ["logits"],
        distribution_class=distributions.Categorical,
        return_log_prob=True,
    )
    both = ActorValueOperator(trunk, head, ValueOperator(MLP(3, 1), ["hidden"]))
    data = batch(both.get_policy_operator())
    trunk.module.register_forward_hook(lambda *arguments: calls.append(1))
    ClipPPOLoss(both.get_policy_operator(), both.get_value_operator())(data)
    assert len(calls) == 1


def test_bad_batches_are_named():
    actor, critic = networks()
    loss, data = ClipPPOLoss(actor, critic), batch(actor)
    with pytest.raises(KeyError, match="'action_log_prob'"):
        loss(data.exclude("action_log_prob"))
    with pytest.raises(ValueError, match=r"'advantage' has shape \[16, 2\]"):
        loss(data.clone().set("advantage", torch.zeros(16, 2)))
    with pytest.raises(KeyError, match="Did you mean 'advantage'"):
        loss.set_keys(advantge="a")
    with pytest.raises(TypeError, match="functional"):
        ClipPPOLoss(actor, critic, functional=False)
    expected = loss(data)["loss_objective"]
    assert (
        loss.set_keys(advantage=("my", "gain"))(data.rename_key_("advantage", ("my", "gain")))["loss_objective"]
        == expected
    )
