import pytest
import torch
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch.testing import assert_close

from canter import graphs
from canter.collectors import Collector
from canter.data.keys import leaves_of
from canter.envs import ExplorationType, GymEnv, GymWrapper, SerialEnv
from canter.modules import MLP, Actor, OneHotCategorical, ProbabilisticActor
from tests.device_emulator import Emulator
from tests.toy_envs import Counting, Walk


def counting():
    return SerialEnv(2, [lambda n=n: GymWrapper(Counting(n)) for n in (2, 3)])


def actor(inputs=1):
    body = TensorDictModule(MLP(inputs, 2), ["observation"], ["logits"])
    return ProbabilisticActor(body, ["logits"], distribution_class=OneHotCategorical, return_log_prob=True)


def test_episodes_carry_on_across_batches():
    collector = Collector(counting, frames_per_batch=4, total_frames=12)
    batches = list(collector)
    assert [batch.batch_size for batch in batches] == [(2, 2)] * len(collector)
    data = torch.cat(batches, 1)
    assert data["observation"].squeeze(-1).tolist() == [[0, 1, 0, 1, 0, 1], [0, 1, 2, 0, 1, 2]]
    assert data["collector", "traj_ids"].tolist() == [[0, 0, 2, 2, 4, 4], [1, 1, 1, 3, 3, 3]]
    assert collector.next() is None


def test_it_collects_what_a_rollout_would():
    policy, env = actor(4), GymEnv("CartPole-v1")
    collector = Collector(
        env, policy, frames_per_batch=10, total_frames=40, exploration_type=ExplorationType.DETERMINISTIC
    )
    collector.set_seed(1)
    collected = torch.cat(list(collector)).exclude("collector")
    env.set_seed(1)
    assert_close(leaves_of(collected), leaves_of(env.rollout(40, policy, break_when_any_done=False)))


def test_random_frames_come_first_and_have_the_same_layout():
    policy = TensorDictModule(lambda x: (x * 0, x + 1), ["x"], ["action", "note"])
    first, second = Collector(Walk(), policy, frames_per_batch=10, total_frames=20, init_random_frames=10)
    assert first["action"].all()
    assert not second["action"].any()
    forms = [{key: (leaf.shape, leaf.dtype) for key, leaf in leaves_of(batch).items()} for batch in (first, second)]
    assert forms[0] == forms[1]


def test_it_explores_with_the_live_weights_and_records_no_gradients():
    policy = actor()
    collector = Collector(counting, policy, frames_per_batch=100)
    data = collector.next()
    assert 0.1 < data["action"][..., 0].float().mean() < 0.9
    assert not data["action_log_prob"].requires_grad
    with torch.no_grad():
        policy[0].module[0].bias[0] = 100
    assert collector.next()["action"][..., 0].all()


def test_options():
    options = {"frames_per_batch": 3, "total_frames": 6}
    limited = torch.cat(list(Collector(GymWrapper(Counting(9)), max_frames_per_traj=2, **options)))
    assert limited["next", "truncated"].flatten().tolist() == [False, True] * 3
    restarted = torch.cat(list(Collector(GymWrapper(Counting(9)), reset_at_each_iter=True, **options)))
    assert restarted["collector", "traj_ids"].tolist() == [0, 0, 0, 1, 1, 1]
    assert list(Collector(Walk, postproc=len, **options)) == [3, 3]
    with pytest.warns(UserWarning, match="will hold 4"):
        Collector(counting, frames_per_batch=3)


def test_a_graphed_policy_explores_and_follows_its_weights(monkeypatch):
    monkeypatch.setitem(graphs.RECORDERS, "cpu", Emulator)
    monkeypatch.setattr(Emulator, "replays", 0)
    body = TensorDictModule(torch.nn.Linear(1, 1), ["x"], ["loc"])
    policy = TensorDictSequential(body, TensorDictModule(lambda loc: loc + torch.rand_like(loc), ["loc"], ["action"]))
    Collector(Walk, policy, frames_per_batch=10).next()
    assert not Emulator.replays
    collector = Collector(Walk, policy, frames_per_batch=10, cudagraph_policy=True)
    collector.next()
    torch.nn.init.ones_(body.module.bias)
    data = collector.next()
    assert Emulator.replays == 17
    assert_close(data["loc"], body.module(data["x"]))
    assert (data["action"] - data["loc"]).unique().numel() == 10


@pytest.mark.cuda
def test_a_policy_is_copied_to_the_device_and_updated():
    policy = Actor(MLP(1, 1), ["x"])
    collector = Collector(Walk, policy, frames_per_batch=2, device="cuda")
    torch.nn.init.zeros_(policy.module[0].weight)
    torch.nn.init.ones_(policy.module[0].bias)
    collector.update_policy_weights_()
    assert_close(collector.next()["action"], torch.ones(2, 1, device="cuda"))


def test_arguments_that_could_only_be_ignored_are_refused():
    env = GymEnv("CartPole-v1")
    assert Collector(env, frames_per_batch=2, split_trajs=False, policy_device="cpu").next().shape == (2,)
    with pytest.raises(ValueError, match="needs trajs_per_batch"):
        Collector(env, frames_per_batch=2, traj_format="cat")
    with pytest.raises(TypeError, match="the env is made already"):
        Collector(env, frames_per_batch=2, create_env_kwargs={"g": 1})
