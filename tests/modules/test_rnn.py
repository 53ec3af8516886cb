"""LSTMModule and GRUModule: against torch's own cells and TorchRL's modules, and in a user's own loop."""

import threading

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tensordict import TensorDict
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import nn

from canter.collectors import Collector
from canter.envs import GymEnv, InitTracker, SerialEnv, TransformedEnv
from canter.modules import GRUModule, LSTMModule, QValueModule, recurrent_mode, set_recurrent_mode
from canter.modules.recurrent import Gates, unroll
from canter.objectives import DQNLoss

KINDS = pytest.mark.parametrize("kind", [LSTMModule, GRUModule])


@given(st.integers(0, 999), st.sampled_from([nn.LSTMCell, nn.GRUCell]), st.integers(1, 6), st.booleans())
def test_unrolling_is_torchs_cell_step_by_step(seed, kind, length, first_order):
    torch.manual_seed(seed)
    cell, inputs, restarts = kind(2, 3), torch.randn(4, length, 2, requires_grad=True), torch.rand(4, length, 1) < 0.3
    stored = tuple(torch.randn(4, length, 3) for _ in range(1 + (kind is nn.LSTMCell)))
    state, outputs = [part[:, 0] for part in stored], []
    for time in range(length):
        state = [torch.where(restarts[:, time], own[:, time], part) for own, part in zip(stored, state, strict=True)]
        state = cell(inputs[:, time], tuple(state)) if kind is nn.LSTMCell else [cell(inputs[:, time], state[0])]
        outputs.append(state[0])
    found, wanted = unroll(Gates.of(cell), inputs, stored, restarts, first_order)[0], torch.stack(outputs, 1)
    torch.testing.assert_close(found, wanted)
    grads = [torch.autograd.grad(each.square().sum(), [inputs, *cell.parameters()]) for each in (found, wanted)]
    torch.testing.assert_close(*grads)


@KINDS
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("recurrent", [False, True])
def test_outputs_are_torchrls(kind, recurrent, torchrl):
    name = "lstm" if kind is LSTMModule else "gru"
    ours = kind(3, 4, num_layers=2, in_key="x", out_key="y")
    theirs = getattr(torchrl.modules, kind.__name__)(**{name: getattr(ours, name)}, in_key="x", out_key="y")
    is_init = torch.rand(2, 7, 1) < 0.3
    states = {key: torch.randn(2, 7, 2, 4) * ~is_init[..., None] for key in ours.in_keys[1:-2]}
    data = TensorDict({"x": torch.randn(2, 7, 3), "is_init": is_init, **states}, [2, 7])
    with set_recurrent_mode(recurrent), torchrl.modules.set_recurrent_mode(recurrent):
        found, wanted = ours(data.clone()), theirs(data.clone())
    assert ours.out_keys == theirs.out_keys
    torch.testing.assert_close(found["y"], wanted["y"])
    for key in ours.out_keys[1:]:
        torch.testing.assert_close(found[key][:, -1], wanted[key][:, -1])


def collected(kind, primed=True):
    memory = kind(4, 5, in_key="observation", out_key="features")
    head = TensorDictModule(nn.Linear(5, 2), ["features"], ["action_value"])
    policy = TensorDictSequential(memory, head, QValueModule("one_hot"))
    env = TransformedEnv(SerialEnv(2, lambda: GymEnv("CartPole-v1")), InitTracker())
    if primed:
        env.append_transform(memory.make_python_based().make_tensordict_primer())
    env.set_seed(0)
    batches = list(Collector(env, policy, frames_per_batch=60, total_frames=120))
    assert batches[1]["next", "done"].any()
    return memory, policy, batches[1]


@KINDS
def test_a_sequence_gives_what_its_steps_gave(kind):
    memory, _, batch = collected(kind)
    assert not batch[memory.in_keys[1]][batch["is_init"][..., 0]].any()
    unstored = batch.clone()
    for key in memory.in_keys[1:-2]:
        unstored[key][:, 1:] *= 0
    with set_recurrent_mode(True):
        torch.testing.assert_close(memory(unstored)["features"], batch["features"])
        following = memory(batch["next"].clone())["features"]
    torch.testing.assert_close(following, memory(batch["next"].clone())["features"])
    assert not torch.allclose(memory(unstored)["features"], batch["features"])


@KINDS
def test_a_loss_reaches_back_through_time_unless_told_not_to(kind):
    _, policy, batch = collected(kind)
    loss = DQNLoss(policy)

    def reach():
        data = batch.clone()
        seen = data["observation"].requires_grad_()
        data["collector", "mask"] = torch.arange(30).expand(2, 30) == 29
        return int(torch.autograd.grad(loss(data)["loss"], seen)[0].any(-1).sum())

    for _ in range(6):  # Often enough for each mode to be replayed.
        assert reach() > 2
        with set_recurrent_mode("sequential"):
            assert reach() == 2


def test_the_mode_belongs_to_one_thread_and_one_block():
    seen = []
    with set_recurrent_mode(True):
        (thread := threading.Thread(target=lambda: seen.append(recurrent_mode()))).start()
        thread.join()
        seen.append(recurrent_mode())
    assert [*seen, recurrent_mode()] == [None, True, None]


@pytest.mark.parametrize(
    "options, message",
    [
        ({"in_key": "x"}, "either out_key or out_keys"),
        ({"in_keys": ["x"], "out_key": "y"}, "needs 3 in_keys"),
        ({"in_key": "x", "out_key": "y", "bidirectional": True}, "neither bidirectional"),
        ({"in_key": "x", "out_key": "y", "lstm": nn.LSTM(3, 4, batch_first=True)}, "either input_size"),
    ],
)
def test_what_cannot_be_built_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        LSTMModule(3, 4, **options)


def test_a_sequence_without_its_starts_is_refused():
    with set_recurrent_mode(True), pytest.raises(Exception, match="is_init"):
        GRUModule(3, 4, in_key="x", out_key="y")(TensorDict({"x": torch.zeros(2, 3)}, [2]))


def test_agents_after_time_each_have_a_sequence_of_their_own():
    memory, x = GRUModule(3, 4, in_key="x", out_key="y"), torch.randn(5, 2, 3)
    flags = {"is_init": torch.arange(5)[:, None] % 3 == 0}
    with set_recurrent_mode(True):
        together = memory(TensorDict({"x": x, **flags}, [5]))["y"]
        apart = [memory(TensorDict({"x": own, **flags}, [5]))["y"] for own in x.unbind(1)]
    torch.testing.assert_close(together, torch.stack(apart, 1))
