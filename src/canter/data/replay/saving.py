"""A buffer on disk: a `files.save_state` folder, whose rows are in streams."""

import copy
from pathlib import Path
from typing import Any

from canter.data.files import check_kind, load_state, save_state
from canter.data.replay.frame_storage import FrameStackStorage
from canter.data.replay.list_storage import CompressedListStorage, ListStorage
from canter.data.replay.prioritized import PrioritizedSampler
from canter.data.replay.samplers import RandomSampler, Sampler, SamplerWithoutReplacement
from canter.data.replay.slices import SliceSampler
from canter.data.replay.storage import Storage
from canter.data.replay.tensor_storage import LazyMemmapStorage, LazyTensorStorage
from canter.errors import InputError

_FORMAT: Any = {"kind": "replay buffer", "version": 1}
_PARTS = {
    part.__name__: part
    for part in (
        *(ListStorage, CompressedListStorage, LazyTensorStorage, LazyMemmapStorage, FrameStackStorage),
        *(RandomSampler, SamplerWithoutReplacement, SliceSampler, PrioritizedSampler),
    )
}


def _class_of(part: Storage | Sampler) -> str:
    """A user's subclass is saved as the class that it comes from."""
    return next((base.__name__ for base in type(part).__mro__ if _PARTS.get(base.__name__) is base), "")


def _described(part: Storage | Sampler) -> dict[str, Any]:
    return {"class": _class_of(part), "settings": part._settings(), "state": part._state()}


def save(folder: Path, storage: Storage, sampler: Sampler, buffer: dict[str, Any]) -> None:
    check_kind(folder, _FORMAT["kind"])
    state = {
        "buffer": buffer,
        "write_count": storage.write_count,
        "counter": sampler._stream_position,
        "storage": _described(storage),
        "sampler": _described(sampler),
    }
    save_state(folder, state, **_FORMAT)


def read(folder: Path) -> dict[str, Any]:
    return load_state(folder, **_FORMAT)


def empty_part(saved: dict[str, Any], **more: Any) -> Any:
    """An empty storage or sampler like the saved one."""
    return _PARTS[saved["class"]](**saved["settings"], **more)


def restore(folder: Path, state: dict[str, Any], storage: Storage, sampler: Sampler) -> None:
    """Load into copies, which take the place of the originals only once all has gone well."""
    saved = state["storage"]
    mine = storage._settings()
    fits = all(saved["settings"].get(name) == mine.get(name) for name in ("max_size", "ndim", "keys"))
    if not fits or getattr(_PARTS.get(saved["class"]), "_format", None) != storage._format:
        raise InputError(
            f"The buffer in {folder} has a {saved['class']} with {saved['settings']}, which does not fit this "
            f"{type(storage).__name__} with {mine}. Make one like it, or call canter.data.load_buffer."
        )
    new_storage, new_sampler = copy.copy(storage), copy.copy(sampler)
    new_storage._restore(saved["state"], state["write_count"])
    new_sampler._attach(new_storage, state["counter"], sampler.compilable)
    new_sampler._restore(state["sampler"]["state"] if state["sampler"]["class"] == _class_of(sampler) else None)
    vars(storage).update(vars(new_storage))
    vars(sampler).update(vars(new_sampler), storage=storage)
