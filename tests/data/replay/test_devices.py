"""Sampling in torch operations alone: on a device, in a compiled graph and in a captured one."""

import math

import pytest
import torch
from tensordict import TensorDict

from canter.data import (
    LazyMemmapStorage,
    LazyTensorStorage,
    ListStorage,
    PrioritizedSampler,
    RandomSampler,
    ReplayBuffer,
    SliceSampler,
    TensorDictReplayBuffer,
)

SAMPLERS = pytest.mark.parametrize("sampler", [RandomSampler, lambda: PrioritizedSampler(300, 0.7, 0.5)])
DEVICES = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])


def seeded(storage, sampler, kind=TensorDictReplayBuffer, **kwargs):
    return kind(storage=storage, sampler=sampler, batch_size=16, generator=torch.Generator().manual_seed(3), **kwargs)


def as_if_on_a_device(device):
    storage = LazyTensorStorage(300, device=device)
    storage.on_device = True
    return storage


def rows(start, count=70):
    n = torch.arange(start, start + count)
    return TensorDict({"n": n, ("next", "x"): n[:, None] * torch.ones(2)}, [count])


def learn(buffer, data):
    buffer.extend(data)
    batch = buffer.sample()
    batch["td_error"] = batch["n"] % 7 + 0.5
    buffer.update_tensordict_priority(batch)
    return batch


def assert_same(batch, expected):
    torch.testing.assert_close(batch.cpu().to_dict(), expected.to_dict())


@DEVICES
@SAMPLERS
def test_a_device_draws_what_the_host_does_and_their_saves_swap(tmp_path, device, sampler):
    host, other = seeded(LazyTensorStorage(300), sampler), seeded(as_if_on_a_device(device), sampler)
    for step in range(8):
        assert_same(learn(other, rows(70 * step)), learn(host, rows(70 * step)))
        if step in (2, 5):
            host.dumps(tmp_path / "host")
            other.dumps(tmp_path / "other")
            host.loads(tmp_path / "other")
            other.loads(tmp_path / "host")
    assert_same(other[:], host[:])


@SAMPLERS
def test_nothing_waits_for_the_device(sampler):
    # A meta tensor has no values, so any look at one raises.
    buffer = seeded(LazyTensorStorage(300, device="meta"), sampler)
    for step in range(2):
        batch = learn(buffer, rows(step).to("meta"))
    assert all(value.is_meta for value in batch.values(True, True))
    assert len(buffer) == 140


def test_a_bad_update_that_cannot_be_looked_at_is_dropped_whole():
    buffer = seeded(LazyTensorStorage(300), PrioritizedSampler(300, 1, 1), compilable=True)
    buffer.extend(rows(0, 3))
    update = torch.compile(buffer.update_priority, backend="eager", fullgraph=True)
    update(torch.tensor([0, 1]), torch.tensor([5, math.nan]))
    update(torch.tensor([0, 3]), torch.tensor([5.0, 5]))
    buffer.extend(rows(3, 1))
    batch = buffer.sample(200)
    assert (batch["priority_weight"] == 1).all()
    assert set(batch["n"].tolist()) == {0, 1, 2, 3}


@SAMPLERS
def test_one_whole_graph_serves_a_growing_buffer(sampler):
    eager, traced = seeded(LazyTensorStorage(300), sampler), seeded(LazyTensorStorage(300), sampler, compilable=True)
    graphs = []
    torch.compiler.reset()
    compiled = torch.compile(learn, backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True)
    for step in range(8):
        assert_same((compiled if step else learn)(traced, rows(70 * step)), learn(eager, rows(70 * step)))
    assert len(graphs) == 1
    assert_same(traced[:], eager[:])


@pytest.mark.parametrize("storage", [lambda: LazyMemmapStorage(50, compilable=True), lambda: ListStorage(50)])
def test_a_compiled_function_may_make_the_first_write_to_any_buffer(storage):
    def step(buffer, data):
        buffer.extend(data + 1)
        return buffer.sample() * 2

    torch.compiler.reset()
    compiled = torch.compile(step, backend="aot_eager")
    eager, traced = (seeded(storage(), RandomSampler, ReplayBuffer) for _ in range(2))
    for data in torch.randn(4, 20, 1):
        assert torch.equal(compiled(traced, data), step(eager, data))
    assert len(traced) == 50


@DEVICES
def test_slices_of_rows_on_a_device(device):
    buffer = seeded(as_if_on_a_device(device), SliceSampler(slice_len=4))
    buffer.extend(rows(0).set("episode", torch.arange(70) // 10))
    batch = buffer.sample().reshape(4, 4)
    assert (batch["n"].diff() == 1).all()
    assert (batch["episode"].diff() == 0).all()


@pytest.mark.cuda
@SAMPLERS
def test_a_captured_sample_sees_later_writes_and_fresh_numbers(sampler):
    host, gpu = seeded(LazyTensorStorage(300), sampler), seeded(LazyTensorStorage(300, device="cuda"), sampler)
    assert_same(learn(gpu, rows(0)), learn(host, rows(0)))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        batch = gpu.sample_leaves()
        gpu.update_priority(batch["index"], batch["n"] % 7 + 0.5, batch.get("write_count"))
    for step in range(1, 8):
        gpu.extend(rows(70 * step))
        graph.replay()
        assert torch.equal(batch["n"].cpu(), learn(host, rows(70 * step))["n"])
