"""State on disk: a folder with one JSON manifest, one safetensors file and any streams, replaced atomically.

The manifest names the other files and is renamed into place last, so a reader finds the old state
or the new one, whole, wherever a writer was stopped. Nothing here is a pickle.
"""

import contextlib
import json
import os
import stat
import uuid
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from safetensors import SafetensorError

from canter.data.encoding import Stream, pack, unpack
from canter.errors import InputError

MANIFEST = "state.json"
State = dict[str, Any]  # A tree of whatever `encoding.pack` takes.
_CHUNK = 1 << 24
_WORTH_MAPPING = 1 << 20  # Bytes.


def sync(path: Path) -> None:
    """Wait until a file, or a folder's list of names, is on the disk."""
    if os.name == "nt" and path.is_dir():  # Windows cannot open a folder.
        return
    descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def usual_mode(folder: Path) -> int:
    """The mode of a new file there. Python can read the umask only by setting it, which other threads would see."""
    probe = folder / f".partial-{uuid.uuid4().hex[:8]}"
    probe.touch()
    try:
        return stat.S_IMODE(probe.stat().st_mode)
    finally:
        probe.unlink()


def publish(path: Path) -> None:
    """`sync`, after giving a file the usual mode. Libraries that write through a temporary file leave it private."""
    if path.is_file():
        with contextlib.suppress(OSError):  # Some file systems have no modes.
            path.chmod(usual_mode(path.parent))
    sync(path)


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A scratch path to write to, which becomes `path` only if the block succeeds."""
    scratch = path.with_name(f".partial-{uuid.uuid4().hex[:8]}-{path.name}")
    try:
        yield scratch
        publish(scratch)
        os.replace(scratch, path)
        sync(path.parent)
    finally:
        scratch.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with replacing(path) as scratch:
        scratch.write_text(text, encoding="utf-8")


def checksum(path: Path, size: int | None = None) -> int:
    """Of a file, or of its first `size` bytes."""
    total, left = 0, path.stat().st_size if size is None else size
    with path.open("rb") as file:
        while block := file.read(min(left, 1 << 20)):
            total, left = zlib.crc32(block, total), left - len(block)
    return total


def byte_chunks(tensor: torch.Tensor) -> Iterator[memoryview]:
    """A contiguous tensor's bytes, a little at a time."""
    if tensor.numel():
        for chunk in tensor.view(-1).view(torch.uint8).split(_CHUNK):
            yield chunk.numpy(force=True).data


def read_into(path: Path, tensor: torch.Tensor) -> None:
    """Fill a contiguous tensor from a stream of its `byte_chunks`."""
    if path.stat().st_size != tensor.nbytes:
        raise ValueError(f"{path.name} does not have the {tensor.nbytes} bytes expected")
    if tensor.numel():
        with path.open("rb") as file:
            for chunk in tensor.view(-1).view(torch.uint8).split(_CHUNK):
                block = chunk if chunk.is_cpu else torch.empty_like(chunk, device="cpu")
                file.readinto(block.numpy().data)
                if block is not chunk:
                    chunk.copy_(block)


def _write_stream(path: Path, stream: Stream) -> int:
    total = 0
    with replacing(path) as scratch, scratch.open("wb") as file:
        for chunk in stream.chunks:
            file.write(chunk)
            total = zlib.crc32(chunk, total)
    return total


def _unshared(tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """safetensors refuses tensors that share memory, so all but the first of each set are copied."""
    seen: set[int] = set()
    for name, tensor in tensors.items():
        address = tensor.untyped_storage().data_ptr()
        if address in seen or tensor.nbytes != tensor.untyped_storage().nbytes():
            tensors[name] = tensor.clone()
        seen.add(address)
    return tensors


def _digest(tree: object) -> int:
    return zlib.crc32(json.dumps(tree).encode())


def _remove_unlisted(folder: Path) -> None:
    """Remove what earlier saves and unfinished ones left."""
    try:
        manifest = json.loads((folder / MANIFEST).read_text(encoding="utf-8"))
        listed = {manifest["tensors"], *(name for name, _ in manifest.get("streams", {}).values())}
    except FileNotFoundError:
        listed = set()
    except (ValueError, KeyError, TypeError):
        return
    for path in [*folder.glob("tensors-*.safetensors"), *folder.glob("stream-*.bin"), *folder.glob(".partial-*")]:
        if path.name not in listed:
            path.unlink()


def save_state(folder: Path, state: object, *, kind: str, version: int) -> None:
    """Save whatever `encoding.pack` takes. A `Stream` goes to a file of its own, and loads as that file's path."""
    parts: dict[str, torch.Tensor | Stream] = {}
    tree = pack(state, "state", parts)
    tensors = {name: part for name, part in parts.items() if not isinstance(part, Stream)}
    folder.mkdir(parents=True, exist_ok=True)
    tag = uuid.uuid4().hex[:8]
    data = folder / f"tensors-{tag}.safetensors"
    try:
        streams: dict[str, tuple[str, int]] = {}
        for name, part in parts.items():
            if isinstance(part, Stream):
                path = folder / f"stream-{tag}-{len(streams)}.bin"
                streams[name] = path.name, _write_stream(path, part)
        with replacing(data) as scratch:
            safetensors.torch.save_file(_unshared(tensors), scratch)
        manifest = {
            "kind": kind,
            "version": version,
            "tensors": data.name,
            "tensors_crc32": checksum(data),
            "streams": streams,
            "state_crc32": _digest(tree),
            "state": tree,
        }
        write_text(folder / MANIFEST, json.dumps(manifest))
    except SafetensorError as error:
        raise OSError(f"Could not write to {folder}: {error}") from error
    finally:
        _remove_unlisted(folder)


def check_kind(folder: Path, kind: str) -> None:
    """Refuse a folder whose state a save of this kind must not replace."""
    if (folder / MANIFEST).is_file():
        try:
            found = json.loads((folder / MANIFEST).read_text(encoding="utf-8"))["kind"]
        except ValueError:  # A damaged save may be replaced.
            return
        except (KeyError, TypeError):
            found = f"{MANIFEST} of its own"
        if found != kind:
            raise InputError(f"{folder} holds a {found}, which a {kind} would replace. Choose another folder.")


def _verified(folder: Path, name: str, crc32: int) -> Path:
    path = folder / Path(name).name
    if checksum(path) != crc32:
        raise ValueError(f"{path.name} fails its checksum")
    return path


def load_state(folder: Path, *, kind: str, version: int) -> Any:
    """What `save_state` saved. Refuses another kind of state, a newer format and damaged files."""
    return load_versioned_state(folder, kind=kind, version=version)[0]


def load_entry(folder: Path, name: str) -> Any:
    """An entry of plain data from a saved dict, without reading any tensor. None if it is absent or damaged."""
    try:
        manifest = json.loads((folder / MANIFEST).read_text(encoding="utf-8"))
        return unpack(dict(manifest["state"]["dict"])[name], {})
    except (FileNotFoundError, ValueError, KeyError, TypeError):
        return None


def load_versioned_state(folder: Path, *, kind: str, version: int, mapped: tuple[str, ...] = ()) -> tuple[Any, int]:
    """`load_state`, and the version that the state was saved with, for a caller that migrates earlier ones.

    Tensors own their memory, since Windows cannot remove a file that is mapped. Only large ones whose places start
    with one of `mapped` are views of the file, for a caller that copies them where they belong and then lets go.
    """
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
        if _digest(manifest["state"]) != manifest["state_crc32"]:
            raise ValueError(f"{MANIFEST} fails its checksum")
        tensors = safetensors.torch.load_file(_verified(folder, manifest["tensors"], manifest["tensors_crc32"]))
        for name, tensor in tensors.items():
            if not (name.startswith(mapped) and tensor.nbytes >= _WORTH_MAPPING):
                tensors[name] = tensor.clone()
        streams = {name: _verified(folder, *entry) for name, entry in manifest.get("streams", {}).items()}
        return unpack(manifest["state"], {**tensors, **streams}), manifest["version"]
    except InputError:
        raise
    except (FileNotFoundError, ValueError, KeyError, TypeError, SafetensorError) as error:
        raise InputError(f"The {kind} in {folder} is damaged: {error}.") from error
