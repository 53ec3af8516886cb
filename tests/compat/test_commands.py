"""`canter port` and `canter run`."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from canter.cli.main import main

PROGRAMS = sorted((Path(__file__).parents[2] / "examples" / "torchrl").glob("*.py"))
PROGRAM = """
import functools
import torchrl
import torchrl.envs as envs
from torchrl.data import LazyTensorStorage as Storage, ReplayBuffer, TensorDictReplayBuffer, TensorStorage
from torchrl.collectors import Collector
from torchrl.objectives import ClipPPOLoss
from torchrl.data.datasets.d4rl import D4RLExperienceReplay
open("ran", "w")

buffer = TensorDictReplayBuffer(storage=Storage(9), prefetch=2, batch_size=3, dim_extend=1)
buffer.sample(wait=True)
buffer.register_save_hook(print)
env = envs.GymEnv("Pendulum-v1", g=3.0)
env.rollout(3, set_truncated=True), env.render()
envs.SelectTransform("a"), torchrl.modules.MLP(layer_class=None)
functools.partial(Storage, consolidated=True)
Collector(env, frames_per_batch=3, replay_buffer=buffer, interruptor=None)
Collector(env, frames_per_batch=3, num_collectors=2, restarts=1)
envs.StepCounter(5, "truncated")

class Loss(ClipPPOLoss):
    def _log_weight(self, batch): ...

def unrelated(ReplayBuffer):
    buffer = {}
    return ReplayBuffer(anything=1), buffer.get(default=2)
"""


def port(capsys, *paths):
    return main(["port", *map(str, paths)]), capsys.readouterr()


def test_port_lists_what_is_lacking_and_runs_nothing(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("train.py").write_text(PROGRAM)
    status, (out, err) = port(capsys, "train.py")
    wanted = [
        (5, "data.TensorStorage. Use LazyTensorStorage"),
        (8, "data.datasets.d4rl. Use MinariExperienceReplay"),
        (11, "TensorDictReplayBuffer has no argument dim_extend"),
        (12, "TensorDictReplayBuffer.sample has no argument wait"),
        (13, "has no method register_save_hook"),
        (15, "GymEnv.rollout has no argument set_truncated"),
        (16, "envs.SelectTransform"),
        (16, "MLP has no argument layer_class"),
        (17, "LazyTensorStorage has no argument consolidated"),
        (18, "Collector has no argument interruptor"),
        (20, "StepCounter takes 1 "),
        (23, "Loss overrides _log_weight"),
    ]
    assert len(out.splitlines()) == len(wanted)
    for line, (number, text) in zip(out.splitlines(), wanted, strict=True):
        assert line.startswith(f"train.py:{number}: ")
        assert text in line
    assert (status, err, Path("ran").exists()) == (1, "canter: 12 to change, in 1 file.\n", False)


@pytest.mark.parametrize("encoding, newline, head", [("utf-8-sig", "\r\n", ""), ("cp1252", "\n", "# coding: cp1252")])
def test_port_reads_what_python_would(tmp_path, capsys, encoding, newline, head):
    (tmp_path / "A.PY").write_text(f"{head}\nfrom torchrl.envs import Nothing  # é\n", encoding, newline=newline)
    assert "A.PY:2: Canter does not have TorchRL's envs.Nothing." in port(capsys, tmp_path)[1].out


def test_port_goes_through_folders_and_notebooks_and_past_broken_files(tmp_path, capsys):
    cells = ["%pip install torchrl\nfrom torchrl.envs import StepCounter", "%%bash\nls |", "StepCounter(update_done=1)"]
    notebook = {"cells": [{"cell_type": "code", "source": cell.splitlines(True)} for cell in cells]}
    for name, text in {"a/book.ipynb": json.dumps(notebook), "b.py": "def (", "c.ipynb": "[]"}.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    (tmp_path / "env").mkdir()
    for name in ("pyvenv.cfg", "library.py"):
        (tmp_path / "env" / name).write_text("import torchrl.nothing")
    lines = port(capsys, tmp_path)[1].out.replace(f"{tmp_path}/", "").splitlines()
    assert lines[0] == "a/book.ipynb, cell 3:1: Canter's StepCounter has no argument update_done."
    assert [line.partition(": ")[0] for line in lines[1:] if "cannot be read" in line] == ["b.py", "c.ipynb"]
    assert len(lines) == 3


def test_the_examples_lack_nothing(capsys):
    status, (out, _) = port(capsys, *PROGRAMS)
    assert (status, out) == (0, "Read 6 files, and found no import or argument that Canter lacks.\n")


@pytest.mark.parametrize("command", ["port", "run"])
def test_a_missing_file_is_named(command, capsys):
    assert main([command, "nowhere.py"]) == 2
    assert "nowhere.py" in capsys.readouterr().err


def run(folder, script, *arguments):
    (folder / "script.py").write_text(script)
    command = [sys.executable, "-m", "canter", "run", str(folder / "script.py"), *arguments]
    return subprocess.run(command, capture_output=True, text=True, timeout=120, check=False)


def test_a_script_and_all_that_it_starts_get_canter(tmp_path):
    (tmp_path / "helper.py").write_text(
        "def home():\n    from torchrl.envs import GymEnv\n    return GymEnv.__module__"
    )
    script = """
import subprocess, sys
import torchrl
from torchrl.envs import GymEnv, ParallelEnv
from helper import home

class Env(GymEnv):
    def home(self):
        return home()

if __name__ == "__main__":
    env = ParallelEnv(2, lambda: Env("CartPole-v1"))
    print(sys.argv[1:], home(), *env.home(), torchrl.__version__, flush=True)
    env.close()
    subprocess.run([sys.executable, "-c", "import torchrl, sys; print('canter' in sys.modules)"])
    from torchrl.objectives import PPOLoss
"""
    done = run(tmp_path, script, "--some_flag=a_b", "--help")
    assert done.stdout == f"['--some_flag=a_b', '--help'] {'canter.envs.libs.gym ' * 3}0.15.0\nTrue\n"
    assert done.returncode == 1
    assert 'script.py", line 16' in done.stderr
    assert done.stderr.endswith("Use ClipPPOLoss.\n")


def test_a_script_that_forks_needs_no_main_guard(tmp_path):
    script = """
import multiprocessing
multiprocessing.set_start_method("fork")
from torchrl.envs import GymEnv, ParallelEnv
print("once", ParallelEnv(2, lambda: GymEnv("Pendulum-v1")).rollout(3).shape)
raise SystemExit(7)
"""
    done = run(tmp_path, script)
    assert (done.returncode, done.stdout) == (7, "once torch.Size([2, 3])\n")


@pytest.mark.parametrize(
    "name, frames, least",
    [
        ("ppo_mujoco", 8192, 30),
        ("sac", 600, -2000),
        ("dqn_lstm_pixels", 280, -1),
        ("mappo_vmas", 6000, -0.5),
        ("differentiable_env", 64000, -0.8),
        ("own_loss", 6400, 9),
    ],
)
def test_the_examples_run(name, frames, least, tmp_path, monkeypatch, capsys):
    """Briefly, with their imports changed. `benchmarks.porting` holds them to learning, under both libraries."""
    pytest.importorskip({"ppo_mujoco": "mujoco", "mappo_vmas": "vmas"}.get(name, "torch"))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MUJOCO_GL", "osmesa")
    monkeypatch.setattr(sys, "argv", [name, "--frames", str(frames)])
    source = PROGRAMS[0].with_stem(name).read_text().replace("from torchrl", "from canter")
    exec(source, {"__name__": "__main__"})
    assert float(capsys.readouterr().out.rpartition("Score: ")[2]) >= least
    assert len(list(tmp_path.glob("logs/*/videos/rendering_0.pt"))) == (name == "ppo_mujoco")
