"""An attribute that is set after construction does what the constructor's argument would have, or is refused."""

import copy
import inspect

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from canter import objectives
from canter.graphs import capture, cpu_graphs
from canter.modules import MLP, TanhNormal, ValueOperator
from canter.objectives import GAE, A2CLoss, ClipPPOLoss, FlatAdam, HardUpdate, SoftUpdate
from tests.objectives import off_policy_cases as off_policy
from tests.objectives import test_policy_gradient as on_policy
from tests.objectives.test_replayed import replays
from tests.objectives.test_value import cartpole_batch

TAKEN = {
    "clip_epsilon": 0.01,
    "clip_value": 0.05,
    "critic_coeff": 3.0,
    "deterministic_backup": False,
    "double_dqn": True,
    "entropy_bonus": False,
    "entropy_coeff": 0.5,
    "expectile": 0.9,
    "lagrange_thresh": 2.0,
    "loss_critic_type": "l1",
    "loss_function": "l1",
    "max_q_backup": True,
    "min_q_weight": 4.0,
    "noise_clip": 0.01,
    "normalize_advantage": True,
    "normalize_advantage_exclude_dims": (0,),
    "num_random": 3,
    "policy_noise": 0.9,
    "reduction": "sum",
    "samples_mc_entropy": 3,
    "separate_losses": True,
    "sub_sample_len": 1,
    "target_entropy": 5.0,
    "temperature": 2.0,
}
NETWORKS = {"actor_network", "critic_network", "value_network"}


def make(name, **options):
    if name in on_policy.LOSSES:
        actor, critic = on_policy.networks("tanh", shared=True)
        return getattr(objectives, name)(actor, critic, **options), on_policy.batch(actor)
    loss = off_policy.build(name, shared=True, family=TanhNormal, **options)
    return off_policy.drift(loss), off_policy.transitions(name)


def outcome(loss, batch):
    torch.manual_seed(3)
    terms = loss(batch.copy())
    grads = torch.autograd.grad(off_policy.total(terms), off_policy.trainable(loss), materialize_grads=True)
    return terms.to_dict(), grads


@pytest.mark.parametrize("name", [*on_policy.LOSSES, *off_policy.LOSSES])
def test_every_argument_of_a_loss_is_taken_or_refused(name):
    for argument in inspect.signature(getattr(objectives, name)).parameters.keys() - NETWORKS:
        loss, batch = make(name)
        if argument not in TAKEN:
            with pytest.raises(AttributeError, match=argument):
                setattr(loss, argument, 7)
            continue
        setattr(loss, argument, TAKEN[argument])
        assert_close(outcome(loss, batch), outcome(make(name, **{argument: TAKEN[argument]})[0], batch), msg=argument)


def new_critic():
    return ValueOperator(MLP(3, 1))


def doubled(module, inputs, output):
    output["state_value"] = 2 * output["state_value"]


CHANGES = {
    "PPO's numbers": ("ClipPPOLoss", lambda loss: [setattr(loss, *pair) for pair in list(TAKEN.items())[:3]]),
    "critic": ("A2CLoss", lambda loss: setattr(loss, "critic_network", new_critic())),
    "critic's network": ("A2CLoss", lambda loss: setattr(loss.critic_network[1], "module", MLP(5, 1))),
    "hook": ("A2CLoss", lambda loss: loss.critic_network.register_forward_hook(doubled)),
    "gamma": ("DQNLoss", lambda loss: setattr(loss, "gamma", 0.1)),
    "target": ("DQNLoss", lambda loss: setattr(loss, "target_value_network", copy.deepcopy(loss.value_network))),
    "actor": ("DDPGLoss", lambda loss: setattr(loss, "actor_network", off_policy.build("DDPGLoss").actor_network)),
    "one critic": ("SACLoss", lambda loss: setattr(loss.qvalue_network[1][1], "module", MLP(5, 1, depth=1))),
    "value": ("IQLLoss", lambda loss: setattr(loss, "value_network", new_critic())),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_reaches_a_loss_that_is_being_replayed(change):
    name, apply = CHANGES[change]
    found = []
    for graphs in (False, True):
        loss, batch = make(name)
        with cpu_graphs(graphs), torch.no_grad():
            for _ in range(5):
                torch.manual_seed(3)
                before = off_policy.total(loss(batch.copy()))
            assert bool(replays(loss)) == graphs
            apply(loss)
            torch.manual_seed(3)
            found.append(off_policy.total(loss(batch.copy())))
        assert abs(found[-1] - before) > 1e-3
    assert_close(*found)


def test_a_new_critic_also_estimates_the_advantages():
    (actor, old), new = on_policy.networks(), new_critic()
    batch = on_policy.batch(actor).exclude("advantage", "value_target").update(off_policy.transitions("DQNLoss", (16,)))
    loss = A2CLoss(actor, old).make_value_estimator(gamma=0.5)
    loss.critic_network = new
    assert_close(loss(batch).to_dict(), A2CLoss(actor, new).make_value_estimator(gamma=0.5)(batch).to_dict())
    assert set(loss.parameters()) == {*actor.parameters(), *new.parameters()}


def test_a_refused_change_leaves_the_loss_as_it_was():
    loss, batch = make("ClipPPOLoss")
    expected = outcome(loss, batch)
    with pytest.raises(TypeError, match="must be probabilistic"):
        loss.actor_network = new_critic()
    with pytest.raises(ValueError, match="reduction"):
        loss.reduction = "average"
    for name in ("gamma", "entropy_coef"):
        with pytest.raises(AttributeError, match=name):
            setattr(loss, name, 0.5)
    assert_close(outcome(loss, batch), expected)


def test_a_network_with_a_target_is_not_replaced():
    loss, _ = make("TD3Loss")
    loss.actor_network = loss.actor_network.to("cpu")
    with pytest.raises(AttributeError, match="actor_network"):
        loss.actor_network = copy.deepcopy(loss.actor_network)


def test_a_subclass_may_keep_what_it_likes():
    class Discounted(ClipPPOLoss):
        def __init__(self, *networks):
            super().__init__(*networks)
            self.gamma = 0.5
            self._fixed = self.frozen = True

    assert Discounted(*on_policy.networks()).gamma == 0.5


def test_gae():
    options = {"gamma": 0.5, "lmbda": 0.1, "value_network": ValueOperator(MLP(4, 1)), "average_gae": True}
    gae, batch = GAE(gamma=0.9, lmbda=0.9, value_network=ValueOperator(MLP(4, 1))), cartpole_batch()
    for name, value in options.items():
        setattr(gae, name, value)
    assert_close(gae(batch.clone())["advantage"], GAE(**options)(batch.clone())["advantage"])
    gae.value_network.module = MLP(4, 1)
    assert_close(gae(batch.clone())["advantage"], GAE(**options)(batch.clone())["advantage"])


@pytest.mark.parametrize("captured", [False, True])
def test_a_soft_update_follows_its_rate_and_new_weights(captured):
    loss, _ = make("DQNLoss")
    updater = SoftUpdate(loss, tau=0.0)
    step = capture(updater.step, "cpu", cpu=captured)
    network, target = loss.value_network, loss.target_value_network

    def assign():
        network.load_state_dict({key: 2 * value for key, value in network.state_dict().items()}, assign=True)

    for change, tau in [
        (lambda: setattr(updater, "tau", 0.1), 0.1),
        (assign, 0.1),
        (lambda: setattr(updater, "eps", 0.5), 0.5),
    ]:
        for _ in range(6):
            step()
        change()
        expected = [old.lerp(new, tau) for old, new in zip(target.parameters(), network.parameters(), strict=True)]
        step()
        assert_close(list(target.parameters()), expected)


def test_an_updater_refuses_a_layer_that_its_target_lacks():
    loss, _ = make("DQNLoss")
    updater = HardUpdate(loss)
    updater.value_network_update_interval = 1
    loss.value_network[0].module = nn.Linear(3, 4)
    with pytest.raises(ValueError, match="and its target"):
        updater.step()


def test_flat_adams_decay():
    weight = nn.Parameter(torch.ones(1))
    optimizer = FlatAdam([weight], lr=0.1)
    optimizer.weight_decay = 0.5
    optimizer.minimize(0 * weight.sum())
    assert_close(weight.detach(), torch.tensor([0.95]))
