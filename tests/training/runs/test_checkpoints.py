"""What a checkpoint calls its tensors, and that one of any format is restored whole."""

import contextlib
import json
import re

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import canter
from canter.data.files import save_state
from canter.errors import InputError
from canter.objectives import FlatAdam
from canter.training.agents.weights import adam_state, load_adam_state, load_weights, network_weights
from canter.training.api import resume, started
from canter.training.loop.driver import Driver
from canter.training.runs.folder import RunFolder
from canter.training.runs.migrations import CHECKPOINT_FORMAT
from tests.make_fixtures import FIXTURES
from tests.test_old_files import RUNS, copy_of_run


@pytest.fixture
def old_run(tmp_path, monkeypatch):
    return lambda name: RunFolder(copy_of_run(name, tmp_path, monkeypatch))


@contextlib.contextmanager
def restored(folder):
    config = folder.config()
    with started(config, config.env) as loop:
        Driver(loop, folder, None).restore(*folder.latest())
        yield loop


def as_written(folder):
    """A checkpoint's "trainer" tree, read without Canter."""
    checkpoint = folder.checkpoints()[-1]
    manifest = json.loads((checkpoint / "state.json").read_text())
    tensors = load_file(checkpoint / manifest["tensors"])

    def read(node):
        if isinstance(node, list):
            return [read(item) for item in node]
        if isinstance(node, dict) and "dict" in node:
            return {key: read(value) for key, value in node["dict"]}
        return tensors[node["tensor"]] if isinstance(node, dict) and "tensor" in node else node

    return read(manifest["state"])["trainer"]


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def end_to_end(tensors):
    return torch.cat([tensor.detach().flatten().double() for tensor in tensors])


def assert_adam_holds(optimizer, lists):
    params = [param for group in optimizer.param_groups for param in group["params"] if param.requires_grad]
    states = [optimizer.state[param] for param in params]
    for name in ("exp_avg", "exp_avg_sq"):
        assert_same(end_to_end(state[name] for state in states), end_to_end(lists[name]))
    steps = [torch.full_like(mean, step) for step, mean in zip(lists["step"], lists["exp_avg"], strict=True)]
    assert_same(end_to_end(state["step"].expand_as(state["exp_avg"]) for state in states), end_to_end(steps))


@pytest.mark.parametrize("name", [name for name in RUNS if name.startswith("run-1-")])
def test_the_modules_and_adam_get_every_value_of_format_1(old_run, name):
    """Without any names: format 1 has the values in the order that the modules do, and packing keeps that order."""
    folder = old_run(name)
    old = as_written(folder)
    with restored(folder) as loop:
        if "model" in old:
            for key, weight in (old["weights"] or {}).items():
                assert_same(loop.policy.model.get_parameter(key), weight)
            if old["optimizer"] is not None:
                assert_adam_holds(loop.learner.optimizer, old["optimizer"])
            return
        for name, saved in old.get("groups", {"": old}).items():
            learner = loop.learners[name] if hasattr(loop, "learners") else loop.learner
            modules = [key for key in ("policy", "critic", "loss", "reward_scaler") if key in saved]
            pairs = [(getattr(learner, key), saved[key]) for key in modules]
            if "cloner" in saved:
                saved = saved["cloner"]
                pairs.append((learner.student, saved["student"]))
                assert learner.best_loss == saved["best"].item()
            assert_adam_holds(learner.optimizer, saved["optimizer"])
            for module, tensors in pairs:
                assert_same(end_to_end(module.state_dict().values()), end_to_end(tensors.values()))
        counters = {key: old[key] for key in ("env", "collector", "updates") if key in old}
        assert_same({key: loop.state_dict()[key] for key in counters}, counters)


@pytest.mark.parametrize("name", [name for name in RUNS if not name.startswith("run-1-")])
def test_a_restored_run_saves_the_tensors_that_it_read(old_run, name):
    folder = old_run(name)
    with restored(folder) as loop:
        trees = loop.state_dict(), folder.latest()[1]["trainer"]
        for saved, read in zip(*(tree.get("groups", {"": tree}).values() for tree in trees), strict=True):
            assert_same(saved["weights"], read["weights"])
            assert_same(saved["optimizer"], read["optimizer"])


@pytest.mark.parametrize(
    "run, network, part, key",
    [
        ("ppo-pixels", "actor", "policy", "module.1.module.1.module.flat"),
        ("ppo-pixels", "critic", "critic", "module.1.module.flat"),
        ("dqn", "target_actor", "loss", "target_value_network.module.0.module.flat"),
        ("ddpg", "critics.0", "loss", "value_network.0.module.flat"),
        ("td3", "target_actor", "loss", "target_actor_network.module.0.module.0.flat"),
        ("redq", "critics.10", "loss", "qvalue_network.10.module.flat"),
        ("redq", "target_critics.2", "loss", "target_qvalue_network.2.module.flat"),
        ("iql", "value", "loss", "value_network.module.flat"),
    ],
)
def test_a_packed_network_becomes_its_layers(run, network, part, key):
    folder = RunFolder(FIXTURES / f"run-1-{run}")
    weights = folder.latest()[1]["trainer"]["weights"]
    layers = [weights[f"{network}.layers.{number}.{kind}"] for number in range(3) for kind in ("weight", "bias")]
    assert_same(end_to_end(layers), as_written(folder)[part][key].double())
    assert layers[2].shape == (4, 5)


ENCODER = "encoder.scale encoder.shift encoder.moments.count encoder.moments.mean encoder.moments.var"
SCALER = "reward_scaler.moments.count reward_scaler.moments.mean reward_scaler.moments.var"
NOISE = "exploration.level exploration.frames"


@pytest.mark.parametrize(
    "run, trained, others",
    [
        ("ppo-dict", "actor.images.0 actor.images.1 actor actor.log_std.0 actor.log_std.1 critic", SCALER),
        ("dqn-pixels", "actor.images.0 actor", f"target_actor.images.0 target_actor {NOISE}"),
        ("td3-ou", "actor critics.0 critics.1", f"target_actor target_critics.0 target_critics.1 {NOISE}"),
        ("sac-dict", "actor critics.0 critics.1 log_alpha", "target_critics.0 target_critics.1"),
        ("sac-fixed-alpha", "actor critics.0", "target_critics.0 log_alpha"),
        ("iql", "actor actor.log_std.0 critics.0 critics.1 value", "target_critics.0 target_critics.1"),
        ("bc", "student student.log_std.0", "actor actor.log_std.0"),
    ],
)
def test_the_names_are_those_in_the_manual(old_run, run, trained, others):
    def networks(names):
        return {re.sub(r"\.layers\.\d\.(weight|bias)$", "", name) for name in names}

    with restored(old_run(f"run-1-{run}")) as loop:
        state = loop.state_dict()
    assert networks(state["optimizer"]) == set(trained.split())
    assert networks(state["weights"]) == set(f"{trained} {others} {ENCODER}".split())
    addresses = [tensor.data_ptr() for tensor in state["weights"].values() if tensor.numel()]
    assert len(set(addresses)) == len(addresses)


def test_names_do_not_depend_on_wrappers_or_on_layers_without_weights():
    first, norm, last = nn.Linear(2, 3), nn.LayerNorm(3), nn.Linear(3, 1)
    plain = network_weights("actor", nn.Sequential(first, norm, last))
    nested = network_weights("actor", nn.ModuleDict({"a": nn.Sequential(first, nn.Tanh(), norm), "b": last}))
    assert_same(plain, nested)
    assert plain["actor.layers.2.weight"] is last.weight


def test_adams_state_follows_names_and_not_order():
    def build(order):
        weights = {name: nn.Parameter(torch.ones(2)) for name in order}
        return FlatAdam(weights.values(), 0.1), weights

    (first, theirs), (second, own) = build("ab"), build("ba")
    first.minimize(theirs["a"].sum() + 3 * theirs["b"].sum())
    first.minimize(theirs["a"].square().sum())
    second.lr = 0.5
    load_weights(own, theirs)
    load_adam_state(second, own, adam_state(first, theirs))
    assert (second.lr, [int(second.state[own[name]]["step"]) for name in "ab"]) == (0.5, [2, 1])
    first.lr = 0.5
    for optimizer, weights in ((first, theirs), (second, own)):
        optimizer.minimize((weights["a"] * weights["b"]).sum())
    assert_same(own, theirs)


def test_a_trained_parameter_without_a_name_is_not_left_out():
    layer = nn.Linear(2, 3)
    with pytest.raises(ValueError, match=r"shapes \[\[3\]\] are trained, but have no names"):
        adam_state(FlatAdam(layer.parameters()), {"weight": layer.weight})


def test_a_refused_load_changes_no_weight():
    own = {"a": torch.zeros(2), "b": torch.zeros(2)}
    with pytest.raises(InputError, match=r"the weight b has shape \[1\], not \[2\]"):
        load_weights(own, {"a": torch.ones(2), "b": torch.ones(1)})
    assert not own["a"].any()


def rewrite(folder, change):
    checkpoint, state = folder.latest()
    change(state["trainer"])
    save_state(checkpoint, state, kind="checkpoint", version=CHECKPOINT_FORMAT)


BIAS, HEAD = "actor.layers.1.bias", "lm_head.weight"


@pytest.mark.parametrize(
    "run, change, message, acts",
    [
        ("td3", lambda s: s["weights"].pop(BIAS), f"lacks the weight {BIAS}", False),
        ("td3", lambda s: s["weights"].update({BIAS: torch.ones(1)}), rf"{BIAS} has shape \[1\], not \[4\]", False),
        ("td3", lambda s: s["weights"].update({"actor.x": torch.ones(1)}), "no place for the weight actor.x", False),
        ("td3", lambda s: s["weights"].pop("target_critics.1.layers.0.bias"), "weight target_critics.1.layers", True),
        ("a2c", lambda s: s["optimizer"].pop(BIAS), f"lacks Adam's state for {BIAS}", True),
        ("a2c", lambda s: s["optimizer"][BIAS].update(exp_avg_sq=torch.ones(1)), f"state for {BIAS} has shape", True),
        ("bc-group", lambda s: s["weights"].pop("student.log_std.0"), "lacks the weight student.log_std.0", True),
        ("mappo", lambda s: s["groups"]["pilot"]["weights"].pop("critic.layers.0.bias"), "'pilot'.*critic.lay", True),
        ("grpo", lambda s: s["weights"].pop(HEAD), f"from another one: it lacks the weight {HEAD}", False),
        ("grpo", lambda s: s["optimizer"].pop(HEAD), f"lacks Adam's state for {HEAD}", True),
    ],
)
def test_a_missing_or_misshapen_tensor_is_named(old_run, run, change, message, acts):
    rewrite(folder := old_run(f"run-1-{run}"), change)
    with pytest.raises(InputError, match=message):
        resume(folder.path)
    with contextlib.nullcontext() if acts else pytest.raises(InputError, match=message):
        canter.load(folder.path)


@pytest.mark.parametrize(
    "setting, message",
    [
        ("hidden = [7, 4]", r"weights of actor cannot be layers of widths \[7, 4, 6\]"),
        ("hidden = [1]", r"actor.layers.0.weight has shape \[1, \d+\], not \[1, 6\]"),
        ("critics = 3", r"lacks the weight critics.2.layers.0.weight \(and 11 more\)"),
        ("fixed_alpha = true", "no place for Adam's state for log_alpha"),
    ],
)
def test_format_1_under_other_settings_is_refused_by_name(old_run, setting, message):
    config = old_run("run-1-sac-dict").path / "config.toml"
    config.write_text(re.sub(rf"(?m)^{setting.split()[0]} = .*", setting, config.read_text()))
    with pytest.raises(InputError, match=f"does not fit config.toml: .*{message}"):
        resume(config.parent)


def test_opening_an_old_run_does_not_rewrite_it_and_resuming_adds_the_present_format(old_run):
    def versions():
        return [json.loads((path / "state.json").read_text())["version"] for path in folder.checkpoints()]

    folder = old_run("run-1-a2c")
    canter.load(folder.path)
    assert versions() == [1]
    resume(folder.path, steps=64)
    assert versions() == [1, CHECKPOINT_FORMAT]


def test_the_present_format_has_a_fixture():
    assert any(name.startswith(f"run-{CHECKPOINT_FORMAT}-") for name in RUNS)
