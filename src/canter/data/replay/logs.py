"""Files that only grow, so that several saves can share one: each names the bytes that it had by then."""

import os
import uuid
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from canter.data.files import checksum

CHUNK = 1 << 24  # Bytes that are held at a time.


class Log(NamedTuple):
    """The first `size` bytes of a file in some folder, the `store`."""

    name: str
    size: int = 0
    crc32: int = 0

    @classmethod
    def new(cls, kind: str) -> "Log":
        return cls(f"{kind}-{uuid.uuid4().hex[:12]}.bin")

    def path(self, store: Path) -> Path:
        return store / Path(self.name).name

    def spare(self, store: Path) -> int:
        """How many bytes follow these in the file. It is negative if some of these are gone."""
        path = self.path(store)
        return path.stat().st_size - self.size if path.is_file() else -1

    def extended(self, store: Path, chunks: Iterable[np.ndarray]) -> "Log":
        """Append contiguous arrays to a file that has no spare bytes, and wait until they are on the disk."""
        size, crc32 = self.size, self.crc32
        with self.path(store).open("ab") as file:
            for chunk in chunks:
                file.write(chunk.data)
                size, crc32 = size + chunk.nbytes, zlib.crc32(chunk.data, crc32)
            file.flush()
            os.fsync(file.fileno())
        return Log(self.name, size, crc32)

    def check(self, store: Path) -> None:
        if self.spare(store) < 0:
            raise ValueError(f"{self.name} is {'cut short' if self.path(store).is_file() else 'missing'}")
        if checksum(self.path(store), self.size) != self.crc32:
            raise ValueError(f"{self.name} fails its checksum")

    def records(self, store: Path, width: int, skip: int = 0) -> Iterator[np.ndarray]:
        """Its records of `width` bytes after the first `skip`, as arrays of [some, width]."""
        count, most = self.size // width, max(CHUNK // width, 1)
        with self.path(store).open("rb") as file:
            file.seek(skip * width)
            for start in range(skip, count, most):
                file.readinto((chunk := np.empty((min(most, count - start), width), np.uint8)).data)
                yield chunk
