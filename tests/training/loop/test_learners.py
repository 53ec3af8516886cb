"""Several learners: the same weights as one, resuming with another number, and ranks that fail."""

import os
import shutil
import signal
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import psutil
import pytest
import torch

import canter
from canter.data import load_buffer
from canter.envs import WorkerError
from canter.errors import InputError
from canter.processes import ranks
from canter.training import api
from canter.training.runs.config import make_config
from canter.training.runs.folder import RunFolder
from tests import fixture_games, own_tasks, simulators
from tests.make_fixtures import ENVS, GAMES, GRPO, furnish

SMALL = {"hidden": (8,), "graphs": False, "num_envs": 4, "rollout_steps": 8}


def learn_share(batch, loop):
    """What a rank does with its envs' part of a batch."""
    own = {key: column.chunk(ranks.size())[ranks.rank()] for key, column in batch.items()}
    learner = loop.learners[""]
    for _ in range(3):
        if hasattr(loop, "replay"):
            learner.policy.observe(own)
            learner.update({key: column.flatten(0, 1) for key, column in own.items()}, True)
        else:
            learner.update(own)
    return {name: tensor.detach().clone() for name, tensor in learner.weights().items()}


@pytest.mark.parametrize(
    "algorithm, env, settings",
    [
        ("ppo", "continuous", {"batch_size": 32, "epochs": 3, "desired_kl": 0.01}),
        ("a2c", "masked", {}),
        ("dqn", "masked_pair", {"n_steps": 1}),
        ("ddpg", "continuous", {}),
    ],
)
def test_two_on_half_a_batch_each_learn_what_one_does_from_the_whole(algorithm, env, settings):
    def config(learners):
        return make_config(algorithm, ENVS + env, overrides={**SMALL, **settings, "lr": 0.01, "learners": learners})

    with api.started(config(1), ENVS + env) as loop:
        batch, first = loop.envs.collect(0).batches[""], loop.learners[""].weights()["actor.layers.0.weight"].clone()
        alone = learn_share(batch, loop)
    with api.started(config(2), ENVS + env) as team:
        leader, follower = team._everywhere(partial(learn_share, batch))
        ranks.told(None)
    assert (alone["actor.layers.0.weight"] - first).abs().max() > 0.01
    torch.testing.assert_close(leader, follower, rtol=0, atol=0)
    torch.testing.assert_close(leader, alone, rtol=1e-4, atol=1e-5)


def same_everywhere(training):
    sums = training._run.loop._everywhere(lambda loop: [x.double().sum().item() for x in loop.learnt_tensors()])
    assert sums[0] == sums[1]


@pytest.mark.parametrize(
    "algorithm, env, settings",
    [
        ("ppo", ENVS + "continuous", {"memory": "gru", "memory_size": 2, "target_kl": 1e-4}),
        ("ppo", GAMES, {"central_critic": True, "steps": 200}),
        ("pqn", ENVS + "discrete", {}),
        ("tqc", ENVS + "goals", {"her": True, "normalize_rewards": True, "prioritized": True, "steps": 96}),
    ],
)
def test_the_ranks_stay_alike(algorithm, env, settings, runs):
    run = runs(algorithm, env, learners=2, num_envs=2, hook=same_everywhere, graphs=True, **settings)
    assert "untrained" not in run.summary
    assert (
        canter.resume(run, learners=1, hook="", steps=run.summary["steps"] + 1).summary["steps"] > run.summary["steps"]
    )


def test_a_hook_reaches_every_rank(runs):
    def hook(training):
        assert training.call_envs("pay") == [1.0] * 4
        training.set(lr=0.0)
        with pytest.raises(InputError, match="no 'nothing'"):
            training.call_envs("nothing")
        same_everywhere(training)

    rows = runs.rows(runs("ppo", learners=2, num_envs=4, hook=hook, steps=128))
    assert [(row["step"], row["episodes"]) for row in rows] == [(64, 16), (128, 32)]


def test_replay_is_dealt_out_to_any_number_of_learners(runs):
    def rows(run):
        replay = RunFolder(run).checkpoints()[-1] / "replay"
        return [load_buffer(shard)[:]["observation"].flatten(0, 1) for shard in (replay, *replay.glob("learner-*"))]

    run = runs("sac", ENVS + "continuous", num_envs=1, steps=48)
    for learners, steps, sizes in [(2, 80, [40, 40]), (2, 96, [48, 48]), (1, 104, [104])]:
        before = {tuple(row) for shard in rows(run) for row in shard.tolist()}
        with pytest.warns(UserWarning, match="num_envs is 2") if learners == 2 else torch.no_grad():
            run = canter.resume(run, learners=learners, steps=steps)
        after = [tuple(row) for shard in rows(run) for row in shard.tolist()]
        assert [len(shard) for shard in rows(run)] == sizes
        assert before < set(after)
        assert len(set(after)) == steps


def test_a_language_model_learns_on_two_ranks(tmp_path, monkeypatch):
    pytest.importorskip("transformers")
    furnish(tmp_path)
    monkeypatch.chdir(tmp_path)
    run = canter.train("grpo", "inputs/model", learners=2, hook=same_everywhere, **GRPO)
    assert "untrained" not in run.summary
    assert (run.path / "model").is_dir()
    assert canter.resume(run, learners=1, hook="", reward=GRPO["reward"], steps=3).summary["steps"] == 3
    assert canter.resume(run, learners=2, reward=GRPO["reward"], steps=4).summary["steps"] == 4


def only_cats(prompt, response):
    return sum(map(ord, response)) * (prompt == "cat")


def test_ranks_sample_dynamically_in_step_though_one_has_nothing_to_learn_from(tmp_path, monkeypatch):
    pytest.importorskip("transformers")
    furnish(tmp_path)
    monkeypatch.chdir(tmp_path)
    recipe = {"dynamic_sampling": True, "dynamic_rounds": 2, "scale_rewards": "batch", "loss_type": "grpo"}
    settings = {**GRPO, **recipe, "prompts": ["cat", "dog", "bird", "ox"], "reward": only_cats}
    rows = []
    canter.train("grpo", "inputs/model", learners=2, hook=same_everywhere, callback=rows.append, **settings)
    assert [(row["groups_kept"], row["episodes"], row["grad_norm"] > 0) for row in rows] == [
        (1, 32, True),
        (1, 64, True),
    ]


class Failing(own_tasks.Paying):
    def __init__(self, how, rank=1):
        super().__init__()
        self.how, self.rank = how, rank

    def step(self, action):
        if self.episodes > 9 and ranks.rank() == self.rank:
            {
                "kill": lambda: os.kill(os.getpid(), signal.SIGKILL),
                "hang": lambda: time.sleep(60),
                "raise": lambda: 1 / 0,
            }[self.how]()
        return super().step(action)


@pytest.mark.parametrize(
    "how, message",
    [
        ("kill", "Learner 1 was killed by SIGKILL"),
        ("hang", "Learner 1 did not answer within"),
        ("raise", "Learner 1 raised ZeroDiv"),
    ],
)
def test_a_rank_that_fails_stops_all_with_its_reason_and_the_run_goes_on_from_its_checkpoint(how, message, tmp_path):
    settings = {
        **own_tasks.OFF,
        **SMALL,
        "steps": 400,
        "checkpoint_seconds": 0,
        "learner_timeout": 4,
        "eval_episodes": 0,
    }
    pids = []

    def hook(training):
        pids[:] = training._run.loop._everywhere(lambda _: os.getpid())

    with pytest.raises(WorkerError, match=message):
        canter.train("sac", partial(Failing, how), learners=2, out=tmp_path, hook=hook, **settings)
    assert not psutil.pid_exists(pids[1])
    assert RunFolder(tmp_path).latest()[1]["steps"] == 160
    assert canter.resume(tmp_path, env=own_tasks.Paying, hook="", learners=1, steps=192).summary["steps"] == 192


def test_an_env_that_cannot_be_made_or_sent_says_so(runs):
    with pytest.raises(InputError, match="Unknown env"):
        runs("ppo", "Nothing-v0", learners=2)
    with pytest.raises(InputError, match="not available for offline"):
        runs("bc", learners=2)


def test_the_same_run_works_under_torchrun(tmp_path):
    def torchrun(*words):
        launch = [
            sys.executable,
            "-m",
            "torch.distributed.run",
            "--nproc-per-node=2",
            "--rdzv-backend=c10d",
            "--rdzv-endpoint=127.0.0.1:0",
            "--local-addr=127.0.0.1",
        ]
        variables = {**os.environ, "GLOO_SOCKET_IFNAME": "lo", "PYTHONPATH": os.pathsep.join(sys.path)}
        done = subprocess.run(
            [*launch, "-m", "canter", *words],
            env=variables,
            capture_output=True,
            text=True,
            cwd=Path(__file__).parents[3],
        )
        assert done.returncode == 0, done.stderr
        return done

    flags = "--learners 2 --num-envs 2 --steps 64 --warmup-steps 32 --hidden 4"
    torchrun("train", "dqn", "CartPole-v1", *flags.split(), "--no-graphs", "--eval-episodes=1", f"--out={tmp_path}")
    assert RunFolder(tmp_path).summary()["steps"] == 64
    assert (RunFolder(tmp_path).checkpoints()[-1] / "replay" / "learner-1").is_dir()


def test_rank_0_is_stopped_too_if_it_hangs(tmp_path):
    settings = {**own_tasks.OFF, **SMALL, "steps": 400, "learner_timeout": 3}
    with pytest.raises(WorkerError, match="Learner 0 did not answer"):
        canter.train("sac", partial(Failing, "hang", 0), learners=2, out=tmp_path, **settings)


def test_ranks_wait_for_one_whose_replay_is_lost(runs):
    run = runs("sac", memory="gru", sequence_length=8, burn_in=2, learners=2, num_envs=2)
    shutil.rmtree(RunFolder(run).checkpoints()[-1] / "replay" / "learner-1")
    assert canter.resume(run, steps=96, hook=same_everywhere).summary["steps"] == 96


def test_each_learner_makes_its_own_simulator_and_finds_groups_in_a_function(tmp_path):
    settings = {"learners": 2, "steps": 64, "rollout_steps": 8, "epochs": 1, "graphs": False, "eval_episodes": 0}
    assert canter.train("ppo", simulators.Direct, out=tmp_path / "one", **settings).summary["steps"] == 64
    assert len(canter.load(canter.train("ppo", fixture_games.parallel_env, out=tmp_path / "groups", **settings))) > 1
