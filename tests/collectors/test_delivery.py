"""Collecting into a buffer, in the background, by whole episodes, and for evaluation."""

import threading
import time

import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import nn
from torch.testing import assert_close

from canter.collectors import (
    AsyncCollector,
    Collector,
    Evaluator,
    MultiAsyncCollector,
    MultiSyncCollector,
    split_trajectories,
)
from canter.data import LazyTensorStorage, ReplayBuffer
from canter.envs import (
    Compose,
    ExplorationType,
    GymEnv,
    RewardScaling,
    RewardSum,
    SerialEnv,
    TransformedEnv,
    exploration_type,
    set_exploration_type,
)
from canter.modules import AdditiveGaussianModule, LSTMModule


def pendulum(length=5):
    return GymEnv("Pendulum-v1", max_episode_steps=length)


def constant(value):
    layer = nn.Linear(3, 1).requires_grad_(False)
    layer.weight.zero_(), layer.bias.fill_(value)
    return TensorDictModule(layer, ["observation"], ["action"])


def wait_for(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.002)


def buffer_of(size):
    return ReplayBuffer(storage=LazyTensorStorage(size))


def test_batches_go_into_a_buffer_that_a_rollout_laid_out():
    (buffer := buffer_of(99)).extend(pendulum().rollout(1))
    buffer.empty()
    assert list(Collector(pendulum, frames_per_batch=4, total_frames=12, replay_buffer=buffer)) == [None] * 3
    assert buffer["next", "done"].flatten().nonzero().flatten().tolist() == [4, 9]


@pytest.mark.parametrize("kind", [Collector, AsyncCollector])
def test_the_background_fills_the_buffer_with_the_latest_weights(kind):
    buffer, policy = buffer_of(8), constant(0.5)
    collector = kind(pendulum, policy, frames_per_batch=8, replay_buffer=buffer, no_cuda_sync=True, env_device="cpu")
    collector.start()
    wait_for(lambda: buffer.write_count >= 24)
    assert (buffer["action"] == 0.5).all()
    with pytest.raises(RuntimeError, match="in the background"):
        collector.next()
    collector.update_policy_weights_(TensorDict.from_module(constant(-1.0)))
    wait_for(lambda: (buffer["action"] == -1).all())
    collector.async_shutdown()
    written = buffer.write_count
    time.sleep(0.05)
    assert (buffer.write_count, policy.module.bias) == (written, 0.5)


def test_the_background_follows_training_and_keeps_its_own_mode():
    buffer, policy, modes = buffer_of(8), constant(0.5), set()
    noisy = TensorDictSequential(policy, AdditiveGaussianModule(sigma_init=0.01, sigma_end=0.01))
    with Collector(pendulum, noisy, frames_per_batch=8, replay_buffer=buffer) as collector:
        collector.start()
        policy.module.bias.fill_(-1)
        with set_exploration_type(ExplorationType.DETERMINISTIC):
            wait_for(
                lambda: modes.add(exploration_type()) or (buffer.write_count > 80 and (buffer["action"] < 0).all())
            )
            assert buffer["action"].unique().numel() == 8
    assert modes == {ExplorationType.DETERMINISTIC}


@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")
def test_an_error_in_the_background_is_raised():
    failed = threading.Event()
    collector = Collector(
        pendulum, frames_per_batch=2, replay_buffer=buffer_of(4), postproc=lambda _: failed.set() or 1 / 0
    )
    collector.start()
    assert failed.wait(60)
    with pytest.raises(ZeroDivisionError):
        collector.async_shutdown()
    assert collector.env.is_closed
    with pytest.raises(RuntimeError, match="if it has a replay_buffer"):
        Collector(pendulum, frames_per_batch=2).start()


@pytest.mark.parametrize("sync, kind", [(True, MultiSyncCollector), (None, MultiAsyncCollector)])
def test_one_constructor_for_every_backend(sync, kind):
    options = {"frames_per_batch": 4, "trajs_per_batch": 3, "backend_options": {"update_after_each_batch": True}}
    with Collector(pendulum, constant(1.0), num_collectors=2, sync=sync, compact_obs=True, **options) as collector:
        batch = collector.next()
    assert (type(collector), batch.shape, ("next", "observation") in batch.keys(True)) == (kind, (3, 5), False)
    assert batch["next", "done"][:, -1].all()
    with pytest.raises(ValueError, match="need a backend"):
        Collector(pendulum, frames_per_batch=2, sync=True)


def test_trajectories_are_split_by_their_ends_or_nested():
    steps = SerialEnv(2, [lambda n=n: pendulum(n) for n in (2, 9)]).rollout(3, break_when_any_done=False)
    padded = split_trajectories(steps)
    assert padded["mask"].tolist() == [[True, True, False], [True, False, False], [True] * 3]
    assert_close(padded["action"][padded["mask"]], steps["action"].flatten(0, 1))
    assert not padded["action"][~padded["mask"]].any()
    with pytest.warns(UserWarning, match="nested tensors"):
        assert [len(part) for part in split_trajectories(steps, as_nested=True)["action"]] == [2, 1, 3]


def test_a_recurrent_policy_gets_its_transforms_and_a_graph():
    lstm = LSTMModule(3, 1, in_key="observation", out_key="action")
    collector = Collector(pendulum, lstm, frames_per_batch=120, auto_register_policy_transforms=True)
    batch = collector.next()
    assert torch.equal(batch["recurrent_state_h"].flatten() == 0, batch["is_init"].flatten())
    assert_close(batch["action"], lstm(batch.clone())["action"].detach())
    from canter.graphs.effects import is_understood

    assert is_understood(lstm)


def test_a_trusted_policy_gets_tensordicts_and_may_be_compiled():
    class Policy(nn.Module):
        def forward(self, data):
            return data.set("action", 2 * data["observation"][:1])

    graphs = []
    options = {"warmup": 2, "backend": lambda graph, _: graphs.append(graph) or graph}
    batch = Collector(pendulum, Policy(), frames_per_batch=4, trust_policy=True, compile_policy=options).next()
    assert_close(batch["action"], 2 * batch["observation"][:, :1])
    assert graphs


class Paid(GymEnv):
    """Its reward is the action."""

    def step(self, tensordict):
        return super().step(tensordict).set(("next", "reward"), tensordict["action"])


@pytest.mark.parametrize("backend", ["thread", "process"])
def test_an_evaluator_plays_each_envs_share_with_the_weights_of_the_call(backend):
    def make():
        return SerialEnv(2, [lambda n=n: Paid("Pendulum-v1", max_episode_steps=n) for n in (1, 50)])

    policy, results = constant(1.0), []
    evaluator = Evaluator(make, policy, num_trajectories=4, max_steps=9, backend=backend, on_result=results.append)
    first = evaluator.evaluate()
    assert [first[f"eval/{name}"] for name in ("reward", "episode_length", "num_episodes", "step")] == [5, 5, 4, 0]
    assert evaluator.poll() is None
    assert evaluator.trigger_eval(policy, step=70)
    policy.module.bias.fill_(0)
    second = evaluator.wait(timeout=60)
    assert (second["eval/reward"], second["eval/step"], evaluator.pending, evaluator.poll()) == (5, 70, False, None)
    assert evaluator.evaluate(weights=TensorDict.from_module(constant(-2.0)).data)["eval/reward"] == -10
    evaluator.shutdown()
    assert ([x["eval/step"].item() for x in results[:2]], results[0]["eval/reward"], policy.module.bias) == (
        [0, 70],
        5,
        0,
    )


def test_an_evaluator_reports_the_envs_own_sum_of_rewards():
    env = TransformedEnv(Paid("Pendulum-v1", max_episode_steps=5), Compose(RewardSum(), RewardScaling(0, 0.1)))
    assert Evaluator(env, constant(1.0), num_trajectories=2).evaluate()["eval/reward"] == 5


def test_a_buffer_that_a_rollout_laid_out_is_filled_without_the_policys_other_outputs():
    policy = TensorDictSequential(constant(1.0), TensorDictModule(torch.neg, ["action"], ["loc"]))
    buffer = buffer_of(20)
    buffer.extend(pendulum().rollout(1))
    with pytest.warns(UserWarning, match="had no .'loc'"):
        Collector(pendulum(), policy, frames_per_batch=4, replay_buffer=buffer).next()
    assert buffer[1:]["action"].tolist() == [[1]] * 4


def test_a_collector_that_has_finished_in_the_background_acts_with_the_policy_itself():
    policy = constant(1.0)
    collector = Collector(pendulum(), policy, frames_per_batch=4, total_frames=8, replay_buffer=buffer_of(20))
    collector.start()
    wait_for(lambda: not collector._background.is_running_elsewhere)
    assert collector.policy is policy


def test_a_busy_evaluator_skips_and_its_errors_are_raised():
    go = threading.Event()
    evaluator = Evaluator(pendulum, policy_factory=lambda env: lambda tensordict: go.wait(60) and 1 / 0)
    assert [evaluator.trigger_eval(), evaluator.trigger_eval(), evaluator.poll(0.01)] == [True, False, None]
    go.set()
    with pytest.raises(ZeroDivisionError):
        evaluator.wait()
    evaluator.shutdown()
