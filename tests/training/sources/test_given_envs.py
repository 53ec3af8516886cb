"""The env that trains is the env that was given."""

import functools
import json
import random
import warnings

import cloudpickle
import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces, wrappers
from gymnasium.vector import SyncVectorEnv

import canter
from canter.envs import GymWrapper, SerialEnv, StepCounter, TransformedEnv
from canter.errors import InputError
from canter.training.api import evaluate, resume
from canter.training.sources.envs import make_batch, repeatable
from canter.training.tools.collect import collect
from canter.training.tools.export import export
from tests.toy_envs import Counting, Matching

QUICK = {"steps": 128, "num_envs": 4, "rollout_steps": 16, "batch_size": 32, "epochs": 1, "eval_episodes": 0}


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    "around",
    [
        lambda env: env,
        lambda env: wrappers.TimeLimit(env, 5),
        lambda env: TransformedEnv(GymWrapper(env), StepCounter()),
        lambda env: SyncVectorEnv([lambda: env] * 4),
    ],
)
def test_one_simulator_behind_several_envs_is_refused(around, tmp_path):
    env = Counting()
    with pytest.raises(InputError, match="same env"):
        canter.train("ppo", lambda: around(env), **QUICK)
    assert not list(tmp_path.iterdir())


def test_one_simulator_cannot_both_train_and_evaluate():
    env = Counting()
    with pytest.raises(InputError, match="same env"):
        canter.train("ppo", lambda: env, **{**QUICK, "num_envs": 1, "eval_every": 32, "eval_episodes": 1})


class PaysItsMass(gymnasium.Wrapper):
    def step(self, action):
        return self.env.step(action)[0], float(self.unwrapped.model.body_mass[2]), True, False, {}


@pytest.mark.parametrize("workers", [0, 1])
def test_an_edited_mujoco_model_is_trained_and_evaluated_on(workers):
    pytest.importorskip("mujoco")
    env, rows = PaysItsMass(gymnasium.make("InvertedPendulum-v5")), []
    env.unwrapped.model.body_mass[2] = 40.0
    run = canter.train("ppo", env, callback=rows.append, **{**QUICK, "eval_episodes": 2, "workers": workers})
    assert {row["return"] for row in rows} == {40}
    assert run.summary["eval_return_mean"] == 40


def test_copies_of_a_mujoco_env_step_their_own_models():
    pytest.importorskip("mujoco")
    env = gymnasium.make("InvertedPendulum-v5")
    first, second = (member.unwrapped for member in make_batch(env, 2).envs)
    assert len({id(each.data) for each in (first, second, env.unwrapped)}) == 3
    assert first.mujoco_renderer.data is first.data
    assert first.mujoco_renderer.model is first.model


class Dice(Counting):
    def __init__(self, generator, draw):
        super().__init__(100)
        self.held, self.draw = {"deep": [generator]}, draw

    def step(self, action):
        return np.float32([self.draw(self.held["deep"][0])]), *super().step(action)[1:]


@pytest.mark.parametrize(
    "generator, draw",
    [
        (np.random.default_rng(1), lambda own: own.random()),
        (np.random.RandomState(1), lambda own: own.rand()),
        (functools.partial(np.random.default_rng(1).uniform, 0), lambda own: own(1)),
        (random.Random(1), lambda own: own.random()),
        (torch.Generator().manual_seed(1), lambda own: torch.rand((), generator=own).item()),
    ],
)
def test_copies_draw_numbers_of_their_own_which_follow_the_seed(generator, draw):
    def drawn(seed):
        batch = make_batch(Dice(generator, draw), 3)
        batch.set_seed(seed)
        return batch.rollout(4)["next", "observation"].flatten().tolist()

    assert len(set(drawn(0))) == 12
    assert drawn(0) == drawn(0)
    assert set(drawn(0)).isdisjoint(drawn(1))


def test_a_function_that_reads_the_env_reads_its_copy():
    inner = Counting(100)
    batch = make_batch(wrappers.TransformReward(inner, lambda reward: float(inner.count[0])), 2)
    assert batch.rollout(3)["next", "reward"].flatten().tolist() == [1, 2, 3] * 2


def test_num_envs_is_refused_where_the_env_is_a_batch_of_another_size():
    def batch():
        return SerialEnv(3, lambda: GymWrapper(Counting()))

    with pytest.raises(InputError, match="num_envs is 4, but the env is a batch of 3"):
        canter.train("ppo", batch, **QUICK)
    assert canter.train("ppo", batch, **{**QUICK, "num_envs": 3, "steps": 96}).summary["steps"] == 96


class Offset(Matching):
    """Its cues are 100 and 101, and an episode pays 40 at best."""

    observation_space = spaces.Box(0, 200, (1,))

    def __init__(self):
        super().__init__(spaces.Discrete(2), lambda cue, action: 10 * (cue == action))

    def observe(self):
        return super().observe() / 2 + np.float32(100.5)


def normalized():
    env = wrappers.NormalizeObservation(Offset())
    env = wrappers.TransformObservation(env, lambda x: x.clip(-10, 10), env.observation_space)
    return wrappers.ClipReward(wrappers.NormalizeReward(env), -10, 10)


def normalized_batch():
    return wrappers.vector.NormalizeReward(wrappers.vector.NormalizeObservation(SyncVectorEnv([Offset] * 4)))


def batch_of_normalized():
    return SyncVectorEnv([normalized] * 4)


LEARN = {**QUICK, "steps": 1536, "epochs": 8, "lr": 3e-3, "eval_episodes": 8, "normalize_observations": False}


@pytest.mark.parametrize(
    "make, workers", [(normalized, 0), (normalized, 2), (normalized_batch, 0), (batch_of_normalized, 0)]
)
def test_normalisers_keep_their_statistics_and_returns_are_the_games(make, workers):
    rows = []
    run = canter.train("ppo", make, callback=rows.append, workers=workers, **LEARN)
    assert 35 < rows[-1]["return"] <= 40
    assert run.summary["eval_return_mean"] == evaluate(run, episodes=8)["eval_return_mean"] == 40
    assert collect(run, steps=80, deterministic=True)["return_mean"] == 40
    agent = canter.load(run)
    assert [agent.act(np.float32([cue]), raw=True) for cue in (100, 101)] == [0, 1]
    assert [agent.act(np.float32([cue]), raw=False) for cue in (-1, 1)] == [0, 1]
    if not workers:
        export(agent, run.path / "policy.pt2")
        assert torch.export.load(run.path / "policy.pt2").module()(torch.tensor([[100.0], [101]])).tolist() == [0, 1]


def test_a_resumed_run_goes_on_from_the_statistics():
    made = []

    def make():
        made.append(env := wrappers.NormalizeObservation(Offset()))
        return env

    run = canter.train("ppo", make, **QUICK)
    counts = [env.obs_rms.count for env in made]
    made.clear()
    resume(run, env=make, steps=256)
    assert [env.obs_rms.count for env in made[:4]] == pytest.approx([2 * count for count in counts[:4]], abs=2)
    assert evaluate(run, env=lambda: wrappers.NormalizeReward(make()), episodes=1)["eval_return_mean"] % 10 == 0
    with pytest.raises(InputError, match="NormalizeObservation"):
        evaluate(run, env=lambda: wrappers.TransformObservation(Offset(), abs, made[0].observation_space), episodes=1)


@pytest.mark.parametrize("first, taken", [(100.0, "raw"), (0.3, "normalised already")])
def test_an_agent_says_how_it_takes_observations_if_it_is_not_told(first, taken):
    agent = canter.load(canter.train("ppo", normalized, **QUICK))
    with pytest.warns(UserWarning, match=f"NormalizeObservation.* to be {taken}"):
        agent.act(np.float32([first]))
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        agent.act(np.float32([first]))


@pytest.mark.parametrize("algorithm", ["dqn", "ppo"])
def test_a_scaled_reward_is_what_is_learnt_from_and_the_true_one_is_logged(algorithm):
    settings = QUICK if algorithm == "ppo" else {"steps": 128, "warmup_steps": 32, "batch_size": 8, "hidden": (8,)}
    run = canter.train(algorithm, lambda: wrappers.NormalizeReward(Counting(7)), **{**settings, "eval_episodes": 3})
    rows = map(json.loads, (run.path / "metrics.jsonl").read_text().splitlines())
    assert {row["return"] for row in rows if "return" in row} == {7} == {run.summary["eval_return_mean"]}


class Viewing(Counting):
    def __init__(self):
        super().__init__(100)
        self.whole = np.zeros(3, np.float32)
        self.count = self.whole[1:2]

    def step(self, action):
        return self.whole[1:2].copy(), *super().step(action)[1:]


def through_a_default():
    inner = Counting(100)
    return wrappers.TransformObservation(inner, lambda _, env=inner: env.count - 1, None)


def through_a_part():
    count = (inner := Counting(100)).count
    return wrappers.TransformObservation(inner, lambda _: count - 1, None)


@pytest.mark.parametrize("sent", [False, True])
@pytest.mark.parametrize("make", [Viewing, through_a_default, through_a_part])
def test_what_shares_memory_in_the_env_does_so_in_its_copies(make, sent):
    source = cloudpickle.loads(cloudpickle.dumps(repeatable(make()))) if sent else make()
    assert make_batch(source, 2).rollout(3)["next", "observation"].flatten().tolist() == [0, 1, 2] * 2


@pytest.mark.parametrize("sent", [False, True])
def test_views_of_mujoco_follow_the_copys_own_edited_simulation(sent):
    pytest.importorskip("mujoco")
    from gymnasium.envs.mujoco.inverted_pendulum_v5 import InvertedPendulumEnv

    class Cached(InvertedPendulumEnv):
        def __init__(self):
            super().__init__()
            gymnasium.utils.EzPickle.__init__(self)
            self.qpos, self.hinge = self.data.qpos, self.data.joint("hinge")

        def _get_obs(self):
            return np.concatenate([self.qpos, self.hinge.qpos, self.hinge.qvel])

    def edited():
        env = Cached()
        env.model.opt.gravity[2], env.model.opt.timestep, env.model.dof_damping[:], data = -30, 0.01, 3, env.data
        return wrappers.TransformReward(env, lambda _: data.qpos[1])

    def played(source):
        torch.manual_seed(0)
        (batch := make_batch(source, 2)).set_seed(0)
        return batch.rollout(6, break_when_any_done=False)["next"].select("observation", "reward")

    source = cloudpickle.loads(cloudpickle.dumps(repeatable(edited()))) if sent else edited()
    assert (played(source) == played(edited)).all()


def test_a_normaliser_without_statistics_learns_in_evaluation_and_says_so():
    teacher = canter.train("ppo", normalized, **LEARN)
    dataset = collect(teacher, steps=400, deterministic=True)["path"]
    with pytest.warns(UserWarning, match="NormalizeObservation has no statistics"):
        clone = canter.train("bc", normalized, dataset=dataset, steps=100, eval_episodes=20)
    assert clone.summary["eval_return_mean"] > 28  # 20 by chance.
    with pytest.raises(InputError, match="raw needs"):
        canter.load(clone).act(np.float32([100]), raw=True)


def test_statistics_are_found_beneath_transforms_and_not_above_a_wrapper_that_reshapes():
    class Padded(gymnasium.Wrapper):
        observation_space = spaces.Box(-np.inf, np.inf, (2,))

        def reset(self, **options):
            return self.env.reset(**options)[0].repeat(2), {}

        def step(self, action):
            observation, *rest = self.env.step(action)
            return observation.repeat(2), *rest

    agent = canter.load(canter.train("ppo", lambda: TransformedEnv(GymWrapper(normalized()), StepCounter()), **QUICK))
    assert agent.normalizer.mean.item() == pytest.approx(100.5, abs=0.2)
    agent = canter.load(canter.train("ppo", lambda: Padded(normalized()), **QUICK))
    assert agent.act(np.zeros(2, np.float32), mask=[0, 1]) == 1
    with pytest.raises(InputError, match="Padded lies above"):
        agent.act(np.zeros(2, np.float32), raw=True)


def test_statistics_that_an_observation_has_spoilt_are_not_saved():
    class Swelling(Offset):
        def step(self, action):
            self.taken = getattr(self, "taken", 0) + 1
            observation, *rest = super().step(action)
            return observation[None] if self.taken == 20 else observation, *rest

    with pytest.raises(InputError, match="shape"):
        canter.train("ppo", lambda: wrappers.NormalizeObservation(Swelling()), out="run", **QUICK)
    assert canter.load("run").normalizer.mean.shape == (1,)


def test_an_on_policy_run_resumes_with_more_envs():
    run = canter.train("ppo", normalized, **QUICK)
    assert resume(run, steps=256, num_envs=8).summary["steps"] == 256
