import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tensordict import NonTensorData, NonTensorStack, TensorDict

from canter.collectors import Collector, MultiAsyncCollector, MultiSyncCollector
from canter.data import Composite, LazyTensorStorage, ListStorage, NonTensor, TensorDictReplayBuffer
from canter.data.columns import to_array, to_leaf
from canter.envs import ParallelEnv, SerialEnv, StepCounter, TransformedEnv, check_env_specs, step_mdp
from tests.toy_envs import Walk
from tests.worker_envs import Chatty


def texts(length, counts):
    return [f"{count} of {length}" for count in counts]


def test_the_spec_gives_one_object_or_one_for_each_element():
    shared, each = (NonTensor((2, 3), example_data="a", batched=batched) for batched in (False, True))
    assert type(shared.rand((4,))) is NonTensorData
    assert (shared.zero().data, shared.zero().batch_size) == ("a", (2, 3))
    assert type(each.rand()) is NonTensorStack
    assert each.zero((1,)).tolist() == [[["a"] * 3] * 2]
    assert each.is_in(each.rand())
    assert not each.is_in(torch.zeros(2, 3))


@pytest.mark.parametrize("size", [(), (1,), (4,), (2, 3)])
def test_in_a_composite_the_default_shape_follows_the_batch(size):
    spec = Composite(text=NonTensor(example_data="a", batched=True), shape=size)
    assert spec.rand((5,)).get("text").batch_size == (5, *size)


def test_a_rollout_holds_each_steps_own_objects():
    env = TransformedEnv(Chatty(3), StepCounter())
    check_env_specs(env)
    data = env.rollout(5, break_when_any_done=False)
    assert data["text"] == texts(3, [0, 1, 2, 0, 1])
    assert data["next", "text"] == texts(3, [1, 2, 3, 1, 2])
    assert data["next", "info", "seen"] == [[0], [0, 1], [0, 1, 2], [0], [0, 1]]
    assert step_mdp(data[1])["text"] == "2 of 3"


@pytest.mark.parametrize("use_buffers", [True, False])
@pytest.mark.parametrize("kind", [SerialEnv, ParallelEnv])
def test_objects_pass_through_batches_with_partial_resets(kind, use_buffers):
    with kind(2, Chatty, create_env_kwargs=[{"length": 2}, {"length": 3}], use_buffers=use_buffers) as env:
        check_env_specs(env)
        data = env.rollout(4, break_when_any_done=False)
        assert env.rollout(4)["next", "text"] == [texts(2, [1, 2]), texts(3, [1, 2])]
        assert env.rand_step(env.reset())["next", "text"] == ["1 of 2", "1 of 3"]
    assert data["text"] == [texts(2, [0, 1, 0, 1]), texts(3, [0, 1, 2, 0])]
    assert data.names == data.get("text").names == data["next", "info"].names == [None, "time"]
    assert data[1]["next", "info", "seen"] == [[0], [0, 1], [0, 1, 2], [0]]


@pytest.mark.parametrize(
    "kind, options",
    [
        (Collector, {}),
        (MultiSyncCollector, {}),
        (MultiSyncCollector, {"use_buffers": False, "restarts": 1}),
        (MultiAsyncCollector, {}),
    ],
)
def test_objects_pass_through_collectors(kind, options):
    with kind(Chatty, frames_per_batch=2, total_frames=4, **options) as collector:
        first, second = (batch.reshape(-1) for batch in collector)
    assert [*first["next", "text"], *second["next", "text"]] == texts(3, [1, 2, 3, 1])
    assert second["next", "info", "seen"] == [[0, 1, 2], [0]]


@pytest.mark.parametrize("storage", [LazyTensorStorage, ListStorage])
def test_objects_pass_from_a_collector_through_replay(storage):
    buffer = TensorDictReplayBuffer(storage=storage(10), batch_size=8)
    for batch in Collector(Chatty, frames_per_batch=4, total_frames=12):
        buffer.extend(batch)
    sample = buffer.sample()
    assert sample["next", "text"] == texts(3, sample["next", "count"].flatten().int().tolist())


class Echo(Walk):
    """Takes an object as its action, and makes its first observation from its spec."""

    def __init__(self):
        super().__init__()
        self.observation_spec = Composite(heard=NonTensor(example_data="nothing"))
        self.action_spec = NonTensor(example_data="hello")

    def _reset(self, tensordict):
        return self.observation_spec.zero()

    def _step(self, tensordict):
        return TensorDict({"heard": NonTensorData(tensordict["action"]), "reward": torch.zeros(1)})


@pytest.mark.parametrize("kind", [SerialEnv, ParallelEnv])
def test_actions_can_be_objects_of_a_local_class(kind):
    class Move:
        pass

    with kind(2, Echo) as env:
        assert env.rollout(2)["heard"] == [["nothing", "hello"]] * 2
        data = env.rollout(1, lambda td: td.set("action", NonTensorStack(NonTensorData(Move()), NonTensorData(3))))
    assert [type(row[0]) for row in data["next", "heard"]] == [Move, int]


objects = st.none() | st.text(max_size=2) | st.lists(st.integers(), max_size=2) | st.just(np.ones(2)) | st.just({})


@given(st.lists(st.integers(0, 3), max_size=3), st.data())
def test_columns_of_objects_round_trip(shape, data):
    column = np.empty(shape, object)
    for index in np.ndindex(*shape):
        column[index] = data.draw(objects)
    back = to_array(to_leaf(column))
    assert back.shape == column.shape
    assert all(mine is theirs for mine, theirs in zip(back.flat, column.flat, strict=True))
