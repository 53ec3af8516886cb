"""A Unity agent's sensors: their shapes, and their data as arrays."""

import io
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from canter.data.datasets.unity.wire import Message
from canter.errors import require

_PNG = b"\x89PNG\r\n\x1a\n"
_CHANNEL_AXIS, _SPATIAL_AXIS = 1, 2  # Dimension properties.


@dataclass(frozen=True)
class Sensor:
    """`sent` is the shape on the wire. Images are handed on channels first, whichever way they came."""

    name: str
    sent: tuple[int, ...]
    channels_last: bool

    @classmethod
    def of(cls, observation: Message, package_version: str) -> "Sensor":
        sent = tuple(observation.shape)
        if not sent or min(sent) < 0:
            raise ValueError(f"a sensor has the shape {list(sent)}")
        return cls(observation.name, sent, len(sent) == 3 and _channels_last(observation, package_version))

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.sent[2], *self.sent[:2]) if self.channels_last else self.sent

    def decode(self, observations: Sequence[Message]) -> np.ndarray:
        """One observation of each of several agents, as float32 [agents, *shape]. It may be read-only."""
        chunks = [observation.float_data.data for observation in observations]
        if set(map(len, chunks)) <= {4 * math.prod(self.sent)}:
            values = np.frombuffer(b"".join(chunks), "<f4").reshape(len(chunks), *self.sent)
            return values.transpose(0, 3, 1, 2) if self.channels_last else values
        if len(observations) > 1:
            return np.concatenate([self.decode([observation]) for observation in observations])
        if not observations[0].compression_type:
            raise ValueError(f"a sensor of shape {list(self.sent)} holds {len(chunks[0]) // 4} values")
        return self._decode_images(observations[0])[None]

    def _decode_images(self, observation: Message) -> np.ndarray:
        if len(self.sent) != 3:
            raise ValueError(f"a sensor of shape {list(self.sent)} holds an image")
        wanted, *size = self.shape
        planes = np.concatenate([_planes(png, size) for png in _split_pngs(observation.compressed_data)])
        planes = planes / np.float32(255)
        mapping = np.array(observation.channel_mapping)
        if not mapping.size:
            if len(planes) < wanted:
                raise ValueError(f"a sensor of {wanted} channels holds {len(planes)}")
            return planes[:3].mean(0, keepdims=True) if wanted == 1 else planes[:wanted]
        if len(mapping) != len(planes) or set(mapping[mapping >= 0].tolist()) != set(range(wanted)):
            raise ValueError(f"the mapping {mapping.tolist()} does not take {len(planes)} channels to {wanted}")
        return np.stack([planes[mapping == channel].mean(0) for channel in range(wanted)])


def _channels_last(observation: Message, package_version: str) -> bool:
    """Unity's package moved channels to the front in 3.0 and kept its protocol version, so go by the evidence."""
    shape, axes, png = tuple(observation.shape), tuple(observation.dimension_properties), observation.compressed_data
    size = int.from_bytes(png[20:24], "big"), int.from_bytes(png[16:20], "big")
    for last, first in (
        (shape[:2] == size, shape[1:] == size),
        (axes == (_SPATIAL_AXIS, _SPATIAL_AXIS, _CHANNEL_AXIS), axes == (_CHANNEL_AXIS, _SPATIAL_AXIS, _SPATIAL_AXIS)),
        # A custom sensor need not follow its package, but 84 x 84 x 3 can only be read one way.
        (shape[2] <= 4 and min(shape[:2]) >= 16, shape[0] <= 4 and min(shape[1:]) >= 16),
    ):
        if last != first:
            return last
    major = package_version.partition(".")[0]
    return not (major.isdecimal() and int(major) >= 3)


def _split_pngs(data: bytes) -> list[bytes]:
    """By walking their chunks: a PNG's signature can also occur inside another's data."""
    files: list[bytes] = []
    start = 0
    while start < len(data) or not files:
        if not data.startswith(_PNG, start):
            raise ValueError("a compressed observation is not a PNG")
        end, kind = start + len(_PNG), b""
        while kind != b"IEND":
            kind = data[end + 4 : end + 8]
            end += 12 + int.from_bytes(data[end : end + 4], "big")
            if end > len(data):
                raise ValueError("a PNG is cut off")
        files.append(data[start:end])
        start = end
    return files


def _planes(png: bytes, size: list[int]) -> np.ndarray:
    """[3, height, width] bytes."""
    pillow = require("PIL.Image", "unity")
    try:
        with pillow.open(io.BytesIO(png), formats=["PNG"]) as image:
            if [image.height, image.width] != size:
                raise ValueError(f"a PNG is {image.height} x {image.width}, but its sensor is {size[0]} x {size[1]}")
            return np.asarray(image if image.mode == "RGB" else image.convert("RGB")).transpose(2, 0, 1)
    except (OSError, SyntaxError, pillow.DecompressionBombError) as error:
        raise ValueError(f"a PNG is damaged ({error})") from error
