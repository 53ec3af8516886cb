"""What a GPU would refuse, or do silently wrong, on the emulated one."""

import gc
import pickle
import re
import shutil
import sys
from pathlib import Path

import pytest
import torch
from tensordict.nn import TensorDictModule
from torch import nn

import canter
from benchmarks import gpu_check
from canter.collectors import Collector, MultiSyncCollector
from canter.envs import GymEnv, check_env_specs
from canter.graphs import capture, cuda
from canter.kernels import scan
from canter.modules import NormalParamExtractor, ProbabilisticActor, TanhNormal
from canter.objectives import FlatAdam
from canter.training import front
from canter.training.algorithms.registry import summaries
from examples import attention, clone_then_ppo, curriculum
from tests import toy_envs
from tests.device_emulator import MOST_BYTES_A_PARAMETER, Emulator, mark_outside, second_device
from tests.make_fixtures import RUNS, furnish
from tests.test_docs import ROOT, code_of


@pytest.fixture
def device():
    with second_device() as emulated:
        yield emulated


def test_the_emulator_refuses_what_a_capture_does(device, monkeypatch):
    x, number, weight = (
        torch.ones(2, device=device.name),
        torch.tensor(1.0),
        nn.Parameter(torch.ones(2, device=device.name)),
    )
    for mistake in (
        x.cpu,
        lambda: number.to(device.name),
        lambda: x.sum().item(),
        lambda: x[x > 0],
        lambda: x + torch.rand(()),
    ):
        with pytest.raises(RuntimeError, match=r"cannot be captured|would not be replayed"):
            capture(mistake, device.name, warmup=0)()
    scaled = capture(lambda: x * number, device.name, warmup=0)
    scaled()
    number += 1
    with pytest.raises(RuntimeError, match="on the host has changed"):
        scaled()
    held = [scaled]
    del scaled
    with pytest.raises(RuntimeError, match="freed during a capture"):
        capture(held.clear, device.name, warmup=0)()
    mark_outside(kept := weight.sum())
    monkeypatch.setattr(cuda, "overrides_stale_streams", lambda: False)
    with pytest.raises(RuntimeError, match="another stream"):
        capture(lambda: torch.autograd.grad(weight.sum(), weight), device.name, warmup=0)()
    with pytest.raises(RuntimeError, match="cannot be unpickled"):
        pickle.loads(pickle.dumps(kept.detach()))


def test_a_loss_that_is_still_alive_does_not_break_a_capture(device):
    weight = nn.Parameter(torch.ones(2, device=device.name))
    mark_outside(kept := weight.sum())
    assert capture(lambda: torch.autograd.grad(weight.sum(), weight), device.name, warmup=0)()[0].tolist() == [1, 1]
    assert kept.grad_fn
    assert not cuda.overrides_stale_streams()


def test_a_float_is_an_input(device):
    scaled, x, graphs = capture(torch.mul, device.name), torch.ones((), device=device.name), len(Emulator.alive)
    assert [scaled(x, float(number)).item() for number in range(20)] == list(range(20))
    assert len(Emulator.alive) <= graphs + 1


@pytest.mark.parametrize(
    "family, options",
    [
        (TanhNormal, {"low": -2.0, "high": 2.0}),
        (TanhNormal, {"low": torch.tensor([-2.0]), "high": 2}),
        (torch.distributions.Normal, {}),
    ],
)
def test_a_policy_is_captured_with_any_bounds_and_with_torchs_distributions(family, options, device):
    network = TensorDictModule(
        nn.Sequential(nn.Linear(3, 2), NormalParamExtractor()), ["observation"], ["loc", "scale"]
    )
    actor = ProbabilisticActor(network, ["loc", "scale"], distribution_class=family, distribution_kwargs=options)
    replays = Emulator.replays
    batch = Collector(GymEnv("Pendulum-v1"), actor.to(device.name), frames_per_batch=9, cudagraph_policy=True).next()
    assert Emulator.replays - replays >= 5
    assert len(batch["action"].unique()) == 9


@pytest.mark.parametrize("algorithm", ["ppo", "sac"])
def test_a_runs_graphs_are_freed_without_the_cycle_collector(algorithm, device, tmp_path):
    gc.collect()
    gc.disable()
    try:
        replays, settings = Emulator.replays, {**RUNS[f"{algorithm}-pixels"][2], "device": device.name}
        canter.train(algorithm, toy_envs.continuous, out=tmp_path, **settings)
        assert Emulator.replays > replays
        assert not Emulator.alive
    finally:
        gc.enable()


class Seeding(toy_envs.Counting):
    def reset(self, *, seed=None, options=None):
        if seed is not None:
            torch.manual_seed(seed)
        return super().reset(seed=seed)


def test_evaluating_and_checking_an_env_that_seeds_torch_leave_the_devices_generator(device, tmp_path):
    def hook(training):
        before = device.generator.get_state()
        training.evaluate(1)
        check_env_specs(canter.envs.GymWrapper(Seeding()), seed=0)
        assert torch.equal(device.generator.get_state(), before)

    canter.train(
        "a2c",
        Seeding,
        device=device.name,
        steps=8,
        num_envs=1,
        rollout_steps=8,
        eval_episodes=0,
        hook=hook,
        out=tmp_path,
    )


def test_a_step_of_adam_allocates_little(device):
    weight = nn.Parameter(torch.ones(100_000, device=device.name))
    optimizer, weight.grad = FlatAdam([weight], max_grad_norm=0.5), torch.ones_like(weight)
    before = device.allocated
    optimizer.step()
    assert 16 + (device.allocated - before) / weight.numel() < MOST_BYTES_A_PARAMETER + 0.01


def test_triton_is_left_out_without_a_c_compiler(monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.setattr(shutil, "which", lambda name: "/usr/bin/cc")
    assert scan.triton_kernels.__wrapped__()
    monkeypatch.setattr(shutil, "which", lambda name: None)
    assert scan.triton_kernels.__wrapped__() is None


def test_workers_are_sent_a_policy_that_needs_no_device(device):
    policy = TensorDictModule(nn.Linear(3, 1), ["observation"], ["action"]).to(device.name)
    with MultiSyncCollector([lambda: GymEnv("Pendulum-v1")], policy, frames_per_batch=4) as collector:
        assert collector.next().numel() == 4


TRAINERS = [
    name for name in RUNS if not re.search("killed|unity|workers|best|board|encoder|pixels|grpo|fixed|group", name)
]
TRAINERS += ["dqn-pixels", "grpo"]
TRAINERS.remove("dqn-learners")  # The emulated device exists in this process alone.


def test_every_algorithm_is_among_those():
    assert {RUNS[name][0] for name in TRAINERS} == set(summaries())


@pytest.mark.parametrize("name", TRAINERS)
def test_every_trainer_runs_there(name, device, tmp_path, monkeypatch):
    furnish(tmp_path)
    monkeypatch.chdir(tmp_path)
    algorithm, env, settings = RUNS[name]
    replays, steps = Emulator.replays, {"steps": 12} if "dataset" in settings else {}
    run = canter.train(algorithm, env, **{**settings, **steps, "device": device.name, "eval_episodes": 1})
    assert "untrained" not in run.summary
    assert algorithm == "grpo" or Emulator.replays > replays


@pytest.mark.parametrize("name", ["ppo-dict", "xqc"])
def test_a_device_without_float64_trains(name, tmp_path):
    algorithm, env, settings = RUNS[name]
    with second_device(has_float64=False) as device:
        run = canter.train(algorithm, env, out=tmp_path, device=device.name, **settings)
    assert canter.resume(run, device="cpu", steps=64).summary["steps"] == 64


def on_device(source):
    moved = source.replace('device = "cuda" if torch.cuda.is_available() else "cpu"', 'device = "meta"')
    assert moved != source
    return moved


@pytest.mark.parametrize("page", ["training-loop.md", "scale.md"])
def test_the_manuals_programs_that_name_a_device_run_there(page, device, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    replays = Emulator.replays
    exec(on_device(code_of(ROOT / "docs" / page)).replace("total_frames=1024", "total_frames=256"), {})
    assert Emulator.replays > replays


@pytest.mark.parametrize("name", ["ppo_from_parts.py", "dqn_from_parts.py"])
def test_the_loops_from_parts_run_there(name, device):
    found = {}
    exec(re.sub(r"total_frames=\d+", "total_frames=200", on_device(Path(ROOT, "examples", name).read_text())), found)
    assert all(parameter.device.type == device.name for parameter in found["loss"].parameters())


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "example, words", [(attention, "--scale 0.002"), (clone_then_ppo, "--scale 0.01"), (curriculum, "--steps 200")]
)
def test_the_other_examples_run_there(example, words, device, tmp_path, monkeypatch):
    def there(algorithm, env, **settings):
        brief = {"device": device.name, "eval_episodes": 1, "eval_max_steps": 5}
        brief |= {"rollout_steps": 8, "epochs": 1, "steps": 256} if algorithm == "ppo" else {}
        return front.train(algorithm, env, **settings | brief)

    monkeypatch.setattr(canter, "train", there, raising=False)
    monkeypatch.setattr(
        canter, "export", lambda *_, **__: ([], []), raising=False
    )  # It takes a loaded run, on the CPU.
    example.main([*words.split(), "--out", str(tmp_path)])
    assert list(tmp_path.rglob("summary.json"))


def test_the_gpu_check_goes_on_past_failures_and_writes_one_report(tmp_path):
    programs = {
        "fails": "raise SystemExit('no GPU')",
        "hangs": "import time; time.sleep(60)",
        "works": "print('5 ms, met')",
    }
    parts = [gpu_check.Part(title, ["-c", program], 2) for title, program in programs.items()]
    assert not gpu_check.write_report(parts, sys.version, tmp_path / "report.md")
    text = (tmp_path / "report.md").read_text()
    assert re.search(r"fails \| FAILED.*hangs \| FAILED: stopped.*works \| passed.*no GPU.*5 ms", text, re.DOTALL)
    assert {algorithm for algorithm, *_ in gpu_check.RUNS.values()} == set(summaries())
