"""A policy that remembers: learning sees what acting saw, and the state goes wherever the policy does."""

import gymnasium
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import canter
from canter.data import LazyTensorStorage, ReplayBuffer, load_buffer
from canter.errors import InputError
from canter.training import api
from canter.training.agents.encoder import FEATURES
from canter.training.agents.memory import CRITIC_FEATURES, NEXT_STATE, STATE
from canter.training.agents.task import DONE, STEPS
from canter.training.algorithms.replay_learner import _remembered
from canter.training.runs.config import make_config
from tests import fixture_envs, fixture_games
from tests.make_fixtures import ENVS, GAMES

SMALL = {"memory_size": 4, "sequence_length": 4}
STILL = {**SMALL, "graphs": False, "lr": 0.0, "normalize_observations": False, "hidden": (4,), "num_envs": 2}


def timed_out():
    return gymnasium.wrappers.TimeLimit(fixture_envs.continuous(), 5)


def loop_of(algorithm, env, **settings):
    name = env if isinstance(env, str) else ""
    return api.started(make_config(algorithm, name, overrides={**STILL, **settings}), env)


@given(st.sampled_from(["lstm", "gru"]), st.integers(1, 9), st.booleans(), st.sampled_from(["many_parts", "masked"]))
def test_on_policy_sequences_give_the_probabilities_that_acting_did(cell, length, shared, env):
    settings = {"memory": cell, "sequence_length": length, "share_encoder": shared, "rollout_steps": 7, "epochs": 1}
    with loop_of("ppo", ENVS + env, noise_color=1, **settings) as loop:
        for weight in loop.policies[""].parameters():
            weight.data.normal_(std=0.2)
        for _ in range(2):
            assert loop.iterate().metrics["kl"] < 1e-6


def test_a_group_remembers_each_agent_apart():
    with loop_of("ppo", GAMES, memory="lstm", central_critic=True, rollout_steps=9, epochs=1) as loop:
        for policy in loop.policies.values():
            for weight in policy.parameters():
                weight.data.normal_(std=0.3)
        for _ in range(3):
            drifts = [value for name, value in loop.iterate().metrics.items() if name.endswith("kl")]
            assert drifts
            assert max(drifts) < 1e-6


def test_a_time_out_bootstraps_from_before_the_reset():
    with loop_of("ppo", timed_out, memory="lstm", rollout_steps=12) as loop:
        batch = loop.envs.collect(0).batches[""]
    ended = batch[DONE][:, :-1, 0]
    assert ended.sum() == 4
    assert batch[NEXT_STATE][:, :-1][ended].all()
    assert not batch[STATE][:, 1:][ended].any()
    assert torch.equal(batch[NEXT_STATE][:, :-1][~ended], batch[STATE][:, 1:][~ended])


@given(st.sampled_from(["lstm", "gru"]), st.integers(1, 3), st.integers(0, 3), st.sampled_from([30, 1000]))
def test_replayed_sequences_give_the_features_that_acting_had(cell, n_steps, burn_in, size):
    settings = {"memory": cell, "n_steps": n_steps, "burn_in": burn_in, "buffer_size": size, "batch_size": 16}
    with loop_of("sac", timed_out, warmup_steps=0, updates_per_step=1e-6, rollout_steps=4, **settings) as loop:
        policy, rounds = loop.policies[""], []
        for weight in policy.parameters():
            weight.data.normal_(std=0.3)
        for _ in range(6):
            loop.replay.store(batch := loop.envs.next_batch(0)[0])
            rounds.append({key: torch.from_numpy(column) for key, column in batch.items()})
        values = _remembered(policy, policy.recurrent, loop.settings, loop.replay.sample())
    steps = {key: torch.cat([each[key] for each in rounds], 1).flatten(0, 1) for key in rounds[0]}
    seen = policy.task.observation_keys[0]
    rows = (values[seen][:, None] == steps[seen]).all(-1).float().argmax(1)
    last = rows + (values[STEPS] - 1 if n_steps > 1 else 0)
    now, later = policy.inputs(steps), policy.next_inputs(steps)
    for key in (FEATURES, CRITIC_FEATURES):
        torch.testing.assert_close(values[key], now[key][rows], rtol=1e-4, atol=1e-4)
        torch.testing.assert_close(values["next", key], later["next", key][last], rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("algorithm", ["ppo", "a2c", "pqn", "dqn", "ddpg", "td3", "sac", "xqc", "bc"])
def test_every_tower_is_trained_and_a_run_resumes(algorithm, runs):
    burn_in = {} if algorithm in ("ppo", "a2c", "pqn") else {"burn_in": 1}
    run = runs(algorithm, memory="gru", **SMALL, **burn_in, **{"validation_fraction": 0} if algorithm == "bc" else {})
    before = {name: x.clone() for name, x in runs.weights(run).items() if name.startswith("memory.")}
    after = runs.weights(canter.resume(run, steps=2 * run.summary["steps"]))
    assert len(before) == 4 * (1 + (algorithm in ("ddpg", "td3", "sac", "xqc")))
    assert not any(torch.equal(x, after[name]) for name, x in before.items())


@pytest.mark.parametrize("algorithm", ["ppo", "sac"])
def test_workers_carry_the_state(algorithm, runs):
    run = runs(algorithm, ENVS + "continuous", memory="lstm", workers=2, num_envs=2, graphs=True, steps=96, **SMALL)
    assert np.isfinite(run.summary["eval_return_mean"])
    if algorithm == "sac":
        rows = load_buffer(api.Saved.open(run).checkpoint / "replay")[:]
        assert torch.equal(rows[STATE][:, 17:].any(-1), ~rows["next", "done"][:, 16:-1, 0])


@pytest.fixture
def agent(runs):
    return canter.load(runs("ppo", ENVS + "continuous", memory="lstm", lr=0.05, **SMALL))


def test_an_agent_remembers_until_it_is_reset(agent):
    seen = np.random.default_rng(0).uniform(-1, 1, (4, 3)).astype(np.float32)
    value, first = agent.value(seen[0]), [agent.act(each) for each in seen]
    assert agent.value(seen[0]) == agent.value(seen[0]) != value
    assert not np.allclose(agent.act(seen[0]), first[0])
    agent.reset()
    np.testing.assert_allclose([agent.act(each) for each in seen], first, rtol=1e-5)
    for time in range(2):
        np.testing.assert_allclose(agent.act_batch(seen[[time, time]]), [first[time]] * 2, rtol=1e-5)
    agent.reset(np.array([0, 1], np.uint8))
    np.testing.assert_allclose(agent.act_batch(seen[[2, 0]]), [first[2], first[0]], rtol=1e-5)
    with pytest.raises(InputError, match="remembers 2 episodes, not 4"):
        agent.act_batch(seen)
    with pytest.raises(InputError, match="a flag for each of the 2"):
        agent.reset([5])


@pytest.mark.parametrize("suffix", [".pt2", ".onnx"])
def test_an_exported_policy_takes_its_state_and_gives_the_next(suffix, runs, tmp_path):
    run = runs("sac", ENVS + "continuous", memory="lstm", lr=0.05, burn_in=1, noise_color=1, **SMALL)
    canter.export(run, path := tmp_path / f"policy{suffix}")
    if suffix == ".onnx":
        session = pytest.importorskip("onnxruntime").InferenceSession(path)
        assert [each.name for each in session.get_outputs()] == ["action", "next.recurrent_state"]
        size = session.get_inputs()[1].shape[1]

        def step(seen, state):
            return session.run(None, {"observation": seen, "recurrent_state": state})
    else:
        module, size = torch.export.load(path).module(), canter.load(run).policy.recurrent.size

        def step(*inputs):
            return [output.numpy() for output in module(*map(torch.from_numpy, inputs))]

    agent, state = canter.load(run), np.zeros((3, size), np.float32)
    for seen in np.random.default_rng(0).uniform(-1, 1, (4, 3, 3)).astype(np.float32):
        action, state = step(seen, state)
        np.testing.assert_allclose(action, agent.act_batch(seen), rtol=1e-4, atol=1e-5)


def test_each_agent_of_a_group_has_its_own_memory(runs):
    agents = canter.load(runs("ppo", GAMES, memory="gru", lr=0.05, steps=96, **SMALL))
    seen, _ = fixture_games.parallel_env().reset(seed=0)
    name = next(name for name, action in agents.act(seen).items() if np.asarray(action).dtype.kind == "f")
    agents.reset()
    first, second = (agents.act(seen)[name] for _ in range(2))
    assert not np.allclose(first, second)
    agents.reset([name])
    np.testing.assert_allclose([agents.act({name: seen[name]})[name] for _ in range(2)], [first, second], rtol=1e-5)


@pytest.mark.parametrize("algorithm, cell, steps", [("ppo", "lstm", 24_000), ("dqn", "gru", 12_000)])
def test_default_settings_learn_a_cue_from_twenty_steps_back(algorithm, cell, steps, tmp_path):
    settings = {"memory": cell, "env_kwargs": {"delay": 20}, "eval_episodes": 40}
    run = canter.train(algorithm, "benchmarks.cue:Cue-v0", out=tmp_path / "teacher", steps=steps, **settings)
    assert run.summary["eval_return_mean"] > 0.9
    if algorithm == "dqn":
        canter.collect(run, tmp_path / "data", steps=2100, env="benchmarks.cue:Cue-v0")
        clone = canter.train(
            "bc", "benchmarks.cue:Cue-v0", out=tmp_path / "clone", dataset=tmp_path / "data", steps=500, **settings
        )
        assert clone.summary["eval_return_mean"] > 0.9


def test_shuffled_rows_are_refused(runs, tmp_path):
    canter.collect(runs("a2c", ENVS + "continuous"), tmp_path / "data", steps=60, env=ENVS + "continuous")
    rows, shuffled = load_buffer(tmp_path / "data")[:].reshape(-1), ReplayBuffer(storage=LazyTensorStorage(100))
    shuffled.extend(rows[torch.randperm(len(rows))])
    shuffled.dumps(tmp_path / "shuffled")
    with pytest.raises(InputError, match="not consecutive steps"):
        runs("bc", ENVS + "continuous", dataset=tmp_path / "shuffled", memory="lstm")


def test_a_clones_memory_is_passed_on(runs):
    clone = runs("bc", memory="gru", memory_size=3)
    tuned = runs("ppo", init=clone, lr=0.0)
    assert torch.equal(*[runs.weights(run)["memory.0.layers.0.weight_hh"] for run in (clone, tuned)])
