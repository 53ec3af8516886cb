"""What holds for every off-policy loss."""

import copy
from collections import Counter

import pytest
import torch
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import nn
from torch.testing import assert_close

from canter.data import Bounded
from canter.modules import MLP, Actor, NormalParamExtractor, ProbabilisticActor, TanhNormal, ValueOperator
from canter.objectives import DDPGLoss, HardUpdate, SACLoss, SoftUpdate, TD3Loss, ValueEstimators
from tests.device_emulator import second_device
from tests.objectives.off_policy_cases import (
    ACTOR_CRITICS,
    LOSSES,
    build,
    drift,
    gradients_by_name,
    total,
    trainable,
    transitions,
)


def gradients(term, parameters):
    return torch.autograd.grad(term, parameters, retain_graph=True, allow_unused=True, materialize_grads=True)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "name, options",
    [(name, {}) for name in LOSSES]
    + [
        ("DQNLoss", {"double_dqn": True, "loss_function": "smooth_l1"}),
        ("DQNLoss", {"delay_value": False}),
        ("DDPGLoss", {"shared": True, "delay_actor": True}),
        ("DDPGLoss", {"shared": True, "delay_actor": True, "separate_losses": True}),
        ("TD3Loss", {"num_qvalue_nets": 3, "policy_noise": 2.0, "noise_clip": 0.9, "delay_actor": False}),
        ("SACLoss", {"min_alpha": 0.1, "max_alpha": 0.3, "target_entropy": 1.0, "loss_function": "l2"}),
        ("CQLLoss", {"max_q_backup": True, "temperature": 2.0, "min_q_weight": 3.0}),
        ("CQLLoss", {"deterministic_backup": False, "with_lagrange": True, "lagrange_thresh": 2.0}),
        ("IQLLoss", {"temperature": 3.0, "expectile": 0.8}),
    ],
)
def test_agrees_with_torchrl_on_the_same_weights(torchrl, monkeypatch, name, options):
    losses = [drift(build(name, library, listed=True, **options)) for library in ("canter", "torchrl")]
    # The two draw in different orders.
    monkeypatch.setattr(torch.Tensor, "uniform_", lambda self, *bounds: self.fill_(0.3))
    results = []
    for loss in losses:
        if options.get("with_lagrange"):
            loss.log_alpha_prime.data.zero_()
        if name.startswith("REDQ"):
            loss.sub_sample_len = 3
        loss.make_value_estimator(gamma=0.9)
        data = transitions(name)
        if not name.startswith(("REDQ", "IQL")):  # TorchRL's discount these by one step, whatever the count.
            data["steps_to_next_obs"] = torch.randint(1, 4, (12, 1))
        outputs = dict(loss(data).items())
        grads = {key: gradients_by_name(loss, value) for key, value in outputs.items() if key.startswith("loss")}
        results.append((outputs, data["td_error"], grads))
    assert_close(*results, rtol=1e-4, atol=1e-5)


@pytest.mark.filterwarnings("ignore")
def test_td_lambda_agrees_with_torchrl(torchrl):
    results = []
    for library, kinds in (("canter", ValueEstimators), ("torchrl", torchrl.objectives.ValueEstimators)):
        loss = drift(build("DDPGLoss", library))
        loss.make_value_estimator(kinds.TDLambda, gamma=0.9, lmbda=0.7)
        results.append(loss(transitions("DDPGLoss", (3, 5)))["target_value"])
    assert_close(*results)


@pytest.mark.parametrize("name", LOSSES)
def test_each_term_trains_only_its_own_network(name):
    loss = build(name, **({"with_lagrange": True} if name == "CQLLoss" else {}))
    named = {key: parameter for key, parameter in loss.named_parameters() if parameter.requires_grad}
    owners = {
        "loss": "value_network",
        "loss_actor": "actor_network",
        "loss_actor_bc": "actor_network",
        "loss_alpha": "log_alpha",
        "loss_alpha_prime": "log_alpha_prime",
        "loss_cql": "qvalue_network",
        "loss_qvalue": "qvalue_network",
        "loss_value": "value_network",
    }
    for key, term in loss(transitions(name)).items():
        if key.startswith("loss"):
            pairs = zip(named, gradients(term, list(named.values())), strict=True)
            assert {path.split(".")[0] for path, grad in pairs if grad.any()} == {owners[key]}
        else:
            assert not term.requires_grad


@pytest.mark.parametrize("name", ACTOR_CRITICS)
def test_no_network_sees_an_input_twice(name):
    loss, seen = build(name, shared=True, family=TanhNormal), Counter()
    for module in loss.modules():
        if isinstance(module, MLP):
            module.register_forward_hook(
                lambda module, inputs, _: seen.update([(module, torch.cat(inputs, -1).detach().numpy().tobytes())])
            )
    loss(transitions(name))
    assert set(seen.values()) == {1}


@pytest.mark.parametrize("name", ACTOR_CRITICS)
def test_the_fast_route_gives_what_calling_the_modules_gives(name):
    """A hook makes a module opaque, so that it is called whole, on a TensorDict."""
    quick = drift(build(name, shared=True, listed=True))
    plain = copy.deepcopy(quick)
    for module in plain.modules():
        if isinstance(module, TensorDictSequential):
            module.register_forward_hook(lambda *_: None)
    plain.set_keys()
    results = []
    for loss in (quick, plain):
        outputs = loss(transitions(name))
        results.append((dict(outputs.items()), gradients(total(outputs), trainable(loss))))
    assert_close(*results)


@pytest.mark.parametrize("activation", [nn.Tanh, nn.ReLU])
def test_stacked_critics_give_what_they_give_one_by_one(activation):
    with second_device() as device:
        critics = [MLP(5, 1, depth=2, activation_class=activation) for _ in range(6)]
        critics = [ValueOperator(mlp, ["observation", "action"]) for mlp in critics]
        loss, results, calls = (
            SACLoss(build("SACLoss").actor_network, critics, num_qvalue_nets=6).to(device.name),
            [],
            [],
        )
        for stacked in (True, False):
            data = transitions("SACLoss", (3, 4)).to(device.name)
            assert loss._online.stacks(data["action"]) == stacked
            terms = [term for term in loss(data).values() if term.requires_grad]
            results.append([x.cpu() for term in terms for x in (term, *gradients(term, trainable(loss)))])
            critics[0].module.register_forward_hook(lambda *_: calls.append(1))
    assert_close(*results)
    assert len(calls) == 2


@pytest.mark.parametrize("separate", [False, True])
@pytest.mark.parametrize("name", ["TD3Loss", "SACLoss", "IQLLoss"])
def test_a_shared_trunk(name, separate):
    loss = build(name, shared=True, separate_losses=separate)
    first, second = loss.qvalue_network
    assert first[0] is second[0]
    assert not torch.equal(first[1].module[0].weight, second[1].module[0].weight)
    for key, term in loss(transitions(name)).items():
        if key in ("loss_actor", "loss_qvalue", "loss_value"):
            reaches = gradients(term, list(first[0].parameters()))[0].any()
            assert reaches == (key == "loss_actor" or not separate)


@pytest.mark.parametrize("name", LOSSES)
def test_nan_after_a_terminated_step_is_ignored(name):
    loss, data = build(name), transitions(name)
    data["next", "observation"][data["next", "terminated"][:, 0]] = torch.nan
    summed = total(loss(data))
    assert summed.isfinite()
    assert all(grad.isfinite().all() for grad in gradients(summed, trainable(loss)))


@pytest.mark.parametrize("name", LOSSES)
def test_three_steps_are_discounted_three_times(name):
    expected = total(build(name).make_value_estimator(gamma=0.5**3)(transitions(name)))
    loss = build(name).make_value_estimator(gamma=0.5)
    assert_close(total(loss(transitions(name).set("steps_to_next_obs", torch.full([12], 3)))), expected)


@pytest.mark.parametrize("name", LOSSES)
def test_flat_rewards_and_flags_give_the_per_sample_result(name):
    loss = build(name)
    expected = total(loss(transitions(name)))
    for keys in (["reward"], ["done", "terminated"]):
        data = transitions(name)
        data["next"].update({key: data["next", key][:, 0] for key in keys})
        assert_close(total(loss(data)), expected)
    with pytest.raises(ValueError, match="reward"):
        loss(transitions(name).set(("next", "reward"), torch.zeros(12, 12)))


@pytest.mark.parametrize("name", LOSSES)
def test_weights_masks_and_batch_shapes(name):
    each = build(name, reduction="none")(transitions(name, (3, 4)))
    loss, data = build(name), transitions(name, (3, 4))
    weight, mask = torch.linspace(0.1, 1, 12).view(3, 4), torch.arange(12).view(3, 4) % 3 > 0
    outputs = loss(data.update({"priority_weight": weight, ("collector", "mask"): mask}))
    assert data["td_error"].shape[:2] == (3, 4)
    for key, value in outputs.items():
        if key.startswith("loss"):
            assert each[key].shape == (3, 4)
            assert_close(value, (each[key] * weight)[mask].mean())


@pytest.mark.parametrize("name", [name for name in LOSSES if name != "REDQLoss_deprecated"])
def test_compiles_whole_and_once(name):
    torch.compiler.reset()
    loss = drift(
        build(name, shared=True, **({"num_qvalue_nets": 5, "sub_sample_len": 5} if name == "REDQLoss" else {}))
    )
    compiled, results = torch.compile(loss, fullgraph=True, backend="aot_eager"), []
    for call, stance in ((loss, "default"), (compiled, "default"), (compiled, "fail_on_recompile")):
        with torch.compiler.set_stance(stance):
            outputs = call(data := transitions(name))
        results.append((dict(outputs.items()), data["td_error"], gradients(total(outputs), trainable(loss))))
    assert_close(results[1:], [results[0]] * 2)


@pytest.mark.cuda
@pytest.mark.parametrize("name", LOSSES)
def test_on_cuda(name):
    loss = build(name, shared=True).cuda()
    total(loss(transitions(name).cuda())).backward()
    SoftUpdate(loss, tau=0.1).step()
    assert all(parameter.grad.isfinite().all() for parameter in trainable(loss))


def test_agents_in_a_group_and_renamed_keys():
    """The spec of 5 envs of 3 agents still means a target entropy of -2."""
    seen, action = ("agents", "observation"), ("agents", "action")
    body = TensorDictModule(nn.Sequential(MLP(3, 4), NormalParamExtractor()), [seen], ["loc", "scale"])
    actor = ProbabilisticActor(
        body, ["loc", "scale"], [action], spec=Bounded(-1, 1, (5, 3, 2)), distribution_class=TanhNormal
    )
    loss = SACLoss(actor, ValueOperator(MLP(5, 1), [seen, action], ["q"]), alpha_init=torch.e)
    agents, data = transitions("SACLoss", (4, 3)), transitions("SACLoss", (4,))
    data.update({"agents": agents.exclude("next"), ("next", "agents"): agents["next"].select("observation", "reward")})
    with pytest.raises(KeyError, match="set_keys"):
        loss(data)
    outputs = loss.set_keys(action=action, state_action_value="q", reward=("agents", "reward"), priority="gap")(data)
    assert (loss.target_entropy, data["gap"].shape) == (-2, (4, 3))
    assert_close(outputs["loss_alpha"], outputs["entropy"] + 2)


def test_targets_follow_softly_or_in_jumps():
    loss = build("TD3Loss", shared=True)
    soft, hard = SoftUpdate(loss, eps=0.75), HardUpdate(loss, value_network_update_interval=3)
    targets = [parameter for parameter in loss.parameters() if not parameter.requires_grad]
    for parameter in loss.parameters():
        parameter.data.fill_(8 * parameter.requires_grad)
    seen = []
    for updater in (soft, soft, hard, hard, hard):
        updater.step()
        seen += torch.cat([target.flatten() for target in targets]).unique().tolist()
    assert seen == [2, 3.5, 3.5, 3.5, 8]  # The trunk, which three networks share, moves once.


def test_a_target_with_batch_norm():
    network = MLP(5, 1, depth=1, norm_class=nn.BatchNorm1d, norm_kwargs={"num_features": 32})
    critic = ValueOperator(network, ["observation", "action"])
    loss = DDPGLoss(Actor(MLP(3, 2)), critic).train()
    updater, before = SoftUpdate(loss, tau=0.1), copy.deepcopy(loss.target_value_network.state_dict())
    loss.double()(transitions("DDPGLoss").apply(lambda x: x.double() if x.is_floating_point() else x))
    assert_close(loss.target_value_network.state_dict(), before, check_dtype=False)
    updater.step()
    assert critic.module[1].running_mean.any()
    assert_close(list(loss.target_value_network.buffers()), list(critic.buffers()))


def test_the_users_modules_are_trained_and_the_state_restores():
    actor, critic = Actor(MLP(3, 2)), ValueOperator(MLP(5, 1), ["observation", "action"])
    loss = TD3Loss(actor, critic, bounds=(-1, 1))
    total(loss(transitions("TD3Loss"))).backward()
    assert all(parameter.grad.any() for parameter in [*actor.parameters(), *critic.parameters()])
    saved, fresh = drift(build("SACLoss")), build("SACLoss")
    SoftUpdate(saved, tau=0.5).step()
    fresh.load_state_dict(saved.state_dict())
    assert_close(total(fresh(transitions("SACLoss"))), total(saved(transitions("SACLoss"))))


@pytest.mark.parametrize(
    "make, message",
    [
        (lambda: build("DQNLoss", double_dqn=True, delay_value=False), "target network"),
        (lambda: build("SACLoss", min_alpha=2, max_alpha=1), "min_alpha"),
        (lambda: build("SACLoss", target_entropy="automatic"), "'auto'"),
        (lambda: build("SACLoss", num_qvalue_nets=1, loss_function="l3"), "Unknown loss function"),
        (lambda: build("REDQLoss", sub_sample_len=4), "sub_sample_len"),
        (lambda: build("IQLLoss", expectile=1), "expectile"),
        (lambda: build("CQLLoss", temperature=0), "temperature"),
        (lambda: build("TD3Loss", bounds=(-1, 1)), "either action_spec or bounds"),
        (lambda: build("DDPGLoss").make_value_estimator(ValueEstimators.GAE), "TD0"),
        (lambda: DDPGLoss(MLP(3, 2), ValueOperator(MLP(5, 1))), "TensorDict module"),
        (lambda: SACLoss(Actor(MLP(3, 2)), ValueOperator(MLP(5, 1))), "probabilistic"),
        (lambda: SoftUpdate(build("SACLoss")), "either eps or tau"),
        (lambda: SoftUpdate(build("SACLoss", delay_qvalue=False), tau=0.1), "no target network"),
        (lambda: build("SACLoss")(transitions("SACLoss").exclude("action")), "'action'"),
    ],
)
def test_bad_input_is_named(make, message):
    with pytest.raises((ValueError, TypeError, KeyError), match=message):
        make()
