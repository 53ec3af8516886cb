import json

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import canter
from canter.cli.main import main
from canter.errors import DivergedError, InputError
from canter.training.api import evaluate, resume
from canter.training.loop.groups import team_view
from canter.training.runs.trust import check_env
from tests.envs.libs.unity.player import build

MATCHER, CHOOSER = "Matcher?team=0", "Chooser?team=0"


def test_ppo_learns_two_behaviours_with_uneven_decision_periods(stand_in, tmp_path):
    player, run = stand_in("cues", journal=False), tmp_path / "run"
    settings = ["--steps", "7000", "--rollout-steps", "100", "--lr", "3e-3", "--gamma", "0.9", "--eval-episodes", "0"]
    assert main(["train", "ppo", f"unity:{player.path}", "--out", str(run), *settings]) == 0
    rows = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
    assert rows[0][f"{CHOOSER}/return"] < 1.8
    assert rows[-1][f"{CHOOSER}/return"] > 3.3
    assert rows[-1]["stats/latest"] > rows[0]["stats/latest"]
    agents = canter.load(run)
    cues = np.linspace(-0.8, 0.8, 9, dtype=np.float32)
    assert np.abs([agents[MATCHER].act(cue[None]) - cue for cue in cues]).mean() < 0.2  # Doing nothing gives 0.44.
    lamp = {"observation": np.array([0, 0, 1, 1, 1], np.float32), "action_mask": np.array([1, 1, 1, 0], bool)}
    assert agents.act({CHOOSER: lamp}) == {CHOOSER: 2}
    result = evaluate(run, episodes=21)
    assert result["eval_episodes"] == 21
    assert result["eval_return_mean"] > 3.4  # Of 4.


def test_every_kind_of_sensor_and_action_trains_and_resumes_with_a_central_critic(stand_in, tmp_path):
    player = stand_in("zoo")
    settings = {"steps": 50, "rollout_steps": 20, "epochs": 1, "num_envs": 2, "eval_episodes": 0, "hidden": [8]}
    name = f"unity:{player.path}"
    run = canter.train(
        "ppo", name, out=tmp_path / "run", central_critic=True, env_parameters="g=uniform:1:2", **settings
    )
    before = canter.load(run)["Squad?team=1"].policy.state_dict()
    assert resume(run, steps=run.summary["steps"] + 1).summary["steps"] > run.summary["steps"]
    after = canter.load(run)["Squad?team=1"].policy.state_dict()
    assert any(not torch.equal(before[key], after[key]) for key in before if key.endswith(".weight"))
    assert all(value.isfinite().all() for value in after.values())
    assert len({entry["seed"] for entry in player.noted("seed")}) == 4
    assert any(channel.startswith("534c891e") for channel, _ in player.noted("frames")[0]["frames"])
    with pytest.raises(InputError, match="does not fit the run: its groups were"):
        evaluate(run, env=f"unity:{stand_in('growing', 1).path}")


def test_a_nan_observation_stops_the_run_by_name(stand_in, tmp_path):
    name = f"unity:{stand_in('exploding', 12).path}"
    with pytest.raises(DivergedError, match=r"'observation'\) became NaN by step 8.*last good checkpoint"):
        canter.train("ppo", name, out=tmp_path / "run", probe_steps=0, rollout_steps=8, epochs=1)


def test_training_and_evaluation_share_the_editor(stand_in, press_play, tmp_path):
    port, editors = press_play(stand_in("growing", 2))
    settings = {"steps": 30, "rollout_steps": 5, "epochs": 1, "eval_every": 15, "eval_max_steps": 3, "probe_steps": 2}
    run = canter.train("ppo", "unity:editor", out=tmp_path / "run", port=port, eval_episodes=2, **settings)
    assert run.summary["eval_episodes"] == 2
    assert [editor.wait(60) for editor in editors] == [0]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_mappo_on_pettingzoo_trains_evaluates_resumes_and_loads(tmp_path, device):
    game = pytest.importorskip("mpe2.simple_speaker_listener_v4")
    settings = {"steps": 100, "rollout_steps": 25, "num_envs": 2, "epochs": 1, "eval_episodes": 4, "device": device}
    run = canter.train("ppo", f"pettingzoo:{game.__name__}", out=tmp_path / "run", central_critic=True, **settings)
    assert evaluate(run, episodes=4)["eval_return_mean"] == pytest.approx(run.summary["eval_return_mean"])
    assert resume(run, steps=200).summary["steps"] == 200
    agents, env = canter.load(run), game.parallel_env()
    assert list(agents) == ["speaker", "listener"]
    actions = agents.act(env.reset(seed=0)[0])
    assert [env.action_space(agent).contains(actions[agent]) for agent in env.agents] == [True, True]


@given(st.integers(0, 10**6), st.integers(1, 6))
def test_a_central_critic_sees_the_present_members_of_each_team(seed, most):
    torch.manual_seed(seed)
    own, team, present, features = (
        torch.randint(3, (2, 4)),
        torch.randint(3, (2, 5)),
        torch.rand(2, 5) < 0.7,
        torch.randn(2, 5, 3),
    )
    view = team_view(own, team, present, features, most)
    for env, agent in np.ndindex(2, 4):
        members = features[env, present[env] & (team[env] == own[env, agent])]
        assert torch.equal(view[env, agent], torch.cat([members, torch.zeros(most, 3)])[:most].flatten())


def test_eval_and_resume_do_not_start_a_player_from_the_run(stand_in, tmp_path):
    settings = {"steps": 2, "rollout_steps": 2, "epochs": 1, "eval_episodes": 0, "probe_steps": 0}
    player = stand_in("growing", 1)
    run = canter.train("ppo", f"unity:{player.path}", out=tmp_path / "run", **settings).path
    player.path.parent.rename(run / "build")
    config = run / "config.toml"
    config.write_text(config.read_text().replace(str(player.path.parent), str(run / "build")))
    for opening in (evaluate, resume):
        with pytest.raises(InputError, match="in the run folder and is not run unasked"):
            opening(run)


def test_a_run_may_name_only_a_unity_build_or_module_outside_itself(stand_in, tmp_path, monkeypatch):
    run, own = tmp_path / "run", stand_in("zoo").path
    shipped = build(run / "player", "zoo")
    (run / "link").symlink_to(own.parent)
    (tmp_path / "link").symlink_to(shipped.parent)
    (tool := tmp_path / "tool").touch(0o755)
    (run / "game.py").touch()
    monkeypatch.syspath_prepend(run)
    for allowed in (f"unity:{own}", "unity:editor", "pettingzoo:mpe2.simple_spread_v4", "CartPole-v1"):
        check_env(allowed, run)
    for name, reason in [
        (f"unity:{shipped}", "in the run folder"),
        (f"unity:{run / 'link'}", "in the run folder"),
        (f"unity:{tmp_path / 'link'}", "in the run folder"),
        (f"unity:{tool}", "not a Unity build"),
        ("pettingzoo:game", "in the run folder"),
        ("pettingzoo:game:make", "in the run folder"),
        ("pettingzoo:os:abort", "standard library"),
    ]:
        with pytest.raises(InputError, match=reason):
            check_env(name, run)


@pytest.mark.parametrize(
    "words, message",
    [
        (["unity:absent"], "no Unity player"),
        (["unity:editor", "--num-envs", "2"], "Editor just 1"),
        (["unity:editor", "--env-parameters", "gravity"], "must be NAME=X"),
        (["pettingzoo:absent_module"], "no module named"),
        (["unity:editor", "--workers", "2"], "neither the Editor nor a port"),
        (["unity:editor", "--workers", "2", "--restarts", "1"], "restarts is not available"),
        (["pettingzoo:"], "pettingzoo:MODULE"),
    ],
)
def test_bad_names_and_settings_leave_no_folder(tmp_path, capsys, words, message):
    assert main(["train", "ppo", *words, "--out", str(tmp_path / "run")]) == 2
    assert message in capsys.readouterr().err
    assert not (tmp_path / "run").exists()
