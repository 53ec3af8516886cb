import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import canter
from canter.errors import InputError
from canter.training.algorithms.registry import find_algorithm
from canter.training.runs import config
from canter.training.runs.config import make_config, read_config
from canter.training.settings.base import changed


def from_file(tmp_path, text, encoding="utf-8", **overrides):
    (tmp_path / "c.toml").write_bytes(text.encode(encoding))
    return make_config("ppo", "CartPole-v1", "zoo", tmp_path / "c.toml", overrides).settings


def test_flags_beat_the_file_which_beats_the_preset(tmp_path):
    settings = from_file(tmp_path, "lr = 0.5\nseed = 3", lr="0.25")
    assert (settings.lr, settings.seed, settings.epochs) == (0.25, 3, 20)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("count", ["1e6", "1_000_000", "1000000.0", '"1e6"'])
def test_files_as_people_save_them(tmp_path, encoding, count):
    settings = from_file(tmp_path, f"# café\r\nsteps = {count}\r\n\r\nNum-Envs = 2\r\nhidden = [8, 4]", encoding)
    assert (settings.steps, settings.num_envs, settings.hidden) == (1_000_000, 2, (8, 4))


@pytest.mark.parametrize(
    "text, message",
    [
        ("epoch = 3", r"c\.toml: Unknown setting 'epoch'. Did you mean 'epochs'"),
        ("steps = 1\nlr = 0,5", "line 2"),
        ("steps =\xa01\nseed = 1", r"in 'steps =\\xa01'"),
        ("seed = 1\nanneal = False", "in 'anneal = False'.*anneal = false"),
        ("seed = 1\nhidden = [3,\n", r"in 'hidden = \[3,'"),
        ("[ppo]\nlr = 1", "without a heading"),
        ("[env_kwarg]\ng = 1", "Did you mean 'env_kwargs'"),
        ("seeds = [1, 2]", "Give --seeds"),
        ("steps = true", "whole number"),
        ("lr = nan", "must be a number"),
        ("anneal = 3", "true or false"),
        ("num_envs = 1\nnum-envs = 2", "twice"),
        ("env = 'Acrobot-v1'", "is for the env 'Acrobot-v1'"),
        ("format = 2", "format version 2.*Upgrade"),
    ],
)
def test_mistakes_are_named(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        from_file(tmp_path, text)


@pytest.mark.parametrize(
    "algorithm, name, value, more", [("ppo", "ray", "head:6379", ""), ("grpo", "reward", "a:b", "prompts = 'p.txt'")]
)
def test_a_file_chooses_no_code_and_no_cluster(tmp_path, algorithm, name, value, more):
    (file := tmp_path / "c.toml").write_text(f"{name.upper()} = '{value}'\n{more}")
    with pytest.raises(InputError, match=f"sets {name} to '{value}'.*Give --{name} yourself"):
        make_config(algorithm, "x", file=file)
    assert getattr(make_config(algorithm, "x", file=file, overrides={name: value}).settings, name) == value


@given(
    env=st.text(),
    lr=st.floats(0, 1e300),
    hidden=st.lists(st.integers(1, 999), max_size=3),
    anneal=st.booleans(),
)
def test_a_config_round_trips(tmp_path, env, lr, hidden, anneal):
    made = make_config("ppo", env, overrides={"lr": lr, "hidden": hidden, "anneal": anneal})
    (tmp_path / "config.toml").write_text(made.as_toml(), encoding="utf-8")
    assert read_config(tmp_path / "config.toml") == made


def test_every_preset_is_valid():
    files = list((config.Path(config.__file__).parents[1] / "algorithms" / "presets").glob("*.toml"))
    assert files
    for path in files:
        for preset, tables in config.read_toml(path).items():
            for env in tables:
                values = config.preset_values(path.stem, env.replace("[45]", "5"), preset)
                settings = changed(find_algorithm(path.stem, env).settings(), values)
                assert all(
                    getattr(settings, name) in (value, tuple(np.atleast_1d(value))) for name, value in values.items()
                )


def test_what_a_file_says_stands_though_it_is_the_default(tmp_path):
    def made(text, **overrides):
        (tmp_path / "c.toml").write_text(text)
        return make_config("ppo", "E", file=tmp_path / "c.toml", overrides=overrides)

    assert made("normalize_observations = true", encoder="m:f").settings.normalize_observations
    (tmp_path / "config.toml").write_text(made("hidden = [3]").as_toml())
    own = made("hidden = [64, 64]\nlog_std_init = -0.5", init=tmp_path)
    assert (own.settings.hidden, own.settings.init_skip) == ((64, 64), ("log_std",))
    assert made(own.as_toml()) == own
    own = made("", encoder="m:f", normalize_observations=True)
    assert made(own.as_toml(), encoder="m:f") == own
    # A run that had neither has not chosen against them.
    plain = made("").as_toml()
    assert not made(plain, encoder="m:f").settings.normalize_observations
    assert made(plain, init=tmp_path).settings.hidden == (3,)


@pytest.mark.parametrize(
    "text, more, message",
    [
        ("# lr = 1", {}, "sets nothing"),
        ("env_kwargs = {slippery = 'false', map = '8x8'}", {}, "slippery = 'false' in quotes"),
        ("env_kwargs.g = '3.7'", {"seeds": [0], "jobs": 1}, "g = '3.7' in quotes"),
        ("env_kwargs = {g = 1, m = 1}", {"env_kwargs": "m=2"}, "has g in env_kwargs, which --env-kwargs replaces"),
    ],
)
def test_what_a_file_does_not_do_is_said(tmp_path, text, more, message):
    (file := tmp_path / "c.toml").write_text(text)
    with pytest.warns(UserWarning, match=message) as told, pytest.raises(InputError, match="Unknown env"):
        canter.train("ppo", "Nowhere-v0", config=file, out=tmp_path / "run", **more)
    assert len(told) == 1


def test_a_file_names_only_true_wrappers_of_gymnasiums(tmp_path):
    good, bad = from_file(tmp_path, "wrappers = ['ClipAction', 'gymnasium.wrappers.common:deepcopy']").wrappers
    assert good.function("wrappers").__name__ == "ClipAction"
    with pytest.raises(InputError, match=r"c\.toml names .* not run unasked"):
        bad.function("wrappers")


@pytest.mark.parametrize(
    "typed, meant",
    [("[a, b]", ("a", "b")), ("a force[0]", ("a", "force[0]")), (["a,", "top speed"], ("a", "top speed"))],
)
def test_names_keep_their_own_brackets_and_spaces(typed, meant):
    assert make_config("ppo", "E-v0", overrides={"info_keys": typed}).settings.info_keys == meant


def test_none_switches_a_setting_off_but_is_no_seed():
    off = dict.fromkeys(["target_kl", "clip_value", "init", "max_episode_steps"])
    assert make_config("ppo", "E-v0", overrides=off).settings == make_config("ppo", "E-v0").settings
    with pytest.raises(InputError, match="seed must be a whole number"):
        make_config("ppo", "E-v0", overrides={"seed": None})


def test_a_long_run_of_ppo_takes_a_longer_trace_unless_something_says_otherwise(tmp_path):
    def trace(env="Mine-v0", file=None, **settings):
        return make_config("ppo", env, "default", file, settings).settings.gae_lambda

    assert (trace(steps=499_999), trace(steps=500_000)) == (0.95, 0.98)
    assert trace(steps=500_000, gae_lambda=0.95) == 0.95
    assert trace("HalfCheetah-v5", steps=500_000) == trace("HalfCheetah-v5", steps=1000)
    (tmp_path / "mine.toml").write_text("gae_lambda = 0.95\n")
    assert trace(file=tmp_path / "mine.toml", steps=500_000) == 0.95


def test_a_batch_size_that_is_given_replaces_a_presets_minibatches():
    assert make_config("ppo", "Mine-v0", "rsl_rl").settings.minibatches
    assert not make_config("ppo", "Mine-v0", "rsl_rl", None, {"batch_size": 8}).settings.minibatches
