import re
import sys

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces

import canter
from canter.cli.main import main
from canter.collectors import Collector
from canter.data import room
from canter.envs import GymWrapper, SerialEnv
from canter.errors import InputError
from canter.graphs.cpu import are_enabled
from canter.training import api
from canter.training.agents.sizes import Sizes
from canter.training.agents.task import Task
from canter.training.loop import hardware
from canter.training.runs.config import make_config
from canter.training.sources import budget, env_watch
from tests import toy_envs

HUGE = 10**13
BRIEF = {"steps": 1, "num_envs": 2, "rollout_steps": 4, "eval_episodes": 0, "graphs": False}
DOORS = "pettingzoo:tests.toy_games:Doors"


class Seeing(gymnasium.Env):
    action_space = spaces.Box(-1, 1, (2,))

    def __init__(self, space):
        self.observation_space = space

    def reset(self, *, seed=None, options=None):
        return self.observation_space.sample(), {}

    def step(self, action):
        return self.observation_space.sample(), 1.0, False, False, {}


def frames():
    return Seeing(spaces.Box(0, 255, (4, 84, 84), np.uint8))


@pytest.mark.parametrize(
    "algorithm, env, name, others",
    [
        *[(each, "Pendulum-v1", "hidden", {}) for each in ("ppo", "a2c", "reinforce", "sac", "td3", "ddpg", "redq")],
        *[
            (each, "Pendulum-v1", name, {"dataset": "d"})
            for each in ("bc", "cql", "iql")
            for name in ("hidden", "batch_size")
        ],
        *[
            ("ppo", env, name, {})
            for env in ("CartPole-v1", "compiled:CartPole-v1", DOORS, "unity:absent")
            for name in ("num_envs", "rollout_steps", "workers", "eval_episodes")
        ],
        ("ppo", "unity:absent", "max_agents", {}),
        ("ppo", "unity:absent", "critic_agents", {"central_critic": True}),
        ("bc", "unity:absent", "max_agents", {"dataset": "d"}),
        ("dqn", "CartPole-v1", "batch_size", {}),
        ("dqn", "CartPole-v1", "n_steps", {"steps": HUGE}),
        ("sac", "Pendulum-v1", "critics", {}),
        ("cql", "Pendulum-v1", "sampled_actions", {"dataset": "d"}),
    ],
)
@pytest.mark.parametrize("size", [HUGE, 1e300])
def test_what_cannot_fit_is_refused_by_name(tmp_path, algorithm, env, name, others, size):
    with pytest.raises(InputError, match=rf"needs at least .*iB of memory, and .* is free: .*{name}=\[?1000"):
        canter.train(
            algorithm, env, out=tmp_path / "run", **others, **{name: [size, size] if name == "hidden" else size}
        )
    assert not (tmp_path / "run").exists()


def test_a_run_that_fits_only_without_graphs_goes_without(tmp_path, monkeypatch, capsys):
    for module in (budget, hardware):
        monkeypatch.setattr(module, "ALWAYS_FITS", 0)
        monkeypatch.setattr(module, "free_memory", lambda *device: 2**19)  # Three times what the networks take.
    enabled, settings = [], BRIEF | {"graphs": True}
    canter.train("a2c", toy_envs.discrete, out=tmp_path, callback=lambda row: enabled.append(are_enabled()), **settings)
    assert (enabled, are_enabled()) == ([False], True)
    assert "graphs would not fit" in capsys.readouterr().err


@pytest.mark.parametrize("n_steps", [1, 3])
def test_the_largest_buffer_that_is_advised_fits(tmp_path, monkeypatch, n_steps):
    monkeypatch.setattr(room, "free_memory", lambda *device: 2**27)
    settings = BRIEF | {"out": tmp_path, "n_steps": n_steps, "warmup_steps": 0, "batch_size": 2}
    with pytest.raises(InputError, match="buffer_size") as refusal:
        canter.train("dqn", "CartPole-v1", buffer_size=HUGE, **settings)
    advised = re.search(r"size to ([\d,]+) rows", str(refusal.value))[1].replace(",", "")
    assert canter.train("dqn", "CartPole-v1", buffer_size=advised, **settings).summary["steps"] == 8


def greedy():
    return torch.empty(2**60, dtype=torch.uint8)


def test_the_command_line_tells_of_a_failed_allocation_in_one_line(capsys):
    assert main(["train", "ppo", "tests.training.sources.test_budget:greedy"]) == 1
    assert capsys.readouterr().err.startswith("canter: Memory ran out. Lower --hidden")


def test_a_space_too_large_for_any_network_is_named():
    with pytest.raises(InputError, match="networks with 1,000,000,000,000 inputs"):
        canter.train("ppo", lambda: Seeing(spaces.Discrete(10**12)))


@pytest.mark.parametrize("env", ["CartPole-v1", DOORS])
def test_a_batch_size_above_the_rollout_takes_no_room(tmp_path, env):
    assert canter.train("ppo", env, out=tmp_path, batch_size=HUGE, epochs=1, **BRIEF).summary["steps"] >= 8


def test_resuming_evaluating_and_batching_are_checked_too(tmp_path):
    run = canter.train("a2c", toy_envs.discrete, out=tmp_path, **BRIEF)
    with pytest.raises(InputError, match="the returns of 10,000,000,000,000 episodes"):
        api.evaluate(run, episodes=HUGE, env=toy_envs.discrete)
    with pytest.raises(InputError, match="eval_episodes=1000"):
        api.resume(run, env=toy_envs.discrete, eval_episodes=HUGE)
    with pytest.raises(InputError, match="A batch of 10,000,000,000,000 envs needs at least"):
        SerialEnv(HUGE, lambda: GymWrapper(toy_envs.discrete()))
    with pytest.raises(InputError, match=r"needs at least 145\.5 TiB .* Lower frames_per_batch"):
        Collector(GymWrapper(toy_envs.discrete(), True), None, frames_per_batch=HUGE)  # 4 + 4 + 8 bytes a frame.


@pytest.mark.parametrize("costs, fits", [([100] * 64, False), ([900] + [1] * 63, True), ([0, 0, 900] + [0] * 61, True)])
def test_envs_are_measured_and_a_cost_that_comes_once_counts_once(tmp_path, monkeypatch, costs, fits):
    made = []
    monkeypatch.setattr(env_watch, "used_memory", lambda: sum(costs[: len(made)]) << 20)
    monkeypatch.setattr(budget, "free_memory", lambda device: 2 << 30)

    def make():
        made.append(toy_envs.discrete())
        return made[-1]

    if fits:
        assert canter.train("a2c", make, out=tmp_path, **BRIEF | {"num_envs": 64}).summary["steps"] == 256
    else:
        with pytest.raises(InputError, match=r"64 envs of at least 100\.0 MiB each \(num_envs=64\)"):
            canter.train("a2c", make, out=tmp_path, **BRIEF | {"num_envs": 64})
        assert len(made) == 2


@pytest.mark.parametrize("algorithm", ["ppo", "sac", "td3", "ddpg", "redq"])
@pytest.mark.parametrize("space", [spaces.Box(0, 255, (3, 40, 40), np.uint8), spaces.MultiDiscrete([30, 50])], ids=str)
def test_the_estimate_for_networks_is_no_more_than_a_learner_holds(algorithm, space):
    config = make_config(algorithm, "", overrides={"hidden": [256, 128]})
    task, kind = Task.of(GymWrapper(Seeing(space), categorical_action_encoding=True)), config.entry.learner_class()
    learner = kind(kind.make_policy(task, config.settings), config.settings)
    weights = {x.data_ptr(): x for x in learner.weights().values()}.values()
    held = sum(x.nbytes * (4 if x.requires_grad else 1) for x in weights)
    estimate = budget.networks(config.settings, Sizes.of(task), training=True).size
    assert 0.3 * held < estimate < 1.05 * held  # Its layers' Python objects make up the difference.


@pytest.mark.parametrize(
    "env, settings, threads",
    [
        (frames, {}, 2),
        (frames, {"threads": 1}, 1),
        (lambda: Seeing(spaces.Box(0, 255, (8, 8, 3), np.uint8)), {}, 1),
        (lambda: Seeing(spaces.Box(0, 1, (50_000,))), {"rollout_steps": 32}, 2),
        (toy_envs.discrete, {}, 1),
    ],
)
def test_threads_follow_the_work_and_are_put_back(tmp_path, monkeypatch, env, settings, threads):
    monkeypatch.setattr(hardware, "usable_cores", lambda: 2)
    before, used = torch.get_num_threads(), []
    torch.set_num_threads(2)
    try:
        canter.train(
            "a2c", env, out=tmp_path, callback=lambda row: used.append(torch.get_num_threads()), **BRIEF | settings
        )
        assert (used, torch.get_num_threads()) == ([threads], 2)
    finally:
        torch.set_num_threads(before)


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no control groups")
@pytest.mark.parametrize(
    "line, files",
    [
        (
            "0::/job/step",
            {"job/step/memory.max": "max", "job/memory.max": "5000", "job/memory.stat": "anon 1000\nfile 3000"},
        ),
        ("4:memory:/job", {"memory/job/memory.limit_in_bytes": "5000", "memory/job/memory.stat": "total_rss 1000"}),
    ],
)
def test_a_jobs_limit_counts_and_its_cached_files_do_not(tmp_path, monkeypatch, line, files):
    for name, text in {**files, "self/cgroup": line, "meminfo": "MemAvailable: 100 kB\nSwapFree: 0 kB"}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(room, "_PROC", tmp_path)
    monkeypatch.setattr(room, "_CGROUPS", tmp_path)
    assert room.free_on_machine() == 4000
