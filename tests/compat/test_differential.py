"""Random programs, put through both libraries. docs/torchrl.md lists where they differ on purpose."""

import importlib
import random
from types import SimpleNamespace

import gymnasium
import numpy as np
import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModule
from torch import nn
from torch.testing import assert_close

from tests.objectives.off_policy_cases import build, drift, gradients_by_name, transitions

pytestmark = pytest.mark.filterwarnings("ignore")


def both(program, seed):
    """What `program` gives with each library and the same choices."""
    results = []
    for name in ("canter", "torchrl"):
        areas = {
            x: importlib.import_module(f"{name}.{x}") for x in ("envs", "data", "modules", "objectives", "collectors")
        }
        torch.manual_seed(seed)
        results.append(program(SimpleNamespace(name=name, **areas), random.Random(seed)))
    return results


def leaves(data):
    own = ("collector", "policy_version")
    return {key: value.detach().clone() for key, value in data.items(True, True) if key != own}


class Drift(gymnasium.Env):
    """Its course follows from its actions alone, so that seeding does not matter."""

    observation_space = gymnasium.spaces.Box(-99, 99, (3,), np.float64)
    action_space = gymnasium.spaces.Box(-2, 2, (2,), np.float32)

    def __init__(self, length=5):
        self.length = length

    def reset(self, *, seed=None, options=None):
        self.t, self.x = 0, np.array([0.5, -1.0, self.length / 3])
        return self.x.copy(), {}

    def step(self, action):
        self.t += 1
        self.x = np.roll(self.x, 1) * 0.9 + np.append(action, 0.1 * self.t)
        return self.x.copy(), float(self.x[0] - self.x[1]), self.t == self.length, False, {}


def random_transforms(lib, rng):
    envs, seen = lib.envs, ["observation"]
    makers = [
        lambda: envs.StepCounter(rng.choice([None, 3, 7])),
        lambda: envs.RewardSum(),
        lambda: envs.InitTracker(),
        lambda: rng.choice(
            [envs.RewardScaling(rng.random(), 2.0), envs.RewardClipping(-0.5, 1.0), envs.SignTransform(["reward"])]
        ),
        lambda: envs.ClipTransform(in_keys=list(seen), low=-1.0, high=rng.random()),
        lambda: envs.ClipTransform(in_keys_inv=["action"], low=-0.3, high=0.2),
        lambda: envs.ObservationNorm(rng.random(), 2.0, in_keys=list(seen), standard_normal=rng.random() < 0.5),
        lambda: envs.CatFrames(2, -1, in_keys=list(seen), out_keys=["frames"]),
        lambda: envs.UnsqueezeTransform(-2, in_keys=list(seen), out_keys=["row"]),
        lambda: envs.CatTensors(list(seen), "joined", del_keys=False),
        lambda: envs.RenameTransform(list(seen), ["copy"], create_copy=True),
        lambda: lambda data: data.set("observation", data["observation"] * 0.5),
        lambda: envs.DoubleToFloat(),
    ]
    chosen = [make() for make in rng.sample(makers, rng.randint(1, 6))]
    added = ["row" for each in chosen if isinstance(each, envs.UnsqueezeTransform)]
    last = [envs.ExcludeTransform(*added), envs.RenameTransform(["observation"], ["seen"])]
    return chosen + rng.sample(last, rng.randint(0, 1))


def env_program(lib, rng):
    def member(length):
        return lib.envs.GymWrapper(Drift(length))

    count = rng.choice([0, 0, 1, 3])
    env = lib.envs.SerialEnv(count, [lambda n=n: member(4 + n) for n in range(count)]) if count else member(5)
    transforms = random_transforms(lib, rng)
    if rng.random() < 0.5:
        env = lib.envs.TransformedEnv(env, lib.envs.Compose(*transforms))
    else:
        env = lib.envs.TransformedEnv(env, lib.envs.Compose(*transforms[1:])).insert_transform(0, transforms[0])
    key = "seen" if "seen" in env.observation_keys else "observation"
    policy = TensorDictModule(lambda x: (3 * x[..., :2]).sin().float(), [key], ["action"])
    shapes = {key: spec.shape for key, spec in env.observation_spec.items(True, True)}
    match rng.choice(["rollout", "collector", "steps"]):
        case "rollout":
            return shapes, leaves(env.rollout(12, policy, break_when_any_done=rng.random() < 0.5))
        case "collector":
            options = rng.choice([{}, {"split_trajs": True}, {"compact_obs": True}, {"reset_at_each_iter": True}])
            collector = lib.collectors.Collector(env, policy, frames_per_batch=6 * (count or 1), **options)
            # The libraries number a batch's episodes in different orders.
            return shapes, [leaves(collector.next().exclude(("collector", "traj_ids"))) for _ in range(2)]
    data, seen = env.reset(), []
    for _ in range(8):
        step, data = env.step_and_maybe_reset(policy(data))
        seen.append(leaves(step.clone()))
    return shapes, seen


@pytest.mark.parametrize("seed", range(60))
def test_envs_and_transforms(torchrl, seed):
    (own_specs, ours), (specs, theirs) = both(env_program, seed)
    assert own_specs == specs
    assert_close(ours, theirs, rtol=1e-4, atol=1e-5)


def buffer_program(lib, rng):
    data, size = lib.data, rng.randint(3, 12)
    storage = rng.choice([data.LazyTensorStorage, data.LazyMemmapStorage, data.ListStorage])(size)
    kind = rng.choice([data.ReplayBuffer, data.TensorDictReplayBuffer])
    buffer, seen = kind(storage=storage, sampler=data.SamplerWithoutReplacement(shuffle=False), batch_size=2), []
    transforms = [
        lib.envs.ClipTransform(["x"], ["clipped"], low=0.0),
        lib.envs.SignTransform(["x"], ["sign"], ["x"], ["x"]),
        lib.envs.UnsqueezeTransform(-1, in_keys=[("next", "y")], in_keys_inv=[("next", "y")]),
        lambda sample: sample.set("twice", 2 * sample["x"]),
    ]
    # TorchRL's would change a list's stored rows.
    for transform in rng.sample(transforms, 0 if isinstance(storage, data.ListStorage) else rng.randint(0, 3)):
        buffer.append_transform(transform)

    def rows(*shape):
        return TensorDict(
            {
                "x": torch.tensor(np.random.default_rng(rng.randrange(99)).normal(size=(*shape, 2))).float(),
                ("next", "y"): torch.ones(*shape, 1) * len(seen),
            },
            shape,
        )

    buffer.extend(rows(2))
    for _ in range(8):
        match rng.choice(["extend", "add", "read", "pass"]):
            case "extend":
                seen.append(buffer.extend(rows(rng.randint(1, 3))))
            case "add":
                seen.append(int(buffer.add(rows())))
            case "read":
                seen.append(leaves(buffer[rng.randrange(len(buffer))].exclude("index")))
            case "pass":
                seen.append([leaves(sample.exclude("index")) for sample in buffer])
        seen.append((len(buffer), int(buffer.write_count)))
    return seen


@pytest.mark.parametrize("seed", range(30))
def test_buffers(torchrl, seed):
    assert_close(*both(buffer_program, seed))


METHODS = {
    "SACLoss": ["actor_loss", "qvalue_v2_loss"],
    "TD3Loss": ["actor_loss", "value_loss"],
    "DDPGLoss": ["loss_actor", "loss_value"],
    "IQLLoss": ["actor_loss", "value_loss", "qvalue_loss"],
}


def loss_program(lib, rng):
    name = rng.choice(list(METHODS))
    options = {"loss_function": rng.choice(["l1", "l2", "smooth_l1"]), "reduction": rng.choice(["mean", "sum"])}
    options |= {"TD3Loss": {"policy_noise": 0.0}, "SACLoss": {"delay_actor": rng.random() < 0.5}}.get(name, {})
    loss, batch, seen = build(name, lib.name, listed=True, **options), transitions(name), []
    loss.make_value_estimator(gamma=rng.random(), device="cpu")
    updater = lib.objectives.SoftUpdate(loss, tau=rng.random())
    drift(loss)
    trained = (
        loss.actor_network_params,
        getattr(loss, "value_network_params" if name == "DDPGLoss" else "qvalue_network_params"),
    )
    optimizer = lib.objectives.group_optimizers(*(torch.optim.SGD(x.flatten_keys().values(), lr=0.01) for x in trained))
    for _ in range(4):
        term, extra = getattr(loss, rng.choice(METHODS[name]))(batch.clone())
        seen.append((term.detach(), extra.get("td_error"), gradients_by_name(loss, term)))
        term.backward()
        optimizer.step()
        optimizer.zero_grad()
        updater.step()
    return seen


@pytest.mark.parametrize("seed", range(16))
def test_losses_term_by_term(torchrl, seed):
    assert_close(*both(loss_program, seed), rtol=1e-4, atol=1e-5)


def estimator_program(lib, rng):
    value, name = (
        importlib.import_module(f"{lib.name}.objectives.value"),
        rng.choice(["TD0Estimator", "TD1Estimator", "TDLambdaEstimator", "GAE", "VTrace"]),
    )
    critic = lib.modules.ValueOperator(nn.Linear(3, 1))
    options = {"gamma": rng.random(), "value_network": critic, "shifted": False}
    batch = transitions("SACLoss", (3, 6))
    if name in ("TDLambdaEstimator", "GAE"):
        options |= {"lmbda": rng.random(), "vectorized": rng.random() < 0.5, "num_chunks": rng.choice([None, 2])}
    if name == "VTrace":
        options |= {"actor_network": build("SACLoss", "canter").actor_network, "rho_thresh": 1.5, "c_thresh": 0.8}
        batch["action_log_prob"], batch["next", "done"] = torch.randn(3, 6) - 1, batch["next", "terminated"]
        batch["next", "observation"][:, :-1] = batch["observation"][:, 1:]
        # TorchRL scores the action that the actor would take now, and not the stored one.
        batch["action"] = options["actor_network"](batch.clone())["action"].detach()
    estimator, other = getattr(value, name)(**options), TensorDict.from_module(critic).apply(lambda x: x.detach() + 1)
    given = (
        {}
        if rng.random() < 0.5 or name == "VTrace"
        else {"params": TensorDict.from_module(critic), "target_params": other}
    )
    written = estimator(batch.clone(), **given).select("advantage", "value_target")
    return leaves(written), estimator.value_estimate(batch.clone(), target_params=other) if "TD" in name else None


@pytest.mark.parametrize("seed", range(20))
def test_value_estimators(torchrl, seed):
    assert_close(*both(estimator_program, seed), rtol=1e-4, atol=1e-5)


def mixer_program(lib, rng):
    modules, agents = lib.modules, {"action_value_key": ("agents", "action_value"), "action_space": "categorical"}
    outputs = [("agents", "action"), ("agents", "action_value"), ("agents", "chosen_action_value")]
    values = TensorDictModule(nn.Linear(4, 3), [("agents", "observation")], [outputs[1]])
    local = modules.SafeSequential(values, modules.QValueModule(out_keys=outputs, **agents))
    is_vdn = rng.random() < 0.3
    network = modules.VDNMixer(2, "cpu") if is_vdn else modules.QMixer((2, 4), 5, 2, "cpu")
    for number, weight in enumerate(network.parameters()):
        weight.data = torch.randn(weight.shape, generator=torch.Generator().manual_seed(number))
    mixer = TensorDictModule(network, [outputs[2], ("agents", "observation")][: 2 - is_vdn], ["chosen_action_value"])
    loss = drift(lib.objectives.QMixerLoss(local, mixer, delay_value=rng.random() < 0.5, action_space="categorical"))
    batch = transitions("DQNLoss", (6,)).select("next")
    batch["agents"] = TensorDict(observation=torch.randn(6, 2, 4), action=torch.randint(3, (6, 2)), batch_size=[6, 2])
    batch["next", "agents"] = TensorDict(observation=torch.randn(6, 2, 4), batch_size=[6, 2])
    term = loss(batch)["loss"]
    return term.detach(), batch["td_error"], torch.autograd.grad(term, list(values.parameters()))


@pytest.mark.parametrize("seed", range(6))
def test_mixers(torchrl, seed):
    assert_close(*both(mixer_program, seed), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    "make, shapes",
    [
        (lambda m: m.DdpgMlpActor(2), [(5, 3)]),
        (lambda m: m.DdpgMlpQNet(mlp_net_kwargs_net2={"num_cells": [7]}), [(5, 3), (5, 2)]),
        (
            lambda m: m.DuelingCnnDQNet(3, 1, {"num_cells": [4, 4, 4]}, {"depth": 2, "num_cells": [6, 5]}),
            [(2, 3, 40, 40)],
        ),
        (lambda m: m.ConvNet.default_atari_dqn(4), [(2, 4, 40, 40)]),
        (
            lambda m: m.ConvNet(
                squeeze_output=True, aggregator_class=nn.AdaptiveAvgPool2d, aggregator_kwargs={"output_size": (1, 1)}
            ),
            [(3, 9, 9)],
        ),
        (lambda m: m.TanhModule(["x"], ["y"], low=-2.0, high=1.0, clamp=True), [(5, 3)]),
        (lambda m: m.SafeModule(nn.Linear(3, 3), ["x"], ["y"]), [(5, 3)]),
    ],
)
def test_networks(torchrl, make, shapes):
    ours, theirs = (make(importlib.import_module(f"{name}.modules")) for name in ("canter", "torchrl"))
    inputs = [3 * torch.randn(shape) for shape in shapes]
    ours(*inputs), theirs(*inputs)
    ours.load_state_dict(theirs.state_dict(), strict=bool(list(ours.parameters())))
    assert_close(ours(*inputs), theirs(*inputs))


def test_a_squashed_delta_and_a_safe_module(torchrl):
    def program(lib, rng):
        spec, x = lib.data.Bounded(-0.2, 0.3, (3,)), 5 * torch.randn(4, 3)
        safe = lib.modules.SafeModule(nn.Identity(), ["x"], ["y"], spec=spec, safe=True)
        return lib.modules.TanhDelta(x, -3.0, 3.0).rsample(), safe(TensorDict(x=x.clone(), batch_size=[4]))["y"]

    assert_close(*both(program, 0))


def test_observations_rebuilt_in_a_sample(torchrl):
    def program(lib, rng):
        transforms, policy = (
            lib.envs.transforms,
            TensorDictModule(lambda x: x[:2].sin().float(), ["observation"], ["action"]),
        )
        delta = transforms.NextObservationDelta(in_keys=["observation"])
        with_delta = lib.envs.TransformedEnv(lib.envs.GymWrapper(Drift()), delta)
        changes = lib.collectors.Collector(with_delta, policy, frames_per_batch=8).next().select("observation", "next")
        compact = lib.collectors.Collector(lib.envs.GymWrapper(Drift()), policy, frames_per_batch=8, compact_obs=True)
        return (
            leaves(changes.clone()),
            leaves(delta(changes)),
            leaves(transforms.NextStateReconstructor()(compact.next())),
        )

    assert_close(*both(program, 0), equal_nan=True)


@pytest.mark.parametrize("form", ["padded", "cat"])
def test_whole_episodes(torchrl, form):
    def program(lib, rng):
        env = lib.envs.SerialEnv(2, [lambda n=n: lib.envs.GymWrapper(Drift(n)) for n in (3, 7)])
        policy = TensorDictModule(lambda x: x[..., :2].sin().float(), ["observation"], ["action"])
        options = {"frames_per_batch": 4, "total_frames": 40, "trajs_per_batch": 2, "traj_format": form}
        return [leaves(x.exclude(("collector", "traj_ids"))) for x in lib.collectors.Collector(env, policy, **options)]

    ours, theirs = both(program, 0)
    assert len(ours) > 2
    assert_close(ours, theirs)


def test_lives(torchrl):
    pytest.importorskip("ale_py")

    def program(lib, rng):
        options = {"categorical_action_encoding": True, "repeat_action_probability": 0.0, "frame_skip": 4}
        game = lib.envs.GymEnv("ALE/Breakout-v5", **options)
        env = lib.envs.TransformedEnv(game, lib.envs.EndOfLifeTransform())
        steps = env.rollout(70, lambda tensordict: tensordict.set("action", torch.tensor(1)))
        return leaves(steps.select("lives", "end-of-life", ("next", "lives"), ("next", "end-of-life")))

    ours, theirs = both(program, 0)
    assert ours["next", "end-of-life"].any()
    assert_close(ours, theirs)
