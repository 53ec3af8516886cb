"""Samples prepared ahead, transforms added later, and the forms in which rows come back."""

import os
import threading
from pathlib import Path

import numpy as np
import pytest
import torch
from tensordict import TensorDict, tensorclass
from torch.testing import assert_close

from canter.data import (
    LazyMemmapStorage,
    LazyTensorStorage,
    ListStorage,
    MinariExperienceReplay,
    PrioritizedReplayBuffer,
    ReplayBuffer,
    SamplerWithoutReplacement,
    SliceSampler,
    TensorDictReplayBuffer,
    load_buffer,
    read_minari,
)
from canter.envs import DoubleToFloat, RewardScaling


def prefetching(**options):
    return ReplayBuffer(storage=LazyTensorStorage(100), batch_size=4, prefetch=3, pin_memory=True, **options)


def test_a_thread_prepares_samples_before_they_are_asked_for():
    threads, prepared = [], threading.Semaphore(0)
    buffer = prefetching(transform=lambda x: threads.append(threading.current_thread()) or prepared.release() or x)
    buffer.extend(torch.arange(9))
    buffer.sample()
    assert all(prepared.acquire(timeout=30) for _ in range(4))
    assert [thread is threading.current_thread() for thread in threads] == [True, False, False, False]
    assert buffer.sample(7).shape == (7,)


def test_a_seed_gives_the_same_samples_whatever_the_threads_pace():
    def samples():
        torch.manual_seed(0)
        buffer = prefetching()
        return [(buffer.extend(torch.arange(5) + 5 * step), buffer.sample())[1] for step in range(20)]

    first = samples()
    assert_close(first, samples())
    assert [step - 3 >= int(sample.max()) // 5 for step, sample in enumerate(first)][3:] == [True] * 17


def test_a_pass_is_whole_and_the_next_has_the_new_rows():
    buffer = ReplayBuffer(storage=LazyTensorStorage(10), sampler=SamplerWithoutReplacement(), batch_size=4, prefetch=5)
    for start in (0, 10, 20):
        buffer.extend(torch.arange(10) + start)
        assert torch.cat(list(buffer)).sort().values.tolist() == list(range(start, start + 10))


def test_emptying_drops_what_was_prepared_and_errors_reach_the_caller():
    buffer = prefetching(transform=lambda x: 1 // int(x.min()) + x)
    buffer.extend(torch.ones(5))
    buffer.sample()
    buffer.empty()
    buffer.extend(torch.full((5,), 2.0))
    assert buffer.sample().tolist() == [2] * 4
    buffer[:] = torch.zeros(5)
    with pytest.raises(ZeroDivisionError):
        [buffer.sample() for _ in range(4)]


def test_transforms_are_appended_and_may_act_on_writing():
    buffer = TensorDictReplayBuffer(
        storage=LazyTensorStorage(4), shared=True, transform=lambda x: x.set("n", x["reward"])
    )
    buffer.append_transform(RewardScaling(1.0, 2.0), invert=True).append_transform(lambda x: x.set("m", -x["n"]))
    buffer.extend(given := TensorDict(reward=torch.ones(4, 1), batch_size=[4]))
    assert (given["reward"].unique(), buffer._storage._storage["reward"].unique(), buffer.sample(1)["m"]) == (1, 3, -3)


@tensorclass
class Example:
    image: torch.Tensor
    label: str


@pytest.mark.parametrize("kind", [ReplayBuffer, TensorDictReplayBuffer])
@pytest.mark.parametrize("storage", [LazyTensorStorage, ListStorage])
def test_rows_come_back_in_their_class(kind, storage):
    buffer = kind(storage=storage(4))
    buffer.extend(Example(image=torch.ones(3, 2), label="cat", batch_size=[3]))
    assert (type(buffer.sample(2)), buffer[0].label, buffer[:].image.shape) == (Example, "cat", (3, 2))


@pytest.mark.parametrize("storage", [LazyTensorStorage, ListStorage])
def test_lists_of_tensors_stay_lists_also_on_disk(storage, tmp_path):
    buffer = ReplayBuffer(storage=storage(4))
    buffer.extend({"a": [torch.zeros(3, 2), (torch.ones(3),)], 30: torch.ones(3)})
    buffer.add({"a": [torch.zeros(2), (torch.ones(()),)], 30: torch.ones(())})
    buffer.dumps(tmp_path / "saved")
    for sample in (buffer.sample(2), load_buffer(tmp_path / "saved").sample(2)):
        assert (type(sample["a"]), type(sample["a"][1])) == (list, tuple)
        assert_close(sample, {"a": [torch.zeros(2, 2), (torch.ones(2),)], 30: torch.ones(2)})


@pytest.mark.skipif(not os.path.isdir("/dev/fd"), reason="needs /dev/fd")
def test_a_mapped_column_names_its_file():
    buffer = ReplayBuffer(storage=LazyMemmapStorage(4))
    buffer.extend(TensorDict(a=torch.arange(4.0), batch_size=[4]))
    assert np.frombuffer(Path(buffer._storage._storage["a"].filename).read_bytes(), np.float32).tolist() == [0, 1, 2, 3]


def test_priorities_without_tensordicts():
    buffer = PrioritizedReplayBuffer(alpha=1.0, beta=1.0, storage=ListStorage(4))
    buffer.update_priority(buffer.extend(torch.arange(4)), torch.tensor([0, 0, 1e9, 0]))
    sample, info = buffer.sample(5, return_info=True)
    assert sample.tolist() == info["index"].tolist() == [2] * 5


def test_a_minari_dataset_as_a_buffer(shared, monkeypatch):
    pytest.importorskip("minari")
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(shared / "minari"))
    name, local = "D4RL/door/human-v2", {"load_from_local_minari": True}
    whole = read_minari(name)
    buffer = MinariExperienceReplay(name, 8, sampler=SliceSampler(slice_len=4, cache_values=True), prefetch=2, **local)
    sample = buffer.append_transform(DoubleToFloat()).sample()
    assert_close(sample["observation"], whole["observation"][sample["index"]].float())
    episodes = MinariExperienceReplay(name, 2, split_trajs=True, **local)
    assert (len(episodes), episodes["mask"].sum()) == (25, len(whole))
