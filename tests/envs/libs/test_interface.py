"""Envs that break Gymnasium's interface or their own spaces, and `canter check`."""

import copy

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces, wrappers
from gymnasium.vector import SyncVectorEnv

import canter
from canter.cli.main import main
from canter.envs import GymWrapper
from canter.errors import InputError
from canter.training.tools.check import check

X = np.zeros(1, np.float32)
BOX = spaces.Box(-1, 1, (1,))


class Returning(gymnasium.Env):
    action_space = spaces.Discrete(2)

    def __init__(self, step=(X, 0.0, True, False, {}), reset=(X, {}), space=BOX):
        self.stepped, self.was_reset, self.observation_space = step, reset, space

    def reset(self, *, seed=None, options=None):
        return self.was_reset

    def step(self, action):
        return self.stepped


class Seedless(Returning):
    def reset(self):
        return X, {}


def showing(space, value):
    return Returning((value, 0.0, False, False, {}), (value, {}), space)


BROKEN = [
    (Returning(step=(X, 0.0, False, {})), "four values, as in old Gym"),
    (Returning(step=None), "step must return"),
    (Returning(reset=X), r"reset must return \(observation, info\)"),
    (Seedless(), "reset must take a seed"),
    (Returning(step=(X, np.zeros(2), False, False, {})), "one (number as )?reward"),
    (Returning(step=(X, None, False, False, {})), "reward"),
    (showing(spaces.Dict(a=BOX, b=BOX), {"a": X}), "lacks the entry 'b'"),
    (showing(spaces.Dict(a=BOX), X), "must be a dict with the entry 'a'"),
    (showing(BOX, np.zeros(3, np.float32)), r"shape \[3\], but its space has \[1\]"),
    (showing(BOX, None), "must hold numbers"),
    (showing(spaces.Discrete(3), 3), "outside its discrete space"),
    (showing(spaces.Discrete(3, start=1), 0), "outside its discrete space"),
    (showing(spaces.Discrete(3), 1.5), "holds 1.5"),
    (showing(spaces.MultiDiscrete([2, 5]), np.array([2, 2])), "outside its discrete space"),
    (showing(spaces.MultiBinary(2), np.array([0, 2])), "outside its discrete space"),
    (showing(spaces.Box(0, 255, (1,), np.uint8), np.array([300])), "holds 300"),
    (showing(spaces.Box(0, 9, (1,), np.int32), np.array([0.5])), "holds 0.5"),
    (Returning(space=None), "observation_space is missing"),
]


@pytest.mark.parametrize("limited", [False, True])
@pytest.mark.parametrize("env, cause", BROKEN)
def test_a_broken_env_gets_one_line_from_training_and_from_check(env, cause, limited, tmp_path):
    env = wrappers.TimeLimit(env, 9) if limited else env
    with pytest.raises(InputError, match=cause) as trained:
        canter.train("ppo", env, out=tmp_path / "run", steps=16, num_envs=2, rollout_steps=8, graphs=False)
    with pytest.raises(InputError) as checked:
        check(env)
    assert str(checked.value) == str(trained.value)
    assert "\n" not in str(trained.value)


def test_an_error_of_the_envs_own_is_left_as_it_is():
    class Failing(Returning):
        def step(self, action):
            _, _ = [action]

    with pytest.raises(ValueError, match="not enough values") as raised:
        check(Failing)
    assert not isinstance(raised.value, InputError)


def test_a_terminal_observation_may_leave_its_discrete_space():
    env = GymWrapper(Returning((5, 1.0, True, False, {}), (0, {}), spaces.Discrete(5)), True)
    with pytest.warns(UserWarning, match="as an episode terminates"):
        assert env.rollout(3)["next", "observation"].tolist() == [5]


def test_a_narrow_discrete_action_is_sent_in_its_own_dtype():
    class Strict(Returning):
        action_space = spaces.Discrete(3, dtype=np.int32)

        def step(self, action):
            assert self.action_space.contains(action)
            return self.stepped

    for env in (Strict(), SyncVectorEnv([Strict] * 2)):
        assert GymWrapper(env).rollout(3, break_when_any_done=False)["next", "done"].all()


def worded():
    return showing(spaces.Dict(x=BOX, mission=spaces.Text(9)), {"x": X, "mission": "go left"})


@pytest.mark.parametrize("workers", [0, 1])
def test_text_is_carried_along_and_training_says_that_it_leaves_it_out(workers, tmp_path):
    assert GymWrapper(worded()).rollout(2)["next", "mission"] == ["go left"] * 2
    settings = {"steps": 16, "num_envs": 2, "rollout_steps": 8, "eval_episodes": 1, "eval_max_steps": 3}
    with pytest.warns(UserWarning, match="leaves out the text in 'mission'"):
        run = canter.train("ppo", worded, out=tmp_path / "run", workers=workers, graphs=False, **settings)
    assert canter.load(run).act({"x": X, "mission": "stop"}) in (0, 1)


def four_values():
    return Returning(step=(X, 0.0, False, {}))


def test_the_check_command(capsys):
    assert main(["check", "Taxi-v4", "--steps", "300"]) == 0
    said = capsys.readouterr().out
    assert "under a mask beside the observation" in said
    assert "300 steps at" in said
    assert "Note" not in said
    assert main(["check", f"{__name__}:four_values"]) == 2
    assert "old Gym" in capsys.readouterr().err


def test_check_notes_what_may_be_a_mistake():
    class Unseeded(Returning):
        def step(self, action):
            return np.float32([2 + np.random.default_rng().random()]), 0.0, False, False, {}

    doubts = " ".join(check(Unseeded, 40).doubts)
    assert "outside its bounds" in doubts
    assert "two different episodes" in doubts
    assert "No episode ended" in doubts
    with pytest.raises(InputError, match="NaN"):
        check(Returning(step=(X, float("nan"), False, False, {})))


@pytest.mark.filterwarnings("ignore:.*WARN")
@pytest.mark.parametrize("env", [env for env, _ in BROKEN[:10]])
def test_a_broken_env_is_told_of_by_its_id_and_in_a_vector_env(env, monkeypatch):
    spec = gymnasium.envs.registration.EnvSpec("Broken-v0", lambda: copy.deepcopy(env))
    monkeypatch.setitem(gymnasium.registry, spec.id, spec)
    for source in (spec.id, lambda: SyncVectorEnv([spec.entry_point] * 2)):
        with pytest.raises(InputError) as raised:
            check(source, 5)
        assert "\n" not in str(raised.value)


@pytest.mark.parametrize("space, value", [(spaces.Box(0, 99, (1,), np.int8), [300]), (spaces.Discrete(3), 1.5)])
def test_a_vector_env_casts_nothing_in_silence(space, value):
    with pytest.raises(InputError, match=r"holds (300|1\.5)"):
        GymWrapper(SyncVectorEnv([lambda: showing(space, np.array(value))] * 2)).reset()


@pytest.mark.parametrize(
    "spoil, cause",
    [
        (lambda x: (*x[:3], x[4]), "step must return"),
        (lambda x: (x[0], 1.0, *x[2:]), "each a dict by agent"),
        (lambda x: (x[0], {0: 1.0}, *x[2:]), r"rewards for \[0\]"),
        (lambda x: (x[0], dict.fromkeys(x[1], np.ones(2)), *x[2:]), "one number as reward"),
        (lambda x: (dict(list(x[0].items())[1:]), *x[1:]), "no observation for it"),
    ],
)
def test_a_broken_pettingzoo_env_gets_one_line(spoil, cause):
    spread = pytest.importorskip("mpe2.simple_spread_v4")
    from pettingzoo.utils import BaseParallelWrapper

    class Spoilt(BaseParallelWrapper):
        def step(self, actions):
            return spoil(super().step(actions))

    with pytest.raises(InputError, match=cause):
        check(lambda: Spoilt(spread.parallel_env()))
