"""A search, on a task whose return follows from the settings, so that the right answer is known."""

import json
import math
import signal
import warnings
from pathlib import Path

import pytest

import canter
from canter.cli.main import main
from canter.errors import CanterError, InputError
from canter.training.algorithms.registry import algorithms
from canter.training.runs.config import make_config, read_toml
from canter.training.runs.folder import RunFolder
from canter.training.search.spaces import space_for, value_of
from canter.training.search.study import Study, Trial
from canter.training.settings.base import changed
from tests import own_tasks

pytest.importorskip("optuna")
HELD = {"hidden": [4], "activation": "tanh", "rollout_steps": 4, "gae_lambda": 0.9, "entropy_coeff": 0}
SMALL = {**HELD, "steps": 40, "num_envs": 2, "graphs": False, "eval_episodes": 1, "jobs": 1}


class Judged(own_tasks.Paying):
    """Pays what `judge` has last worked out."""

    worth = 0.0

    def step(self, action):
        observation, _, over, cut, info = super().step(action)
        return observation, Judged.worth / self.length, over, cut, {**info, "height": Judged.worth}


def worth(settings):
    return -abs(math.log10(settings["lr"] / 2e-4)) - abs(settings["gamma"] - 0.95)


def judge(training):
    Judged.worth = worth(vars(training.settings))


@pytest.fixture(autouse=True)
def _in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(Judged, "worth", 0.0)


def search(trials, out="search", hook=judge, **settings):
    """An evaluation comes before its round's hook, so the first is in the second round."""
    settings = {"eval_every": 16, **SMALL, **settings}
    return canter.tune("a2c", lambda: Judged(), trials=trials, out=out, hook=hook, **settings)


def test_it_improves_on_the_defaults_prunes_and_keeps_what_is_fixed():
    found = search(16)
    usual, states = found.trials[0], [trial.state for trial in found.trials]
    assert (usual.settings, usual.state) == ({"lr": 1e-3, "gamma": 0.99}, "complete")
    assert found.best.score == pytest.approx(max(worth(trial.settings) for trial in found.trials), abs=1e-5)
    assert found.best.score > usual.score + 0.5
    assert len({str(trial.settings) for trial in found.trials}) == 16
    assert "pruned" in states[4:]
    for trial in found.trials:
        folder = RunFolder(f"search/trial-{trial.number}")
        assert folder.config().settings == changed(folder.config().settings, {**HELD, **trial.settings})
        assert (folder.summary()["steps"] < 40) == (trial.state == "pruned")
        assert bool(folder.checkpoints()) == (trial is found.best)
    assert read_toml(found.config).items() >= {**found.best.settings, "hidden": [4], "steps": 40}.items()


def test_the_sampler_closes_in():
    ladder = list(range(30))
    study = Study({}, -1, {"x": ladder, "y": ladder}, [])
    for _ in range(40):
        trial = study.propose(0)
        trial.state, trial.score = "complete", math.dist(trial.settings.values(), (22, 7))
    scores = [trial.score for trial in study.trials]
    assert sum(scores[-16:]) / 16 < 0.7 * sum(scores[:8]) / 8
    assert study.best().score == min(scores) < 2.5


@pytest.mark.parametrize("sign", [1, -1])
def test_pruning_is_by_the_median_after_a_warm_up(sign):
    done = [Trial(n, {"x": 0}, "complete", 0.0, [(10, sign * n), (20, sign * n)]) for n in range(5)]
    study = Study({}, sign, {"x": [0, 1]}, done)

    def prunes(*scores):
        return study.should_prune(Trial(5, {"x": 1}, scores=[(step, sign * x) for step, x in scores]), warmup=15)

    assert [prunes((10, 0)), prunes((10, 0), (20, 1.9)), prunes((10, 0), (20, 2.1))] == [False, True, False]


def test_best_metric_decides():
    found = search(4, info_keys=["height"], best_metric="min:height")
    assert found.best.score == pytest.approx(min(worth(trial.settings) for trial in found.trials), abs=1e-5)


def test_the_file_has_no_setting_that_only_judged_the_trials():
    assert "best_metric" not in read_toml(search(1, best_metric="episode_length", eval_every=0).config)


def test_what_init_brings_is_not_varied():
    settings = changed(make_config("sac", "E").settings, {"init": "run"})
    assert not {"hidden", "alpha"} & space_for(settings, ()).keys()


def test_failures_do_not_end_it():
    def fragile(training):
        if training.path.name == "trial-0":
            raise KeyError("as asked")
        judge(training)
        Judged.worth = math.nan if training.path.name == "trial-2" else Judged.worth

    def make():
        Judged.worth = 0.0 if math.isnan(Judged.worth) else Judged.worth
        return Judged()

    with pytest.warns(UserWarning, match="Trial [02] failed"):
        found = canter.tune("a2c", make, trials=4, hook=fragile, eval_every=16, **SMALL)
    assert [trial.error.partition(":")[0] for trial in found.trials] == ["KeyError", "", "DivergedError", ""]
    with pytest.warns(UserWarning, match="failed"), pytest.raises(CanterError, match=r"No trial .* KeyError"):
        search(1, hook=fragile)


def test_a_stopped_search_goes_on_as_if_it_had_not_been():
    def pressing(training):
        judge(training)
        if (training.path.name, training.steps) == ("trial-2", 24) and not Path("pressed").exists():
            Path("pressed").touch()
            signal.raise_signal(signal.SIGINT)

    with pytest.raises(KeyboardInterrupt, match="repeat it with --out search"):
        search(5, hook=pressing)
    before = Path("search/study.json").read_bytes()
    assert [trial["state"] for trial in json.loads(before)["trials"]] == ["complete", "complete", "running"]
    with pytest.raises(InputError, match="hook = '<pressing>', not"):
        search(5)
    for changes, message in [({"steps": 48}, "steps = 40, not 48"), ({"lr": 1e-3}, "these settings fixed")]:
        with pytest.raises(InputError, match=message):
            search(5, hook=pressing, **changes)
    with pytest.raises(InputError, match="env = '', not 'CartPole-v1'"):
        canter.tune("a2c", "CartPole-v1", out="search", **SMALL)
    with pytest.raises(InputError, match="is a search"):
        canter.resume("search")
    assert Path("search/study.json").read_bytes() == before
    resumed, whole = search(5, hook=pressing), search(5, out="whole")
    assert [(x.settings, x.score) for x in resumed.trials] == [(x.settings, x.score) for x in whole.trials]
    with pytest.warns(UserWarning, match="has its 5 trials"):
        assert search(5, hook=pressing).best.number == whole.best.number
    Path("search/study.json").write_bytes(before[:-20])
    with pytest.raises(InputError, match=r"study\.json is damaged"):
        search(5)


def test_the_commands_file_repeats_the_best_trial(capsys):
    Path("held.toml").write_text("gamma = 0.98\nhidden = [4]")  # The first is the preset's own value.
    flags = "--steps 512 --eval-episodes 2 --no-graphs --epochs 1 --preset zoo --config held.toml --env-kwargs"
    assert main(f"tune ppo CartPole-v1 --trials 3 --jobs 2 --out s {flags} sutton_barto_reward=true".split()) == 0
    assert "Trial 0 is the defaults" in capsys.readouterr().out
    study = Study.read(Path("s"))
    assert not study.space.keys() & {"gamma", "hidden", "epochs"}
    assert main(["train", "ppo", "CartPole-v1", "--config", "s/best.toml", "--out", "run"]) == 0
    best = canter.load(f"s/trial-{study.best().number}")
    assert own_tasks.same(canter.load("run").policy.state_dict(), best.policy.state_dict())


def test_groups_of_agents_start_from_their_own_defaults():
    pytest.importorskip("pettingzoo")
    held = {"steps": 24, "num_envs": 2, "rollout_steps": 6, "hidden": [4], "graphs": False, "eval_episodes": 2}
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        found = canter.tune("ppo", "tests.toy_games:Doors", trials=2, jobs=1, **held)
    assert found.trials[0].settings["entropy_coeff"] == 0.005
    assert canter.train("ppo", "tests.toy_games:Doors", config=found.config).summary["eval_return_mean"] == 3


@pytest.mark.parametrize("entry", algorithms(), ids=lambda entry: entry.settings.__name__)
def test_every_space_has_the_defaults_and_only_valid_values(entry):
    settings = entry.settings()
    space = space_for(settings, ())
    assert len(space) >= 3
    for name, ladder in space.items():
        assert value_of(settings, name) in ladder
        assert [value_of(changed(settings, {name: value}), name) for value in ladder] == ladder


def test_a_schedule_is_left_alone_and_no_round_is_too_long():
    space = space_for(make_config("ppo", "E", overrides={"lr": "cosine:1e-3", "steps": 30_000}).settings, ())
    assert ("lr" in space, space["rollout_steps"]) == (False, [32, 64, 128])


@pytest.mark.parametrize(
    "settings, message",
    [
        ({"lr": 1, "gamma": 1}, "Every setting"),
        ({"eval_episodes": 0}, "judges its trials"),
        ({"trials": 0}, "at least 1"),
        ({"env": "CartPol-v1"}, "Unknown env"),
    ],
)
def test_a_search_that_cannot_start_leaves_nothing(settings, message):
    with pytest.raises(InputError, match=message):
        canter.tune("a2c", **{"env": "CartPole-v1", "out": "search", **SMALL, **settings})
    assert not list(Path().iterdir())
