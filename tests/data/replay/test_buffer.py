import os
import sys
import threading

import numpy as np
import psutil
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from tensordict import NonTensorStack, TensorDict

from canter.data import (
    CompressedListStorage,
    FrameStackStorage,
    LazyMemmapStorage,
    LazyTensorStorage,
    ListStorage,
    PrioritizedSampler,
    RandomSampler,
    ReplayBuffer,
    SamplerWithoutReplacement,
    SliceSampler,
    TensorDictReplayBuffer,
)
from canter.data.keys import leaves_of
from canter.errors import InputError

STORAGES = [ListStorage, CompressedListStorage, LazyTensorStorage, LazyMemmapStorage, FrameStackStorage]
SAMPLERS = [
    RandomSampler,
    SamplerWithoutReplacement,
    lambda: SliceSampler(slice_len=1, truncated_key=None),
    lambda: PrioritizedSampler(100, 0.7, 0.5),
]


def rows(numbers):
    """Rows whose every field follows from their number."""
    n = torch.as_tensor(numbers, dtype=torch.int64)
    frames = (n[..., None, None] + torch.arange(3)[:, None]).expand(*n.shape, 3, 5).byte()
    following = {"observation": frames + 1, "done": n[..., None] % 4 == 3, "half": (n % 100).bfloat16()}
    return TensorDict(n=n, observation=frames, wide=n[..., None] * torch.ones(3), next=following, batch_size=n.shape)


def assert_rows(data, numbers):
    expected = leaves_of(rows(numbers))
    torch.testing.assert_close({key: data[key] for key in expected}, expected, rtol=0, atol=0)


WRITES = {
    "extend": lambda buffer, data: buffer.extend(data).tolist(),
    "add": lambda buffer, data: [buffer.add(data[0])],
    "list": lambda buffer, data: buffer.extend(list(data.unbind(0))).tolist(),
    "leaves": lambda buffer, data: buffer.extend_leaves(leaves_of(data)).tolist(),
}
OPERATIONS = st.lists(
    st.tuples(
        st.sampled_from(["extend", "extend", "add", "list", "leaves", "set", "reload", "empty"]), st.integers(0, 15)
    ),
    max_size=8,
)


@pytest.mark.parametrize("storage", STORAGES)
@settings(max_examples=25)
@given(capacity=st.integers(1, 9), sampler=st.sampled_from(SAMPLERS), operations=OPERATIONS)
def test_a_buffer_is_a_list_that_wraps_round(tmp_path, storage, capacity, sampler, operations):
    buffer = TensorDictReplayBuffer(storage=storage(capacity), sampler=sampler(), batch_size=4)
    model, written, fresh = [], 0, iter(range(10_000))
    for operation, size in operations:
        numbers = [next(fresh) for _ in range(1 if operation in ("add", "set") else size)]
        if operation == "reload":
            buffer.dumps(tmp_path)
            buffer = TensorDictReplayBuffer(storage=storage(capacity), sampler=sampler(), batch_size=4)
            buffer.loads(tmp_path)
        elif operation == "empty":
            buffer.empty()
            model, written = [], 0
        elif operation == "set":
            if model:
                buffer[size % len(model)], model[size % len(model)] = rows(numbers[0]), numbers[0]
        else:
            index = WRITES[operation](buffer, rows(numbers))
            for number, slot in zip(numbers, index, strict=True):
                assert slot == written % capacity
                model[slot : slot + 1], written = [number], written + 1
        assert (len(buffer), buffer.write_count) == (len(model), written)
        if model:
            assert_rows(buffer[:], model)
            assert_rows(buffer[-1], model[-1])
            batch = buffer.sample()
            assert_rows(batch, [model[slot] for slot in batch["index"]])


def filled(storage=LazyTensorStorage, size=6, **kwargs):
    buffer = TensorDictReplayBuffer(storage=storage(8), batch_size=4, **kwargs)
    buffer.extend(rows(range(size)))
    return buffer


@pytest.mark.parametrize("storage", [LazyTensorStorage, LazyMemmapStorage, FrameStackStorage])
@pytest.mark.parametrize(
    "spoil, message",
    [
        (lambda data: data.exclude(("next", "half")), r"lacks the key \('next', 'half'\)"),
        (lambda data: data.set("wider", data["wide"]), "'wider'.*Did you mean 'wide'"),
        (lambda data: data.set("wide", data["wide"][:, :1]), r"'wide' has rows of shape \[1\], not the buffer's \[3\]"),
        (lambda data: data.set("n", data["n"].float()), "'n' holds torch.float32"),
        (lambda data: data.set("observation", data["observation"].long() + 300), "'observation'.*outside the range"),
        (lambda data: data.set("observation", -data["observation"].char()), "'observation'.*outside the range"),
        (lambda data: data.set_non_tensor("n", "text"), "'n' holds Python objects"),
        (lambda data: [data[0], data[1].exclude("n")], "lacks the key 'n'"),
        (lambda data: data[0], "add takes one"),
        (lambda data: data["wide"], "holds TensorDicts"),
    ],
)
def test_a_refused_write_names_its_cause_and_changes_nothing(storage, spoil, message):
    buffer = filled(storage)
    with pytest.raises(InputError, match=message):
        buffer.extend(spoil(rows(range(10, 15))))
    assert_rows(buffer[:], range(6))
    assert buffer.add(rows(6)) == 6


def test_a_refused_first_write_does_not_fix_the_layout():
    buffer = ReplayBuffer(storage=LazyTensorStorage(4))
    with pytest.raises(InputError):
        buffer.extend([torch.ones(2), torch.ones(3)])
    buffer.add(torch.ones(5))
    assert buffer[:].tolist() == [[1] * 5]


def test_float64_and_arrays_are_cast_to_the_column():
    buffer = filled()
    buffer.extend(rows([6]).set("wide", torch.full((1, 3), 6, dtype=torch.float64, requires_grad=True)))
    leaves = {
        key: value.double().numpy() if value.is_floating_point() else value.numpy()
        for key, value in leaves_of(rows([7])).items()
    }
    buffer.extend_leaves(leaves)
    assert_rows(buffer[:], range(8))


@pytest.mark.parametrize("storage", STORAGES)
def test_no_memory_is_shared_with_the_caller(storage):
    buffer, data = TensorDictReplayBuffer(storage=storage(8), batch_size=4), rows(range(3))
    buffer.extend(data)
    assert "index" not in data
    for held in (data, buffer[:], buffer[0], buffer.sample()):
        held.zero_()
    assert_rows(buffer[:], range(3))


@pytest.mark.parametrize("storage", STORAGES)
def test_python_objects_pass_through(storage):
    buffer, things = TensorDictReplayBuffer(storage=storage(3), batch_size=9), ["a", {"b": 1}, [1, 2], {3}]
    buffer.extend(rows(range(4)).set(("next", "thing"), NonTensorStack(*[_boxed(thing) for thing in things])))
    batch = buffer.sample()
    assert batch.get(("next", "thing")).tolist() == [things[n] for n in batch["n"]]
    assert buffer[0]["next", "thing"] == {3}


def _boxed(thing):
    return TensorDict().set_non_tensor("thing", thing).get("thing")


def test_a_list_holds_anything():
    buffer, things = (
        ReplayBuffer(storage=ListStorage(), batch_size=50),
        [1, "two", print, (torch.ones(1), 4.0), None, {}],
    )
    buffer.extend(things)
    assert all(buffer[i] is thing for i, thing in enumerate(things))
    batch, info = buffer.sample(return_info=True)
    assert all(item is things[i] for item, i in zip(batch, info["index"], strict=True))
    with pytest.raises(InputError, match="A str cannot be compressed"):
        ReplayBuffer(storage=CompressedListStorage(4)).add("two")


def test_rows_of_a_list_need_not_be_alike():
    buffer = TensorDictReplayBuffer(storage=ListStorage(4), batch_size=20)
    buffer.extend([TensorDict(tokens=torch.arange(n)) for n in (1, 2, 3)])
    batch = buffer.sample()
    assert len(batch) == 20
    assert [row["tokens"].tolist() for row in batch] == [list(range(row["index"] + 1)) for row in batch]
    padded = ReplayBuffer(collate_fn=lambda items: torch.nn.utils.rnn.pad_sequence(items, batch_first=True))
    padded.extend([torch.ones(1), torch.ones(2)])
    assert padded[:].tolist() == [[1, 0], [1, 1]]


@pytest.mark.parametrize("storage", STORAGES[:4])
def test_tensors_and_trees_of_them(storage):
    plain, trees = (ReplayBuffer(storage=storage(4), batch_size=5) for _ in range(2))
    plain.extend(torch.arange(3.0))
    trees.extend((torch.arange(3), {"twice": 2 * torch.arange(3)}))
    trees.add((torch.tensor(3), {"twice": torch.tensor(6)}))
    batch, info = plain.sample(return_info=True)
    assert torch.equal(batch, info["index"].float())
    once, rest = trees.sample()
    assert torch.equal(2 * once, rest["twice"])
    assert trees[3] == (3, {"twice": 6})


def test_numbers_become_tensors_in_a_tensor_storage():
    buffer = ReplayBuffer(storage=LazyTensorStorage(4), transform=lambda batch: batch[::-1])
    buffer.add((np.float32([1, 2]), 3, True))
    torch.testing.assert_close(buffer[:], (torch.tensor([True]), torch.tensor([3]), torch.tensor([[1.0, 2]])))
    with pytest.raises(InputError, match="'1' is a str"):
        buffer.add((np.float32([1, 2]), "three", True))


@pytest.mark.parametrize("storage", STORAGES[:4])
def test_rows_and_groups_keep_their_own_batch_sizes(storage):
    data = TensorDict(agents=TensorDict(x=torch.randn(4, 5, 3, 2), batch_size=[4, 5, 3]), batch_size=[4, 5])
    buffer = TensorDictReplayBuffer(storage=storage(4), batch_size=7)
    buffer.extend(data)
    batch = buffer.sample()
    assert (batch.shape, batch["agents"].shape, batch["index"].shape) == ((7, 5), (7, 5, 3), (7, 5))
    assert torch.equal(batch["agents", "x"], data["agents", "x"][batch["index"][:, 0]])


def test_indexing():
    buffer = filled()
    assert_rows(buffer[[5, -6]], [5, 0])
    assert_rows(buffer[::-2], [5, 3, 1])
    assert_rows(buffer[torch.tensor([[0, 1], [2, 3]])], [[0, 1], [2, 3]])
    assert_rows(buffer[buffer["n"] > 3], [4, 5])
    assert buffer["next", "half"].tolist() == list(range(6))
    buffer[1:3] = buffer[4:6]
    assert_rows(buffer[:], [0, 4, 5, 3, 4, 5])
    for index in (6, -7, [0, 6], 0.5, (0, 0)):
        with pytest.raises(IndexError):
            buffer[index]
    with pytest.raises(InputError, match="picks 2 rows, and 3"):
        buffer[:2] = rows(range(3))


def test_envs_by_time():
    buffer = TensorDictReplayBuffer(storage=LazyTensorStorage(9, ndim=2), batch_size=6)
    buffer.extend(rows([[0, 1, 2], [10, 11, 12]]))
    assert_rows(buffer[:], [[0, 1, 2], [10, 11, 12]])
    buffer.add(rows([3, 13]))
    buffer.extend(rows([[4], [14]]))
    assert_rows(buffer[:], [[4, 1, 2, 3], [14, 11, 12, 13]])
    buffer[:, 1:3] = rows([[5, 6], [15, 16]])
    assert_rows(buffer[1, :], [14, 15, 16, 13])
    batch = buffer.sample()
    assert_rows(buffer[batch["index"]], batch["n"])
    with pytest.raises(InputError, match="3 envs, and the buffer holds 2"):
        buffer.add(rows([1, 2, 3]))


def test_misuse_is_explained():
    with pytest.raises(InputError, match="empty"):
        ReplayBuffer().sample(1)
    with pytest.raises(InputError, match="batch_size"):
        ReplayBuffer().sample()
    with pytest.raises(InputError, match="max_size"):
        LazyTensorStorage(0)
    with pytest.raises(InputError, match="already belongs"):
        ReplayBuffer(sampler=filled().sampler)
    with pytest.raises(InputError, match="prefetch needs the batch_size"):
        TensorDictReplayBuffer(prefetch=2)


@pytest.mark.parametrize(
    "storage, alternative",
    [(LazyTensorStorage, "LazyMemmapStorage"), (LazyMemmapStorage, "larger disk"), (FrameStackStorage, "Compressed")],
)
def test_a_buffer_that_cannot_fit_is_refused_with_its_size(storage, alternative):
    buffer = TensorDictReplayBuffer(storage=storage(2**30))
    with pytest.raises(InputError, match=f"1,073,741,824 rows needs 1.0 PiB.*{alternative}"):
        buffer.add(TensorDict(observation=torch.zeros(1, 2**20, dtype=torch.uint8)))
    assert len(buffer) == 0


@pytest.mark.skipif(sys.platform != "linux", reason="looks at the process's mappings")
def test_scratch_files_go_with_the_storage(tmp_path):
    def mapped():
        return [entry for entry in psutil.Process().memory_maps() if str(tmp_path) in entry.path]

    buffer = filled(lambda size: LazyMemmapStorage(size, scratch_dir=tmp_path / "new"))
    assert mapped()
    assert os.listdir(tmp_path / "new") == []
    del buffer
    assert not mapped()


@pytest.mark.parametrize("storage", [LazyTensorStorage, FrameStackStorage])
def test_a_row_sampled_while_another_thread_writes_comes_from_one_write(storage):
    buffer, stop = filled(storage), threading.Event()
    batches = [rows(range(start, start + 5)) for start in range(0, 100, 5)]

    def write():
        while not stop.is_set():
            for batch in batches:
                buffer.extend(batch)

    interval, thread = sys.getswitchinterval(), threading.Thread(target=write)
    sys.setswitchinterval(1e-6)
    thread.start()
    try:
        samples = []
        while len(samples) < 200 or buffer.write_count < 1000:
            samples.append(buffer.sample())
    finally:
        stop.set()
        thread.join()
        sys.setswitchinterval(interval)
    seen = torch.cat(samples)
    assert_rows(seen, seen["n"])


def stacks(envs, steps, ahead):
    frames = torch.randint(256, (envs, steps + ahead + 3, 6, 4), dtype=torch.uint8)
    stacked = frames.unfold(1, 4, 1).movedim(-1, 2)
    return TensorDict({"observation": stacked[:, :steps], ("next", "observation"): stacked[:, ahead:]}, [envs, steps])


@pytest.mark.parametrize("ahead", [1, 3])
def test_each_frame_is_held_once(ahead):
    buffer, data = TensorDictReplayBuffer(storage=FrameStackStorage(120)), stacks(3, 100, ahead)
    for step in data.unbind(1):
        index = buffer.extend(step)
        assert (buffer[index].exclude("index") == step).all()
    assert buffer.storage.frames == 120 + 3 * (3 + ahead)
    buffer[[0, 0]] = stacks(2, 1, 1)[:, 0]
    assert buffer.storage.frames == 120 + 3 * (3 + ahead) + 5
    buffer.empty()
    assert buffer.storage.frames == 0


def test_stacks_that_share_no_frames_still_come_back_exactly(tmp_path):
    data = TensorDict({"observation": torch.randn(90, 4, 3), ("next", "observation"): torch.randn(90, 4, 3)}, [90])
    buffer = ReplayBuffer(storage=FrameStackStorage(45))
    buffer.extend(data)
    buffer.dumps(tmp_path)
    buffer.loads(tmp_path)
    assert (buffer[:] == data[45:]).all()
    assert buffer.storage.frames == 45 * 8


def test_compression_shrinks_pixels(tmp_path):
    data = torch.arange(50, dtype=torch.uint8)[:, None, None].expand(50, 84, 84)
    buffer = ReplayBuffer(storage=CompressedListStorage(50))
    buffer.extend(data)
    buffer.dumps(tmp_path)
    assert torch.equal(buffer[:], data)
    assert sum(path.stat().st_size for path in tmp_path.iterdir()) < data.numel() / 10
