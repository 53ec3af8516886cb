"""Actors and critics on one trunk, wired as TorchRL's loss benchmarks wire them, and critics that are only a head."""

import importlib

import pytest
import torch
from tensordict import TensorDict
from tensordict import nn as tdnn
from torch.testing import assert_close

from canter.modules import MLP, TanhNormal
from canter.objectives import DDPGLoss
from tests.objectives.off_policy_cases import ACTOR_CRITICS, Repeatable, drift, gradients_by_name, total, trainable
from tests.objectives.test_off_policy import gradients
from tests.objectives.test_policy_gradient import LOSSES as ON_POLICY

pytestmark = pytest.mark.filterwarnings("ignore")
NAMES = [*ACTOR_CRITICS, *ON_POLICY]


def layer(reads, writes, inputs, outputs):
    return tdnn.TensorDictModule(MLP(inputs, outputs, num_cells=[8]), reads, writes)


def build(name, library="canter", bare=False, family=Repeatable, listed=True):
    """The loss, its actor and its critic. A `bare` critic reads the trunk's output, but does not hold the trunk."""
    torch.manual_seed(1)
    data, objectives = (importlib.import_module(f"{library}.{part}") for part in ("data", "objectives"))
    kind = getattr(objectives, name, None) or getattr(importlib.import_module(f"{library}.objectives.deprecated"), name)
    trunk, options = layer(["obs"], ["hidden"], 3, 5), {}

    def critic(reads, writes, inputs):
        head = layer(["hidden", *reads], [writes], inputs, 1)
        return head if bare else tdnn.TensorDictSequential(trunk, head)

    if name == "DDPGLoss":
        actor = tdnn.TensorDictSequential(trunk, layer(["hidden"], ["action"], 5, 2))
    else:
        draw = tdnn.ProbabilisticTensorDictModule(
            ["loc", "scale"],
            ["action"],
            distribution_class=family,
            distribution_kwargs={"safe_tanh": False},
            return_log_prob=name.startswith(("REDQ", "TD3")),
            default_interaction_type=tdnn.InteractionType.DETERMINISTIC,
        )
        split = tdnn.TensorDictModule(tdnn.NormalParamExtractor(), ["both"], ["loc", "scale"])
        actor = tdnn.ProbabilisticTensorDictSequential(trunk, layer(["hidden"], ["both"], 5, 4), split, draw)
    if name in ON_POLICY:
        return kind(actor, value := critic([], "state_value", 5)), actor, value
    networks = [actor, critic(["action"], "state_action_value", 7)]
    if name == "IQLLoss":
        networks.append(critic([], "state_value", 5))
    elif name != "DDPGLoss":
        options["action_spec"] = data.Bounded(-1, 1, (2,)) if name == "TD3Loss" else data.Unbounded((2,))
    if name.startswith("REDQ"):
        options.update(num_qvalue_nets=2, sub_sample_len=2)
    if name != "DDPGLoss" and listed:  # Each library has a way of its own to start further critics.
        networks[1] = [networks[1], critic(["action"], "state_action_value", 7)]
    return kind(*networks, **options), actor, networks[1]


def batch(name):
    torch.manual_seed(2)
    size = (4, 3) if name in (*ON_POLICY, "IQLLoss") else (12,)
    after = {"obs": torch.randn(*size, 3), "reward": torch.randn(*size, 1), "done": torch.rand(*size, 1) < 0.3}
    leaves = {"obs": torch.randn(*size, 3), "action": torch.rand(*size, 2) * 1.8 - 0.9, "next": after}
    if name in ON_POLICY:
        leaves["sample_log_prob"] = leaves["action_log_prob"] = torch.randn(size)
    return TensorDict(leaves, size, names=[None, "time"] if len(size) == 2 else None)


def losses_of(loss, data):
    torch.manual_seed(3)
    return {key: value for key, value in loss(data).items() if key.startswith("loss")}


@pytest.mark.parametrize(
    "name, bare",
    [(name, False) for name in NAMES]
    + [(name, True) for name in ("DDPGLoss", "TD3Loss", "SACLoss", "ClipPPOLoss", "ReinforceLoss")],
)
def test_agrees_with_torchrl(torchrl, monkeypatch, name, bare):
    built = {library: build(name, library, bare) for library in ("canter", "torchrl")}
    monkeypatch.setattr(torch.Tensor, "uniform_", lambda self, *bounds: self.fill_(0.3))  # CQL's draws differ in order.
    results = []
    for library, (loss, actor, critic) in built.items():
        data = batch(name)
        if bare and name in ON_POLICY:
            data.update({key: torch.randn(4, 3, 1) for key in ("advantage", "value_target")})
        elif name == "DDPGLoss" and bare:
            critic(actor(data))  # Which leaves "hidden" in the batch, graph and all.
            drift(loss)
        elif bare:
            data["hidden"] = torch.randn(12, 5)
        elif name in ON_POLICY:
            estimator = importlib.import_module(f"{library}.objectives.value").GAE
            estimator(gamma=0.9, lmbda=0.8, value_network=critic, shifted=True)(data)
        elif name.startswith("REDQ"):
            loss.sub_sample_len = 2  # TorchRL's constructor always leaves one critic out.
        terms = losses_of(loss, data)
        grads = {key: gradients(term, list(actor.parameters())) for key, term in terms.items()}
        if name not in ON_POLICY:
            for key in terms.keys() & {"loss_qvalue", "loss_value", "loss_cql"}:
                named = gradients_by_name(loss, terms[key]).items()
                grads[key, "critics"] = {path: grad for path, grad in named if "value_network" in path}
        else:
            grads["critic"] = gradients(sum(terms.values()), list(critic.parameters()))
        results.append((terms, grads))
    assert_close(*results, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("bare", [False, True])
@pytest.mark.parametrize("name", NAMES)
def test_runs_twice_and_compiles_on_a_batch_that_the_networks_wrote_to(name, bare):
    torch.compiler.reset()
    loss, actor, critic = build(name, bare=bare, family=TanhNormal, listed=False)
    data = batch(name)
    critic(actor(data))
    if name in ON_POLICY:
        data.update({key: torch.randn(4, 3, 1) for key in ("advantage", "value_target")})
    for call in (loss, loss, torch.compile(loss, fullgraph=True, backend="eager")):
        total(call(data)).backward()
    assert all(parameter.grad.isfinite().all() for parameter in trainable(loss))


@pytest.mark.parametrize("hooked", [False, True])
@pytest.mark.parametrize("name", NAMES)
def test_a_bare_head_is_given_the_actors_features(name, hooked):
    (whole, *_), (bare, actor, critic) = build(name), build(name, bare=True)
    if hooked:  # Which makes the actor one opaque step.
        actor.register_forward_hook(lambda *_: None)
        bare = type(bare)(actor, critic) if name in ON_POLICY else bare.set_keys()
    expected, terms = (losses_of(loss, batch(name)) for loss in (whole, bare))
    assert_close(terms, expected)
    for key in terms.keys() & {"loss_actor", "loss_objective", "loss_critic", "loss_value", "loss_qvalue"}:
        trains_trunk = gradients(terms[key], list(actor[0].parameters()))[0].any()
        assert trains_trunk == (key == "loss_actor" or name in ON_POLICY)


@pytest.mark.parametrize("name", ["DDPGLoss", "SACLoss", "ClipPPOLoss"])
def test_the_trunk_of_a_bare_head_runs_once_for_each_input(name):
    (loss, actor, _), calls = build(name, bare=True), []
    data = batch(name).update({key: torch.ones(*batch(name).shape, 1) for key in ("advantage", "value_target")})
    actor[0].module.register_forward_hook(lambda *_: calls.append(1))
    loss(data)
    assert len(calls) == (1 if name in ON_POLICY else 2)


def test_an_observation_that_the_actor_overwrites_reaches_the_critic_as_it_was():
    doubled = tdnn.TensorDictModule(lambda x: 2 * x, ["obs"], ["obs"])
    actor = tdnn.TensorDictSequential(doubled, layer(["obs"], ["action"], 3, 2))
    critic = tdnn.TensorDictModule(lambda x, action: x[:, :1], ["obs", "action"], ["state_action_value"])
    data = batch("DDPGLoss")
    assert_close(DDPGLoss(actor, critic)(data)["loss_actor"], -data["obs"][:, 0].mean())


def test_dqn_on_one_hot_actions_agrees_with_torchrl(torchrl):
    results = []
    for library in ("canter", "torchrl"):
        modules, objectives = (importlib.import_module(f"{library}.{part}") for part in ("modules", "objectives"))
        data = batch("DQNLoss").set("action", torch.eye(4, dtype=torch.int64).repeat(3, 1))
        network = modules.QValueActor(MLP(3, 4, num_cells=[8]), in_keys=["obs"], action_space="one-hot")
        results.append(losses_of(objectives.DQNLoss(value_network=network, action_space="one-hot"), data))
    assert_close(*results)
