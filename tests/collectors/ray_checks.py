"""Run by test_ray.py, inside a network namespace that has only the loopback interface."""

import functools
import os
import socket
import time

import psutil
import pytest
import ray
import torch
from ray.cluster_utils import Cluster

import canter
from canter.collectors import RayCollector, WorkerError
from canter.errors import InputError
from tests import toy_envs
from tests.make_fixtures import GAMES, PPO
from tests.worker_envs import Chatty, counting, faulty, noted, running, telling, wait_until

assert [name for _, name in socket.if_nameindex()] == ["lo"], "Ray may only run where there is no way out."
assert os.environ["RAY_USAGE_STATS_ENABLED"] == "0"

IDS, VERSION = ("collector", "traj_ids"), ("collector", "policy_version")


def ray_processes():
    processes = psutil.Process().children(recursive=True)
    return [process for process in running(processes) if process.name().startswith(("ray", "gcs_server"))]


def test_a_local_ray_is_started_and_stopped():
    with RayCollector([Chatty], frames_per_batch=2, total_frames=4) as collector:
        processes = ray_processes()
        assert processes
        assert [list(batch["text"]) for batch in collector] == [["0 of 3", "1 of 3"], ["2 of 3", "0 of 3"]]
    assert not ray.is_initialized()
    wait_until(lambda: not running(processes))


@pytest.mark.parametrize("address", ["127.0.0.1:1", "127.0.0.1", "127.0.0.1:port"])
def test_a_wrong_address_is_refused(address):
    with pytest.raises(InputError, match="Cannot reach Ray"):
        RayCollector(counting, frames_per_batch=2, address=address)


class TestTwoNodes:
    @pytest.fixture(scope="class")
    @classmethod
    def cluster(cls):
        head = {"num_cpus": 2, "include_dashboard": False, "object_store_memory": 10**8}
        checks = {"health_check_period_ms": 500, "health_check_timeout_ms": 3000, "health_check_failure_threshold": 3}
        cluster = Cluster(initialize_head=True, head_node_args={**head, "_system_config": checks})
        try:
            yield cluster
        finally:
            ray.shutdown()
            cluster.shutdown()

    def test_the_trainer_joins_a_cluster_by_its_address(self, cluster, tmp_path):
        options = {"num_envs": 4, "rollout_steps": 32, "eval_episodes": 10, "steps": 1024, "lr": 0.01}
        run = canter.train("ppo", toy_envs.discrete, out=tmp_path, ray=cluster.address, **options)
        assert run.summary["eval_return_mean"] == 4
        assert not ray.is_initialized()

    def test_both_nodes_collect_and_a_dead_node_is_replaced(self, cluster):
        other = cluster.add_node(num_cpus=1, object_store_memory=10**8)
        ray.init(address=cluster.address)
        policy = telling()

        def where(data):
            return policy(data).update({"node": ray.get_runtime_context().get_node_id(), "pid": os.getpid()})

        # Soft, so that the second worker's successor can start on the node that is left.
        strategy = ray.util.scheduling_strategies.NodeAffinitySchedulingStrategy
        nodes = [cluster.head_node.node_id, other.node_id]
        places = [{"scheduling_strategy": strategy(node, soft=True)} for node in nodes]
        options = {"sync": True, "frames_per_batch": 8, "remote_configs": places, "restarts": 1}
        with RayCollector([functools.partial(counting, 1000)] * 2, where, **options) as collector:
            first = collector.next()
            assert [set(row) for row in first["node"]] == [{node} for node in nodes]
            actor = psutil.Process(first["pid"][1, 0].item())
            cluster.remove_node(other, allow_graceful=False)
            wait_until(lambda: not running([actor]))  # It outlives its node by a moment.
            policy.module.become(7)
            collector.update_policy_weights_()
            with pytest.warns(RuntimeWarning, match=r"Restart 1 of 1: Worker 1 \(on Ray\) was lost"):
                second = collector.next()
        assert ray.is_initialized(), "the caller's own connection was closed"
        assert second["observation"][..., 0].tolist() == [[4, 5, 6, 7], [4, 0, 1, 2]]
        assert second["next", "truncated"][..., 0].tolist() == [[False] * 4, [True, False, False, False]]
        assert second[IDS].tolist() == [[0, 0, 0, 0], [1, 2, 2, 2]]
        assert second[VERSION].tolist() == [[0, 1, 1, 1]] * 2
        assert (second["told"][:, 1:] == torch.arange(7, 11)).all()

    def test_weights_arrive_and_faults_are_named(self, cluster, tmp_path):
        ray.init(address=cluster.address, ignore_reinit_error=True)
        policy = telling()
        make = functools.partial(faulty, "raise", 5, folder=tmp_path)
        collector = RayCollector(make, policy, frames_per_batch=4, sync=True)
        policy.module.become(7)
        collector.update_policy_weights_()
        assert (collector.next()["told"] == torch.arange(7, 11)).all()
        with pytest.raises(WorkerError, match=r"^Worker 0 .*the simulator blew up(.|\n)*in explode"):
            collector.next()
        assert noted(tmp_path, "closed")

    @pytest.mark.parametrize("fault, message", [("kill", "was lost"), ("block", "timed out")])
    def test_a_killed_or_blocked_actor_is_reported(self, cluster, fault, message, tmp_path):
        ray.init(address=cluster.address, ignore_reinit_error=True)
        options = {"frames_per_batch": 4, "timeout": 1.5 if fault == "block" else 60}
        collector = RayCollector(functools.partial(faulty, fault, folder=tmp_path), **options)
        processes = [psutil.Process(pid) for pid in noted(tmp_path, "started")]
        with pytest.raises(WorkerError, match=f"^Worker 0 .*{message}"):
            collector.next()
        assert fault == "block" or time.time() - next(tmp_path.glob("failed-*")).stat().st_mtime < 5
        wait_until(lambda: not running(processes))


def test_groups_of_agents_train_on_ray_as_they_do_in_workers(tmp_path):
    settings = {**PPO, "central_critic": True, "workers": 2, "num_envs": 4, "steps": 192}
    runs = [canter.train("ppo", GAMES, out=tmp_path / f"run{where}", ray=where, **settings) for where in ("", "local")]
    torch.testing.assert_close(*[canter.load(run).policy.state_dict() for run in runs], rtol=0, atol=0)
