import os
import socket
import struct
import subprocess
import sys
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch

from canter.collectors import Collector
from canter.data import AgentTransitions, Bounded, Categorical, MultiCategorical
from canter.envs import UnityMLAgentsEnv, check_env_specs, step_mdp
from canter.envs.libs.unity import player as unity_player
from canter.envs.libs.unity.link import UnityError
from canter.errors import InputError

RUNNER, SEER, SQUAD = "Runner?team=0", "Seer?team=0", "Squad?team=1"


def running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def flat_observation(data):
    seen = data["observation"]
    return np.concatenate([x.flatten() for x in ([seen] if torch.is_tensor(seen) else seen.values())])


def flat_seen(record):
    return np.concatenate([np.ravel(x) for x in record["seen"]])


def true_transitions(player, name):
    """By agent id: (decision, action, the agent's next record), from what the player wrote down."""
    calls, answers = player.since_reset()
    waiting, found = {}, {}
    for records, actions in zip(calls, [*answers, None], strict=True):
        given = iter((actions or {}).get(name, []))
        for record in records[name]:
            if record["id"] in waiting:
                found.setdefault(record["id"], []).append((*waiting.pop(record["id"]), record))
            if not record.get("done"):
                waiting[record["id"]] = record, next(given, None)
    return found


@pytest.mark.parametrize("layout", ["chw", "hwc"])
def test_transitions_run_from_each_decision_to_that_agents_next_record(stand_in, layout):
    player = stand_in("zoo", layout)
    with UnityMLAgentsEnv(player.path, seed=5) as env:
        collector = Collector(env, frames_per_batch=7, total_frames=140, postproc=AgentTransitions())
        batches = list(collector)
    kinds = set()
    for name in (RUNNER, SEER, SQUAD):
        expected, episodes = true_transitions(player, name), {}
        for step in torch.cat([batch[name] for batch in batches if len(batch[name])]).unbind(0):
            decision, (continuous, discrete), outcome = expected[step["agent_id"].item()].pop(0)
            np.testing.assert_allclose(flat_observation(step), flat_seen(decision), atol=1e-6)
            np.testing.assert_allclose(flat_observation(step["next"]), flat_seen(outcome), atol=1e-6)
            keys = ["continuous_action", "discrete_action"] if name == SQUAD else ["action"]
            assert [x for key in keys for x in step[key].flatten().tolist()] == continuous + discrete
            if name != RUNNER:
                forbidden = decision.get("forbidden") or [False] * len(step["action_mask"])
                assert (~step["action_mask"]).tolist() == forbidden
                assert not any(forbidden[start + choice] for start, choice in zip((0, 3), discrete, strict=False))
            done, cut = outcome.get("done", False), outcome.get("truncated", False)
            flags = [step["next", key].item() for key in ("done", "terminated", "truncated")]
            assert flags == [done, done and not cut, cut]
            assert step["next", "reward"].item() == outcome["reward"]
            assert step["next", "group_reward"].item() == outcome.get("group_reward", 0)
            assert step["group_id"].item() == decision.get("group", 0)
            assert episodes.setdefault(step["collector", "traj_ids"].item(), decision["id"]) == decision["id"]
            if done:
                episodes[step["collector", "traj_ids"].item()] = "over"
            kinds.add((name, done, cut))
        # The last call may have been shown only as far as its ends.
        assert all(len(left) <= 1 and not any(each[2].get("done") for each in left) for left in expected.values())
    assert len(kinds) == 9
    calls, _ = player.since_reset()
    assert any(len({each["id"] for each in call[RUNNER]}) < len(call[RUNNER]) for call in calls), "no restart"
    assert any(all(each.get("done") for records in call.values() for each in records) for call in calls)


def test_specs_settings_and_statistics(stand_in, monkeypatch):
    monkeypatch.setenv("HTTP_PROXY", "http://127.0.0.1:9")
    player = stand_in("zoo")
    options = {"seed": 7, "no_graphics": True, "time_scale": 4, "num_areas": 3, "max_agents": {SEER: 2}}
    with UnityMLAgentsEnv(player.path.parent, environment_parameters={"mass": 2.5}, **options) as env:
        check_env_specs(env)
        assert env.full_action_spec[RUNNER, "action"] == Bounded(-1, 1, (4, 2))
        assert env.full_action_spec[SEER, "action"] == Categorical(4, (2,))
        assert env.full_action_spec[SQUAD, "discrete_action"] == MultiCategorical([3, 200], (2, 2))
        assert env.observation_spec[SEER, "observation", "stacked"].shape == (2, 4, 8, 9)
        assert env.observation_spec[SQUAD, "observation", "0"].shape == (2, 3, 2)

        env.statistics()
        before = len(player.noted("records"))
        env.set_environment_parameters(
            {"g": ("uniform", 1, 2), "h": ("gaussian", 0, 3), "i": ("multirange", 1, 2, 5, 6)}
        )
        with pytest.raises(InputError, match="'bad' must be a number"):
            env.set_environment_parameters({"fine": 1, "bad": ("uniform", 2, 1)})
        env.rollout(6)
        calls = range(before + 1, len(player.noted("records")) + 1)
        mean = sum(calls) / len(calls)
        assert env.statistics() == {"mean": mean, "latest": calls[-1], "sum": sum(calls), "histogram": mean}
        assert env.statistics() == {}

    (start,), (handshake,) = player.noted("argv"), player.noted("seed")
    assert {"-nographics", "-batchmode"} <= set(start["argv"])
    assert not start["proxies"]
    assert (handshake["seed"], handshake["areas"]) == (7, 3)
    first, later = ([(key, bytes.fromhex(x)) for key, x in e["frames"]] for e in player.noted("frames") if e["frames"])
    assert ("e951342c-4f7e-11ea-b238-784f4387d1f7", struct.pack("<if", 2, 4)) in first
    assert ("534c891e-810f-11ea-a9d0-822485860400", struct.pack("<i4sif", 4, b"mass", 0, 2.5)) in first
    # A sampler's own seed lies between its kind and its values.
    assert [(payload[:9], payload[13:]) for _, payload in later] == [
        (struct.pack("<i1si", 1, b"g", 1), struct.pack("<iff", 0, 1, 2)),
        (struct.pack("<i1si", 1, b"h", 1), struct.pack("<iff", 1, 0, 3)),
        (struct.pack("<i1si", 1, b"i", 1), struct.pack("<ii4f", 2, 4, 1, 2, 5, 6)),
    ]
    assert player.noted("dismissed")
    assert not running(start["pid"])


def test_several_players_with_seeds_of_their_own(stand_in):
    player = stand_in("zoo")
    with UnityMLAgentsEnv(
        player.path.with_suffix("") if sys.platform == "linux" else player.path, num_workers=2
    ) as env:
        ports = {link.port for link in env._links}
        listening = [
            c.laddr for c in psutil.Process().net_connections() if c.status == "LISTEN" and c.laddr.port in ports
        ]
        assert len(ports) == 2
        assert {address.port for address in listening} == ports
        assert {address.ip.removeprefix("::ffff:") for address in listening} <= {"127.0.0.1", "::1"}
        runs = []
        for _ in range(2):
            env.set_seed(3)
            runs.append(env.rollout(30))
    assert runs[0].batch_size == (2, 30)
    assert runs[0][RUNNER].batch_size == (2, 30, 4)
    assert (runs[0] == runs[1]).all()
    assert not torch.equal(*runs[0][RUNNER, "observation"])
    assert len({entry["seed"] for entry in player.noted("seed")}) == 4
    assert not any(running(entry["pid"]) for entry in player.noted("argv"))


def test_messages_over_4_mib_and_refused_actions(stand_in):
    with UnityMLAgentsEnv(stand_in("crowd", 30, 40_000).path, probe_steps=0) as env:
        data = env.rand_action(env.reset())
        assert data["Crowd?team=0", "observation"].nbytes > 4 * 2**20
        data["Crowd?team=0", "action"][3, 1] = torch.nan
        with pytest.raises(ValueError, match=r"not taken.*NaN"):
            env.step(data)
        following = step_mdp(env.rand_step(data))
    expected = torch.arange(30)[:, None] + torch.arange(40_000) % 8 / 8
    assert torch.equal(following["Crowd?team=0", "observation"], expected)
    with pytest.raises(UnityError, match="closed"):
        env.reset()


def test_agents_and_behaviours_that_the_probe_missed(stand_in):
    crowded, late = stand_in("growing", 6).path, stand_in("growing", 1, 5).path
    with UnityMLAgentsEnv(crowded, probe_steps=1, max_agents=4) as env:
        assert env.rollout(3)["next", "Early?team=0", "mask"].sum(1).tolist() == [2, 3, 4]
        with pytest.raises(UnityError, match=r"5 agents of Early.*4 slots.*max_agents"):
            env.rollout(9)
    with UnityMLAgentsEnv(late, probe_steps=1) as env, pytest.raises(UnityError, match=r"Late.*probe_steps"):
        env.rollout(9)


@pytest.mark.parametrize(
    "arguments, message",
    [
        (["--fault", "exit", "--after", 0], r"exited with code 3 before it connected.*log:.*about to exit"),
        (["--fault", "crash", "--after", 3], r"killed by signal 9.*log:.*about to crash"),
        (["--fault", "quit", "--after", 3], r"closed the connection.*about to quit"),
        (["--fault", "garble", "--after", 3], r"cannot be read.*about to garble"),
        (["--version", "2.0.0"], r"speaks version 2.0.0.*speaks 1.5.0.*stand-in: started"),
    ],
)
def test_a_failing_player_gives_its_log_and_leaves_nothing(stand_in, arguments, message):
    player = stand_in("growing", 1, *arguments)
    with pytest.raises(UnityError, match=f"(?s){message}"):
        UnityMLAgentsEnv(player.path)
    assert not running(player.noted("argv")[0]["pid"])


def test_a_player_that_never_connects_or_falls_silent(stand_in, tmp_path):
    mute = tmp_path / "Mute.x86_64"
    mute.write_text(f"#!/bin/sh\necho $$ > '{tmp_path}/pid'\necho no licence\nexec sleep 600\n")
    mute.chmod(0o755)
    with pytest.raises(UnityError, match=r"(?s)did not connect to port \d+ within 1 s.*no licence"):
        UnityMLAgentsEnv(mute, timeout_wait=1)
    assert not running(int((tmp_path / "pid").read_text()))

    player = stand_in("growing", 1, "--fault", "hang", "--after", 2)
    with UnityMLAgentsEnv(player.path, probe_steps=0) as env:
        env._links[0]._timeout = 0.3
        with pytest.raises(UnityError, match=r"sent nothing for 0.3 s"):
            env.reset()
        assert not running(player.noted("argv")[0]["pid"])


def test_closing_ends_a_player_that_will_not_quit_and_its_children(stand_in, monkeypatch, tmp_path):
    monkeypatch.setattr(unity_player, "QUIT_SECONDS", 0.1)
    player = stand_in("growing", 1, "--fault", "linger")
    env = UnityMLAgentsEnv(player.path, probe_steps=0, log_folder=tmp_path / "logs")
    (start,) = player.noted("argv")
    child = psutil.Process(start["child"])
    env.close()
    env.close()
    psutil.wait_procs([child], 10 * running(child.pid))
    assert not running(start["pid"])
    assert not running(child.pid)
    assert "stand-in: started" in next((tmp_path / "logs").glob("*.log")).read_text()


def test_python_exits_with_an_env_left_open(stand_in):
    player = stand_in("growing", 1)
    code = (
        "import sys, canter.data, canter.envs, canter.modules\n"
        "assert not {'grpc', 'google.protobuf', 'PIL', 'pettingzoo'} & sys.modules.keys()\n"
        "from canter.envs.libs.unity.env import UnityMLAgentsEnv\n"
        "env = UnityMLAgentsEnv(sys.argv[1], probe_steps=0)"
    )
    subprocess.run([sys.executable, "-c", code, player.path], check=True, timeout=140)
    assert not running(player.noted("argv")[0]["pid"])


def test_the_editor_is_waited_for(stand_in, press_play, capsys):
    with pytest.raises(UnityError, match="Editor did not connect"):
        UnityMLAgentsEnv(base_port=free_port(), timeout_wait=0.1)
    port, editors = press_play(player := stand_in("growing", 2))
    with UnityMLAgentsEnv(base_port=port, seed=4) as env:
        assert env.rollout(2)["Early?team=0", "mask"].tolist() == [[True, False], [True, True]]
        with pytest.raises(InputError, match="takes its seed when it connects"):
            env.set_seed(5)
        with pytest.raises(InputError, match=f"port {port}"):
            UnityMLAgentsEnv(player.path, base_port=port)
    assert editors[0].wait(60) == 0
    assert f"Listening on port {port}" in capsys.readouterr().err


def test_refusals_before_anything_starts(stand_in, tmp_path):
    player = stand_in("zoo")
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(InputError, match=r"port \d+: .*in use"):
        UnityMLAgentsEnv(player.path, base_port=taken.getsockname()[1])
    with pytest.raises(InputError, match="no Unity player at"):
        UnityMLAgentsEnv(tmp_path / "absent")
    for options, message in [
        ({"time_scale": 0.5}, "time_scale must be a number of at least 1"),
        ({"num_workers": 0}, "Cannot run 0 workers"),
        ({"environment_parameters": {"é": 1}}, "must be ASCII"),
        ({"base_port": 70000}, "base_port must be from 1"),
    ]:
        with pytest.raises(InputError, match=message):
            UnityMLAgentsEnv(player.path, **options)
    player.path.write_bytes(b"MZ built for another system")
    with pytest.raises(InputError, match="Cannot start"):
        UnityMLAgentsEnv(player.path)
    player.path.chmod(0o644)
    with pytest.raises(InputError, match="chmod"):
        UnityMLAgentsEnv(player.path)
    assert not player.noted("argv")


@pytest.mark.parametrize(
    "suffixes, files",
    [
        ((".exe",), ["Game.exe", "UnityCrashHandler64.exe", "Game_Data/level0"]),
        ((".app",), ["Game.app/Contents/MacOS/Other Name", "Game.app/Contents/Resources/Data/level0"]),
    ],
)
def test_builds_for_other_systems_are_found(tmp_path, monkeypatch, suffixes, files):
    monkeypatch.setattr(unity_player, "_SUFFIXES", suffixes)
    for name in files:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch(0o755)
    for given in ("", "Game", f"Game{suffixes[0]}"):
        assert unity_player.find_executable(tmp_path / given) == tmp_path / files[0]
    assert unity_player.is_unity_build(tmp_path / files[0])


@pytest.mark.skipif("CANTER_UNITY_PLAYER" not in os.environ, reason="set CANTER_UNITY_PLAYER to a real build")
def test_a_real_player():
    headless = "CANTER_UNITY_GRAPHICS" not in os.environ
    with UnityMLAgentsEnv(Path(os.environ["CANTER_UNITY_PLAYER"]), no_graphics=headless, time_scale=20) as env:
        pid = env._links[0]._player._process.pid
        check_env_specs(env)
        transitions = AgentTransitions()(env.rollout(300))
    assert all(len(group) and group["next", "reward"].isfinite().all() for group in transitions.values())
    assert not running(pid)
