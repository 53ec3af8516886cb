"""Unity's side channels: engine settings and environment parameters out, statistics in."""

import math
import numbers
import struct
import uuid
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from canter.envs.seeding import derive_seeds
from canter.errors import InputError

_ENGINE = uuid.UUID("e951342c-4f7e-11ea-b238-784f4387d1f7").bytes_le
_PARAMETERS = uuid.UUID("534c891e-810f-11ea-a9d0-822485860400").bytes_le
_STATISTICS = uuid.UUID("a1d8f7b7-cec8-50f9-b78b-d3e165a78520").bytes_le
_SAMPLERS = ("uniform", "gaussian", "multirange")
_LATEST, _SUM = 1, 2
Parameter = float | Sequence[str | float]  # A number, or a sampler's name and numbers.


def _frame(channel: bytes, payload: bytes) -> bytes:
    return channel + struct.pack("<i", len(payload)) + payload


def _is_float32(value: object) -> bool:
    return isinstance(value, numbers.Real) and math.isfinite(value) and abs(float(value)) < 3.4e38


def engine_frames(time_scale: float | None) -> bytes:
    """A time scale comes with no frame rate limit and a fixed time per frame, as under Unity's own trainer."""
    if time_scale is None:
        return b""
    if not (_is_float32(time_scale) and time_scale >= 1):
        raise InputError(f"time_scale must be a number of at least 1, Unity's slowest, not {time_scale!r}.")
    settings = struct.pack("<if", 2, time_scale), struct.pack("<ii", 3, -1), struct.pack("<ii", 4, 60)
    return b"".join(_frame(_ENGINE, payload) for payload in settings)


def parameter_frames(parameters: Mapping[str, Parameter], seed: int) -> bytes:
    frames = []
    for name, value in parameters.items():
        if not (isinstance(name, str) and name.isascii()):
            raise InputError(f"The name of an environment parameter must be ASCII text, and {name!r} is not.")
        key = struct.pack("<i", len(name)) + name.encode()
        if _is_float32(value):
            payload = struct.pack("<if", 0, value)
        else:
            payload = struct.pack("<ii", 1, derive_seeds(seed, 1, *name.encode())[0]) + _sampler(name, value)
        frames.append(_frame(_PARAMETERS, key + payload))
    return b"".join(frames)


def _sampler(name: str, value: Any) -> bytes:
    kind, *values = value if isinstance(value, tuple | list) and value else [value]
    if isinstance(kind, str) and kind in _SAMPLERS and values and all(map(_is_float32, values)):
        ordered = all(low <= high for low, high in zip(values[::2], values[1::2], strict=False))
        if kind == "multirange" and len(values) % 2 == 0 and ordered:
            return struct.pack(f"<ii{len(values)}f", 2, len(values), *values)
        if len(values) == 2 and (values[1] >= 0 if kind == "gaussian" else ordered):
            return struct.pack("<iff", _SAMPLERS.index(kind), *values)
    raise InputError(
        f"The environment parameter {name!r} must be a number, ('uniform', low, high), "
        f"('gaussian', mean, deviation) or ('multirange', low, high, low, high, ...), not {value!r}."
    )


def _frames(data: bytes) -> Iterator[tuple[bytes, bytes]]:
    offset = 0
    while offset < len(data):
        start = offset + 20
        end = start + int.from_bytes(data[offset + 16 : start], "little")
        if end > len(data):
            raise ValueError("a side channel's frame is cut off")
        yield data[offset : offset + 16], data[start:end]
        offset = end


class Statistics:
    """What a scene's StatsRecorder has reported, each value aggregated as it asked. A histogram gives its mean."""

    def __init__(self) -> None:
        self._totals: dict[str, tuple[float, int]] = {}

    def read(self, side_channel: bytes) -> None:
        for channel, payload in _frames(side_channel):
            if channel != _STATISTICS:
                continue
            end = 4 + int.from_bytes(payload[:4], "little")
            if len(payload) < end + 8:
                raise ValueError("a statistic is cut off")
            name, (value, method) = payload[4:end].decode("ascii", "replace"), struct.unpack_from("<fi", payload, end)
            total, count = (0.0, 0) if method == _LATEST else self._totals.get(name, (0.0, 0))
            self._totals[name] = total + value, 1 if method == _SUM else count + 1

    def take(self) -> dict[str, float]:
        totals, self._totals = self._totals, {}
        return {name: total / count for name, (total, count) in totals.items()}
