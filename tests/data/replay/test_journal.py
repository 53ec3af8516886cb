"""Saves that share their rows, held to the buffer that was saved."""

import random
import shutil

import pytest
import torch
from tensordict import TensorDict

from canter.data import (
    FrameStackStorage,
    LazyMemmapStorage,
    LazyTensorStorage,
    PrioritizedSampler,
    RandomSampler,
    TensorDictReplayBuffer,
    load_buffer,
)
from canter.data.replay import logs, segments
from canter.data.replay.journal import Journal, sweep
from canter.errors import DivergedError, InputError

STORAGES = [LazyTensorStorage, LazyMemmapStorage, FrameStackStorage]


def steps(start, count, envs=1, width=5):
    """[envs, count] transitions, whose stacks of frames overlap. Every 97th frame is one that came before."""
    n = torch.arange(start, start + count) + 1000 * torch.arange(envs)[:, None]
    frames = ((n[..., None, None] + torch.arange(4)[:, None]) % 97).expand(-1, -1, 4, width).byte()
    following = {"observation": frames[..., 1:, :], "done": n[..., None] % 4 == 3, "reward": (n / 8).bfloat16()}
    nothing = torch.zeros(envs, count, 0)
    return TensorDict(n=n, observation=frames[..., :3, :], nothing=nothing, next=following, batch_size=n.shape)


def new_buffer(storage, size, prioritized=False):
    sampler = PrioritizedSampler(size, 0.7, 0.5) if prioritized else RandomSampler()
    return TensorDictReplayBuffer(storage=storage(size, ndim=2), sampler=sampler, batch_size=5)


def assert_alike(one, other):
    """They hold the same rows in the same slots, and draw the same ones with the same weights."""
    assert (len(one), one.storage.write_count) == (len(other), other.storage.write_count)
    assert getattr(one.storage, "frames", 0) == getattr(other.storage, "frames", 0)
    for batches in [(one[:], other[:]), *((one.sample(), other.sample()) for _ in range(3))] if len(one) else ():
        torch.testing.assert_close(*(batch.to_dict() for batch in batches), rtol=0, atol=0)


def size_of(folder):
    return sum(path.stat().st_size for path in folder.iterdir())


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("prioritized", [False, True])
@pytest.mark.parametrize("storage", STORAGES)
def test_every_save_loads_as_a_whole_one_made_at_the_same_time(tmp_path, monkeypatch, storage, prioritized, seed):
    draw, store, saves, count = random.Random(seed), tmp_path / "rows", [], 0
    size, envs = draw.choice([7, 30, 100]), draw.choice([1, 2, 3])
    for module in (logs, segments):
        monkeypatch.setattr(module, "CHUNK", [64, 1 << 24][seed % 2])
    journal = Journal(buffer := new_buffer(storage, size, prioritized))
    for number in range(10):
        for _ in range(draw.choice([0, 1, 1, 2, 6])):
            buffer.extend(steps(count, added := draw.randint(1, size // envs // 2), envs))
            count += added
            batch = buffer.sample()
            buffer.update_tensordict_priority(batch.set("td_error", torch.rand(5)))
        saves = [*saves[-1:], tmp_path / str(number)]
        journal.save(saves[-1], store, {})
        buffer.dumps(f"{saves[-1]}-whole")
        sweep(store, saves)
        for save in saves:
            assert_alike(load_buffer(save), load_buffer(f"{save}-whole"))
        if draw.random() < 0.3:  # Resume, from either save and either form. Later rows differ from those given up.
            saves = saves[: draw.randint(1, len(saves))]
            journal = Journal(buffer := new_buffer(storage, size, prioritized))
            journal.load(saves[-1].with_name(saves[-1].name + draw.choice(["", "", "-whole"])))


@pytest.mark.parametrize("prioritized", [False, True])
@pytest.mark.parametrize("storage", STORAGES)
def test_a_save_writes_what_is_new_and_the_disk_holds_one_buffer(tmp_path, storage, prioritized):
    journal, store = Journal(buffer := new_buffer(storage, 80, prioritized)), tmp_path / "rows"
    written, most = {}, 0
    for number in range(60):  # Three times round.
        buffer.extend(steps(4 * number, 4, width=400))
        buffer.update_tensordict_priority(buffer.sample().set("td_error", torch.rand(5)))
        before = {path: path.read_bytes() for path in store.glob("*")}
        journal.save(tmp_path / str(number), store, {})
        assert all(path.read_bytes().startswith(data) for path, data in before.items())
        written |= {path: path.stat().st_size for path in store.iterdir()}
        most = max(most, size_of(store))
        sweep(store, [tmp_path / str(kept) for kept in (number - 1, number)])
    # A segment has ten rows here, which share thirteen frames.
    row = 1.3 * 400 if storage is FrameStackStorage else 6 * 400
    assert 240 * row < sum(written.values()) < 1.25 * 240 * row
    assert 80 * row < most < 1.4 * 80 * row


@pytest.fixture
def saved(tmp_path):
    journal = Journal(buffer := new_buffer(LazyTensorStorage, 16))
    buffer.extend(steps(0, 5))
    journal.save(tmp_path / "a", tmp_path / "rows", {})
    return journal, buffer, max((tmp_path / "rows").iterdir(), key=lambda path: path.stat().st_size)


@pytest.mark.parametrize(
    "damage, message",
    [
        (lambda path: path.unlink(), "rows-.*bin is missing"),
        (lambda path: path.write_bytes(path.read_bytes()[:-1]), "rows-.*bin is cut short"),
        (lambda path: shutil.rmtree(path.parent), "has its rows in .*rows, which is missing"),
    ],
)
def test_lost_rows_are_named_and_the_next_save_writes_them_again(tmp_path, saved, damage, message):
    journal, buffer, path = saved
    damage(path)
    with pytest.raises(InputError, match=message):
        load_buffer(tmp_path / "a")
    journal.save(tmp_path / "b", tmp_path / "rows", {})
    assert_alike(load_buffer(tmp_path / "b"), buffer)


def test_a_changed_byte_is_refused_and_leaves_the_buffer_as_it_was(tmp_path, saved):
    _, buffer, path = saved
    path.write_bytes(b"\xff" + path.read_bytes()[1:])
    with pytest.raises(InputError, match=r"rows-.*bin fails its checksum"):
        buffer.loads(tmp_path / "a")
    assert buffer["n"].flatten().tolist() == [0, 1, 2, 3, 4]


def test_what_a_stopped_save_appended_is_neither_read_nor_built_on(tmp_path, saved):
    journal, buffer, _ = saved
    for path in (tmp_path / "rows").iterdir():
        path.write_bytes(path.read_bytes() + b"half a row")
    assert_alike(load_buffer(tmp_path / "a"), buffer)
    buffer.extend(steps(5, 3))
    journal.save(tmp_path / "b", tmp_path / "rows", {})
    assert_alike(load_buffer(tmp_path / "b"), buffer)


def test_a_row_that_is_not_finite_is_not_saved(tmp_path, saved):
    journal, buffer, _ = saved
    buffer.extend(steps(5, 1).set(("next", "reward"), torch.full((1, 1), torch.nan).bfloat16()))
    with pytest.raises(DivergedError, match=r"'reward'.*NaN"):
        journal.save(tmp_path / "b", tmp_path / "rows", {})
    assert not (tmp_path / "b").exists()
    assert len(load_buffer(tmp_path / "a")) == 5
