"""Whole training runs under graph capture, under `torch.compile`, and across devices."""

import contextlib
import functools

import pytest
import torch

import canter
from canter import graphs
from canter.data import LazyTensorStorage, PrioritizedSampler
from canter.training.agents.sizes import Sizes
from canter.training.api import resume
from canter.training.loop import hardware
from canter.training.runs.config import make_config
from tests import toy_envs
from tests.device_emulator import Emulator, second_device

SMALL = {"steps": 96, "hidden": (8,), "num_envs": 2, "rollout_steps": 8, "eval_episodes": 0, "anneal": True}
REPLAY = {**SMALL, "warmup_steps": 16, "batch_size": 8, "buffer_size": 64, "updates_per_step": 0.25}
RUNS = [
    ("ppo", toy_envs.mixed, {**SMALL, "batch_size": 8, "epochs": 2, "entropy_coeff": 0.01}),
    ("a2c", toy_envs.Masked, SMALL),
    ("reinforce", toy_envs.continuous, SMALL),
    ("dqn", toy_envs.Masked, {**REPLAY, "prioritized": True, "target_interval": 32}),
    ("ddpg", toy_envs.continuous, {**REPLAY, "noise_type": "ou"}),
    ("td3", toy_envs.continuous, REPLAY),
    ("sac", toy_envs.continuous, {**REPLAY, "prioritized": True}),
    ("redq", toy_envs.continuous, {**REPLAY, "critics": 3, "actor_delay": 2}),
]
EVERY_RUN = pytest.mark.parametrize("algorithm, env, settings", RUNS, ids=[run[0] for run in RUNS])


def weights(run):
    return canter.load(run).policy.state_dict()


@pytest.fixture
def _replay_as_on_a_gpu(monkeypatch):
    build = LazyTensorStorage.__init__

    def on_device(storage, *args, **kwargs):
        build(storage, *args, **kwargs)
        storage.on_device = True

    monkeypatch.setattr(LazyTensorStorage, "__init__", on_device)
    monkeypatch.setattr(PrioritizedSampler, "_can_look", lambda sampler, values: not torch.is_tensor(values))


@EVERY_RUN
@pytest.mark.usefixtures("_replay_as_on_a_gpu")
def test_replayed_graphs_train_exactly_as_python_would(tmp_path, monkeypatch, algorithm, env, settings):
    """So schedules, random numbers, the growing buffer and resuming all reach the graph."""

    def trained(name):
        canter.train(algorithm, env, out=tmp_path / name, callback=lambda row: row["step"] >= 32, **settings)
        return weights(resume(tmp_path / name, env=env, steps=160))

    monkeypatch.setitem(graphs.RECORDERS, "cpu", Emulator)
    monkeypatch.setattr(Emulator, "replays", 0)
    replayed, count = trained("replayed"), Emulator.replays
    assert count > 60

    monkeypatch.setattr(graphs.capture, "__defaults__", (10**9,))  # The warm-up never ends.
    torch.testing.assert_close(replayed, trained("python"), rtol=0, atol=0)
    assert Emulator.replays == count


@pytest.fixture(params=["emulated", pytest.param("cuda", marks=pytest.mark.cuda)])
def other_device(request):
    with second_device() if request.param == "emulated" else contextlib.nullcontext() as device:
        yield device.name if device else "cuda"


def test_the_emulated_device_holds_data_and_refuses_what_a_gpu_would():
    with second_device() as device:
        x = torch.tensor([1.0, 2.0], device=device.name)
        x[1:].mul_(torch.tensor(2.0))
        assert x.tolist() == [1, 4]
        for mistake in (lambda: x + torch.ones(2), x.numpy, lambda: torch.ones(2)[x.long() * 0]):
            with pytest.raises((RuntimeError, TypeError), match="device"):
                mistake()


@EVERY_RUN
def test_a_run_moves_to_another_device_and_back(tmp_path, other_device, algorithm, env, settings):
    before = weights(canter.train(algorithm, env, out=tmp_path, **{**settings, "steps": 32}))
    for steps, device in [(64, other_device), (96, "cpu")]:
        after = weights(resume(tmp_path, steps=steps, device=device))
        assert all(value.isfinite().all() for value in after.values())
        assert any(not torch.equal(before[key], after[key]) for key in before)
        before = after


@pytest.mark.skipif(not hardware.has_cxx_compiler(), reason="needs a C++ compiler")
def test_compiling_changes_nothing_and_happens_once(tmp_path):
    torch.compiler.reset()
    graphs_before = torch._dynamo.utils.counters["stats"]["unique_graphs"]
    runs = [canter.train("reinforce", toy_envs.discrete, out=tmp_path / str(on), compile=on, **SMALL) for on in (0, 1)]
    torch.testing.assert_close(*map(weights, runs), atol=1e-4, rtol=1e-4)
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] == graphs_before + 1


@pytest.mark.usefixtures("_replay_as_on_a_gpu")
def test_each_part_of_an_update_compiles_whole_and_once(tmp_path, monkeypatch):
    """Sampling, the loss, Adam and the priorities, as they run on a GPU."""
    torch.compiler.reset()
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend="aot_eager", fullgraph=True))
    monkeypatch.setattr("canter.training.loop.assembly.has_cxx_compiler", lambda: True)
    monkeypatch.setattr("canter.objectives.adam._has_launches", lambda tensor: True)
    graphs_before, settings = torch._dynamo.utils.counters["stats"]["unique_graphs"], {**REPLAY, "prioritized": True}
    runs = [canter.train("sac", toy_envs.continuous, out=tmp_path / str(on), compile=on, **settings) for on in (0, 1)]
    torch.testing.assert_close(*map(weights, runs), atol=1e-4, rtol=1e-4)
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] == graphs_before + 4


def test_without_a_compiler_it_says_so_and_trains(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert canter.train("a2c", toy_envs.discrete, out=tmp_path, compile=True, **SMALL).summary["steps"] == 96
    assert "no C++ compiler" in capsys.readouterr().err


def test_the_device_and_threads_follow_the_size_of_the_work(monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    monkeypatch.setattr(hardware, "usable_cores", lambda: 2)
    small, large = (make_config("ppo", "", overrides={"hidden": [n, n], "device": "auto"}).settings for n in (64, 1024))
    work = {settings: hardware.work_of(settings, [(Sizes(), 1)], 16) for settings in (small, large)}
    assert [hardware.choose_threads(*each) for each in work.items()] == [1, 2]
    assert hardware.choose_device(small, work[small]).type == "cpu"
    assert hardware.choose_device(large, work[large]).type == ("cuda" if torch.cuda.is_available() else "cpu")
