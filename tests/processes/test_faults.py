"""Real processes that raise, die and hang. Limits of seconds are on the product's own waits, not on work."""

import contextlib
import functools
import gc
import os
import signal
import subprocess
import sys
import time

import psutil
import pytest
import torch

from canter.collectors import Collector, MultiAsyncCollector, MultiSyncCollector, WorkerError
from canter.envs import CompiledEnv, ParallelEnv, TransformedEnv, VecNorm
from canter.processes import process, remote
from tests.toy_envs import Walk
from tests.worker_envs import (
    FAULTS,
    counting,
    explode,
    family,
    faulty,
    noted,
    running,
    shared_memory,
    telling,
    wait_until,
)

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")
IDS = ("collector", "traj_ids")
KINDS = [ParallelEnv, MultiSyncCollector, MultiAsyncCollector]


@pytest.fixture(autouse=True)
def _no_shared_memory_is_left():
    yield
    if shared_memory():
        gc.collect()
    assert not shared_memory()


def start(kind, makers, **options):
    """The thing, a function that keeps using it, and its processes."""
    if kind is ParallelEnv:
        made = ParallelEnv(len(makers), makers, num_processes=len(makers), **options)
        use = functools.partial(made.rollout, 10**5, break_when_any_done=False)
    else:
        made = kind(makers, frames_per_batch=10, **options)
        use = functools.partial(list, iter(made))
    return made, use, family([worker.pid for worker in made._workers])


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    "fault, message",
    [
        ("raise", r"raised ZeroDivisionError: the simulator blew up(.|\n)*worker_envs.py.*in explode"),
        ("kill", "was killed by SIGKILL"),
        ("terminate", "was killed by SIGTERM"),
        ("exit", "exited with code 3"),
    ],
)
def test_a_fault_is_reported_at_once_and_nothing_is_left(kind, fault, message, tmp_path):
    # The first worker is stuck, which must not hold up the news of the second.
    makers = [functools.partial(faulty, "block", child=True), functools.partial(faulty, fault, 3, 9, tmp_path, True)]
    _, use, processes = start(kind, makers)
    assert len(processes) == 4
    with pytest.raises(WorkerError, match=f"^Worker 1 .*{message}") as caught:
        use()
    assert time.time() - next(tmp_path.glob("failed-*")).stat().st_mtime < 5
    assert caught.value.worker == 1
    wait_until(lambda: not running(processes))


@pytest.mark.parametrize("kind, fault", [(kind, "block") for kind in KINDS] + [(ParallelEnv, "freeze")])
def test_a_worker_that_blocks_times_out(kind, fault, tmp_path, monkeypatch):
    monkeypatch.setattr("canter.envs.parallel.ABORT_SECONDS", 0.1)
    _, use, processes = start(kind, [counting, functools.partial(faulty, fault, folder=tmp_path)], timeout=1.5)
    with pytest.raises(WorkerError, match=r"^Worker 1 .*timed out.* 1\.5 seconds"):
        use()
    wait_until(lambda: not running(processes))


def test_a_worker_killed_while_idle_or_stopped_is_noticed(monkeypatch):
    monkeypatch.setattr("canter.envs.parallel.ABORT_SECONDS", 0.1)
    for number, message in [(signal.SIGKILL, "SIGKILL"), (signal.SIGSTOP, "timed out")]:
        env, use, processes = start(ParallelEnv, [counting], timeout=1)
        os.kill(env._workers[0].pid, number)
        with pytest.raises(WorkerError, match=message):
            use()
        assert not running(processes)


@pytest.mark.parametrize("kind", [ParallelEnv, MultiSyncCollector])
def test_an_env_that_cannot_be_made_is_reported(kind, tmp_path, monkeypatch):
    with pytest.raises(WorkerError, match=r"^Worker 1 .*the simulator blew up"):
        start(kind, [functools.partial(faulty, folder=tmp_path), explode])
    assert not any(map(psutil.pid_exists, noted(tmp_path, "started")))
    monkeypatch.setattr(remote, "START_SECONDS", 0)
    with pytest.raises(WorkerError, match=r"^Worker 0 .*timed out"):
        start(kind, [FAULTS["block"]], timeout=0.1)


@pytest.mark.parametrize("kind", KINDS)
def test_closing_or_forgetting_closes_the_envs_and_ends_the_processes(kind, tmp_path):
    made, use, processes = start(kind, [functools.partial(faulty, folder=tmp_path, child=True)])
    with made:
        made.reset() if kind is ParallelEnv else made.next()
    made, use, more = start(kind, [functools.partial(faulty, folder=tmp_path, child=True)])
    del made, use
    gc.collect()
    wait_until(lambda: not running(processes + more))
    assert len(noted(tmp_path, "closed")) == 2


def test_an_interrupted_call_does_not_leave_its_answer_for_the_next(monkeypatch):
    def interrupt(*args):
        raise KeyboardInterrupt

    with ParallelEnv(2, counting) as env, MultiSyncCollector(counting, frames_per_batch=2) as collector:
        data = env.reset()
        with monkeypatch.context() as patch:
            patch.setattr(process.Process, "ready", interrupt)
            for call in (lambda: env.rand_step(data), collector.next):
                with pytest.raises(KeyboardInterrupt):
                    call()
        assert not env.reset()["observation"].any()
        assert collector.next()["observation"].flatten().tolist() == [0, 1]


PARENT = """
import functools, pathlib, sys, time
from canter.collectors import MultiAsyncCollector
from canter.envs import ParallelEnv
from tests.worker_envs import faulty, noted, wait_until

folder = pathlib.Path(sys.argv[1])
idle = ParallelEnv(2, functools.partial(faulty, folder=folder / "idle", child=True))
makers = [functools.partial(faulty, fault, 15, folder=folder / fault) for fault in ("block", "freeze")]
stuck = [MultiAsyncCollector(make, frames_per_batch=10) for make in makers]
for collector in stuck:
    collector.next()
wait_until(lambda: noted(folder / "block", "failed") and noted(folder / "freeze", "failed"))
print("ready", flush=True)
sys.stdin.read()
"""


@pytest.mark.parametrize("killed", [True, False], ids=["killed", "exits without closing"])
def test_nothing_outlives_the_parent(killed, tmp_path):
    for name in ("idle", "block", "freeze"):
        (tmp_path / name).mkdir()
    command = [sys.executable, "-c", PARENT, tmp_path]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as parent:
        assert parent.stdout.readline() == "ready\n"
        processes = family([parent.pid])
        try:
            if sys.platform == "linux":  # Memory without a name is freed with its last process.
                mapped = [entry.path for member in processes for entry in member.memory_maps()]
                assert any("memfd:canter" in path for path in mapped)
                assert not any(path.startswith("/dev/shm") for path in mapped)
            parent.kill() if killed else parent.stdin.close()
            wait_until(lambda: not running(processes))
        finally:
            for left in running(processes):
                with contextlib.suppress(psutil.NoSuchProcess):
                    left.kill()
    assert parent.returncode == (-signal.SIGKILL if killed else 0)
    assert set(noted(tmp_path / "idle", "closed")) == set(noted(tmp_path / "idle", "started"))


@pytest.mark.parametrize("kind", [MultiSyncCollector, MultiAsyncCollector])
@pytest.mark.parametrize("fault", ["kill", "raise", "block"])
def test_a_restart_carries_on_and_the_broken_episode_ends_as_truncated(kind, fault, tmp_path):
    policy = telling()
    options = {"frames_per_batch": 4, "total_frames": 20, "restarts": 1, "timeout": 1.5 if fault == "block" else 60}
    with kind(functools.partial(faulty, fault, 11, folder=tmp_path), policy, **options) as collector:
        policy.module.become(7)
        collector.update_policy_weights_()
        with pytest.warns(RuntimeWarning, match="Restart 1 of 1: Worker 0"):
            data = torch.cat([batch.reshape(-1) for batch in collector])
    assert data["observation"].flatten().tolist() == [*range(9), *range(11)]
    assert data["next", "observation"].flatten().tolist() == [*range(1, 10), *range(1, 12)]
    assert data[IDS].tolist() == [0] * 9 + [1] * 11
    for flag, steps in [("done", [8]), ("truncated", [8]), ("terminated", [])]:
        assert data["next", flag].flatten().nonzero().flatten().tolist() == steps
    assert (data["told"] == torch.arange(7, 11)).all(), "the new worker lacks the latest weights"
    assert not any(map(psutil.pid_exists, noted(tmp_path, "started")))


def test_a_restart_keeps_the_normaliser_and_leaves_other_workers_and_real_endings_alone():
    def make():
        return TransformedEnv(Walk((2,)), VecNorm(["x"], ["scaled"]))

    def policy(data):  # The first row terminates every third step, and the second never.
        return data.set("action", torch.tensor([[1.0], [0.0]]))

    with MultiSyncCollector([make] * 2, policy, frames_per_batch=8, restarts=1) as collector:
        collector.next()
        os.kill(collector._workers[1].pid, signal.SIGKILL)
        with pytest.warns(RuntimeWarning, match="Worker 1 was killed"):
            batch = collector.next()
        counts = [
            next(value for name, value in state["transform"].items() if name.endswith("count"))
            for state in collector.state_dict()["env"].values()
        ]
        assert counts[1] >= counts[0]
        assert batch["next", "terminated"][:, :, 0, 0].tolist() == [[True, False], [True, False]]
        assert batch["next", "truncated"][:, :, 0, 0].tolist() == [[False, False], [False, True]]
        os.kill(collector._workers[0].pid, signal.SIGKILL)
        with pytest.raises(WorkerError, match="Worker 0 was killed"):
            collector.next()


@pytest.mark.parametrize("kind", KINDS)
def test_memory_and_open_files_stay_flat_over_a_million_frames(kind):
    make = functools.partial(CompiledEnv.make, "CartPole-v1", 250)
    if kind is ParallelEnv:
        collector = Collector(env := ParallelEnv(2, make), frames_per_batch=2000)
    else:
        collector = env = kind([make] * 2, frames_per_batch=2000, restarts=1)
    processes = [psutil.Process(), *family([worker.pid for worker in env._workers])]

    def usage_after(frames):
        for _ in range(frames // 2000):
            collector.update_policy_weights_()
            collector.next()
        gc.collect()
        return [(member.memory_info().rss, member.num_fds()) for member in processes]

    with collector:
        early, late = usage_after(100_000), usage_after(1_000_000)
    for (memory, files), (later_memory, later_files) in zip(early, late, strict=True):
        assert later_memory - memory < 8e6  # The frames themselves take 70 MB.
        assert later_files == files
