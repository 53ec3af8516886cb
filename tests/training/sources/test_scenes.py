"""PettingZoo's envs, passed where a Gymnasium one goes."""

import threading

import numpy as np
import pytest

import canter
from canter.cli.main import main
from canter.errors import InputError
from canter.training.api import evaluate, resume

pytest.importorskip("pettingzoo")

from tests.toy_games import Doors, Nim

BRIEF = {"steps": 24, "num_envs": 2, "rollout_steps": 6, "epochs": 1, "hidden": [4], "graphs": False}


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    "source, prize", [(Doors(2.0), 2), (lambda: Doors(3.0), 3), (Doors, 1), ("tests.toy_games:Doors", 1)]
)
@pytest.mark.parametrize("more", [{}, {"central_critic": True}])
def test_it_trains_and_reopens(source, prize, more):
    run = canter.train("ppo", source, eval_episodes=2, **BRIEF, **more)
    assert (run.summary["steps"], run.summary["eval_return_mean"]) == (24, 3 * prize)
    assert list(canter.load(run)) == ["guest"]
    if prize > 1:
        with pytest.raises(InputError, match="without a name"):
            evaluate(run)
    assert resume(run, steps=48, env=source if prize > 1 else None).summary["steps"] == 48
    assert evaluate(run, episodes=1, env=source if prize > 1 else None)["eval_return_mean"] == 3 * prize
    assert resume(run, steps=72, env="tests.toy_games:Doors").summary["eval_return_mean"] == 3
    assert list(canter.load(run)) == ["guest"]


@pytest.mark.parametrize("flag", ["--central-critic", "--seeds 0 1"])
def test_from_the_command_line(flag, capsys):
    flags = f"--steps 24 --num-envs 2 --rollout-steps 6 --hidden 4 --no-graphs --eval-episodes 2 {flag}"
    assert main(f"train ppo tests.toy_games:Doors {flags}".split()) == 0
    assert "Return 3.00" in capsys.readouterr().out


def test_a_turn_based_game_is_learnt():
    settings = {**BRIEF, "steps": 1200, "num_envs": 8, "rollout_steps": 10, "epochs": 4, "hidden": [16], "lr": 0.02}
    agents = canter.load(canter.train("ppo", Nim(), eval_episodes=2, central_critic=True, **settings))
    infos = {"player_0": {"action_mask": np.int8([1, 1])}}
    # The winning move leaves a multiple of three.
    assert [agents.act({"player_0": np.float32([n])}, infos=infos)["player_0"] for n in (2, 4)] == [1, 0]


def test_loaded_agents_take_the_envs_own_observations_and_infos():
    agents, env = canter.load(canter.train("ppo", Doors, eval_episodes=0, **BRIEF)), Doors()
    observations, infos = env.reset()
    with pytest.raises(InputError, match="pass infos="):
        agents.act(observations)
    with pytest.raises(InputError, match="keys among"):
        agents.act({"gust_0": observations["guest_0"]}, infos=infos)
    for door in range(3):
        actions = agents.act(observations, False, infos=infos)
        assert actions == {"guest_0": door, "guest_1": door}
        observations, *_, infos = env.step(actions)


def test_refusals():
    env = Doors()
    with pytest.raises(InputError, match="same env twice"):
        canter.train("ppo", lambda: env, **BRIEF)
    with pytest.raises(InputError, match="dqn does not train groups"):
        canter.train("dqn", env)
    with pytest.raises(InputError, match="Unknown setting 'central_critic'"):
        canter.train("ppo", "CartPole-v1", central_critic=True)
    env.lock = threading.Lock()
    with pytest.raises(InputError, match="cannot be copied"):
        canter.train("ppo", env, **BRIEF)
