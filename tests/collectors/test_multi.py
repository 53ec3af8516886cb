import functools

import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import nn

from canter import collectors
from canter.collectors import Collector, MultiAsyncCollector, MultiSyncCollector
from canter.envs import GymEnv, ParallelEnv, SerialEnv, TransformedEnv, VecNorm
from canter.modules import EGreedyModule
from tests.toy_envs import Walk
from tests.worker_envs import Noisy, counting, plain, telling

IDS, VERSION = ("collector", "traj_ids"), ("collector", "policy_version")
MAKERS = [functools.partial(counting, 2), functools.partial(counting, 3)]


def test_the_older_names_are_aliases():
    assert collectors.SyncDataCollector is Collector
    assert collectors.MultiSyncDataCollector is MultiSyncCollector
    assert collectors.MultiaSyncDataCollector is MultiAsyncCollector


def test_sync_workers_collect_what_one_process_would():
    options = {"frames_per_batch": 4, "total_frames": 12, "max_frames_per_traj": 9}
    with MultiSyncCollector(MAKERS, telling(), **options) as collector:
        batches = list(collector)
        assert collector.next() is None
    alone = Collector(SerialEnv(2, MAKERS), telling(), **options)
    assert [plain(batch) for batch in batches] == [plain(batch) for batch in alone]
    assert batches[0].names == [None, "time"]


@pytest.mark.parametrize("cat_results, shape", [("stack", (2, 3, 2)), (0, (6, 2)), (-1, (3, 4))])
def test_shares_are_joined_as_asked(cat_results, shape):
    with MultiSyncCollector(Walk((3,)), num_workers=2, frames_per_batch=12, cat_results=cat_results) as collector:
        batch = collector.next()
    assert batch.batch_size == shape
    assert batch[IDS].unique().numel() == 6


def test_async_batches_are_each_one_workers_and_episodes_carry_on():
    with MultiAsyncCollector(MAKERS, frames_per_batch=5, total_frames=200, init_random_frames=10) as collector:
        batches = list(collector)
    assert [batch.batch_size for batch in batches] == [(5,)] * 40
    data = torch.cat(batches)
    lengths = set()
    for episode in data[IDS].unique():
        steps = data[data[IDS] == episode]
        assert steps["observation"].flatten().tolist() == list(range(len(steps)))
        lengths.update([len(steps)] if steps["next", "done"].any() else [])
    assert lengths == {2, 3}


@pytest.mark.parametrize("kind", [MultiSyncCollector, MultiAsyncCollector])
@pytest.mark.parametrize("restarts", [0, 1])
def test_parameters_buffers_and_exploration_state_arrive_with_their_version(kind, restarts):
    policy = telling()
    policy.module.become(0)
    with kind(MAKERS, policy, frames_per_batch=4, total_frames=40, restarts=restarts) as collector:
        batches = []
        for version, batch in enumerate(collector, 1):
            batches.append(batch.reshape(-1))
            policy.module.become(10 * version)
            collector.update_policy_weights_()
            policy.module.become(-1)  # Too late for this update.
    data = torch.cat(batches)
    assert torch.equal(data["told"], 10 * data[VERSION][:, None] + torch.arange(4.0))
    assert data[VERSION].max() >= 5
    if kind is MultiSyncCollector and not restarts:
        assert [batch[VERSION].unique().item() for batch in batches] == list(range(10))


def test_epsilon_reaches_the_workers():
    greedy = EGreedyModule(counting().action_spec, eps_init=1.0, eps_end=0.0, annealing_num_steps=1)
    policy = TensorDictSequential(telling(), greedy)
    with MultiSyncCollector(MAKERS, policy, frames_per_batch=100, update_at_each_batch=True) as collector:
        assert collector.next()["action"][..., 1].any()
        greedy.step(1)
        assert not collector.next()["action"][..., 1].any()


def test_a_function_that_closes_over_a_network_is_updated_too():
    network = nn.Linear(1, 1).requires_grad_(False)
    with MultiSyncCollector(Walk, lambda td: td.set("action", network(td["x"] * 0)), frames_per_batch=1) as collector:
        network.bias.fill_(2)
        collector.update_policy_weights_()
        assert collector.next()["action"].item() == 2


@pytest.mark.parametrize("kind", [Collector, MultiSyncCollector])
def test_given_weights_are_checked_before_anything_changes(kind):
    def policy():
        return TensorDictModule(nn.Linear(1, 1), ["x"], ["action"])

    other = policy()
    with kind(Walk, policy(), frames_per_batch=1, reset_at_each_iter=True) as collector:
        collector.update_policy_weights_(TensorDict.from_module(other))
        zeros = {name: value * 0 for name, value in other.state_dict().items()}
        with pytest.raises(ValueError, match=r"'module\.weight' has shape"):
            collector.update_policy_weights_({**zeros, "module.weight": torch.zeros(3)})
        with pytest.raises(KeyError, match=r"lack 'module\.weight'"):
            collector.update_policy_weights_({"module.bias": torch.zeros(1)})
        batch = collector.next()
    assert (batch["action"].item(), batch[VERSION].item()) == (other.module.bias.item(), 1)


@pytest.mark.parametrize("make", [functools.partial(GymEnv, "Pendulum-v1"), functools.partial(Noisy, False)])
def test_three_workers_and_two_seeds_give_six_repeatable_streams(make):
    with MultiSyncCollector([make] * 3, frames_per_batch=6) as collector:
        assert collector.next()["action"].unique().numel() == 6, "unseeded workers share a stream"
        batches = []
        for seed in (0, 1, 0):
            collector.set_seed(seed)
            batches.append(collector.next().exclude("collector"))
    both = torch.cat(batches[:2])
    assert both["action"].unique().numel() == 12
    assert len(both["x" if "x" in both else "observation"][:, 0].unique(dim=0)) == 6
    assert plain(batches[0]) == plain(batches[2])


@pytest.mark.parametrize("kind", [MultiSyncCollector, MultiAsyncCollector])
def test_random_frames_come_first_and_a_reset_starts_new_episodes(kind):
    policy = TensorDictModule(lambda x: x * 0, ["x"], ["action"])
    with kind(Walk, policy, frames_per_batch=4, init_random_frames=8) as collector:
        batches = [collector.next() for _ in range(3)]
        assert [bool(batch["action"].any()) for batch in batches] == [True, True, False]
        collector.reset()
        batch = collector.next()
    assert not batch["x"].any()
    assert batch[IDS].min() > batches[-1][IDS].max()


@pytest.mark.parametrize("restarts", [0, 1])
def test_state_is_saved_while_batches_are_under_way(restarts):
    def make():
        return TransformedEnv(counting(50), VecNorm(["observation"], ["scaled"]))

    options = {"num_workers": 2, "frames_per_batch": 4, "total_frames": 16, "restarts": restarts}
    with MultiAsyncCollector(make, **options) as collector, MultiAsyncCollector(make, **options) as other:
        batches = [collector.next()]
        state = collector.state_dict()
        batches += collector
        other.load_state_dict(state)
        torch.testing.assert_close(other.state_dict(), state)
        assert len(list(other)) == 3
    data = torch.cat(batches)
    for episode in data[IDS].unique():
        counts = data["observation"][data[IDS] == episode].flatten().tolist()
        assert counts == list(range(len(counts)))


def test_bad_arguments_are_named():
    for options, message in [
        ({"restarts": -1}, "restarts"),
        ({"cat_results": 1}, "cat_results"),
        ({"num_workers": 3}, "3 envs need as many"),
        ({"policy": nn.LazyLinear(2)}, "lazy"),
    ]:
        with pytest.raises(ValueError, match=message):
            MultiSyncCollector(MAKERS, frames_per_batch=2, **options)
    with pytest.raises(ValueError, match="cannot be batched"):
        MultiSyncCollector([Walk, counting], frames_per_batch=2)
    with pytest.warns(UserWarning, match="will hold 4"):
        collector = MultiSyncCollector(MAKERS, frames_per_batch=3)
    collector.shutdown()
    with pytest.raises(RuntimeError, match="shut down"):
        collector.next()


def test_a_worker_may_have_workers_of_its_own():
    with MultiSyncCollector(lambda: ParallelEnv(2, MAKERS), frames_per_batch=6) as collector:
        assert collector.next()["observation"].flatten().tolist() == [0, 1, 0, 0, 1, 2]


@pytest.mark.cuda
def test_workers_act_on_the_cpu_for_a_policy_on_the_gpu_and_the_other_way_round():
    for home, device in [("cuda", "cpu"), ("cpu", "cuda")]:
        policy = TensorDictModule(nn.Linear(1, 1), ["x"], ["action"]).to(home)
        with MultiSyncCollector(Walk, policy, frames_per_batch=1, device=device) as collector:
            nn.init.ones_(policy.module.bias)
            collector.update_policy_weights_()
            torch.testing.assert_close(collector.next()["action"], torch.ones(1, 1, 1, device=device))
