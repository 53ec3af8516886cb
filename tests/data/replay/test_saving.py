import multiprocessing
import os
import signal
import sys
import tracemalloc
import warnings

import psutil
import pytest
import torch
from tensordict import TensorDict

from canter.data import (
    LazyMemmapStorage,
    LazyTensorStorage,
    ListStorage,
    PrioritizedSampler,
    ReplayBuffer,
    SliceSampler,
    TensorDictReplayBuffer,
    files,
    load_buffer,
)
from canter.errors import InputError
from tests.data.replay.test_buffer import SAMPLERS, STORAGES, assert_rows, filled, rows


def use(buffer, start):
    buffer.extend(rows(range(start, start + 7)).set_non_tensor("note", f"from {start}"))
    batch = buffer.sample()
    buffer.update_tensordict_priority(batch.set("td_error", batch["n"] + 0.5))
    return {key: value.tolist() for key, value in batch.items(True) if not isinstance(value, TensorDict)}


@pytest.mark.parametrize("storage", STORAGES)
@pytest.mark.parametrize("sampler", [*SAMPLERS, lambda: SliceSampler(slice_len=3)])
def test_a_loaded_buffer_samples_what_the_saved_one_does(tmp_path, storage, sampler):
    saved, loaded = (TensorDictReplayBuffer(storage=storage(10), sampler=sampler(), batch_size=3) for _ in range(2))
    use(saved, 0), use(saved, 7), use(loaded, 50)
    saved.dumps(tmp_path)
    loaded.loads(tmp_path)
    rebuilt = load_buffer(tmp_path)
    assert type(rebuilt.storage) is storage
    for start in (14, 21, 28):
        assert use(saved, start) == use(loaded, start) == use(rebuilt, start)


def test_plain_objects_are_saved_and_others_are_refused_by_name(tmp_path):
    things = [1, "two", b"\xff", {"a": (None, 2.5), 3: [True]}]
    buffer = ReplayBuffer(storage=ListStorage())
    buffer.extend(things)
    buffer.dumps(tmp_path)
    before = sorted(tmp_path.iterdir())
    buffer.add({"callback": print})
    with pytest.raises(TypeError, match=r"Row 4.*callback.*builtin_function"):
        buffer.dumps(tmp_path)
    assert sorted(tmp_path.iterdir()) == before
    assert load_buffer(tmp_path)[:] == things


def test_columns_load_onto_disk_and_under_another_sampler(tmp_path):
    filled().dumps(tmp_path)
    buffer = TensorDictReplayBuffer(storage=LazyMemmapStorage(8), sampler=PrioritizedSampler(8, 1, 1))
    buffer.loads(tmp_path)
    assert (buffer[:] == filled()[:]).all()
    batch = buffer.sample(200)
    assert set(batch["n"].tolist()) == set(range(6))
    assert batch["priority_weight"].tolist() == [1] * 200


def test_a_refused_file_changes_nothing(tmp_path):
    buffer = filled(size=3)
    with pytest.raises(InputError, match="holds no replay buffer"):
        buffer.loads(tmp_path)
    for other in (lambda _: LazyTensorStorage(9), ListStorage):
        filled(other).dumps(tmp_path)
        with pytest.raises(InputError, match="does not fit this LazyTensorStorage"):
            buffer.loads(tmp_path)
    filled().dumps(tmp_path)
    for path in tmp_path.iterdir():
        whole = path.read_bytes()
        path.write_bytes(whole[:-1] + bytes([whole[-1] ^ 1]))
        with pytest.raises(InputError, match="damaged"):
            buffer.loads(tmp_path)
        path.write_bytes(whole)
    assert_rows(buffer[:], range(3))


def test_a_save_does_not_replace_another_kind_of_state(tmp_path):
    files.save_state(tmp_path, 1, kind="checkpoint", version=1)
    with pytest.raises(InputError, match="holds a checkpoint"):
        filled().dumps(tmp_path)
    assert files.load_state(tmp_path, kind="checkpoint", version=1) == 1


def save_until_killed(buffer, folder, calls):
    """Die at the given one of the calls that touch the disk."""

    def watch(frame, event, function):
        nonlocal calls
        if event == "c_call" and function.__name__ in ("write", "replace", "unlink", "fsync"):
            calls -= 1
            if calls < 0:
                os.kill(os.getpid(), signal.SIGKILL)

    sys.setprofile(watch)
    buffer.dumps(folder)


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
def test_a_kill_at_any_point_of_a_save_leaves_the_old_one_or_the_new(tmp_path):
    def buffer_of(value, count):
        buffer = TensorDictReplayBuffer(storage=LazyTensorStorage(9), sampler=PrioritizedSampler(9, 1, 1, eps=0))
        column = torch.full((count,), value)
        buffer.update_priority(buffer.extend(TensorDict(a=column, b=column, batch_size=[count])), value)
        return buffer

    old, new, outcomes = buffer_of(1.0, 4), buffer_of(2.0, 7), []
    while not outcomes or outcomes[-1][0]:
        old.dumps(tmp_path)
        assert len(list(tmp_path.iterdir())) == 4
        process = multiprocessing.get_context("fork").Process(
            target=save_until_killed, args=(new, tmp_path, len(outcomes))
        )
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)
            process.start()
        process.join()
        found = load_buffer(tmp_path)
        values = torch.cat([found["a"], found["b"], found.sampler.snapshot()["masses"]])
        outcomes.append((process.exitcode, len(found), *values.unique().tolist()))
    assert set(outcomes) == {(-signal.SIGKILL, 4, 1), (-signal.SIGKILL, 7, 2), (0, 7, 2)}


@pytest.mark.skipif(sys.platform != "linux", reason="tells mapped files from other memory")
def test_a_buffer_on_disk_is_never_read_into_memory(tmp_path, monkeypatch):
    def private():
        memory = psutil.Process().memory_info()
        return memory.rss - memory.shared

    buffer, row = ReplayBuffer(storage=LazyMemmapStorage(96, scratch_dir=tmp_path)), torch.arange(2**17)
    for n in range(96):
        buffer.add(row + n)
    start, seen, crc32 = private(), [], files.zlib.crc32
    monkeypatch.setattr(files.zlib, "crc32", lambda *args: seen.append(private()) or crc32(*args))
    tracemalloc.start()
    try:
        buffer.dumps(tmp_path / "saved")
        buffer.empty()
        buffer.loads(tmp_path / "saved")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert max(peak, max(*seen, private()) - start) < 24 * 2**20
    assert torch.equal(buffer[95], row + 95)
