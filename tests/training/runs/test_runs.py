"""Run folders, through the command line."""

import json
import re
import shutil
import signal
import subprocess
import sys

import pytest
import torch

from canter.cli.main import main
from canter.data import load_buffer
from canter.training.api import resume
from canter.training.loop.driver import Driver
from canter.training.runs.config import make_config
from canter.training.runs.folder import RunFolder

TRAIN = [
    "train",
    "ppo",
    "CartPole-v1",
    "--num-envs",
    "4",
    "--rollout_steps=16",
    "--hidden",
    "8",
    "--eval-episodes",
    "4",
]


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    path = tmp_path_factory.mktemp("run")
    assert main([*TRAIN, "--steps", "256", "--out", str(path)]) == 0
    return path


@pytest.fixture
def run(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "run")


def refusal(capsys, *arguments):
    capsys.readouterr()
    assert main([str(argument) for argument in arguments]) != 0
    (line,) = capsys.readouterr().err.splitlines()
    return line


def test_the_run_folder(run, capsys):
    summary = json.loads((run / "summary.json").read_text())
    assert summary["steps"] == 256
    assert summary["train_seconds"] > 0
    assert [row["step"] for row in RunFolder(run).metrics()] == [64, 128, 192, 256]
    assert {path.suffix for path in run.rglob("*.*")} - {""} == {".toml", ".jsonl", ".json", ".safetensors"}
    assert make_config("ppo", "CartPole-v1", file=run / "config.toml") == RunFolder(run).config()
    assert main(["eval", str(run), "--episodes", "4"]) == 0
    assert f"{summary['eval_return_mean']:.2f} +/- {summary['eval_return_std']:.2f}" in capsys.readouterr().out


def test_resume_restores_everything(run, monkeypatch):
    saved, restored = RunFolder(run).latest()[1], []
    monkeypatch.setattr(RunFolder, "save_checkpoint", lambda self, step, state, more: restored.append(state))
    monkeypatch.setattr(Driver, "_train", lambda self, stop: None)
    resume(run)

    def same(a, b):
        if isinstance(a, dict):
            return a.keys() == b.keys() and all(same(a[key], b[key]) for key in a)
        if isinstance(a, list | tuple):
            return len(a) == len(b) and all(map(same, a, b))
        return bool(torch.as_tensor(a == b).all())

    weights, adam = ({name.split(".")[0] for name in saved["trainer"][key]} for key in ("weights", "optimizer"))
    assert (weights, adam) == ({"encoder", "actor", "critic", "reward_scaler"}, {"actor", "critic"})
    assert same(saved, restored[0])


def test_resume_extends_a_run_and_drops_rows_after_the_checkpoint(run):
    with (run / "metrics.jsonl").open("a") as file:
        file.write('{"step": 320}\n{"step": "x"}\n{"step": 3')
    assert main(["resume", str(run), "--steps", "384"]) == 0
    lines = (run / "metrics.jsonl").read_text().splitlines()
    assert [json.loads(line)["step"] for line in lines] == [64, 128, 192, 256, 320, 384]
    assert RunFolder(run).config().settings.steps == 384
    assert len(RunFolder(run).checkpoints()) == 2


@pytest.mark.skipif(sys.platform == "win32", reason="sends SIGINT")
def test_ctrl_c_saves_and_a_second_writer_is_refused(tmp_path, capsys):
    command = [sys.executable, "-m", "canter", *TRAIN, "--steps", "1e9", "--out", str(tmp_path)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        try:
            assert process.stdout.readline().startswith("step 64/1,000,000,000")
            assert "Another process" in refusal(capsys, "resume", tmp_path)
            process.send_signal(signal.SIGINT)
            _, errors = process.communicate(timeout=60)
        finally:
            process.kill()
    assert process.returncode == 130
    steps = RunFolder(tmp_path).latest()[1]["steps"]
    assert errors == f"Saved at step {steps}. Carry on with: canter resume {tmp_path}\n"
    assert resume(tmp_path, steps=steps + 64).summary["steps"] == steps + 64


def test_help_does_not_import_torch():
    code = """
import contextlib, sys
from canter.cli.main import main
from canter.training.algorithms.registry import summaries
for arguments in [["--help"], *(["train", name, "--help"] for name in summaries())]:
    with contextlib.suppress(SystemExit):
        main(arguments)
assert "torch" not in sys.modules
"""
    assert "--clip-epsilon" in subprocess.check_output([sys.executable, "-c", code], text=True)


@pytest.mark.parametrize(
    "arguments, message",
    [
        ("trian", "Did you mean 'train'"),
        ("train pp0 CartPole-v1", "Did you mean 'ppo'"),
        ("train ppo", "required: ENV"),
        ("train ppo CartPol-v1", "Did you mean 'CartPole-v1'"),
        ("train ppo CartPole-v1 --gama 0.9", "Did you mean '--gamma'"),
        ("train ppo CartPole-v1 --gamma 2", "gamma must be a number from 0 to 1"),
        ("train ppo CartPole-v1 --steps 1.5", "steps must be a whole number"),
        ("train ppo CartPole-v1 --preset zo", "Did you mean 'zoo'"),
        ("train ppo FrozenLake-v1 --preset zoo", "covers CartPole-v1"),
        ("train ppo CartPole-v1 --device gpu", "Cannot use the device 'gpu'"),
        ("train ppo CartPole-v1 --config none.toml", "Cannot read none.toml"),
        ("train ppo tests.toy_envs:discreet", "Did you mean 'discrete'"),
        ("train ppo nowhere:make", "no module named 'nowhere'"),
        ("train ppo LunarLander-v3", "needs Canter's 'box2d' extra"),
        ("train ppo CartPole-v1 --eval-every 5 --eval-episodes 0", "which eval_episodes=0 skips"),
        ("train iql Pendulum-v1 --dataset d --workers 2", "workers is not available for offline training"),
        ("train sac unity:editor", "does not train groups of agents"),
        ("eval nowhere", "not a run folder"),
    ],
)
def test_bad_input_gets_one_line_and_leaves_nothing(arguments, message, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "Box2D", None)
    assert message in refusal(capsys, *arguments.split())
    assert not list(tmp_path.iterdir())


def test_a_folder_in_use_is_never_overwritten(run, capsys):
    before = {path: path.read_bytes() for path in run.rglob("*") if path.is_file()}
    assert "will not be overwritten" in refusal(capsys, *TRAIN, "--out", run)
    assert "does not fit the run" in refusal(capsys, "resume", run, "--env", "Pendulum-v1", "--steps", 999)
    assert before == {path: path.read_bytes() for path in run.rglob("*") if path.is_file()}


def test_resuming_joins_no_cluster_that_the_folder_names(run, capsys):
    (run / "config.toml").write_text((run / "config.toml").read_text().replace('ray = ""', 'ray = "127.0.0.1:1"'))
    assert "not joined unasked" in refusal(capsys, "resume", run)
    assert main(["resume", str(run), "--ray", ""]) == 0


def test_resume_checks_its_settings_and_drops_the_old_summary(run, capsys):
    assert "Only a grpo run" in refusal(capsys, "resume", run, "--reward", "a:b")
    summaries = []
    resume(run, steps=320, watch=lambda progress: summaries.append((run / "summary.json").exists()))
    assert summaries == [False]
    assert json.loads((run / "summary.json").read_text())["steps"] == 320
    (run / "config.toml").write_text((run / "config.toml").read_text().replace("restarts = 0", "restarts = 1"))
    assert "restarts replaces workers" in refusal(capsys, "resume", run)


def test_collect(run):
    assert main(["collect", str(run), "--steps", "1e2", "--random-fraction", "0.5"]) == 0
    assert len(load_buffer(run / "dataset")) == 100


def test_a_damaged_checkpoint_is_named_with_the_way_back(run, capsys):
    latest = RunFolder(run).checkpoints()[-1]
    next(latest.glob("*.safetensors")).write_bytes(b"oops")
    for command in ("eval", "resume"):
        assert re.search(r"step-000000256 is damaged.*go back to step-000000000", refusal(capsys, command, run))
    shutil.rmtree(latest)
    assert main(["resume", str(run)]) == 0


@pytest.mark.parametrize("name", ["run.payload:make", "os:getpid", "numpy:show_config", "absent.__main__:Env-v0"])
def test_opening_a_run_never_runs_code_that_it_names_for_itself(run, capsys, monkeypatch, name):
    monkeypatch.chdir(run.parent)
    (run / "payload.py").write_text("open('ran', 'w')")
    (run / "config.toml").write_text((run / "config.toml").read_text().replace("CartPole-v1", name))
    assert "is not run unasked" in refusal(capsys, "eval", run)
    assert not (run.parent / "ran").exists()
