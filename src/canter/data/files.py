"""State on disk: a folder with one JSON manifest and one safetensors file, replaced atomically.

The manifest names its tensor file and is renamed into place last, so a reader finds the old state
or the new one, whole, wherever a writer was stopped. Nothing here is a pickle.
"""

import contextlib
import json
import os
import uuid
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from safetensors import SafetensorError

from canter.errors import InputError

MANIFEST = "state.json"


def sync(path: Path) -> None:
    """Wait until a file, or a folder's list of names, is on the disk."""
    if os.name == "nt" and path.is_dir():  # Windows cannot open a folder.
        return
    descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A scratch path to write to, which becomes `path` only if the block succeeds."""
    scratch = path.with_name(f".partial-{uuid.uuid4().hex[:8]}-{path.name}")
    try:
        yield scratch
        sync(scratch)
        os.replace(scratch, path)
        sync(path.parent)
    finally:
        scratch.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with replacing(path) as scratch:
        scratch.write_text(text, encoding="utf-8")


def checksum(path: Path) -> int:
    total = 0
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            total = zlib.crc32(block, total)
    return total


def _pack(value: Any, name: str, tensors: dict[str, torch.Tensor]) -> Any:
    """The JSON form of a tree. Every container is tagged, so no data can pass for a tensor."""
    if isinstance(value, torch.Tensor | np.ndarray):
        kind = "tensor" if isinstance(value, torch.Tensor) else "array"
        unique = name if name not in tensors else f"{name}#{len(tensors)}"
        tensors[unique] = torch.as_tensor(value).detach().cpu().contiguous()
        return {kind: unique}
    if isinstance(value, Mapping):
        return {"dict": [[_pack(k, name, tensors), _pack(v, f"{name}/{k}", tensors)] for k, v in value.items()]}
    if isinstance(value, list | tuple):
        items = [_pack(item, f"{name}/{i}", tensors) for i, item in enumerate(value)]
        return items if isinstance(value, list) else {"tuple": items}
    if isinstance(value, np.generic):
        return value.item()
    if value is None or isinstance(value, bool | int | float | str):
        return value
    raise TypeError(f"{name} cannot be saved: a {type(value).__name__} is neither a tensor nor plain data.")


def _unpack(value: Any, tensors: dict[str, torch.Tensor]) -> Any:
    if isinstance(value, list):
        return [_unpack(item, tensors) for item in value]
    if not isinstance(value, dict):
        return value
    ((kind, content),) = value.items()
    if kind == "dict":
        return {_unpack(key, tensors): _unpack(item, tensors) for key, item in content}
    if kind == "tuple":
        return tuple(_unpack(content, tensors))
    return tensors[content].numpy() if kind == "array" else tensors[content]


def _unshared(tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """safetensors refuses tensors that share memory, so all but the first of each set are copied."""
    seen: set[int] = set()
    for name, tensor in tensors.items():
        address = tensor.untyped_storage().data_ptr()
        if address in seen or tensor.nbytes != tensor.untyped_storage().nbytes():
            tensors[name] = tensor.clone()
        seen.add(address)
    return tensors


def _digest(tree: Any) -> int:
    return zlib.crc32(json.dumps(tree).encode())


def save_state(folder: Path, state: Any, *, kind: str, version: int) -> None:
    """Save a tree of dicts, lists, tuples, tensors, arrays and plain values."""
    tensors: dict[str, torch.Tensor] = {}
    tree = _pack(state, "state", tensors)
    folder.mkdir(parents=True, exist_ok=True)
    data = folder / f"tensors-{uuid.uuid4().hex[:8]}.safetensors"
    with replacing(data) as scratch:
        try:
            safetensors.torch.save_file(_unshared(tensors), scratch)
        except SafetensorError as error:
            raise OSError(f"Could not write to {folder}: {error}") from error
    manifest = {
        "kind": kind,
        "version": version,
        "tensors": data.name,
        "tensors_crc32": checksum(data),
        "state_crc32": _digest(tree),
        "state": tree,
    }
    try:
        write_text(folder / MANIFEST, json.dumps(manifest))
    except OSError:
        data.unlink()
        raise
    for stale in [*folder.glob("tensors-*.safetensors"), *folder.glob(".partial-*")]:
        if stale != data:
            stale.unlink()


def load_state(folder: Path, *, kind: str, version: int) -> Any:
    """What `save_state` saved. Refuses another kind of state, a newer format and damaged files."""
    if not (folder / MANIFEST).is_file():
        raise InputError(f"{folder} holds no {kind}: it has no {MANIFEST}.")
    try:
        manifest = json.loads((folder / MANIFEST).read_text(encoding="utf-8"))
        if manifest["kind"] != kind:
            raise InputError(f"{folder} holds a {manifest['kind']}, not a {kind}.")
        if manifest["version"] > version:
            raise InputError(
                f"The {kind} in {folder} has format version {manifest['version']}, "
                f"and this Canter reads up to {version}. Upgrade Canter."
            )
        data = folder / Path(manifest["tensors"]).name
        if _digest(manifest["state"]) != manifest["state_crc32"]:
            raise ValueError(f"{MANIFEST} fails its checksum")
        if checksum(data) != manifest["tensors_crc32"]:
            raise ValueError(f"{data.name} fails its checksum")
        return _unpack(manifest["state"], safetensors.torch.load_file(data))
    except InputError:
        raise
    except (FileNotFoundError, ValueError, KeyError, TypeError, SafetensorError) as error:
        raise InputError(f"The {kind} in {folder} is damaged: {error}.") from error
