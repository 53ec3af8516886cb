"""The commands as functions, and the flags of the settings that name code or hold several values."""

import contextlib
import importlib
import io
import re
import subprocess
import sys
import types
from pathlib import Path

import numpy as np
import pytest
import torch

import canter
from canter.cli.main import main
from canter.cli.parser import parse
from canter.data import load_buffer
from canter.errors import InputError
from canter.training.runs.config import make_config
from canter.training.runs.folder import RunFolder
from scripts import setting_hints
from tests import own_tasks

SMALL = {**own_tasks.ON, "hidden": [4], "eval_episodes": 2, "graphs": False}
FLAGS = "--steps 64 --num-envs 2 --rollout-steps 16 --hidden 4 --eval-episodes 2 --no-graphs"
PAYING = "tests.own_tasks:Paying"


@pytest.fixture(autouse=True)
def _in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_a_run_of_nameless_code_goes_through_every_function(capsys):
    env, encoder, rows = lambda pay=1: own_tasks.Paying(pay), lambda space: own_tasks.Dense(space), []
    run = canter.train("a2c", env, encoder=encoder, lr=lambda remaining: 0.01, eval_every=32, **SMALL)
    with pytest.raises(InputError, match=r"has no name.*Give it again"):
        canter.resume(run, env=env, steps=128)
    again = {"env": env, "encoder": encoder}
    run = canter.resume(str(run.path), steps=256, lr=0.0, hook=own_tasks.logs_steps, callback=rows.append, **again)
    assert (run.summary["steps"], rows[0]["step"], rows[-1]["twice"]) == (256, 96, 512)
    evaluation = canter.evaluate(run, episodes=2.0, **again)
    assert evaluation == {name: run.summary[name] for name in evaluation}
    paid = canter.evaluate([run, run.path], episodes=2, env_kwargs={"pay": 3}, max_episode_steps=2, **again)
    assert [each["eval_return_mean"] for each in paid] == [6, 6]
    assert len(load_buffer(canter.collect(run, steps=1e1, **again)["path"])) == 10
    assert canter.export(run, "p.pt2", best=True, encoder=encoder) == {"inputs": ["observation"], "outputs": ["action"]}
    expected = canter.load(run, best=True, encoder=encoder).act(np.ones(2, np.float32))
    np.testing.assert_allclose(torch.export.load("p.pt2").module()(torch.ones(1, 2))[0], expected, atol=1e-6)
    assert capsys.readouterr().out == ""


def test_seeds_are_a_list_that_resumes_as_one():
    runs = canter.train("a2c", PAYING, seeds=np.arange(2), jobs=1, out="seeds", **SMALL)
    assert [run.summary["steps"] for run in canter.resume(runs, steps=96, jobs=np.int64(1))] == [96, 96]
    assert [run.path for run in canter.resume("seeds", steps=128, jobs=1)] == [run.path for run in runs]


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda: canter.train("a2c", PAYING, seeds=5), r"as range\(5\) does"),
        (lambda: canter.train("a2c", PAYING, seeds=[]), "one or more"),
        (lambda: canter.train("a2c", PAYING, seeds=[1, 1]), "a seed twice"),
        (lambda: canter.train("a2c", PAYING, seeds=[1], seed=2), "not both"),
        (lambda: canter.train("a2c", PAYING, seeds=[1, 2], jobs=-1), "at least 1"),
        (lambda: canter.train("a2c", PAYING, jobs=2), "set --workers"),
        (lambda: canter.train("a2c", PAYING, progress="yes"), "True, False or None"),
        (lambda: canter.train("a2c", PAYING, callback=[print]), "give hook="),
        (lambda: canter.train("a2c", PAYING, callback=lambda own, others: True), "give hook="),
        (lambda: canter.evaluate("run", lr=1), "canter.evaluate takes no 'lr'"),
        (lambda: canter.evaluate("run", n_eval_episodes=1), "Here it is episodes"),
        (lambda: canter.evaluate("run", episodes=2.5), "episodes must be a whole number"),
        (lambda: canter.evaluate("run", env="E", eval_env="F"), "--env or --eval-env, not both"),
        (lambda: canter.evaluate("run", env_kwargs={}, eval_env_kwargs={"g": 1}), "not both"),
        (lambda: canter.resume(["a", "b"], seed=1), "One seed for several runs"),
        (lambda: canter.collect("run", random_fraction="half"), "random_fraction must be a number"),
        (lambda: canter.collect("run", step=1), "Did you mean 'steps'"),
        (lambda: canter.export(["run"], "p.onnx"), "not a list"),
        (lambda: canter.plot([]), "No run"),
        (lambda: canter.compare(3), "not a int"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(InputError, match=message):
        call()
    assert not [path for path in Path().rglob("*") if path.name != "runs"]


def test_any_metric_is_plotted_and_its_name_stays_text():
    pytest.importorskip("matplotlib")
    name = r"$\nonsense$"
    run = canter.train("a2c", PAYING, hook=lambda training: training.log(name, training.steps / 32), **SMALL)
    (axes,) = canter.plot(run, "curves.svg", metric=name).axes
    assert (axes.get_ylabel(), axes.lines[0].get_ydata()[[0, -1]].tolist()) == (name, [1, 2])
    assert name in Path("curves.svg").read_text()
    canter.plot([run], None, metric="success")
    assert not Path("curves.png").exists()


def test_flags_add_up_and_keep_their_words_apart():
    words = ["train", "ppo", "E", "--env-kwargs", "g=3.7", "x=a b", "--env_kwargs", "y=[1, 2]", "--info-keys", "a"]
    words += ["--wrappers", "ClipAction", "--wrappers", "m:Name(x=1, y=2)", "--info-keys", "b", "c"]
    words += ["--actor-hidden", "--critic-hidden", "3", "4", "--lr", "cosine:1e-3", "--eval-env", "F"]
    settings = make_config("ppo", "E", overrides=parse(words).settings).settings
    assert settings.env_kwargs == {"g": 3.7, "x": "a b", "y": [1, 2]}
    assert settings.wrappers == ("gymnasium.wrappers:ClipAction", "m:Name(x=1, y=2)")
    assert (settings.info_keys, settings.actor_hidden, settings.critic_hidden) == (("a", "b", "c"), (), (3, 4))
    assert (settings.lr, settings.eval_env) == ("cosine:1e-3", "F")


def test_each_command_takes_the_flags_of_a_task(capsys):
    def says(command):
        assert main(command.split()) == 0
        return capsys.readouterr().out

    encoder, doubled = "--encoder tests.own_tasks:Dense", "--wrappers tests.own_tasks:Doubled"
    assert "in which 10 episodes ended" in says(f"check {PAYING} --steps 20 --env-kwargs length=2 {doubled}")
    trained = says(f"train ppo {PAYING} {FLAGS} --out run --info-keys height --env-kwargs pay=2 {encoder}")
    assert re.search(r"^step 64/64  return 8.00  episode_length 4.00  .*height 8.00", trained, re.MULTILINE)
    assert re.search(r"Return 8.00 .*\nMeans: episode_length 4.00, .*success ", trained)
    assert "Return 12.00" in says(f"eval run --env-kwargs pay=3 --max-episode-steps 2 {doubled} {encoder}")
    assert "mean return of 40.00" in says(f"collect run --steps 8 --env-kwargs pay=5 {doubled} {encoder}")
    assert "Wrote" in says(f"export run p.pt2 {encoder}")
    changes = "--lr linear:1e-3 --clip-epsilon 0.1 --entropy-coeff 0.5 --hook tests.own_tasks:logs_steps"
    assert "Return 8.00" in says(f"resume run --steps 96 {changes} {doubled} --eval-env {PAYING} --env-kwargs pay=7")
    settings, row = RunFolder("run").config().settings, RunFolder("run").metrics()[-1]
    assert (settings.lr, settings.clip_epsilon, settings.entropy_coeff) == ("linear:1e-3", 0.1, 0.5)
    assert (row["return"], row["twice"]) == (56, 192)


def test_a_name_that_the_output_cannot_encode_stops_nothing(monkeypatch):
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(written := io.BytesIO(), "ascii"))
    assert main(f"train a2c {PAYING} {FLAGS} --out é".split()) == 0
    assert rb"into \xe9" in written.getvalue()


class Terminal(io.StringIO):
    def isatty(self):
        return True

    def screen(self):
        """The lines that would be left, after the cursor's moves and the erasures."""
        lines, row, column = [""], 0, 0
        for up, token in re.findall(r"\x1b\[(\d+)A|(\x1b\[[\d;]*[Jm]|.|\n)", self.getvalue()):
            if up or token in "\r\n":
                row, column = row - int(up or 0) + (token == "\n"), 0
                lines += [""] * (row + 1 - len(lines))
            elif token == "\x1b[J":
                lines[row:] = [lines[row][:column]]
            elif len(token) == 1:
                lines[row], column = lines[row][:column] + token + lines[row][column + 1 :], column + 1
        return lines


def test_a_terminal_shows_progress_and_keeps_what_is_printed(monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr("canter.training.display._REDRAW_SECONDS", 0)
    settings = {**SMALL, "steps": 96, "info_keys": ["height"], "hook": lambda training: print("[b]hook", end="")}
    with contextlib.redirect_stdout(terminal := Terminal()):
        canter.train("a2c", PAYING, callback=lambda row: print(row["step"]), **settings)
        assert sys.stdout is terminal
    screen = "\n".join(terminal.screen())
    assert screen.startswith("[b]hook\n32\n[b]hook\n64\n[b]hook\n96\n")
    assert re.findall(r"(step|height|episode_length) +([\d./]+) +\W", screen.partition("Trained")[0]) == [
        ("step", "96/96"),
        ("episode_length", "4.00"),
        ("height", "8.00"),
    ]
    with contextlib.redirect_stdout(terminal := Terminal()):
        canter.train("a2c", PAYING, progress=False, **SMALL)
    assert terminal.getvalue() == ""


def test_a_notebook_gets_one_output_that_is_rewritten(monkeypatch):
    outputs = []

    def display(data, raw, display_id):
        outputs.append(updates := [])
        return types.SimpleNamespace(update=lambda data, raw: updates.append(data["text/plain"]))

    shell = types.SimpleNamespace(kernel=None)
    monkeypatch.setitem(sys.modules, "IPython", types.SimpleNamespace(get_ipython=lambda: shell))
    monkeypatch.setitem(sys.modules, "IPython.display", types.SimpleNamespace(display=display))
    canter.train("a2c", PAYING, **SMALL)
    ((first, *_, last),) = outputs
    assert "starting" in first
    assert re.search(r"step +64/64", last)


def test_settings_are_listed_without_torch():
    code = "import sys, canter; print(canter.settings('ppo')); assert 'torch' not in sys.modules"
    listing = subprocess.check_output([sys.executable, "-c", code], text=True)
    assert re.search(r"^epochs = 10 +passes over each batch$", listing, re.MULTILINE)
    assert (canter.settings("ppo")["lr"].default, canter.settings("ppo", "CartPole-v1")["lr"].default) == (1e-3, 1.5e-3)
    assert "central_critic" in canter.settings("ppo", "pettingzoo:x").keys() - canter.settings("ppo")
    assert "relu" in canter.settings("dqn")["activation"].choices
    assert {*canter.__all__} <= {*dir(canter)}


def test_the_editors_hints_are_those_of_the_settings():
    assert setting_hints.FILE.read_text(encoding="utf-8") == setting_hints.text(), "Run: make api"
    assert importlib.import_module("canter.training.settings.hints").AnySettings.__optional_keys__ >= {"lr", "lora"}
