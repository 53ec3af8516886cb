"""Each algorithm learns tiny tasks, on which a random policy scores at most 2.5 of 4."""

import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch.testing import assert_close

import canter
from canter.data import load_buffer
from canter.errors import DivergedError, InputError
from canter.graphs import cpu_graphs
from canter.training.api import resume, started
from canter.training.loop.driver import Driver
from canter.training.runs.folder import RunFolder
from tests import pixel_envs, toy_envs

QUICK = {
    **{"hidden": (16,), "batch_size": 32, "lr": 0.01, "anneal": True, "gamma": 0.5, "eval_episodes": 20},
    **{"num_envs": 4, "rollout_steps": 8, "warmup_steps": 128, "updates_per_step": 0.25, "buffer_size": 1000},
}


def several_choices():
    space = spaces.Tuple([spaces.MultiDiscrete([2, 3]), spaces.Discrete(2, start=5)])
    return toy_envs.Matching(space, lambda cue, a: np.mean([a[0][0] == cue, a[0][1] == 2 * cue, a[1] == 6 - cue]))


def several_levels():
    space = spaces.Dict(a=spaces.Box(-4, 4, ()), b=spaces.Box(0, 1, (1, 2), np.float64))
    return toy_envs.Matching(space, lambda cue, a: 1 - abs(a["a"] - 2 * cue) / 4 - abs(a["b"] - [0.2, 0.7]).mean())


def play(run, env):
    agent, plain = canter.load(run), env()
    observation, total = plain.reset(seed=0)[0], 0
    for _ in range(4):
        observation, reward, *_ = plain.step(agent.act(observation))
        total += reward
    return total


@pytest.mark.parametrize(
    "algorithm, env, settings",
    [
        ("dqn", toy_envs.discrete, {"prioritized": True}),
        ("dqn", toy_envs.Masked, {"n_steps": 1, "double": False}),
        ("dqn", several_choices, {"n_steps": 1}),
        ("ddpg", toy_envs.continuous, {"noise": 0.3, "noise_type": "ou"}),
        ("td3", toy_envs.continuous, {"noise": 0.3, "prioritized": True}),
        ("sac", several_levels, {"alpha": 0.05, "prioritized": True}),
        ("sac", toy_envs.continuous, {"alpha": 0.05, "n_steps": 2, "noise_color": 0}),
        ("redq", toy_envs.continuous, {"alpha": 0.05, "critics": 5, "actor_delay": 2}),
    ],
)
def test_learns(tmp_path, algorithm, env, settings):
    run = canter.train(algorithm, env, steps=1600, out=tmp_path, **{**QUICK, **settings})
    assert run.summary["eval_return_mean"] > 3.5
    assert play(run, env) > 3.3


def test_dqn_learns_from_pixels_and_stores_each_frame_once(tmp_path):
    settings = {"lr": 2e-3, "hidden": (64,), "gamma": 0.9, "buffer_size": 4000, "target_interval": 64}
    run = canter.train("dqn", pixel_envs.Catch, steps=3000, out=tmp_path, **{**QUICK, **settings})
    assert run.summary["eval_return_mean"] > 0.85
    saved = sum(path.stat().st_size for path in (RunFolder(run).checkpoints()[-1] / "replay").iterdir())
    # Both stacks of a transition would take four frames. Episodes have three steps, and so four frames in all.
    assert saved < 3000 * 2 * 12 * 12


def test_replay_holds_raw_n_step_transitions_across_rounds(tmp_path):
    settings = {**QUICK, "num_envs": 1, "rollout_steps": 2, "n_steps": 3}
    run = canter.train("dqn", lambda: toy_envs.Counting(5, truncate=True), steps=8, out=tmp_path, **settings)
    rows = load_buffer(RunFolder(run).checkpoints()[-1] / "replay")[:]
    assert rows["observation"].flatten().tolist() == [0, 1, 2, 3, 4, 0]
    assert rows["next", "observation"].flatten().tolist() == [3, 4, 5, 5, 5, 3]
    assert rows["next", "reward"].flatten().tolist() == [1.75, 1.75, 1.75, 1.5, 1, 1.75]
    assert rows["steps_to_next_obs"].flatten().tolist() == [3, 3, 3, 2, 1, 3]
    assert not rows["next", "terminated"].any()


@pytest.mark.parametrize("algorithm, env", [("dqn", toy_envs.discrete), ("td3", toy_envs.continuous)])
def test_resume_brings_everything_back(tmp_path, algorithm, env):
    settings = {**QUICK, "prioritized": True, "n_steps": 1, "tau": 0.1}
    folder = RunFolder(canter.train(algorithm, env, steps=320, out=tmp_path, **settings))
    checkpoint, state = folder.latest()
    with started(folder.config(), env) as loop:
        Driver(loop, folder, None).restore(checkpoint, state)
        learner, buffer, weights = loop.learner, loop.replay.buffer, loop.learner.weights()
        assert (len(buffer), loop.updates.count) == (320, (320 - 128) / 4)
        assert_close(buffer.sample_leaves(), load_buffer(checkpoint / "replay").sample_leaves())
        assert not torch.equal(weights["actor.layers.0.weight"], weights["target_actor.layers.0.weight"])
        assert algorithm == "dqn" or not torch.equal(
            *[weights[f"{x}critics.0.layers.0.weight"] for x in ("", "target_")]
        )
        assert_close(weights, state["trainer"]["weights"])
        assert set(learner.loss.parameters()) <= set(weights.values())
        if algorithm == "dqn":
            assert learner.policy.exploration.eps.item() == pytest.approx(0.05)
        # The warm-up is over: the actor is asked at every step, and not once for the shapes of its outputs.
        asked = []
        learner.policy.encoder.register_forward_hook(lambda *_: asked.append(None))
        with cpu_graphs(False):
            loop.envs.next_batch(loop.steps)
        assert len(asked) == loop.settings.rollout_steps > 1
    resume(tmp_path, env=env, steps=480)
    assert len(load_buffer(folder.checkpoints()[-1] / "replay")) == 480


def test_workers_explore_and_warm_up_as_the_trainer_says(tmp_path):
    settings = {**QUICK, "workers": 1, "n_steps": 1, "final_epsilon": 0, "exploration_fraction": 0.5}
    run = canter.train("dqn", toy_envs.discrete, steps=640, out=tmp_path, **settings)
    reward = load_buffer(RunFolder(run).checkpoints()[-1] / "replay")[:]["next", "reward"]
    assert reward[:, :32].mean() < 0.5
    assert reward[:, -32:].mean() == 1


def test_the_same_seed_gives_the_same_run(tmp_path):
    def weights(name, seed):
        run = canter.train("sac", toy_envs.continuous, steps=192, seed=seed, out=tmp_path / name, **QUICK)
        return torch.cat([parameter.flatten() for parameter in canter.load(run).policy.parameters()])

    first = weights("a", 0)
    assert torch.equal(first, weights("b", 0))
    assert not torch.equal(first, weights("c", 1))


@pytest.mark.parametrize("prioritized", [False, True])
def test_a_diverging_loss_stops_the_run_and_the_last_checkpoint_stands(tmp_path, prioritized):
    settings = {**QUICK, "lr": 1e30, "prioritized": prioritized, "checkpoint_seconds": 0}
    with pytest.raises(DivergedError, match=r"'loss_\w+' became (NaN|infinite) by step 160.*step-000000128"):
        canter.train("sac", toy_envs.continuous, steps=900, out=tmp_path, **settings)
    assert all(parameter.isfinite().all() for parameter in canter.load(tmp_path).policy.parameters())


def test_a_nan_reward_never_reaches_replay(tmp_path):
    with pytest.raises(DivergedError, match=r"\('next', 'reward'\) became NaN by step 304"):
        canter.train("dqn", toy_envs.Poisoned, out=tmp_path, **{**QUICK, "num_envs": 1})


@pytest.mark.parametrize(
    "algorithm, env, settings, message",
    [
        ("dqn", toy_envs.continuous, {}, "needs discrete actions"),
        ("td3", toy_envs.discrete, {}, "needs continuous actions"),
        ("td3", lambda: toy_envs.Counting(action_space=spaces.Box(-np.inf, np.inf, (1,))), {}, "needs bounded"),
        ("dqn", lambda: toy_envs.Counting(action_space=spaces.MultiBinary(20)), {}, "1,048,576 combinations"),
        ("dqn", toy_envs.discrete, {"buffer_size": 3}, "cannot hold one round"),
        ("dqn", toy_envs.discrete, {"buffer_size": 10**14}, "needs .*iB.*buffer_size"),
        ("redq", toy_envs.continuous, {"critics": 1}, "target_critics=2"),
    ],
)
def test_a_run_that_cannot_work_is_refused_and_leaves_nothing(tmp_path, algorithm, env, settings, message):
    with pytest.raises(InputError, match=message):
        canter.train(algorithm, env, out=tmp_path / "run", **settings)
    assert not (tmp_path / "run").exists()


@pytest.mark.cuda
@pytest.mark.parametrize("algorithm, env", [("dqn", toy_envs.Masked), ("td3", toy_envs.continuous)])
def test_learns_on_cuda(tmp_path, algorithm, env):
    run = canter.train(algorithm, env, steps=1600, device="cuda", prioritized=True, out=tmp_path, **QUICK)
    assert run.summary["eval_return_mean"] > 3.3
