"""Built code, kept in the user's cache folder. Whatever goes wrong there only costs the time to build it again."""

import contextlib
import hashlib
import os
import tempfile
from functools import cache
from pathlib import Path

import platformdirs
import torch

from canter.graphs import machine

_MOST_FILES = 2000  # Of about 100 kB each.


def folder() -> Path:
    return Path(os.environ.get("CANTER_CACHE_DIR") or platformdirs.user_cache_dir("canter", False)) / "graphs"


@cache
def _versions() -> bytes:
    sources = sorted(Path(__file__).parent.rglob("*.py"))
    return hashlib.sha256(
        b"".join([f"{torch.__version__} {machine.version()}".encode(), *map(Path.read_bytes, sources)])
    ).digest()


def key_of(*parts: object) -> str:
    """It also depends on torch, LLVM and this package's own source."""
    return hashlib.sha256(_versions() + repr(parts).encode()).hexdigest()


def _seal(key: str, content: bytes) -> bytes:
    return hashlib.sha256(key.encode() + content).digest()


def read(key: str) -> bytes | None:
    try:
        with (folder() / key).open("rb") as file:
            # It is machine code, so another user's will not do.
            if hasattr(os, "getuid") and os.fstat(file.fileno()).st_uid != os.getuid():
                return None
            seal, content = file.read(32), file.read()
    except OSError:
        return None
    return content if seal == _seal(key, content) else None


def write(key: str, content: bytes) -> None:
    with contextlib.suppress(OSError):
        (root := folder()).mkdir(0o700, parents=True, exist_ok=True)
        descriptor, scratch = tempfile.mkstemp(dir=root)
        with os.fdopen(descriptor, "wb") as file:
            file.write(_seal(key, content) + content)
        os.replace(scratch, root / key)
        if len(files := list(root.iterdir())) > _MOST_FILES:
            for old in sorted(files, key=lambda file: file.stat().st_atime)[: _MOST_FILES // 4]:
                old.unlink()
