"""A buffer on disk: a `files.save_state` folder, whose rows are in streams, or in logs that other saves share."""

import copy
from pathlib import Path

import torch

from canter.data.files import State, check_kind, load_state, save_state
from canter.data.replay import segments
from canter.data.replay.frame_storage import FrameStackStorage
from canter.data.replay.list_storage import CompressedListStorage, ListStorage
from canter.data.replay.logs import Log
from canter.data.replay.prioritized import PrioritizedSampler
from canter.data.replay.priority_log import PriorityLog
from canter.data.replay.samplers import RandomSampler, Sampler, SamplerWithoutReplacement
from canter.data.replay.slices import SliceSampler
from canter.data.replay.storage import UNBOUNDED, Storage
from canter.data.replay.tensor_storage import LazyMemmapStorage, LazyTensorStorage
from canter.errors import InputError

_KIND = "replay buffer"
_WHOLE, _SHARED = 1, 2  # Versions. The second adds a form, so a save of the first is one of the second as it stands.
_SAVED_ALIKE = {"LazyTensorStorage", "LazyMemmapStorage"}
# The arguments that make an empty part like a saved one, on the CPU.
_SETTINGS: dict[type, tuple[str, ...]] = {
    ListStorage: ("max_size",),
    CompressedListStorage: ("max_size", "compression_level"),
    LazyTensorStorage: ("max_size", "ndim"),
    LazyMemmapStorage: ("max_size", "ndim"),
    FrameStackStorage: ("max_size", "ndim", "keys"),
    RandomSampler: (),
    SamplerWithoutReplacement: ("drop_last", "shuffle"),
    SliceSampler: ("num_slices", "slice_len", "end_key", "traj_key", "truncated_key", "strict_length"),
    PrioritizedSampler: ("max_capacity", "alpha", "beta", "eps", "reduction"),
}
_PARTS = {part.__name__: part for part in _SETTINGS}


def _described(part: Storage | Sampler) -> State:
    """A user's subclass is saved as the class that it comes from."""
    kind = next((base for base in type(part).__mro__ if base in _SETTINGS), type(part))
    found = {name: getattr(part, name) for name in _SETTINGS.get(kind, ())}
    settings = {k: float(v) if k == "beta" else None if v == UNBOUNDED else v for k, v in found.items()}
    return {"class": kind.__name__, "settings": settings}


def describe(storage: Storage, sampler: Sampler, buffer: State) -> State:
    """What to save. Rows are not read until it is written."""
    return {
        "buffer": buffer,
        "write_count": storage.write_count,
        "counter": int(sampler.counter),
        "storage": {**_described(storage), "state": storage.snapshot()},
        "sampler": {**_described(sampler), "state": sampler.snapshot()},
    }


def write(folder: Path, state: State) -> None:
    check_kind(folder, _KIND)
    save_state(folder, state, kind=_KIND, version=_SHARED if "store" in state else _WHOLE)


def read(folder: Path) -> State:
    return load_state(folder, kind=_KIND, version=_SHARED)


def empty_parts(state: State, device: torch.device | str | None) -> tuple[Storage, Sampler]:
    """An empty storage and sampler like the saved ones."""
    storage, sampler = state["storage"], state["sampler"]
    settings = storage["settings"] if device is None else {**storage["settings"], "device": device}
    return _PARTS[storage["class"]](**settings), _PARTS[sampler["class"]](**sampler["settings"])


def restore(folder: Path, state: State, storage: Storage, sampler: Sampler) -> None:
    """Load into copies, which take the place of the originals only once all has gone well."""
    saved, (kind, mine) = state["storage"], _described(storage).values()
    fits = all(saved["settings"].get(name) == mine.get(name) for name in ("max_size", "ndim", "keys"))
    if not fits or (saved["class"] != kind and {saved["class"], kind} != _SAVED_ALIKE):
        raise InputError(
            f"The buffer in {folder} has a {saved['class']} with {saved['settings']}, which does not fit this "
            f"{type(storage).__name__} with {mine}. Make one like it, or call canter.data.load_buffer."
        )
    new_storage, new_sampler = copy.copy(storage), copy.copy(sampler)
    new_storage.restore(saved["state"], state["write_count"])
    sampling = state["sampler"]["state"]
    if "store" in state:
        sampling = _read_shared(folder, state, new_storage)
    new_sampler.attach(new_storage, state["counter"], sampler.compilable)
    alike = state["sampler"]["class"] == _described(sampler)["class"]
    new_sampler.restore(sampling if alike else None)
    vars(storage).update(vars(new_storage))
    vars(sampler).update(vars(new_sampler), storage=storage)


def _read_shared(folder: Path, state: State, storage: Storage) -> object:
    """Fill a storage from a journal's logs. Returns the sampler's state."""
    store, sampling = (folder / state["store"]).resolve(), state["sampler"]["state"]
    if state["logs"] and not store.is_dir():
        raise InputError(
            f"The replay buffer in {folder} has its rows in {store}, which is missing. Copy a run's checkpoints "
            "folder whole, or make a buffer that stands alone with load_buffer(path).dumps(folder)."
        )
    try:
        for log in state["logs"]:
            Log(*log).check(store)
        assert isinstance(storage, LazyTensorStorage)
        segments.read(segments.Segment.all_in(state), storage, store)
        if state["priorities"] is None:
            return sampling
        masses = PriorityLog(*(Log(*log) for log in state["priorities"])).read(len(storage), store)
    except (ValueError, IndexError) as error:
        raise InputError(f"The replay buffer in {folder} is damaged: in {store}, {error}.") from error
    return {**sampling, "masses": torch.from_numpy(masses)}
