"""Hindsight replay against the episodes that were played."""

from functools import partial

import gymnasium
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import canter
from canter.errors import InputError
from canter.training import api
from canter.training.agents.task import DONE, REWARD, STEPS, TERMINATED
from canter.training.runs.config import make_config
from tests.fixture_envs import Reaching
from tests.make_fixtures import ENVS

ACHIEVED, DESIRED = ("observation", "0"), ("observation", "1")
REACHED, WANTED = ("next", *ACHIEVED), ("next", *DESIRED)


class Telling(Reaching):
    """Its methods take one goal at a time, and give nonsense for more."""

    def compute_reward(self, achieved_goal, desired_goal, info):
        return float(np.linalg.norm(achieved_goal - desired_goal) < 0.1) - 1

    def compute_terminated(self, achieved_goal, desired_goal, info):
        return self.ends and bool(np.linalg.norm(achieved_goal - desired_goal) < 0.1)


class OneAtATime(Reaching):
    def compute_reward(self, achieved_goal, desired_goal, info):
        return 0.0 if abs(achieved_goal - desired_goal).item() < 0.1 else -1.0


@given(
    st.sampled_from(["future", "final", "episode"]),
    st.integers(1, 3),
    st.sampled_from([Reaching, Telling]),
    st.booleans(),
    st.sampled_from([50, 1000]),
)
def test_samples_are_what_the_env_would_have_given(strategy, n_steps, kind, ends, size):
    settings = {"her": True, "her_strategy": strategy, "n_steps": n_steps, "buffer_size": size, "gamma": 0.9}
    settings |= {"num_envs": 3, "rollout_steps": 5, "batch_size": 64, "graphs": False, "hidden": (4,)}
    with api.started(make_config("sac", "", overrides=settings), partial(kind, ends=ends)) as loop:
        rounds = []
        for _ in range(12):
            loop.replay.store(batch := loop.envs.next_batch(0)[0])
            rounds.append(batch)
            sample = {key: value.numpy() for key, value in loop.replay.sample().items()}
    played = {key: np.concatenate([each[key] for each in rounds], 1) for key in rounds[0]}
    places, reached, done = (played[key][..., 0] for key in (ACHIEVED, REACHED, DONE))
    changed = 0
    for row in range(64):
        ((env, time),) = np.argwhere(places == sample[ACHIEVED][row])
        first = max([0, *(np.flatnonzero(done[env, :time]) + 1)])
        last = min([59, *(time + np.flatnonzero(done[env, time:]))])
        goal = sample[DESIRED][row, 0]
        assert goal == sample[WANTED][row, 0]
        if goal != played[DESIRED][env, time, 0]:
            changed += 1
            assert goal in reached[env, {"future": time, "final": last, "episode": first}[strategy] : last + 1]
        total = 0
        for ahead, place in enumerate(reached[env, time : min(time + n_steps, last + 1)]):
            hit, fell = abs(place - goal) < 0.1, abs(place) > 1
            total += 0.9**ahead * (hit - 1 - 5 * fell)
            if ended := fell or (ends and hit):
                break
        assert (sample[REWARD][row, 0], sample[TERMINATED][row, 0]) == (pytest.approx(total, abs=1e-5), ended)
        assert sample[REACHED][row, 0] == place
        assert n_steps == 1 or sample[STEPS][row] == ahead + 1
    assert 38 <= changed < 64


def test_an_episode_that_a_resumed_run_dropped_lends_no_goal_to_the_next(runs):
    env = partial(Reaching, ends=False, length=1000)
    run = runs("td3", env, her=True, her_strategy="final", noise=0.01, warmup_steps=0, steps=8, rollout_steps=2)
    saved = api.Saved.open(canter.resume(run, env=env, steps=16))
    with api.started(saved.config, env) as loop:
        loop.replay.load(saved.checkpoint / "replay")
        ends = loop.replay.buffer[:]["next", "achieved_goal"][0, [7, 15], 0]
        samples = [loop.replay.sample() for _ in range(20)]
        own = loop.replay.buffer[:]["desired_goal"][0, :, 0]
    for sample in samples:
        goals = sample[DESIRED][:, 0]
        assert ((goals == ends[sample["index"] // 8]) | (goals == own[sample["index"]])).all()


@pytest.mark.parametrize("algorithm", ["dqn", "ddpg", "td3", "sac", "redq", "tqc", "crossq", "xqc"])
def test_every_off_policy_algorithm_takes_it(algorithm, runs):
    env = partial(Reaching, discrete=algorithm == "dqn")
    with_her, without = (runs.weights(runs(algorithm, env, her=her, prioritized=True)) for her in (True, False))
    assert all(x.isfinite().all() for x in with_her.values())
    assert not torch.equal(with_her["actor.layers.0.weight"], without["actor.layers.0.weight"])


@pytest.mark.parametrize(
    "env",
    [
        ENVS + "goals",
        lambda: gymnasium.vector.SyncVectorEnv([Reaching] * 2),
        lambda: gymnasium.vector.AsyncVectorEnv([OneAtATime] * 2),
    ],
)
def test_workers_and_vector_envs_have_goals_too(env, runs):
    assert runs("sac", env, her=True, num_envs=2, workers=int(isinstance(env, str))).summary["steps"] == 48


class Flipping(gymnasium.Env):
    """The bits of Andrychowicz et al. (2017), of which random play hardly ever gets all right."""

    observation_space = gymnasium.spaces.Dict(
        dict.fromkeys(("achieved_goal", "desired_goal"), gymnasium.spaces.MultiBinary(12))
    )
    action_space = gymnasium.spaces.Discrete(12)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        (self.bits, self.goal), self.time = self.np_random.integers(2, size=(2, 12), dtype=np.int8), 0
        return {"achieved_goal": self.bits.copy(), "desired_goal": self.goal}, {}

    def compute_reward(self, achieved_goal, desired_goal, info):
        return (achieved_goal == desired_goal).all(-1) - 1.0

    def compute_terminated(self, achieved_goal, desired_goal, info):
        return (achieved_goal == desired_goal).all(-1)

    def step(self, action):
        self.bits[action] ^= 1
        self.time, won = self.time + 1, bool((self.bits == self.goal).all())
        return (
            {"achieved_goal": self.bits.copy(), "desired_goal": self.goal},
            won - 1.0,
            won,
            self.time == 12,
            {"is_success": won},
        )


def test_it_learns_what_sparse_rewards_do_not_teach(tmp_path):
    settings = {
        "steps": 24_000,
        "num_envs": 8,
        "n_steps": 1,
        "gamma": 0.9,
        "hidden": (128,),
        "lr": 5e-3,
        "updates_per_step": 0.25,
    }
    runs = [canter.train("dqn", Flipping, out=tmp_path / str(her), her=her, **settings) for her in (True, False)]
    assert runs[0].summary["eval_success_mean"] > 0.8 > 0.2 > runs[1].summary["eval_success_mean"]


class NeedsInfo(Reaching):
    def compute_reward(self, achieved_goal, desired_goal, info):
        return info["cost"]


@pytest.mark.parametrize(
    "env, settings, message",
    [
        ("Pendulum-v1", {}, "achieved_goal and a desired_goal"),
        (type("Mute", (Reaching,), {"compute_reward": None}), {}, "method compute_reward"),
        (NeedsInfo, {}, "an empty info.*KeyError"),
        (Reaching, {"memory": "gru"}, "do not go together"),
    ],
)
def test_what_has_no_hindsight_is_refused_before_training(env, settings, message, runs, tmp_path):
    with pytest.raises(InputError, match=message):
        runs("sac", env, her=True, **settings)
    assert not (tmp_path / "runs").exists()


def test_rewards_that_a_wrapper_has_changed_are_told_of(runs):
    with pytest.warns(UserWarning, match="not those of its compute_reward"):
        runs("sac", lambda: gymnasium.wrappers.TransformReward(Reaching(), lambda x: x / 10), her=True, steps=120)
