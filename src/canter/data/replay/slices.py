"""Sampling runs of consecutive steps."""

import numpy as np
import torch
from torch import Tensor

from canter.data.encoding import numpy_view
from canter.data.keys import Key, Leaves, as_key, beside, missing_key
from canter.data.replay.rows import Array, Form, Rows, holds_objects
from canter.data.replay.samplers import Sampler
from canter.data.replay.storage import positive, ring_slots
from canter.errors import InputError
from canter.kernels import links

_USUAL_IDS: tuple[Key, ...] = (("collector", "traj_ids"), "episode")
_REBUILT_AT_ONCE = 1 << 16
_Episodes = tuple[list[object], np.ndarray, np.ndarray]  # Their names, which one each row is in, and where they end.


class SliceSampler(Sampler):
    """Samples slices of consecutive steps of one episode, one after another in a flat batch.

    Give `num_slices` or `slice_len`: the batch size is their product. Every slice in the buffer is as likely as
    any other. Episodes shorter than a slice are left out, or without `strict_length` come whole, in a shorter batch.

    Rows with the same `traj_key` are one episode's, however they were interleaved, and `end_key` ends an episode.
    By default those are ("collector", "traj_ids") or "episode", and ("next", "done"), of which one must be there.
    A slice's last step is marked as done and truncated, unless `truncated_key` is None, and its first as "is_init"
    if the rows have that key. Its index is kept up to date as rows come, so `cache_values` makes no difference.
    """

    def __init__(
        self,
        *,
        num_slices: int | None = None,
        slice_len: int | None = None,
        end_key: Key | None = None,
        traj_key: Key | None = None,
        truncated_key: Key | None = ("next", "truncated"),
        strict_length: bool = True,
        cache_values: bool = False,
    ) -> None:
        if (num_slices is None) == (slice_len is None):
            raise InputError("SliceSampler needs either num_slices or slice_len, and not both.")
        self.num_slices = None if num_slices is None else positive("num_slices", num_slices)
        self.slice_len = None if slice_len is None else positive("slice_len", slice_len)
        keys = (None if key is None else as_key(key) for key in (end_key, traj_key, truncated_key))
        self.end_key, self.traj_key, self.truncated_key = keys
        self.strict_length = strict_length
        self._end_key: Key = self.end_key or ("next", "done")
        self._id_keys = (self.traj_key,) if self.traj_key else () if self.end_key else _USUAL_IDS

    def clear(self) -> None:
        self._links = np.zeros(0, np.uint8)
        self._tails: dict[object, int] = {}  # The latest row of each episode under way, by its id and env.
        self._prune_at = 1024

    def stage(self, rows: Rows) -> _Episodes:
        for key in (self.traj_key, self.end_key):
            if key is not None and key not in rows.leaves:
                raise missing_key(key, rows.leaves, "SliceSampler")
        id_key = next((key for key in self._id_keys if key in rows.leaves), None)
        if id_key is None and self._end_key not in rows.leaves:
            raise missing_key(self._end_key, rows.leaves, "SliceSampler, without a traj_key,")
        ids = np.zeros(rows.size, np.int64) if id_key is None else _one_a_row(rows, id_key)
        done = _one_a_row(rows, self._end_key) != 0 if self._end_key in rows.leaves else np.zeros(rows.size, bool)
        names, episode = np.unique(ids, return_inverse=True)
        if rows.envs == 1:
            return names.tolist(), episode, done
        pairs, stream = np.unique(episode * rows.envs + np.arange(rows.size) % rows.envs, return_inverse=True)
        return list(zip(names[pairs // rows.envs].tolist(), (pairs % rows.envs).tolist(), strict=True)), stream, done

    def written(self, slots: Array, staged: _Episodes) -> None:
        self._link(self.storage.write_count - len(slots), *staged)

    def _link(self, start: int, names: list[object], stream: np.ndarray, done: np.ndarray) -> None:
        capacity, stop = self.storage.capacity, start + len(stream)
        tails = np.array([self._tails.pop(name, -1) for name in names], np.int64)
        back = links.distances_back(start, stream, done, tails, capacity)
        self._tails.update((name, tail) for name, tail in zip(names, tails.tolist(), strict=True) if tail >= 0)
        if len(self._tails) > self._prune_at:
            self._tails = {name: tail for name, tail in self._tails.items() if tail >= stop - capacity}
            self._prune_at = 2 * len(self._tails) + 1024
        dtype = np.promote_types(self._links.dtype, np.min_scalar_type(2 * int(back.max()) + 1))
        if dtype != self._links.dtype or len(self._links) < min(stop, capacity):
            self._links, old = np.zeros(min(2 * stop, capacity), dtype), self._links
            self._links[: len(old)] = old
        links.link(self._links, start, back, capacity)

    def restore(self, state: None) -> None:
        """The index follows from the rows, so it is not saved."""
        storage = self.storage
        stop, step = storage.write_count, -(-_REBUILT_AT_ONCE // storage.envs) * storage.envs
        for start in range(stop - len(storage), stop, step):
            slots = ring_slots(start, min(step, stop - start), storage.capacity)
            leaves, form = storage.take(slots, (*self._id_keys, self._end_key))
            self._link(start, *self.stage(Rows(leaves, form, len(slots), storage.envs)))

    def edited(self) -> None:
        self.clear()
        self.restore(None)

    def _pick(self, count: int) -> tuple[Array, Leaves]:
        given = self.slice_len or self.num_slices or 1
        if count % given:
            name = "slice_len" if self.slice_len else "num_slices"
            raise InputError(f"The batch size, {count}, must be a multiple of {name}, {given}.")
        steps, storage = self.slice_len or count // given, self.storage
        slots, ends = np.empty(count, np.int64), np.zeros(count, bool)
        filled = links.draw_slices(
            self._links,
            self._host_counter,
            storage.write_count,
            storage.capacity,
            steps,
            self.strict_length,
            slots,
            ends,
        )
        if not filled:
            raise InputError(
                f"No episode in the buffer has {steps} consecutive steps. Ask for shorter slices, or pass "
                "strict_length=False."
            )
        return slots[:filled], {"ends": ends[:filled]}

    def draw(self, count: int) -> tuple[Leaves, Form, Leaves]:
        leaves, form, info = super().draw(count)
        ends = info.pop("ends")
        if "is_init" in leaves:
            info["is_init"] = _marked(leaves["is_init"], np.roll(ends, 1))
        if self.truncated_key is None:
            return leaves, form, info
        keys = self.truncated_key, beside(self.truncated_key, "done"), beside(self.truncated_key, "terminated")
        truncated, done, terminated = (leaves.get(key) for key in keys)
        if terminated is None:
            # With no flag of its own, a done step that was not truncated has terminated.
            never = torch.from_numpy(np.zeros((len(ends), 1), bool))
            info[keys[2]] = never if done is None else done.bool() if truncated is None else done > truncated
        info[keys[0]], info[keys[1]] = _marked(truncated, ends), _marked(done, ends)
        return leaves, form, info


def _one_a_row(rows: Rows, key: Key) -> np.ndarray:
    value = rows.leaves[key]
    value = numpy_view(value) if isinstance(value, Tensor) else value.astype(str) if holds_objects(value) else value
    if value.size != rows.size:
        raise InputError(
            f"SliceSampler needs one {key!r} a row, and each row has {list(value.shape[1:])}. "
            "For batches of [envs, time], give the storage ndim=2 or flatten them."
        )
    return value.reshape(-1)


def _marked(flags: Tensor | None, marks: np.ndarray) -> Tensor:
    if flags is None:
        return torch.from_numpy(marks[:, None].copy())
    return flags.masked_fill(torch.from_numpy(marks.reshape(-1, *(1,) * (flags.ndim - 1))).to(flags.device), 1)
