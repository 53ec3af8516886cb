"""Stable-Baselines3's names lead to Canter's, and the zoo's presets can be trained with."""

import re
from fnmatch import fnmatchcase
from pathlib import Path

import gymnasium
import pytest

import canter
from canter.cli.parser import parse
from canter.errors import InputError
from canter.training.algorithms import registry
from canter.training.runs.config import make_config, read_toml
from canter.training.settings.sb3 import NAMES

ALGORITHMS = ("ppo", "a2c", "dqn", "ddpg", "td3", "sac")
DISCRETE = "CartPole-v1 Acrobot-v1 MountainCar-v0 LunarLander-v3"
CONTINUOUS = "Pendulum-v1 MountainCarContinuous-v0 LunarLanderContinuous-v3 BipedalWalker-v3 BipedalWalkerHardcore-v3 "
CONTINUOUS += "Ant-v5 HalfCheetah-v5 Hopper-v5 Humanoid-v5 Swimmer-v5 Walker2d-v5"
OTHERS = "CarRacing-v3 HumanoidStandup-v5 InvertedPendulum-v5 InvertedDoublePendulum-v5 Reacher-v5"
COVERED = {"ppo": f"{DISCRETE} {CONTINUOUS} {OTHERS}", "a2c": f"{DISCRETE} {CONTINUOUS}", "dqn": DISCRETE}


@pytest.mark.parametrize(
    "algorithm, theirs, ours",
    [
        ("ppo", "learning_rate", "lr"),
        ("ppo", "n_epochs", "epochs"),
        ("ppo", "ent_coef", "entropy_coeff"),
        ("sac", "ent_coef", "alpha"),
        ("a2c", "n_steps", "rollout_steps"),
        ("dqn", "total_timesteps", "steps"),
        ("dqn", "target_update_interval", "target_interval"),
        ("sac", "target_update_interval", "tau"),
        ("td3", "gradient_steps", "updates_per_step"),
        ("td3", "policy_kwargs", "hidden"),
        ("ppo", "net_arch", "actor_hidden"),
    ],
)
def test_as_a_keyword_a_flag_or_in_a_file(algorithm, theirs, ours, tmp_path):
    with pytest.raises(InputError, match=rf"'{theirs}'.*Stable-Baselines3.* {ours}\b"):
        canter.train(algorithm, "E", **{theirs: 1})
    (file := tmp_path / "c.toml").write_text(f"{theirs.upper()} = 1")
    with pytest.raises(InputError, match=rf"c\.toml.* {ours}\b"):
        make_config(algorithm, "E", file=file)
    for command in ("train", "tune"):
        with pytest.raises(InputError, match=rf" --{ours.replace('_', '-')}\b"):
            parse([command, algorithm, "E", f"--{theirs}", "1"])


@pytest.mark.parametrize(
    "command, message",
    [
        ("train ppo --env CartPole-v1", "without names"),
        ("train ppo E -n 1000", "Here it is --steps"),
        ("train ppo E --clip-reward 10", "VecNormalize"),
        ("train ppo E --anneal False", "give --no-anneal"),
        ("tune ppo E --study-name x", "--out"),
        ("eval run --render", "give --video"),
        ("eval run --zzz", "Choose from: --help, --env, "),
        ("resume run --gamma 0.9", "edit it in the run's config.toml"),
    ],
)
def test_habits_of_the_zoos_command_line(command, message):
    with pytest.raises(InputError, match=message):
        parse(command.split())


def test_advice_names_only_settings_that_the_algorithm_has():
    named = {name for advice in NAMES.values() for text in advice for name in re.findall(r"{(\w+)}", text)}
    assert named - registry.built_in_settings() == {"episodes", "best", "video"}  # Arguments of evaluation.
    for algorithm in ALGORITHMS:
        for name in NAMES.keys() - canter.settings(algorithm).keys():
            with pytest.raises(InputError, match=r"Stable-Baselines3's name\. [^{`]+$"):
                make_config(algorithm, "E", overrides={name: 1})
    with pytest.raises(InputError, match="no counterpart"):
        make_config("dqn", "E", overrides={"ent_coef": 1})


def test_n_steps_is_the_same_off_policy():
    assert make_config("sac", "E", overrides={"n_steps": 3}).settings.n_steps == 3


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_the_zoo_covers_what_the_manual_says(algorithm):
    envs = COVERED.get(algorithm, CONTINUOUS).split()
    tables = read_toml(Path(registry.__file__).parent / "presets" / f"{algorithm}.toml")["zoo"].keys() - {"all"}
    assert [sum(fnmatchcase(env, pattern) for pattern in tables) for env in envs] == [1] * len(tables)
    for env in envs:
        assert env in gymnasium.registry
        assert make_config(algorithm, env, "zoo").settings.steps >= 20_000


def test_a_translation():
    # train_freq: 16, gradient_steps: 8 and SB3's plain DQN. Then log_std_init: -2, where the bounds are 0.4.
    settings = make_config("dqn", "MountainCar-v0", "zoo").settings
    assert (settings.rollout_steps, settings.updates_per_step, settings.n_steps, settings.double) == (16, 0.5, 1, False)
    assert make_config("ppo", "Humanoid-v5", "zoo").settings.log_std_init == pytest.approx(-2 + 0.916, abs=0.01)


def test_car_racing_is_wrapped(tmp_path):
    pytest.importorskip("Box2D")
    brief = {"steps": 8, "num_envs": 1, "rollout_steps": 8, "epochs": 1, "graphs": False, "eval_episodes": 0}
    run = canter.train("ppo", "CarRacing-v3", preset="zoo", out=tmp_path, **brief)
    assert [spec.shape.numel() for spec in canter.load(run).task.observation_specs.values()] == [2 * 96 * 96]
