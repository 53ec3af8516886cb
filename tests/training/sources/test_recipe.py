"""Arguments, wrappers, limits and stacks of frames, in training and in every later command."""

from functools import partial

import gymnasium
import numpy as np
import pytest
from gymnasium import wrappers
from hypothesis import given
from hypothesis import strategies as st

import canter
from canter.envs import GymWrapper
from canter.errors import InputError
from canter.training.api import evaluate, resume
from canter.training.runs.config import make_config, read_config
from canter.training.settings.keywords import Keywords
from canter.training.sources.envs import make_batch
from canter.training.sources.recipe import Recipe
from canter.training.tools.collect import collect
from tests import toy_envs
from tests.own_tasks import Doubled, Paying


@pytest.mark.parametrize("algorithm, workers", [("ppo", 0), ("ppo", 2), ("sac", 0)])
def test_every_later_command_makes_the_same_env(algorithm, workers, runs):
    around = [Doubled, partial(Doubled, times=5), "ClipReward(max_reward=25)"]
    run = runs(algorithm, env_kwargs={"pay": 3, "length": 9}, wrappers=around, max_episode_steps=2, workers=workers)
    resumed = resume(run, steps=128)
    assert {row["return"] for row in runs.rows(run) if "return" in row} == {50}
    assert resumed.summary["eval_return_mean"] == evaluate(run, episodes=2)["eval_return_mean"] == 50
    assert collect(run, steps=10)["return_mean"] == 50
    assert evaluate(run, episodes=1, env_kwargs={"pay": 1}, max_episode_steps=3)["eval_return_mean"] == 30
    assert evaluate(run, episodes=1, env=lambda: Paying(pay=0.5))["eval_return_mean"] == 10


def test_an_id_takes_arguments_and_a_longer_limit(runs):
    run = runs("a2c", "Pendulum-v1", env_kwargs="g=0", max_episode_steps=230)
    assert run.summary["eval_episode_length_mean"] == 230
    assert make_batch("Pendulum-v1", 1, recipe=Recipe({"g": 3.7})).envs[0].g == 3.7


def test_a_wrapper_without_a_name_is_asked_for_again(runs):
    run = runs("a2c", wrappers=lambda env: Doubled(env, 3))
    with pytest.raises(InputError, match="wrappers, <lambda>, has no name"):
        evaluate(run)
    assert evaluate(run, episodes=1, wrappers=[Doubled])["eval_return_mean"] == 8
    assert canter.load(run).act(np.float32([0, 0])).shape == (1,)


@pytest.mark.parametrize(
    "settings, earned",
    [
        ({"eval_env": "tests.own_tasks:Paying"}, 8),
        ({"eval_env": Paying, "eval_env_kwargs": {"length": 2}}, 4),
        ({"eval_env_kwargs": {"length": 2}}, 12),
    ],
)
@pytest.mark.parametrize("algorithm", ["ppo", "iql"])
def test_evaluation_elsewhere(algorithm, settings, earned, runs):
    run = runs(algorithm, env_kwargs={"pay": 3}, wrappers=Doubled, eval_every=3, **settings)
    assert {row["eval_return"] for row in runs.rows(run) if "eval_return" in row} == {earned}
    assert run.summary["eval_return_mean"] == evaluate(run, episodes=2)["eval_return_mean"] == earned
    assert collect(run, steps=8)["return_mean"] == 24


@pytest.mark.parametrize(
    "env, settings, cause",
    [
        (Paying, {"env_kwargs": {"pya": 1}}, "env_kwargs do not fit Paying.*'pya'"),
        ("Pendulum-v1", {"env_kwargs": {"gravity": 1}}, "env_kwargs do not fit Pendulum-v1.*'gravity'"),
        (Paying(), {"env_kwargs": {"pay": 1}}, "made already"),
        (Paying, {"env_kwargs": {"note": object()}}, "write a function"),
        (Paying, {"env_kwargs": "pay"}, "NAME=VALUE"),
        (Paying, {"env_kwargs": "pay=3,7"}, "with a point in a number"),
        (Paying, {"env_kwargs": 'note="a'}, "with its quotes closed"),
        (Paying, {"wrappers": ["ClipRewards"]}, "Did you mean 'ClipReward'"),
        (Paying, {"wrappers": ["TimeLimit"]}, "does not take this env.*max_episode_steps"),
        (Paying, {"wrappers": [lambda env: None]}, "must return an env"),
        (Paying, {"eval_env": "CartPole-v1"}, "does not fit"),
        (lambda: gymnasium.make_vec("Pendulum-v1", 2), {"frame_stack": 2}, "not available for a vector env"),
    ],
)
def test_what_cannot_be_done_is_said_before_training(env, settings, cause, runs, tmp_path):
    with pytest.raises(InputError, match=cause):
        runs("a2c", env, **settings)
    assert not (tmp_path / "runs").exists()


@pytest.mark.parametrize(
    "text, meant",
    [
        ("g=3.7", {"g": 3.7}),
        (
            ["a=1", "name=8x8", "on=true", "off=False", "mode=None"],
            {"a": 1, "name": "8x8", "on": True, "off": False, "mode": None},
        ),
        ("size=(3, 4), word=left", {"size": (3, 4), "word": "left"}),
        ("a=1 path=/data/my.xml", {"a": 1, "path": "/data/my.xml"}),
        ('{"a": [1, 2]}', {"a": [1, 2]}),
        ("id=Foo-v0", {"id": "Foo-v0"}),
    ],
)
def test_arguments_as_they_are_typed(text, meant):
    assert Keywords.of(text) == meant


LEAVES = st.none() | st.booleans() | st.integers(-99, 99) | st.floats(-1e9, 1e9) | st.text(max_size=4)
VALUES = st.recursive(
    LEAVES,
    lambda inner: (
        st.lists(inner, max_size=2) | st.tuples(inner) | st.dictionaries(st.text(max_size=2), inner, max_size=2)
    ),
    max_leaves=4,
)


@given(st.dictionaries(st.sampled_from(["a", "lambda", "b c"]), VALUES))
def test_a_run_records_its_arguments_exactly(tmp_path_factory, arguments):
    path = tmp_path_factory.getbasetemp() / "config.toml"
    path.write_text(make_config("ppo", "E-v0", overrides={"env_kwargs": arguments}).as_toml(), "utf-8")
    assert read_config(path).settings.env_kwargs == arguments


@pytest.mark.parametrize("make", [Paying, lambda: GymWrapper(Paying())])
def test_frames_are_stacked_as_gymnasium_does(make):
    ours = make_batch(make, 1, recipe=Recipe(frame_stack=3, max_episode_steps=3))
    theirs = make_batch(lambda: wrappers.FrameStackObservation(wrappers.TimeLimit(Paying(), 3), 3), 1)
    played = [env.rollout(7, break_when_any_done=False) for env in (ours, theirs)]
    for key in ("observation", ("next", "observation")):
        assert played[0][key][..., 0].tolist() == played[1][key][..., 0].tolist()


@pytest.mark.parametrize(
    "algorithm, make", [("sac", Paying), ("bc", Paying), ("dqn", toy_envs.Masked), ("ppo", toy_envs.Masked)]
)
def test_an_agent_takes_stacks_or_stacks_frames_itself(algorithm, make, runs):
    agent = canter.load(runs(algorithm, make, frame_stack=3))
    for seed in (0, 1):
        plain, stacked = make(), Recipe(frame_stack=3).wrap(make())
        frame, stack = plain.reset(seed=seed)[0], stacked.reset(seed=seed)[0]
        agent.reset()
        for _ in range(4):
            action = agent.act(frame)
            assert action == agent.act(stack)
            frame, stack = plain.step(action)[0], stacked.step(action)[0]


def test_only_evaluation_may_bound_the_observations_otherwise(runs):
    class Wider(Paying):
        observation_space = gymnasium.spaces.Box(0, 200, (2,))

    with pytest.warns(UserWarning, match="other bounds than the policy was trained in"):
        run = runs("a2c", eval_env=Wider, eval_env_kwargs={"length": 150})
    assert run.summary["eval_return_mean"] == 150
    with pytest.raises(InputError, match="does not fit the run"):
        resume(run, env=Wider, eval_env="", eval_env_kwargs={}, steps=128)


def test_a_run_cannot_choose_where_to_film(runs):
    path = runs("a2c", eval_episodes=0).path / "config.toml"
    path.write_text(path.read_text().replace("wrappers = []", """wrappers = ["RecordVideo(video_folder='x')"]"""))
    with pytest.raises(InputError, match="is not run unasked"):
        evaluate(path.parent)


def test_a_compiled_env_takes_a_limit_and_a_stack(runs):
    run = runs("a2c", "compiled:Pendulum-v1", frame_stack=2, max_episode_steps=5)
    assert run.summary["eval_episode_length_mean"] == 5
    assert runs.weights(run)["actor.layers.0.weight"].shape == (8, 6)


@pytest.mark.parametrize("algorithm", ["a2c", "dqn"])
def test_a_stack_of_choices_runs_as_a_graph(algorithm, runs, recwarn):
    runs(algorithm, "FrozenLake-v1", frame_stack=2, graphs=True, eval_episodes=0)
    assert not [each for each in recwarn if "eagerly" in str(each.message)]


@pytest.mark.parametrize(
    "old, new",
    [
        ('env = "tests.own_tasks:Paying"', 'env = "importing:mkdir"'),
        ('eval_env = ""', 'eval_env = "importing:mkdir"'),
        ("wrappers = []", 'wrappers = ["importing:mkdir"]'),
    ],
)
def test_a_run_cannot_call_what_a_users_module_only_imports(old, new, runs, tmp_path, monkeypatch):
    run = runs("a2c", eval_episodes=0)
    (tmp_path / "importing.py").write_text("from os import mkdir")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.chdir(tmp_path)
    text = (run.path / "config.toml").read_text().replace(old, new)
    (run.path / "config.toml").write_text(text.replace("[eval_env_kwargs]", '[eval_env_kwargs]\npath = "made"'))
    with pytest.raises(InputError, match="standard library and is not run unasked"):
        evaluate(run)
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize("eval_env", [None, Paying])
def test_an_evaluation_honours_all_the_arguments_that_it_is_given(eval_env, runs):
    run, shorter = runs("a2c", eval_env=eval_env), {"eval_env_kwargs": {"length": 3}}
    assert evaluate(run, episodes=1, env=Paying, **shorter)["eval_return_mean"] == 3
    assert evaluate(run, episodes=1, env_kwargs={"pay": 7}, **shorter)["eval_return_mean"] == 21
    with pytest.raises(InputError, match="takes no env_kwargs"):
        evaluate(run, env=Paying(), **shorter)
    with pytest.raises(InputError, match="Give one of them"):
        evaluate(run, env=Paying, eval_env=Paying)


def test_an_evaluation_that_cannot_work_is_refused_before_training(runs, tmp_path):
    class Unbounded(Paying):
        observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (2,))

    with pytest.raises(InputError, match="NormalizeObservation"):
        runs("a2c", lambda: wrappers.NormalizeObservation(Unbounded()), eval_env=Unbounded)
    with pytest.raises(InputError, match="prise"):
        runs("ppo", pytest.importorskip("tests.toy_games").Doors, eval_env_kwargs={"prise": 2})
    assert not (tmp_path / "runs").exists()


def test_wrappers_are_told_the_limit_that_replaces_the_envs_own():
    env = gymnasium.make("Pendulum-v1")
    assert env.spec.max_episode_steps == 200
    assert Recipe(wrappers=[("aware", wrappers.TimeAwareObservation)], max_episode_steps=7).wrap(env).max_timesteps == 7
