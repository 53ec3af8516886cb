"""Losses term by term, their parameters as TensorDicts, and losses of one's own."""

from dataclasses import dataclass

import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import InteractionType, TensorDictModule
from tensordict.nn.probabilistic import interaction_type
from torch import nn
from torch.testing import assert_close

from canter import objectives
from canter.data import Categorical
from canter.modules import MLP, Actor, ActorCriticWrapper, BatchRenorm1d, ProbabilisticActor, QValueActor, ValueOperator
from canter.objectives import DDPGLoss, DQNLoss, HardUpdate, LossModule, SoftUpdate, ValueEstimators, group_optimizers
from canter.objectives.value import TDLambdaEstimator, VTrace
from tests.objectives.off_policy_cases import build, drift, trainable, transitions


def made(name):
    """With a batch for it."""
    discrete, kind = name.startswith("Discrete"), getattr(objectives, name)
    batch = transitions("DQNLoss" if discrete else name)
    batch.update(
        {"advantage": torch.randn(12, 1), "value_target": torch.randn(12, 1), "action_log_prob": -torch.ones(12)}
    )
    if name == "DiscreteCQLLoss":
        return kind(QValueActor(MLP(3, 4), spec=Categorical(4))), batch
    if name == "DiscreteSACLoss":
        logits = TensorDictModule(MLP(3, 4), ["observation"], ["logits"])
        actor = ProbabilisticActor(
            logits, ["logits"], spec=Categorical(4), distribution_class=torch.distributions.Categorical
        )
        return kind(actor, TensorDictModule(MLP(3, 4), ["observation"], ["action_value"])), batch
    if name in ("ClipPPOLoss", "A2CLoss", "ReinforceLoss"):
        return kind(build("SACLoss").actor_network, ValueOperator(MLP(3, 1))), batch
    if name == "TD3BCLoss":
        return kind(Actor(MLP(3, 2)), ValueOperator(MLP(5, 1), ["observation", "action"]), bounds=(-1, 1)), batch
    return build(name), batch


TERMS = [
    *(("SACLoss", *pair) for pair in [("actor_loss", "loss_actor"), ("qvalue_v2_loss", "loss_qvalue")]),
    *((name, "alpha_loss", "loss_alpha") for name in ("SACLoss", "CrossQLoss")),
    *((name, "qvalue_loss", "loss_qvalue") for name in ("CrossQLoss", "DiscreteSACLoss", "TD3BCLoss", "IQLLoss")),
    *((name, "actor_loss", "loss_actor") for name in ("DiscreteSACLoss", "TD3Loss", "TD3BCLoss", "IQLLoss", "CQLLoss")),
    ("TD3Loss", "value_loss", "loss_qvalue"),
    ("IQLLoss", "value_loss", "loss_value"),
    ("DDPGLoss", "loss_value", "loss_value"),
    ("DiscreteCQLLoss", "cql_loss", "loss_cql"),
    ("ClipPPOLoss", "loss_critic", "loss_critic"),
    ("A2CLoss", "loss_critic", "loss_critic"),
    ("ReinforceLoss", "loss_critic", "loss_value"),
]


@pytest.mark.parametrize("name, method, output", TERMS)
def test_an_override_changes_its_own_term_and_no_other(name, method, output):
    loss, batch = made(name)
    loss.policy_noise = 0.0
    base, usual_batch = type(loss), batch.clone()
    usual = loss(usual_batch)

    def raised(self, given):
        found = getattr(base, method)(self, given)
        return found + 100 if isinstance(found, torch.Tensor) else (found[0] + 100, *found[1:])

    loss.__class__ = type("Mine", (base,), {method: raised, "__module__": __name__})
    loss._ready = False
    found = loss(batch)
    assert set(usual.keys()) <= set(found.keys())
    for key in (key for key in usual.keys() if key.startswith("loss") and key not in ("loss_cql", "loss_entropy")):  # noqa: SIM118
        assert_close(found[key], usual[key] + 100 * (key == output))
    assert_close(found[output], usual[output] + 100)
    assert_close(batch.get("td_error", None), usual_batch.get("td_error", None))


def test_a_term_that_is_put_on_one_loss_is_called():
    loss, batch = made("DDPGLoss")
    loss(batch)
    loss.loss_actor = lambda tensordict: (torch.tensor(5.0), {})
    assert loss(batch)["loss_actor"] == 5


@pytest.mark.parametrize(
    "name, method", [("ClipPPOLoss", "_log_weight"), ("SACLoss", "_alpha_loss"), ("CQLLoss", "alpha_loss")]
)
def test_an_override_that_would_not_be_called_is_refused(name, method):
    loss, batch = made(name)
    loss.__class__ = type("Mine", (type(loss),), {method: lambda *_: None, "__module__": __name__})
    for _ in range(2):
        with pytest.raises(TypeError, match=f"Mine overrides {method}"):
            loss(batch)


def test_each_term_moves_only_its_own_networks_statistics():
    critic = ValueOperator(
        MLP(5, 1, num_cells=[4], norm_class=BatchRenorm1d, norm_kwargs={"num_features": 4}), ["observation", "action"]
    )
    loss, batch = objectives.CrossQLoss(build("SACLoss").actor_network, critic), transitions("SACLoss")
    loss.actor_loss(batch.select("observation"))
    loss.qvalue_loss(batch)
    assert critic.module[1].num_batches_tracked == 1


def test_terms_are_replayed_as_graphs_and_stay_right():
    loss, batch = made("TD3Loss")
    loss.policy_noise = 0.0
    first = [method(batch)[0].detach() for method in (loss.value_loss, loss.actor_loss)]
    for _ in range(8):
        assert_close([method(batch)[0].detach() for method in (loss.value_loss, loss.actor_loss)], first)
    assert len(loss._replayed._graphs) == 2


@pytest.mark.parametrize("separate", [False, True])
def test_params_are_the_very_ones_that_train_each_once(separate):
    loss = drift(build("SACLoss", shared=True, separate_losses=separate))
    actor, critics = (list(x.flatten_keys().values()) for x in (loss.actor_network_params, loss.qvalue_network_params))
    assert list(map(id, actor)) == list(map(id, loss.actor_network.parameters()))
    live = [id(parameter) for parameter in critics if parameter.requires_grad]
    assert len(live) == len(set(live)) == 8 + 2 * (not separate)
    assert {*map(id, actor), *live, id(loss.log_alpha)} == set(map(id, trainable(loss)))
    assert not any(x.requires_grad for x in loss.target_actor_network_params.values(True, True))
    assert_close(
        list(loss.target_qvalue_network_params.values(True, True)), list(loss.target_qvalue_network.parameters())
    )
    assert not hasattr(loss, "critic_network_params")


def test_grouped_optimizers_step_as_they_would_apart():
    def trained(group):
        torch.manual_seed(0)
        layers = nn.Linear(3, 3), nn.Linear(3, 1)
        optimizers = [torch.optim.Adam(layers[0].parameters(), torch.tensor(0.1))]
        optimizers.append(torch.optim.Adam(layers[1].parameters(), 0.01, weight_decay=0.5))
        optimizers = [group_optimizers(*optimizers, None)] if group else optimizers
        for _ in range(3):
            nn.Sequential(*layers)(torch.ones(3)).square().sum().backward()
            for optimizer in optimizers:
                optimizer.step(), optimizer.zero_grad()
            optimizers[0].param_groups[0]["lr"].mul_(0.5)
        return [*layers[0].parameters(), *layers[1].parameters()]

    assert_close(trained(True), trained(False))
    with pytest.raises(ValueError, match="of one kind"):
        group_optimizers(*(kind(nn.Linear(1, 1).parameters()) for kind in (torch.optim.Adam, torch.optim.SGD)))


@pytest.mark.parametrize("acts_first", [False, True])
def test_lazy_networks_start_with_targets_that_equal_them(acts_first):
    actor, batch = Actor(MLP(out_features=2, depth=1)), transitions("DDPGLoss")
    loss = DDPGLoss(actor, ValueOperator(MLP(out_features=1, depth=1), ["observation", "action"]), delay_actor=True)
    updater, optimizer = SoftUpdate(loss, tau=0.5), torch.optim.SGD(loss.actor_network_params.values(True, True), 1.0)
    updater.step()
    if acts_first:
        actor(batch.clone())
    loss(batch)["loss_actor"].backward()
    for network, target in loss.target_pairs():
        assert_close(target.state_dict(), network.state_dict())
        assert not any(parameter.requires_grad for parameter in target.parameters())
    before = actor.module[0].weight.clone()
    optimizer.step(), updater.step()
    assert not torch.equal(before, actor.module[0].weight)
    assert_close(loss.target_actor_network.module[0].weight, (before + actor.module[0].weight) / 2)


def test_a_lazy_loss_loads_what_a_trained_one_saved():
    first, second = (DQNLoss(QValueActor(MLP(out_features=4), spec=Categorical(4))) for _ in range(2))
    batch = transitions("DQNLoss")
    first(batch)
    second.load_state_dict(drift(first).state_dict())
    assert_close(second(batch)["loss"], first(batch)["loss"])


class OwnDDPG(LossModule):
    @dataclass
    class _AcceptedKeys:
        value: str = "state_action_value"

    default_keys, default_value_estimator = _AcceptedKeys, ValueEstimators.TDLambda

    def __init__(self, actor, critic):
        super().__init__()
        self.convert_to_functional(actor, "actor", create_target_params=True)
        self.convert_to_functional(
            critic, "critic", create_target_params=True, compare_against=list(actor.parameters())
        )
        self.both = ActorCriticWrapper(actor, critic)

    def make_value_estimator(self, value_type, **options):
        self._value_estimator = TDLambdaEstimator(
            value_network=self.both, **objectives.default_value_kwargs(value_type)
        )
        self._value_estimator.set_keys(value=self.tensor_keys.value)

    def forward(self, tensordict):
        assert interaction_type() is InteractionType.DETERMINISTIC
        with self.critic_params.to_module(self.critic):
            value = self.critic(tensordict.clone())["state_action_value"]
        targets = TensorDict({"module": {"0": self.target_actor_params, "1": self.target_critic_params}})
        with targets.to_module(self.both):
            target = self.value_estimator.value_estimate(tensordict)
        return TensorDict(loss_value=objectives.distance_loss(value, target, "l2").mean())


def test_a_loss_of_ones_own_agrees_with_the_built_in_one():
    built_in, batch = (
        build("DDPGLoss", shared=True, delay_actor=True, separate_losses=True),
        transitions("DDPGLoss", (3, 4)),
    )
    own = OwnDDPG(built_in.actor_network, built_in.value_network[0])
    built_in.make_value_estimator(ValueEstimators.TDLambda)
    updaters = [SoftUpdate(loss, tau=0.3) for loss in (built_in, own)] + [HardUpdate(own)]
    for _ in range(2):
        drift(built_in)
        terms = [loss(batch)["loss_value"] for loss in (own, built_in)]
        assert_close(*terms)
        assert_close(*(torch.autograd.grad(term, trainable(built_in), materialize_grads=True) for term in terms))
        for updater in updaters:
            updater.step()


def test_vtrace_scores_the_stored_action_and_stops_at_a_time_out():
    actor = ProbabilisticActor(
        TensorDictModule(nn.Identity(), ["logits"], ["logits"]),
        ["logits"],
        distribution_class=torch.distributions.Categorical,
        return_log_prob=True,
    )

    def column(*values):
        return torch.tensor(values)[:, None]

    following = {
        "state_value": column(2.0, 4.0, 6.0),
        "reward": column(1.0, 1.0, 1.0),
        "done": column(False, True, False),
        "terminated": column(False, False, False),
    }
    logits, stored = torch.tensor([0.2, 0.8]).log().expand(3, 2), torch.tensor(0.4).log().expand(3)
    batch = TensorDict(
        logits=logits,
        action=torch.tensor([0, 1, 0]),
        action_log_prob=stored,
        state_value=column(1.0, 2.0, 3.0),
        next=following,
        batch_size=[3],
    )
    VTrace(gamma=0.5, actor_network=actor, value_network=None, rho_thresh=1.5)(batch)
    # The ratios are 1/2, 2 and 1/2, and every step's error is 1.
    assert_close(batch["value_target"], column(1 + 0.5 + 0.5 * 0.5 * 1.5, 3.5, 3.5))
    assert_close(batch["advantage"], column(0.5 * (1 + 0.5 * 1.5), 1.5, 0.5))


def test_ddpg_finds_an_action_of_any_name():
    batch, found = transitions("DDPGLoss"), []
    size = batch["action"].shape[-1]
    actor, critic = MLP(3, size), MLP(3 + size, 1)
    for key in ("action", ("agents", "action"), "push"):
        acting = TensorDictModule(actor, ["observation"], [key])
        loss = DDPGLoss(acting, ValueOperator(critic, ["observation", key], ["state_action_value"]))
        found.append(loss(batch.exclude("action").set(key, batch["action"])))
    assert_close(found[1:], found[:1] * 2)


def test_the_keys_of_torchrls_intermediate_results_change_nothing():
    loss, batch = build("DQNLoss"), transitions("DQNLoss")
    before = loss(batch)
    assert_close(loss.set_keys(value=("agents", "chosen_action_value"))(batch), before)


@pytest.mark.parametrize("shifted", [False, True])
def test_a_step_without_its_next_observation_bootstraps_from_its_own(shifted):
    seen = torch.arange(1.0, 7)[:, None]
    following = {"reward": 0 * seen, "done": seen == 3, "terminated": seen < 0}
    if not shifted:
        following["observation"] = (seen + 1).masked_fill(seen % 3 == 0, torch.nan)
    gae = objectives.GAE(gamma=1, lmbda=0.5, value_network=ValueOperator(nn.Identity()), shifted=shifted)
    found = gae(TensorDict(observation=seen, next=following, batch_size=[6]))
    assert found["value_target"].flatten().tolist() == [2.5, 3, 3, 5.5, 6, 6]
