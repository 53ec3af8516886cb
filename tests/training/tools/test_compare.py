"""Groups of runs and their statistics, on folders whose results are known."""

from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import canter
from canter.cli.main import main
from canter.errors import InputError
from canter.training.runs.config import make_config
from canter.training.runs.folder import RunFolder
from canter.training.tools.compare import bootstrap, interquartile_mean


@pytest.fixture(autouse=True)
def _in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def seeds(name, returns, algorithm="ppo", env="E", first=0, **settings):
    """A folder of seeds. One whose return is None has not finished."""
    for seed, value in enumerate(returns, first):
        config = make_config(algorithm, env, overrides={"steps": 10, "seed": seed, **settings})
        folder = RunFolder.create(Path("runs", name, f"seed-{seed}"), config)
        folder.log({"step": 5, "entropy": 9.0})
        folder.log({"step": 8, "entropy": seed})
        folder.log({"step": 10})
        if value is not None:
            folder.write_summary({"steps": 10, "eval_return_mean": value, "eval_success_mean": value / 100})
    return f"runs/{name}"


def test_worked_numbers(capsys):
    seeds("a", [1, 2, 3, 4, 5, 6, 7, 100], lr=0.1)
    seeds("b", [0, 0, 3], lr=0.2)
    first, second = canter.compare("runs").groups
    assert (first.label, len(first.runs), first.mean, first.iqm) == ("ppo lr=0.1", 8, 16, 4.5)
    # Of three draws, all are the 3 with a chance of 1 in 27, which is over 2.5%.
    assert (second.mean, second.iqm, second.mean_interval) == (1, 1, (0, 3))
    assert main(["compare", "runs/b", "runs/a"]) == 0
    heading, row, _ = (" ".join(line.split()) for line in capsys.readouterr().out.splitlines())
    assert heading == "eval_return_mean runs mean 95% interval IQM 95% interval"
    assert row == "ppo lr=0.2 3 1.00 0 to 3.00 1.00 0 to 3.00"


@given(st.lists(st.floats(-1e6, 1e6), min_size=1, max_size=30))
def test_the_interquartile_mean_is_scipys(values):
    stats = pytest.importorskip("scipy.stats")
    assert interquartile_mean(np.array(values)) == pytest.approx(stats.trim_mean(values, 0.25), abs=1e-6)


@pytest.mark.parametrize("count", [8, 25])
def test_the_intervals_are_scipys_and_depend_only_on_the_values(count):
    stats = pytest.importorskip("scipy.stats")
    values = np.random.default_rng(count).exponential(size=count)
    for ours, statistic in zip(
        bootstrap(values), (np.mean, lambda x, axis: stats.trim_mean(x, 0.25, axis)), strict=True
    ):
        theirs = stats.bootstrap([values], statistic, n_resamples=40_000, method="percentile", random_state=1)
        assert ours == pytest.approx(tuple(theirs.confidence_interval), abs=0.03 * (ours[1] - ours[0]))
    assert bootstrap(values) == bootstrap(values[::-1])


def test_what_does_not_count_is_said():
    comparison = canter.compare(seeds("a", [1, None, 3, float("nan")]), seeds("b", [None], "dqn"))
    assert [(group.label, group.values, group.mean, group.iqm_interval) for group in comparison.groups] == [
        ("ppo", [1, 3], 2, None),
        ("dqn", [], None, None),
    ]
    text = str(comparison).replace("\\", "/")
    assert "runs/a/seed-1 has not finished" in text
    assert "runs/a/seed-3 has no finite return" in text
    assert "ppo has too few runs for an interval" in text
    assert "ended early, at step 10 of 20" in str(canter.compare(seeds("c", [1], steps=20)))


def test_other_metrics():
    runs = seeds("a", [10, 20, 60])
    found = [canter.compare(runs, metric=name) for name in ("success", "eval_success", "entropy", "steps")]
    assert [each.metric for each in found] == ["eval_success_mean", "eval_success_mean", "last entropy", "steps"]
    assert [each.groups[0].mean for each in found] == pytest.approx([0.3, 0.3, 1, 10])
    with pytest.raises(InputError, match="Did you mean 'entropy'"):
        canter.compare(runs, metric="entrpy")
    with pytest.raises(InputError, match="not a run folder"):
        canter.compare("nowhere")


def test_a_run_without_an_evaluation_is_not_judged_by_its_training():
    run = canter.train("a2c", "CartPole-v1", steps=256, hidden=[4], graphs=False, eval_episodes=0)
    with pytest.raises(InputError, match="were not evaluated"):
        canter.compare(run)


def labels(*runs):
    return [(group.label.replace("\\", "/"), len(group.runs)) for group in canter.compare(*runs).groups]


def test_only_runs_that_are_known_to_be_alike_are_pooled():
    assert labels(seeds("a", [1, 2]), seeds("more", [3], first=2), "runs/a") == [("ppo", 3)]
    assert labels("runs/a", seeds("again", [1, 2])) == [("ppo runs/a", 2), ("ppo runs/again", 2)]
    assert labels("runs/a", seeds("elsewhere", [1], env="F")) == [("ppo E", 2), ("ppo F", 1)]
    assert labels(seeds("x", [1], env=""), seeds("y", [1], env="", first=1)) == [("ppo runs/x", 1), ("ppo runs/y", 1)]
    assert labels(seeds("h", [1], hook="m:f", lr=1), seeds("h", [1], hook="m:f", lr=2, first=1)) == [("ppo", 2)]


def test_many_differences_follow_the_table():
    comparison = canter.compare(seeds("a", [1]), seeds("b", [1], lr=1, gamma=0.5, epochs=1, hidden=[3, 4]))
    assert comparison.notes[1].replace("\\", "/") == "ppo runs/b has hidden=[3,4] gamma=0.5 lr=1.0 epochs=1"


def test_runs_that_may_not_be_alike_are_pooled_with_a_note():
    lone = [Path(seeds(name, [1], env="", first=n), f"seed-{n}").rename(name) for n, name in enumerate("xy")]
    assert "ppo pools runs with no name for their env" in str(canter.compare(lone))
    assert "pools" not in str(canter.compare(seeds("together", [1, 2], env="")))
    seeds("h", [1], hook="m:f")
    assert "pools runs that differ in steps" in str(canter.compare(seeds("h", [1], hook="m:f", steps=5, first=1)))
    assert labels(seeds("h", [1], "dqn", hook="m:f", first=2)) == [("ppo", 2), ("dqn", 1)]
    pytest.importorskip("matplotlib")
    with pytest.warns(UserWarning, match="The line of ppo pools runs"):
        canter.plot(lone, None, metric="entropy")


def test_runs_further_down_are_not_left_out_in_silence():
    seeds("a", [1])
    seeds("old/b", [1], lr=1)
    Path(seeds("search", [1]), "seed-0").rename("runs/search/trial-0")
    with pytest.warns(UserWarning, match="further down in runs.old are left out") as told:
        assert len(labels("runs")) == 1
    assert len(told) == 1
