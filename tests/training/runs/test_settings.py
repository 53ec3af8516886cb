"""A setting takes effect, or the user is told: when it is given, given twice, or edited after training."""

import dataclasses
import re
import sys
import warnings
from pathlib import Path

import pytest
import torch

import canter
from canter.cli.main import main
from canter.cli.parser import build, parse
from canter.data import LazyTensorStorage, MultiStep, TensorDictReplayBuffer, load_buffer
from canter.errors import InputError
from canter.training.algorithms.dqn import DQN
from canter.training.algorithms.registry import summaries
from canter.training.api import evaluate, resume
from canter.training.runs.folder import RunFolder
from tests.make_fixtures import ENVS, GAMES, GRPO, GRU, LSTM, OFF, OFFLINE, ON, PPO, ROUNDS, furnish
from tests.own_tasks import Dense
from tests.training.algorithms.test_graphs import weights

QUICK = {"graphs": False, "eval_episodes": 0}
SHORT = {**OFF, **QUICK, "steps": 32, "warmup_steps": 8, "rollout_steps": 4}
BASES = {
    "ppo": (ENVS + "continuous", {**PPO, **QUICK, "steps": 32}),
    "ppo-groups": (GAMES, {**PPO, **QUICK, "steps": 96, "central_critic": True, "epochs": 1, "batch_size": 16}),
    **{name: (ENVS + "continuous", {**ON, **QUICK, "steps": 32}) for name in ("a2c", "reinforce")},
    "dqn": (ENVS + "masked_pair", {**SHORT, "target_interval": 16, "lr": 0.3, "exploration_fraction": 1.0}),
    **dict.fromkeys(("ddpg", "td3", "sac"), (ENVS + "continuous", SHORT)),
    **dict.fromkeys(("tqc", "xqc"), (ENVS + "continuous", SHORT)),
    "crossq": (ENVS + "continuous", {name: value for name, value in SHORT.items() if name != "tau"}),
    "sac-discrete": (ENVS + "masked_pair", SHORT),
    "sac-goals": (ENVS + "goals", {**SHORT, "her": True}),
    "sac-memory": (ENVS + "continuous", {**SHORT, **LSTM, "burn_in": 1}),
    "ppo-memory": (ENVS + "continuous", {**PPO, **QUICK, **GRU, "steps": 32}),
    "pqn": (ENVS + "masked_pair", {**ROUNDS, **QUICK, "steps": 64, "lr": 0.3, "exploration_fraction": 1.0}),
    "redq": (ENVS + "continuous", {**SHORT, "critics": 3, "actor_delay": 2}),
    **{name: (ENVS + "continuous", {**OFFLINE, **QUICK, "steps": 3}) for name in ("iql", "bc", "td3_bc")},
    "cql": (ENVS + "continuous", {**OFFLINE, **QUICK, "steps": 3, "sampled_actions": 2}),
    "grpo": ("inputs/model", {**GRPO, "eval_episodes": 0, "epochs": 2}),
}
# They say where and how a run is carried out, evaluated and recorded, and have tests of their own.
ELSEWHERE = {
    *("device", "threads", "graphs", "compile", "workers", "ray", "restarts", "worker_timeout", "micro_batch_tokens"),
    *("learners", "actor_keys", "critic_keys"),
    *("eval_every", "eval_episodes", "eval_max_steps", "eval_prompts", "checkpoint_seconds", "tensorboard", "wandb"),
    *("dataset", "prompts", "reward", "tools", "call_workers", "call_timeout", "log_samples"),
    *("init", "hook", "env_kwargs", "wrappers", "eval_env", "eval_env_kwargs", "info_keys"),
}
OTHER = {"hidden": (3,), "max_grad_norm": 1e-3, "buffer_size": 16, "critic_agents": 1, "prefill": "a", "seed": 1}
OTHER |= {"clip_epsilon": 1e-3, "target_noise_clip": 0.01, "target_interval": 8, "target_critics": 1}
OTHER |= {"actor_hidden": (3,), "critic_hidden": (3,), "encoder": Dense, "max_episode_steps": 2, "target_kl": 1e-12}
OTHER |= {"best_metric": "success", "clip_value": 1e-6}
NEEDS = {"priority_alpha": "prioritized", "priority_beta": "prioritized", "lora_rank": "lora"}
OTHER |= {"renorm_after": 1, "quantiles": 3, "minibatches": 3, "desired_kl": 1e-3}
OTHER |= {"reward_weights": (-1,), "system_prompt": "a", "chat_template_kwargs": {"mood": 1}, "lr_warmup_steps": 1}
OTHER |= {"clip_epsilon_high": 1e-3, "max_turns": 1}


@pytest.fixture(autouse=True)
def _in_scratch(tmp_path, monkeypatch):
    furnish(tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))


def another(field, value):
    if field.name in OTHER or field.metadata["choices"]:
        return OTHER.get(field.name) or next(choice for choice in field.metadata["choices"] if choice != value)
    return not value if field.type is bool else 2 * value if field.type is int else value / 2 or 0.1


@pytest.mark.parametrize("name", BASES)
def test_every_setting_changes_what_is_learnt_or_is_named(name):
    env, base = BASES[name]

    def learnt(**changes):
        with warnings.catch_warnings(record=True) as told:
            warnings.simplefilter("always")
            try:
                run = canter.train(name.partition("-")[0], env, **{**base, **changes})
            except InputError as error:
                return None, None, str(error)
        values = [tensor.tolist() for group in weights(run) for tensor in group.values()]
        return RunFolder(run).config().settings, values, " ".join(str(warning.message) for warning in told)

    settings, usual, said = learnt()
    assert (said, learnt()[1]) == ("", usual)
    ignored = []
    for field in (field for field in dataclasses.fields(settings) if field.name not in ELSEWHERE):
        needed = {NEEDS[field.name]: True} if field.name in NEEDS else {}
        if field.name == "anneal" and "dataset" in base:
            needed = {"steps": 21}  # The rate falls between rounds of 20.
        if field.name == "dynamic_sampling":
            needed = {"max_new_tokens": 1, "group_size": 2}  # So that some groups have equal rewards.
        if field.name == "target_kl":
            needed = {"epochs": 3}  # The first step has no KL, and the last has none after it to leave out.
        _, values, said = learnt(**needed, **{field.name: another(field, getattr(settings, field.name))})
        if values in (None, learnt(**needed)[1] if needed else usual) and field.name not in said:
            ignored.append(field.name)
    assert not ignored


def test_every_algorithm_is_among_those():
    assert set(summaries()) <= BASES.keys()


@pytest.mark.parametrize(
    "name, changes, message",
    [
        ("dqn", {"priority_alpha": 0.5}, "priority_alpha has no effect without prioritized"),
        ("ddpg", {"noise": 0, "noise_type": "ou"}, "noise_type has no effect without noise"),
        ("a2c", {"hidden": (), "activation": "relu"}, "activation has no effect without hidden"),
        ("a2c", {"worker_timeout": 5}, "worker_timeout has no effect without workers"),
        ("ppo", {"batch_size": 17}, "batch_size has no effect beyond the 16 samples"),
        ("ppo-groups", {"central_critic": False, "critic_agents": 2}, "critic_agents has no effect without central"),
        ("grpo", {"epochs": 1, "clip_epsilon": 0.1}, "clip_epsilon has no effect with epochs = 1"),
        ("grpo", {"loss_type": "cispo", "clip_epsilon": 0.1}, "clip_epsilon has no effect on cispo"),
        ("dqn", {"warmup_steps": 32}, "untrained: the run ended within its warm-up"),
        ("dqn", {"n_steps": 17}, "untrained: no env has taken n_steps = 17"),
        ("sac", {"updates_per_step": 0.01}, "untrained: .* earn none at updates_per_step = 0.01"),
        ("td3", {"actor_delay": 7}, "untrained: its 6 gradient steps are fewer than actor_delay = 7"),
        ("grpo", {"reward": "tests.toy_models:constant"}, "untrained: all the replies .* the same reward"),
    ],
)
def test_what_has_no_effect_is_said(name, changes, message):
    env, base = BASES[name]
    with pytest.warns(UserWarning, match=message):
        run = canter.train(name.partition("-")[0], env, **{**base, **changes})
    assert ("untrained" in run.summary) == message.startswith("untrained")


def test_the_command_does_not_say_trained_without_an_update(capsys):
    command = "train dqn CartPole-v1 --out run --steps 128 --warmup-steps 128 --no-graphs --eval-episodes 0"
    with pytest.warns(UserWarning, match="untrained"):
        assert main(command.split()) == 0
    assert re.search(r"^Took 128 steps in .* with no update", capsys.readouterr().out, re.MULTILINE)
    assert main(["resume", "run", "--steps", "200"]) == 0
    assert "Trained for" in capsys.readouterr().out


def test_each_round_of_an_annealed_run_has_the_rate_of_its_start(monkeypatch):
    rates, update = [], DQN.update
    monkeypatch.setattr(DQN, "update", lambda dqn, *rest: rates.append(float(dqn.optimizer.lr)) or update(dqn, *rest))
    canter.train(
        "dqn", ENVS + "discrete", **{**SHORT, "lr": 0.4, "warmup_steps": 0, "updates_per_step": 1 / 8, "n_steps": 3}
    )
    assert rates == pytest.approx([0.4, 0.3, 0.2, 0.1])


@pytest.mark.parametrize(
    "words, kept",
    [
        ("train ppo E --lr 1 --lr 2", {"lr": "2"}),
        ("train ppo E --hidden 1 2 --hidden 3", {"hidden": ["3"]}),
        ("train ppo E --anneal --no-anneal", {"anneal": False}),
        ("resume run --steps 1 --steps 2", {"steps": "2"}),
        ("eval run --episodes 1 --episodes 2", {}),
    ],
)
def test_a_repeated_flag_is_told_of(words, kept):
    with pytest.warns(UserWarning, match="is given twice: .* is used, and .* is not"):
        assert parse(words.split()).settings == kept


def test_a_second_reward_is_added():
    assert parse(["train", "grpo", "--reward", "a:b", "model", "--reward", "a:c"]).settings == {
        "reward": ["a:b", "a:c"]
    }


def test_the_manual_names_every_flag_that_is_not_an_algorithms_own():
    manual = (Path(__file__).parents[3] / "docs" / "cli.md").read_text()
    sections = {part.split()[0].strip("`"): part for part in manual.split("\n## `canter ")[1:]}
    for name, command in build()[1].items():
        flags = set(command.flags()) - {"-h", "--help"}
        assert (name, flags - set(re.findall(r"--[a-z-]+", sections[name]))) == (name, set())


def edit(line):
    path = Path("run/config.toml")
    text, count = re.subn(rf"(?ms)^{line.split()[0]} = (\[.*?\]|[^\n]*)", line, path.read_text())
    assert count == 1
    assert text != path.read_text()
    path.write_text(text)


@pytest.mark.parametrize(
    "name, line",
    [
        ("ppo", 'activation = "relu"'),
        ("ppo", "normalize_observations = false"),
        ("ppo-groups", 'activation = "relu"'),
        ("td3", "hidden = [4, 5]"),
        ("td3", 'noise_type = "ou"'),
        ("bc", 'activation = "relu"'),
        ("grpo", "lora = true"),
        ("grpo", "max_new_tokens = 1"),
    ],
)
def test_an_edited_config_leaves_the_policy_as_it_was_trained(name, line):
    env, settings = BASES[name]
    canter.train(name.partition("-")[0], env, out="run", **settings)
    before, setting = evaluate("run", episodes=2), line.split()[0]
    edit(line)
    with pytest.warns(UserWarning, match=f"was trained with {setting} = "):
        assert evaluate("run", episodes=2) == before
    if setting != "max_new_tokens":
        with pytest.raises(InputError, match=f"{setting} = .* cannot change within a run"):
            resume("run", steps=200)


def test_edits_that_resuming_refuses_takes_up_or_finds_too_late():
    canter.train("sac", ENVS + "continuous", out="run", **{**SHORT, "n_steps": 2})
    config = (path := Path("run/config.toml")).read_text()
    for line in ("gamma = 0.5", "n_steps = 1", "buffer_size = 80", "critics = 3"):
        edit(line)
        with pytest.raises(InputError, match=f"trained with {line.split()[0]} = "):
            resume("run", steps=40)
        path.write_text(config)
    before = weights("run")[0]
    edit("lr = 0.0"), edit("alpha = 0.5")
    with pytest.warns(UserWarning, match="alpha = 1.0, not 0.5. It counts only as a run starts"):
        after = weights(resume("run", steps=40))[0]
    assert all(torch.equal(before[name], after[name]) for name in before if name.startswith(("actor", "critics")))


def test_another_algorithm_in_the_config_is_refused():
    canter.train("ddpg", ENVS + "continuous", out="run", **SHORT)
    edit('algorithm = "td3"')
    with pytest.raises(InputError, match=r"trained by ddpg, but config\.toml names td3"):
        canter.load("run")


def test_resumes_flags_hold_for_later_commands():
    canter.train("a2c", ENVS + "continuous", out="run", **BASES["a2c"][1])
    Path("other.py").write_text("from tests.fixture_envs import continuous as make")
    assert main(["resume", "run", "--env", "other:make", "--steps", "48", "--graphs"]) == 0
    config = RunFolder("run").config()
    assert (config.env, config.settings.steps, config.settings.graphs) == ("other:make", 48, True)
    with pytest.warns(UserWarning, match="has taken its 48 steps"):
        resume("run")


def test_a_dataset_of_summed_rewards_is_held_to_its_gamma():
    def train(dataset, gamma):
        return canter.train("iql", ENVS + "continuous", **{**BASES["iql"][1], "dataset": dataset, "gamma": gamma})

    buffer = TensorDictReplayBuffer(storage=LazyTensorStorage(30))
    buffer.extend(MultiStep(0.5, 3)(load_buffer("inputs/continuous")[:].exclude("index")))
    buffer.dumps("spans")
    run = canter.train("sac", ENVS + "continuous", **{**SHORT, "n_steps": 2, "gamma": 0.5})
    for dataset in ("spans", RunFolder(run).checkpoints()[-1] / "replay"):
        assert train(dataset, 0.5).summary["steps"] == 3
        with pytest.raises(InputError, match=r"with gamma = 0\.5, and this run has gamma = 0\.9\. Give --gamma 0\.5"):
            train(dataset, 0.9)
