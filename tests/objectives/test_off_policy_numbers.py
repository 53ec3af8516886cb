"""Each off-policy loss against numbers worked by hand."""

import math

import pytest
import torch
from pytest import approx  # noqa: PT013
from tensordict import TensorDict
from tensordict.nn import TensorDictModule
from torch import nn

from canter import objectives
from canter.modules import Actor, ProbabilisticActor, QValueActor, ValueOperator
from canter.objectives import CQLLoss, DDPGLoss, DQNLoss, IQLLoss, SACLoss, TD3Loss


def linear(*weights):
    layer = nn.Linear(len(weights), 1, bias=False)
    layer.weight.data = torch.tensor([weights], dtype=torch.float32)
    return layer


def critic(by_state, by_action):
    class Joined(nn.Sequential):
        def forward(self, *inputs):
            return super().forward(torch.cat(inputs, -1))

    return ValueOperator(Joined(linear(by_state, by_action)), ["observation", "action"])


class Certain(torch.distributions.Distribution):
    """Always draws `loc`, and gives any action a log-probability of -1."""

    has_rsample = True

    def __init__(self, loc):
        self.loc = loc

    def rsample(self, shape=()):
        return self.loc.expand(*shape, *self.loc.shape)

    def log_prob(self, value):
        return 0 * self.loc.sum(-1) + 0 * value.sum(-1) - 1


def halving_actor():
    return ProbabilisticActor(
        TensorDictModule(linear(0.5), ["observation"], ["loc"]), ["loc"], distribution_class=Certain
    )


def step(observation=(1.0,), action=(1.0,), after=(2.0,), reward=1.0, done=False, terminated=False, **more):
    following = {"observation": after, "reward": [reward], "done": [done], "terminated": [terminated]}
    leaves = {"observation": observation, "action": action, **more}
    data = TensorDict({key: torch.tensor([value]) for key, value in leaves.items()}, [1])
    return data.set("next", {key: torch.tensor([value]) for key, value in following.items()})


def numbers(loss, data):
    outputs = loss.make_value_estimator(gamma=0.5)(data)
    return {key: value.item() for key, value in outputs.items() if key.startswith("loss")}


def table(**options):
    """A network whose action values are the observation."""
    return QValueActor(nn.Identity(), action_space="categorical", **options)


@pytest.mark.parametrize("done, terminated, target", [(True, False, 10.9), (True, True, 1), (False, False, 10.9)])
def test_only_termination_stops_bootstrapping(done, terminated, target):
    data = step((0.0, 0.0), 0, (10.0, 3.0), done=done, terminated=terminated)
    assert DQNLoss(table(), loss_function="l1")(data)["loss"].item() == approx(target)


def test_n_steps_are_discounted_n_times():
    data = step((0.0, 0.0), 0, (10.0, 3.0), reward=1.9, done=True, steps_to_next_obs=2)
    assert DQNLoss(table(), loss_function="l1").make_value_estimator(gamma=0.9)(data)["loss"].item() == approx(10)


@pytest.mark.parametrize("double", [False, True])
@pytest.mark.parametrize("key, declared", [("action_mask", None), ("legal", "legal")])
def test_a_masked_action_is_never_bootstrapped_from(double, key, declared):
    data = step((0.0, 0.0), 0, (1.0, 9.0), reward=0.0).set(("next", key), torch.tensor([[True, False]]))
    assert numbers(DQNLoss(table(action_mask_key=declared), double_dqn=double), data) == {"loss": 0.25}


def test_double_dqn_chooses_by_the_network_and_values_by_the_target():
    for double, target in ((False, 5.5), (True, 1.5)):
        layer = nn.Linear(2, 2, bias=False)
        layer.weight.data = torch.eye(2)
        loss = DQNLoss(layer, action_space="one_hot", double_dqn=double)
        layer.weight.data = -torch.eye(2)
        data = step((0.0, 2.0), (0, 1), (1.0, 9.0))
        assert numbers(loss, data) == {"loss": (target + 2) ** 2}
        assert data["td_error"].item() == (target + 2) ** 2
    with pytest.raises(ValueError, match="categorical"):
        loss(step((0.0, 2.0), 1, (1.0, 9.0)))


def test_importance_weights_and_masks():
    def errors(*sizes):
        return torch.cat([step((size, 0.0), 0, (0.0, 0.0), reward=0.0) for size in sizes])

    assert numbers(DQNLoss(table()), errors(2.0, 2.0).set("priority_weight", torch.tensor([1, 0.25]))) == {"loss": 2.5}
    masked = errors(1.0, 1.0, 10.0).set(("collector", "mask"), torch.tensor([True, True, False]))
    assert numbers(DQNLoss(table()), masked) == {"loss": 1}


# Below, s = a = r = 1, s' = 2, gamma = 0.5 and pi(s) = s / 2. Q1 = s + 2a and Q2 = 3s + 2a, so that
# Q(s, a) = [3, 5], Q(s, pi(s)) = [2, 4] and Q(s', pi(s')) = [4, 8].


def critics():
    return [critic(1, 2), critic(3, 2)]


def test_ddpg():
    assert numbers(DDPGLoss(Actor(linear(0.5)), critic(3, 2)), step(reward=3.0)) == {"loss_actor": -4, "loss_value": 4}


def test_td3():
    # The next action is held to 0.5, so the target is 1 + 3 / 2.
    loss = TD3Loss(Actor(linear(0.5)), critics(), bounds=(-1, 0.5), noise_clip=0.25, loss_function="l2")
    assert numbers(loss, step()) == {"loss_actor": -2, "loss_qvalue": 0.5**2 + 2.5**2}


def test_sac():
    # The target is 1 + (4 + 2) / 2. The entropy is 1, and should be -1.
    found = numbers(SACLoss(halving_actor(), critics(), alpha_init=2, loss_function="l2"), data := step())
    assert found == approx({"loss_actor": -4, "loss_qvalue": 2, "loss_alpha": 2 * math.log(2)})
    assert data["td_error"].item() == approx(1)


@pytest.mark.parametrize("name", ["REDQLoss", "REDQLoss_deprecated"])
def test_redq(name):
    loss = getattr(objectives, name)(
        halving_actor(), critics(), num_qvalue_nets=2, sub_sample_len=1, alpha_init=2, loss_function="l2"
    )
    found = [numbers(loss, step()) for _ in range(20)]
    # The target is 4 or 6, by which critic is drawn.
    assert {round(one.pop("loss_qvalue"), 4) for one in found} == {(1 + 1) / 2, (9 + 1) / 2}
    assert found[0] == approx({"loss_actor": -5, "loss_alpha": 4})


def test_cql(monkeypatch):
    options = {"num_random": 1, "min_q_weight": 3, "loss_function": "l2", "with_lagrange": True, "lagrange_thresh": 1}
    loss = CQLLoss(halving_actor(), critics(), **options)
    monkeypatch.setattr(torch.Tensor, "uniform_", lambda self, *bounds: self.fill_(0))
    loss.log_alpha_prime.data.fill_(math.log(2))
    # The actions 0.5, 1 and 0 are worth -1, 0 and -2 beside the stored one. They have log-densities -1, -1 and -log 2.
    gap = 3 * math.log(math.exp(0) + math.exp(1) + 2 * math.exp(-2))
    expected = {"loss_qvalue": 4, "loss_cql": 2 * 2 * (gap - 1), "loss_alpha_prime": 2 * (1 - gap)}
    assert numbers(loss, step()) == approx({**expected, "loss_actor": -3, "loss_actor_bc": 0, "loss_alpha": 0})


@pytest.mark.parametrize("value, expectile_loss, qvalue", [(1, 0.8 * 4, 1 + 9), (4, 0.2 * 1, 4 + 0)])
def test_iql(value, expectile_loss, qvalue):
    loss = IQLLoss(
        halving_actor(), critics(), ValueOperator(linear(value)), temperature=3, expectile=0.8, loss_function="l2"
    )
    weight = min(math.exp(3 * (3 - value)), 100)
    assert numbers(loss, step()) == approx({"loss_actor": weight, "loss_value": expectile_loss, "loss_qvalue": qvalue})
