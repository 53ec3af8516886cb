"""A buffer on disk: a `files.save_state` folder, whose rows are in streams."""

import copy
from pathlib import Path

import torch

from canter.data.files import State, check_kind, load_state, save_state
from canter.data.replay.frame_storage import FrameStackStorage
from canter.data.replay.list_storage import CompressedListStorage, ListStorage
from canter.data.replay.prioritized import PrioritizedSampler
from canter.data.replay.samplers import RandomSampler, Sampler, SamplerWithoutReplacement
from canter.data.replay.slices import SliceSampler
from canter.data.replay.storage import Storage, own_class, settings_of
from canter.data.replay.tensor_storage import LazyMemmapStorage, LazyTensorStorage
from canter.errors import InputError

_KIND, _VERSION = "replay buffer", 1
_SAVED_ALIKE = {"LazyTensorStorage", "LazyMemmapStorage"}
_PARTS: dict[str, type] = {
    part.__name__: part
    for part in (
        *(ListStorage, CompressedListStorage, LazyTensorStorage, LazyMemmapStorage, FrameStackStorage),
        *(RandomSampler, SamplerWithoutReplacement, SliceSampler, PrioritizedSampler),
    )
}


def _described(part: Storage | Sampler) -> State:
    return {"class": own_class(part).__name__, "settings": settings_of(part), "state": part.snapshot()}


def save(folder: Path, storage: Storage, sampler: Sampler, buffer: State) -> None:
    check_kind(folder, _KIND)
    state = {
        "buffer": buffer,
        "write_count": storage.write_count,
        "counter": int(sampler.counter),
        "storage": _described(storage),
        "sampler": _described(sampler),
    }
    save_state(folder, state, kind=_KIND, version=_VERSION)


def read(folder: Path) -> State:
    return load_state(folder, kind=_KIND, version=_VERSION)


def empty_parts(state: State, device: torch.device | str | None) -> tuple[Storage, Sampler]:
    """An empty storage and sampler like the saved ones."""
    storage, sampler = state["storage"], state["sampler"]
    settings = storage["settings"] if device is None else {**storage["settings"], "device": device}
    return _PARTS[storage["class"]](**settings), _PARTS[sampler["class"]](**sampler["settings"])


def restore(folder: Path, state: State, storage: Storage, sampler: Sampler) -> None:
    """Load into copies, which take the place of the originals only once all has gone well."""
    saved, mine = state["storage"], settings_of(storage)
    fits = all(saved["settings"].get(name) == mine.get(name) for name in ("max_size", "ndim", "keys"))
    if not fits or (len(classes := {saved["class"], own_class(storage).__name__}) > 1 and classes != _SAVED_ALIKE):
        raise InputError(
            f"The buffer in {folder} has a {saved['class']} with {saved['settings']}, which does not fit this "
            f"{type(storage).__name__} with {mine}. Make one like it, or call canter.data.load_buffer."
        )
    new_storage, new_sampler = copy.copy(storage), copy.copy(sampler)
    new_storage.restore(saved["state"], state["write_count"])
    new_sampler.attach(new_storage, state["counter"], sampler.compilable)
    new_sampler.restore(state["sampler"]["state"] if state["sampler"]["class"] == own_class(sampler).__name__ else None)
    vars(storage).update(vars(new_storage))
    vars(sampler).update(vars(new_sampler), storage=storage)
