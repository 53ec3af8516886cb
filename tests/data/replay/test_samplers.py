import itertools
import math
from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tensordict import TensorDict

from canter.collectors import Collector
from canter.data import (
    LazyTensorStorage,
    ListStorage,
    ReplayBuffer,
    SamplerWithoutReplacement,
    SliceSampler,
    TensorDictPrioritizedReplayBuffer,
    TensorDictReplayBuffer,
)
from canter.envs import GymEnv, SerialEnv
from canter.errors import InputError
from canter.kernels.sum_tree import SumTree, TensorSumTree, _descend


def assert_drawn_from(draws, shares):
    """A chi-squared test, which a true sampler fails about once in 100,000 seeds."""
    counts, total = Counter(draws), sum(shares.values())
    assert set(counts) <= {item for item, share in shares.items() if share}
    expected = {item: len(draws) * share / total for item, share in shares.items() if share}
    statistic, freedom = sum((counts[item] - n) ** 2 / n for item, n in expected.items()), len(expected) - 1
    assert statistic < freedom * (1 - 2 / (9 * freedom) + 4.3 * math.sqrt(2 / (9 * freedom))) ** 3


def numbers(count, capacity=None, **kwargs):
    buffer = ReplayBuffer(storage=LazyTensorStorage(capacity or count), **kwargs)
    buffer.extend(torch.arange(count))
    return buffer


def test_random_rows_are_uniform_and_independent():
    draws = numbers(7, capacity=20).sample(40_000).tolist()
    assert_drawn_from(
        list(zip(draws[::2], draws[1::2], strict=True)), dict.fromkeys(itertools.product(range(7), repeat=2), 1)
    )


def test_the_seed_decides_the_samples():
    def drawn(seed):
        torch.manual_seed(seed)
        return numbers(100).sample(20).tolist()

    assert drawn(1) == drawn(1) != drawn(2)
    assert numbers(100, generator=torch.Generator().manual_seed(1)).sample(20).tolist() == drawn(1)


@given(st.integers(1, 3000), st.integers(1, 40), st.booleans(), st.booleans())
def test_a_pass_gives_each_row_once(count, batches, drop_last, shuffle):
    size = max(count // batches, 1)
    buffer = numbers(count, sampler=SamplerWithoutReplacement(drop_last, shuffle), batch_size=size)
    first, second = (torch.cat(list(buffer)).tolist() for _ in range(2))
    assert len(set(first)) == len(first) == len(second) == (count // size * size if drop_last else count)
    if not shuffle:
        assert first == second == list(range(len(first)))
    elif count > 20:
        assert first != second


def test_every_order_of_a_pass_is_as_likely():
    small, large = (numbers(count, sampler=SamplerWithoutReplacement()) for count in (4, 3000))
    orders = [tuple(small.sample(4).tolist()) for _ in range(5000)]
    assert_drawn_from(orders, dict.fromkeys(itertools.permutations(range(4)), 1))
    passes = torch.stack([large.sample(3000) for _ in range(40)])
    for coarse in (passes // 300, passes % 10):
        pairs = map(tuple, coarse.view(-1, 2).tolist())
        assert_drawn_from(list(pairs), dict.fromkeys(itertools.product(range(10), repeat=2), 1))


def test_a_buffer_that_grows_starts_a_new_pass():
    buffer = numbers(4, capacity=9, sampler=SamplerWithoutReplacement(), batch_size=3)
    buffer.sample()
    buffer.extend(torch.arange(4, 8))
    assert sorted(torch.cat(list(buffer)).tolist()) == list(range(8))
    with pytest.raises(InputError, match="drop_last"):
        numbers(2, sampler=SamplerWithoutReplacement(drop_last=True)).sample(3)


def steps(n, done=None, **more):
    n = torch.as_tensor(n)
    done = torch.zeros_like(n) if done is None else torch.as_tensor(done)
    return TensorDict({"n": n, ("next", "done"): done.bool()[..., None], **more}, n.shape)


def slices(buffer, count):
    batch = buffer.sample(count * buffer.sampler.slice_len)
    ends = batch["next", "truncated"].flatten().nonzero().flatten() + 1
    assert ends[-1] == len(batch)
    return [tuple(part.tolist()) for part in batch["n"].tensor_split(ends[:-1])]


def sliced(storage, length, **kwargs):
    return TensorDictReplayBuffer(storage=storage, sampler=SliceSampler(slice_len=length, **kwargs))


@pytest.mark.parametrize("storage", [LazyTensorStorage, ListStorage])
def test_slices_cross_the_end_of_the_ring_and_never_the_cursor(storage):
    buffer = sliced(storage(10), 3)
    for n in range(13):
        buffer.add(steps(n))
    assert_drawn_from(slices(buffer, 4000), {(n, n + 1, n + 2): 1 for n in range(3, 11)})


@given(
    writes=st.lists(
        st.lists(st.tuples(st.integers(0, 2), st.integers(0, 5)), min_size=1, max_size=12), min_size=1, max_size=5
    ),
    capacity=st.integers(1, 20),
    length=st.integers(1, 4),
    strict=st.booleans(),
    rebuilt=st.booleans(),
)
def test_the_slices_are_those_of_a_list_of_episodes(writes, capacity, length, strict, rebuilt):
    buffer = sliced(LazyTensorStorage(capacity), length, traj_key="id", strict_length=strict)
    episodes, under_way, written = [], {}, 0
    for write in writes:
        ids, done = [name for name, _ in write], [luck == 5 for _, luck in write]
        buffer.extend(steps(range(written, written + len(ids)), done, id=torch.tensor(ids)))
        for name, ended in zip(ids, done, strict=True):
            if name not in under_way:
                episodes.append(under_way.setdefault(name, []))
            (under_way.pop(name) if ended else under_way[name]).append(written)
            written += 1
    if rebuilt:
        buffer[0] = buffer[0]
    kept = [tuple(n for n in episode if n >= written - capacity) for episode in episodes]
    expected = {episode[i : i + length] for episode in kept for i in range(len(episode) - length + 1)}
    expected |= set() if strict else {episode for episode in kept if 0 < len(episode) < length}
    if expected:
        assert set(slices(buffer, 400)) == expected
    else:
        with pytest.raises(InputError, match=f"has {length} consecutive steps"):
            buffer.sample(length)


@pytest.mark.parametrize("ndim", [1, 2])
def test_a_slice_of_sixteen_envs_written_a_step_at_a_time_is_one_episode(ndim):
    buffer = TensorDictReplayBuffer(storage=LazyTensorStorage(500, ndim=ndim), sampler=SliceSampler(num_slices=200))
    env = SerialEnv(16, lambda: GymEnv("CartPole-v1"))
    for batch in Collector(env, frames_per_batch=16, total_frames=16 * 50):
        buffer.extend(batch.reshape(-1) if ndim == 1 else batch.exclude("collector"))
    batch = buffer.sample(1000).reshape(200, 5)
    assert torch.equal(batch["next", "observation"][:, :-1], batch["observation"][:, 1:])
    assert batch["next", "done"].sum((0, 2)).tolist() == [0, 0, 0, 0, 200]
    assert len(set((batch["index"] % 16).flatten().tolist())) == 16


def test_rare_slices_and_far_apart_steps_are_found():
    buffer = sliced(LazyTensorStorage(80_000), 3, traj_key="id")
    ids = torch.arange(1, 70_001).index_fill(0, torch.tensor([0, 5, 200, 69_999]), 0)
    for part in steps(range(70_000), id=ids).split([100, 400, 69_500]):
        buffer.extend(part)
    assert_drawn_from(slices(buffer, 500), {(0, 5, 200): 1, (5, 200, 69_999): 1})


def test_sampling_slices_does_not_read_the_whole_buffer(monkeypatch):
    buffer, taken = sliced(LazyTensorStorage(1000), 4), []
    take = buffer.storage.take
    monkeypatch.setattr(buffer.storage, "take", lambda slots, *keys: taken.append(len(slots)) or take(slots, *keys))
    for _ in range(3):
        buffer.extend(steps(range(400), is_init=torch.zeros(400, 1, dtype=torch.bool)))
        batch = buffer.sample(8)
    assert taken == [8, 8, 8]
    assert batch["is_init"].flatten().tolist() == [True, False, False, False] * 2
    assert not buffer["next", "done"].any()


def test_slice_misuse_is_explained():
    buffer = sliced(LazyTensorStorage(9), 2, traj_key="episode")
    with pytest.raises(KeyError, match="'episode'"):
        buffer.extend(steps(range(4)))
    with pytest.raises(InputError, match="ndim=2"):
        buffer.extend(steps([[0, 1]], episode=torch.zeros(1, 2)))
    buffer.extend(steps(range(4), episode=torch.zeros(4)))
    with pytest.raises(InputError, match="multiple of slice_len"):
        buffer.sample(3)
    with pytest.raises(InputError, match="either"):
        SliceSampler()


@pytest.fixture(params=[False, True], ids=["numba", "torch"])
def prioritised(request):
    def make(count, capacity=None, **kwargs):
        storage = LazyTensorStorage(capacity or count, compilable=request.param)
        buffer = TensorDictPrioritizedReplayBuffer(storage=storage, **{"alpha": 1, "beta": 1, "eps": 0, **kwargs})
        buffer.extend(steps(range(count)))
        return buffer

    return make


def assert_priorities(buffer, priorities):
    """With alpha and beta at 1 and no eps, the weights give the priorities away."""
    batch, priorities = buffer.sample(2000), torch.tensor(priorities, dtype=torch.float32)
    assert set(batch["index"].tolist()) == set(priorities.nonzero().flatten().tolist())
    torch.testing.assert_close(batch["priority_weight"], priorities[priorities > 0].min() / priorities[batch["index"]])


def test_rows_come_in_proportion_to_their_priority(prioritised):
    buffer, priority = prioritised(300, capacity=500, alpha=0.7, beta=0.5, eps=0.01), 5 * torch.rand(300) ** 2
    buffer.update_priority(torch.arange(300), priority)
    mass, batch = (priority + 0.01) ** 0.7, buffer.sample(60_000)
    assert_drawn_from(batch["n"].tolist(), dict(enumerate(mass.tolist())))
    weights = (300 * mass / mass.sum()) ** -0.5
    torch.testing.assert_close(batch["priority_weight"], (weights / weights.max())[batch["n"]])


@pytest.mark.parametrize("eps", [0, 1e-8])
def test_priorities_that_are_all_zero_sample_uniformly(prioritised, eps):
    buffer = prioritised(10, capacity=50, eps=eps)
    buffer.update_priority(range(10), 0)
    batch = buffer.sample(5000)
    assert_drawn_from(batch["n"].tolist(), dict.fromkeys(range(10), 1))
    assert (batch["priority_weight"] == 1).all()


@pytest.mark.parametrize("bad", [math.nan, -1, math.inf])
def test_a_bad_priority_is_refused_and_changes_nothing(prioritised, bad):
    buffer = prioritised(3, capacity=5)
    with pytest.raises(InputError, match=f"priority.*holds {float(bad)}"):
        buffer.update_priority([0, 1], torch.tensor([9, bad]))
    with pytest.raises(InputError, match="td_error"):
        buffer.update_tensordict_priority(buffer.sample(2).set("td_error", torch.tensor([[9, bad], [9, 9]])))
    with pytest.raises(IndexError, match="Index 3"):
        buffer.update_priority([0, 3], [9, 9])
    with pytest.raises(InputError, match="does not fit 2 rows"):
        buffer.update_priority([0, 1], [9, 9, 9])
    with pytest.raises(KeyError, match="td_error"):
        buffer.update_tensordict_priority(buffer.sample(2))
    buffer.add(steps(3))
    assert_priorities(buffer, [1, 1, 1, 1])


def test_new_rows_have_the_highest_priority_or_their_own(prioritised):
    buffer = prioritised(2, capacity=3)
    buffer.update_priority(1, 4.0)
    buffer.add(steps(2))
    assert_priorities(buffer, [1, 4, 4])
    buffer = prioritised(0, capacity=3, reduction="mean")
    buffer.extend(steps(range(2), td_error=torch.tensor([[1.0, 3], [0, 2]])))
    with pytest.raises(InputError, match="td_error"):
        buffer.extend(steps(range(1), td_error=torch.tensor([[math.nan, 0]])))
    assert_priorities(buffer, [2, 1])


@pytest.mark.parametrize(
    "update",
    [
        lambda buffer, batch: buffer.update_tensordict_priority(batch.clone().reshape(10, 10)),
        lambda buffer, batch: buffer.update_priority(batch["index"], batch["td_error"]),
        lambda buffer, batch: buffer.update_priority(batch["index"].numpy(), 0.25, batch["write_count"]),
    ],
)
def test_an_update_for_a_slot_overwritten_since_is_dropped(prioritised, update):
    buffer = prioritised(4)
    buffer.extend(steps(range(3)))
    batch = buffer.sample(100).set("td_error", torch.full((100, 1), 0.25))
    index = buffer.extend(steps(range(2)))
    buffer.sample(100)
    update(buffer, batch)
    assert_priorities(buffer, [1, 0.25, 0.25, 1])
    buffer.update_priority(index, 0.5)
    assert_priorities(buffer, [0.5, 0.25, 0.25, 0.5])


def test_a_row_that_is_a_trajectory_has_one_priority(prioritised):
    buffer = prioritised(0, capacity=2)
    buffer.extend(steps([[1, 2, 3], [4, 5, 6]]))
    batch = buffer.sample(50)
    buffer.update_tensordict_priority(batch.set("td_error", batch["n"].float()))
    batch = buffer.sample(50)
    assert torch.equal(batch["priority_weight"], torch.where(batch["n"] > 3, 0.5, 1))


MASSES = st.sampled_from([0, 1e-300, 1e-9, 0.1, 1, 3, 1e12])


@given(st.lists(st.dictionaries(st.integers(0, 99), MASSES, min_size=1), min_size=1, max_size=4))
def test_a_draw_never_lands_on_an_empty_slot(updates):
    host, device, masses = SumTree(500), TensorSumTree(500, torch.device("cpu")), np.zeros(500)
    for update in [dict.fromkeys(range(100), 1e15), dict.fromkeys(range(100), 0), *updates, {50: 0.1}]:
        slots, values = np.array(list(update)), np.array(list(update.values()), float)
        masses[slots] = values
        host.set(slots, values)
        device.set(torch.from_numpy(slots), torch.from_numpy(values))
    fractions = np.array([0, 0.3, 0.77, 1 - 2.0**-53, 1])
    on_host = np.empty(len(fractions), np.int64)
    _descend(host._sums, host._starts, fractions * host._sums[0], on_host)
    for found in (on_host, device.find(torch.from_numpy(fractions)).numpy()):
        assert (masses[found] > 0).all()
        above = masses.cumsum()[found] / masses.sum()
        assert (above - masses[found] / masses.sum() - 1e-12 <= fractions).all()
        assert (fractions <= above + 1e-12).all()
