"""Action masks, in each form that envs give them in."""

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv

import canter
from canter.envs import GymWrapper
from canter.errors import InputError
from canter.training.api import resume
from canter.training.tools.collect import collect
from canter.training.tools.export import export

SETTINGS = {
    "ppo": {"steps": 128, "num_envs": 2, "rollout_steps": 32, "batch_size": 32, "epochs": 1},
    "dqn": {"steps": 96, "num_envs": 2, "warmup_steps": 48, "batch_size": 8},
}
SHARED = {"hidden": (8,), "eval_episodes": 2, "graphs": False}
ONE, TWO = spaces.Discrete(4, start=-1), spaces.MultiDiscrete([3, 2])
PARTS = spaces.Dict(move=spaces.Discrete(3), use=spaces.Discrete(2))
# The action space, how many options each choice has, the mask made of a row for each, and the options that were taken.
FORMS = {
    "flat": (ONE, [4], lambda rows: rows[0], lambda action: [action + 1]),
    "list": (ONE, [4], lambda rows: [bool(x) for x in rows[0]], lambda action: [action + 1]),
    "end to end": (TWO, [3, 2], np.concatenate, list),
    "tuple": (TWO, [3, 2], tuple, list),
    "table": (spaces.MultiDiscrete([3, 3]), [3, 3], np.stack, list),
    "padded table": (TWO, [3, 2], lambda rows: np.stack([rows[0], np.append(rows[1], np.int8(0))]), list),
    "pairs for bits": (spaces.MultiBinary(2), [2, 2], np.concatenate, list),
    "by name": (PARTS, [3, 2], lambda rows: {"use": rows[1], "move": rows[0]}, lambda a: [a["move"], a["use"]]),
    "across parts": (PARTS, [3, 2], np.concatenate, lambda action: [action["move"], action["use"]]),
    "tuple of parts": (spaces.Tuple(PARTS.values()), [3, 2], tuple, list),
}


def space_of(mask):
    if isinstance(mask, dict):
        return spaces.Dict({name: space_of(inner) for name, inner in mask.items()})
    return spaces.Tuple(map(space_of, mask)) if isinstance(mask, tuple) else spaces.MultiBinary(list(np.shape(mask)))


class Forbidding(gymnasium.Env):
    """Forbids other options at each step, and fails if one is taken."""

    def __init__(self, form, place):
        self.form, self.place = form, place
        self.action_space, self.observation_space = FORMS[form][0], spaces.Box(-1, 1, (1,))
        if place == "observation":
            self.draw()
            self.observation_space = spaces.Dict(x=self.observation_space, action_mask=space_of(self.mask))
        if place == "method":
            self.action_masks = lambda: self.mask

    def draw(self):
        counts, shaped = FORMS[self.form][1:3]
        self.rows = [np.int8(self.np_random.permutation(n) < self.np_random.integers(1, n)) for n in counts]
        self.mask = shaped(self.rows)

    def observe(self):
        self.draw()
        x, told = np.zeros(1, np.float32), {"action_mask": self.mask}
        return {"x": x, **told} if self.place == "observation" else x, told if self.place == "info" else {}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.observe()

    def step(self, action):
        assert all(row[taken] for row, taken in zip(self.rows, FORMS[self.form][3](action), strict=True))
        observation, info = self.observe()
        return observation, 1.0, bool(self.np_random.random() < 0.2), False, info


def play(agent, env, deterministic):
    observation, _ = env.reset(seed=0)
    for _ in range(20):
        mask = None if env.place == "observation" else env.mask
        observation = env.step(agent.act(observation, deterministic, mask=mask))[0]


@pytest.mark.parametrize("algorithm", SETTINGS)
@pytest.mark.parametrize("place", ["observation", "info", "method"])
@pytest.mark.parametrize("form", FORMS)
def test_no_forbidden_action_is_ever_taken(form, place, algorithm, tmp_path):
    run = canter.train(
        algorithm, lambda: Forbidding(form, place), out=tmp_path / "run", **SETTINGS[algorithm], **SHARED
    )
    for deterministic in (True, False):
        play(canter.load(run), Forbidding(form, place), deterministic)


def informing():
    return Forbidding("tuple", "info")


@pytest.mark.parametrize("algorithm", SETTINGS)
def test_a_mask_beside_the_observation_reaches_workers_datasets_and_exports(algorithm, tmp_path):
    settings = {**SETTINGS[algorithm], **SHARED, "graphs": True}
    run = canter.train(algorithm, informing, out=tmp_path / "run", workers=1, **settings)
    resume(run, steps=200, workers=0)
    dataset = collect(run, steps=60, random_fraction=0.5)["path"]
    clone = canter.train("bc", informing, out=tmp_path / "clone", dataset=dataset, steps=3, batch_size=8, **SHARED)
    play(canter.load(clone), informing(), True)
    assert export(canter.load(run), tmp_path / "policy.pt2")[0] == ["observation", "action_mask"]
    masks = torch.tensor([[1, 0, 0, 0, 1], [0, 0, 1, 1, 0]], dtype=torch.bool)
    assert torch.export.load(tmp_path / "policy.pt2").module()(torch.zeros(2, 1), masks).tolist() == [[0, 1], [2, 0]]


@pytest.mark.parametrize("mode", AutoresetMode)
@pytest.mark.parametrize("place", ["info", "method"])
@pytest.mark.parametrize("form", ["flat", "tuple", "by name"])
def test_a_vector_envs_masks_are_those_of_each_rows_present_episode(form, place, mode):
    env = GymWrapper(SyncVectorEnv([lambda: Forbidding(form, place)] * 3, autoreset_mode=mode), True, action_mask=True)
    env.set_seed(0)
    assert env.rollout(40, break_when_any_done=False)["next", "done"].sum() > 5


def test_an_agent_that_learnt_without_a_mask_can_be_given_one(tmp_path):
    for algorithm, settings in SETTINGS.items():
        agent = canter.load(canter.train(algorithm, "CartPole-v1", out=tmp_path / algorithm, **settings, **SHARED))
        observation = np.zeros(4, np.float32)
        assert [agent.act(observation, mask=mask) for mask in ([1, 0], [False, True])] == [0, 1]
        assert agent.act(observation, mask=[1, 1]) == agent.act(observation)
        for mask, cause in (([1, 1, 0], "does not fit"), ([0, 0], "allows no action"), ([1, 5], "has 5")):
            with pytest.raises(InputError, match=cause):
                agent.act(observation, mask=mask)


class Told(gymnasium.Env):
    observation_space = spaces.Box(-1, 1, (1,))

    def __init__(self, action_space, mask):
        self.action_space, self.info = action_space, {"action_mask": np.int8(mask)}

    def reset(self, *, seed=None, options=None):
        return np.zeros(1, np.float32), self.info

    def step(self, action):
        return np.zeros(1, np.float32), 0.0, False, False, self.info


@pytest.mark.parametrize(
    "mask, seen", [([1, 0], {(0, 0), (1, 0)}), ([1, 2], {(1, 0), (1, 1)}), ([0, 2], {(0, 0), (0, 1)})]
)
def test_one_value_a_bit_says_that_it_may_be_set_or_with_a_two_what_it_must_be(mask, seen):
    torch.manual_seed(0)
    actions = GymWrapper(Told(spaces.MultiBinary(2), mask), action_mask=True).rollout(40)["action"]
    assert set(map(tuple, actions.tolist())) == seen


@pytest.mark.parametrize(
    "mask, cause", [([1, 1], "does not fit"), ([[1] * 3] * 2, "does not fit"), ([0] * 3, "no action")]
)
def test_a_mask_that_does_not_fit_is_an_error(mask, cause, tmp_path):
    with pytest.raises(InputError, match=cause):
        canter.train("ppo", Told(spaces.Discrete(3), mask), out=tmp_path / "run", **SETTINGS["ppo"], **SHARED)


class Tempting(Told):
    """The second action would pay, but is allowed only in the first of an episode's two steps."""

    observation_space = spaces.Discrete(2)

    def __init__(self):
        self.action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.late = False
        return 0, {"action_mask": np.int8([1, 1])}

    def step(self, action):
        over, self.late = self.late, True
        return 1, -5.0 * over, over, False, {"action_mask": np.int8([1, 0])}


def test_a_target_takes_its_maximum_over_what_is_allowed(tmp_path):
    settings = {"steps": 1500, "warmup_steps": 50, "lr": 1e-2, "gamma": 1.0, "hidden": (16,), "eval_episodes": 0}
    settings |= {"rollout_steps": 1, "updates_per_step": 1, "target_interval": 20, "n_steps": 1}
    policy = canter.load(canter.train("dqn", Tempting, out=tmp_path / "run", **settings)).policy
    first = GymWrapper(Tempting(), True, action_mask=True).reset()
    features = policy.encoder(*[first[key] for key in policy.in_keys])
    assert policy.actor.module[0].module(features).tolist() == pytest.approx([-5, -5], abs=0.3)


class Sparse(Told):
    """Its mask is a method's, which cannot be asked once the episode is over."""

    def __init__(self):
        self.action_space, self.info, self.time = spaces.Discrete(2), {}, 0

    def action_mask(self):
        return [[0, 1], [1, 0]][self.time]

    def reset(self, **options):
        self.time = 0
        return super().reset(**options)

    def step(self, action):
        assert self.action_mask()[action]
        self.time += 1
        return np.zeros(1, np.float32), 1.0, self.time == 2, False, {}


def test_a_method_is_not_asked_at_the_end_of_an_episode(tmp_path):
    assert (
        canter.train("dqn", Sparse, out=tmp_path / "run", **SETTINGS["dqn"], **SHARED).summary["eval_return_mean"] == 2
    )


def test_a_mask_that_goes_missing_or_is_additive_is_told_of(tmp_path):
    class Forgetful(Told):
        def step(self, action):
            return *super().step(action)[:4], {}

    with pytest.warns(UserWarning, match="no action mask in this step"):
        GymWrapper(Forgetful(spaces.Discrete(2), [1, 0]), action_mask=True).rollout(2)
    space = spaces.Dict(action_mask=spaces.Box(-np.inf, 0, (2,)))
    additive = gymnasium.wrappers.TransformObservation(
        gymnasium.make("CartPole-v1"), lambda _: {"action_mask": np.float32([0, -1e9])}, space
    )
    with pytest.raises(InputError, match="but had -1e"):
        canter.train("ppo", additive, out=tmp_path / "run", **SETTINGS["ppo"], **SHARED)
