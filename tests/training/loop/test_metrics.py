"""A task's own metrics, and what they choose as the best."""

import gymnasium
import numpy as np
import pytest
from gymnasium.vector import AutoresetMode, SyncVectorEnv

from canter.errors import InputError
from canter.training.api import Saved, evaluate, resume
from tests.own_tasks import Paying

TOLD = {"episode_length": 4, "success": 0.5, "height": 8, "info/entropy": 7}


def vector(mode):
    return lambda: SyncVectorEnv([Paying] * 2, autoreset_mode=mode)


@pytest.mark.parametrize(
    "algorithm, env, settings",
    [
        ("ppo", Paying, {}),
        ("ppo", Paying, {"workers": 2}),
        ("a2c", vector(AutoresetMode.NEXT_STEP), {}),
        ("a2c", vector(AutoresetMode.SAME_STEP), {}),
        ("sac", Paying, {}),
    ],
)
def test_the_means_at_the_ends_of_episodes(algorithm, env, settings, runs):
    count = 40 if env is Paying else 4  # Two for each env of the evaluation.
    run = runs(algorithm, env, info_keys=["height", "entropy"], eval_episodes=count, eval_every=32, **settings)
    rows = runs.rows(run)
    assert all({name: row[name] for name in TOLD} == TOLD for row in rows)
    assert {name: rows[-1][f"eval_{name}"] for name in TOLD} == TOLD
    evaluated = evaluate(run, env=env, episodes=count)
    assert {name: evaluated[f"eval_{name}_mean"] for name in TOLD} == TOLD
    assert evaluated.items() <= run.summary.items()


def test_lengths_add_up_across_rounds_of_one_step(runs):
    rows = runs.rows(runs("td3", env_kwargs={"length": 7}, rollout_steps=1))
    assert {row["episode_length"] for row in rows if "return" in row} == {7}
    assert [row["success"] for row in rows if "return" in row] == [1, 0] * 3


def test_an_env_that_tells_of_no_success_logs_none(runs):
    run = runs("ppo", "CartPole-v1")
    assert not any("success" in name for row in (*runs.rows(run), run.summary) for name in row)
    assert {"kl", "clip_fraction", "explained_variance"} <= runs.rows(run)[-1].keys()


def test_a_key_that_is_absent_or_no_number_is_named(runs):
    with pytest.warns(UserWarning, match="'hieght' is among the info_keys"):
        runs("a2c", info_keys="hieght")
    with pytest.raises(InputError, match=r"info\['word'\].*no number"):
        runs("a2c", info_keys="word")
    with pytest.raises(InputError, match=r"best_metric is 'height'.*info_keys"):
        runs("a2c", best_metric="height", eval_every=32)


class Scripted(gymnasium.Wrapper):
    """Each evaluation makes one, and gets the next of these."""

    script = iter(())

    def __init__(self):
        super().__init__(Paying())
        self.told = None

    def step(self, action):
        self.told = self.told or next(self.script)
        return self.env.step(action)[0], self.told[0], True, False, {"success": self.told[1], "cost": self.told[2]}


@pytest.mark.parametrize("metric, step", [("return", 32), ("success", 96), ("min:cost", 64), ("max:cost", 128)])
def test_best_metric_chooses_the_checkpoint(metric, step, runs, monkeypatch):
    monkeypatch.setattr(Scripted, "script", iter([(9, 0, 5), (2, 1, 1), (3, 1, 4), (1, 1, 8), (0, 0, 0)]))
    settings = {"steps": 128, "eval_every": 32, "eval_episodes": 1, "info_keys": "cost", "best_metric": metric}
    with pytest.warns(UserWarning, match="no episode has ended with it"):
        run = runs("a2c", eval_env=Scripted, **settings)
    assert run.summary["best_step"] == Saved.open(run, best=True).state["steps"] == step


def test_groups_tell_of_each_agents_episodes(runs):
    spread = pytest.importorskip("mpe2.simple_spread_v4")
    from pettingzoo.utils import BaseParallelWrapper

    class Telling(BaseParallelWrapper):
        def step(self, actions):
            *outcome, infos = super().step(actions)
            return *outcome, {agent: {"is_success": agent == "agent_0", "x": np.int8(3)} for agent in infos}

    settings = {"env_kwargs": {"N": 2, "max_cycles": 5}, "wrappers": Telling, "info_keys": "x", "eval_episodes": 4}
    run = runs("ppo", spread.parallel_env, **settings)
    expected = {"episode_length": 5, "success": 0.5, "x": 3}
    assert {name: runs.rows(run)[-1][name] for name in expected} == expected
    assert {name: run.summary[f"eval_{name}_mean"] for name in expected} == expected


def test_episodes_from_before_a_resumed_run_do_not_count_as_failures(runs):
    seen = []
    resume(runs("a2c"), steps=96, hook=lambda training: seen.append(training.metrics["success"]))
    assert seen == [0.5]


def test_a_best_score_from_another_env_is_told_of(runs):
    with pytest.warns(UserWarning, match="eval_env_kwargs.*keeps the score"):
        resume(runs("a2c", eval_every=32, eval_env_kwargs={"pay": 9}), steps=96, eval_env_kwargs={"pay": 1})
