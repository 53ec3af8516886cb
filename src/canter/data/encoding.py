"""Tensors, and trees of tensors and plain data, as bytes. Decoding never runs code.

An encoding starts with "CT", a version byte and a code. For a tensor the code is its dtype's position in
`DTYPES`, and then come its number of dimensions (4 bytes), each dimension (8 bytes), and its elements in row
order. For a tree the code is 255, and then come the number of pieces (4 bytes), each piece's length (8 bytes),
and the pieces: JSON first, and then the tensors that it names. Everything is little-endian.
"""

import itertools
import json
import math
import struct
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict
from torch import Tensor

from canter.data.columns import indexable_leaves, objects, to_tensordict
from canter.data.keys import groups_of
from canter.errors import InputError

# A dtype's position is its code, so new ones go at the end.
_NUMPY_NAMES = "bool uint8 int8 uint16 int16 uint32 int32 uint64 int64 float16 float32 float64 complex64 complex128"
_OTHER_NAMES = "bfloat16 complex32 float8_e4m3fn float8_e4m3fnuz float8_e5m2 float8_e5m2fnuz float8_e8m0fnu"
DTYPES: dict[str, torch.dtype] = {name: getattr(torch, name) for name in f"{_NUMPY_NAMES} {_OTHER_NAMES}".split()}

_CODES = {dtype: code for code, dtype in enumerate(DTYPES.values())}
# NumPy holds the dtypes that it lacks as integers of their size.
_STAND_INS = {DTYPES[name]: DTYPES[f"int{8 * DTYPES[name].itemsize}"] for name in _OTHER_NAMES.split()}
_BY_CODE = [(dtype, np.dtype(str(_STAND_INS.get(dtype, dtype))[6:])) for dtype in DTYPES.values()]
_HEADER, _MAGIC, _VERSION, _TREE = struct.Struct("<2sBBI"), b"CT", 1, 255


@dataclass
class Stream:
    """Bytes too many to hold at once, which `files.save_state` writes a chunk at a time."""

    chunks: Iterable[bytes | memoryview]


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def numpy_view(tensor: Tensor) -> np.ndarray:
    """A tensor's bits as an array, which shares its memory if that is the host's."""
    try:
        return tensor.numpy()
    except (TypeError, RuntimeError):
        tensor = tensor.detach().cpu().resolve_conj().resolve_neg()
        return tensor.view(_STAND_INS.get(tensor.dtype, tensor.dtype)).numpy()


def _check_tensor(tensor: Tensor, name: str) -> None:
    if tensor.dtype not in _CODES or tensor.layout is not torch.strided or tensor.is_nested or tensor.is_meta:
        kind = "nested" if tensor.is_nested else "meta" if tensor.is_meta else f"{tensor.layout}, {tensor.dtype}"
        raise TypeError(f"{name} cannot be saved: it is a {kind} tensor.")


def pack(value: object, name: str, parts: dict[str, Tensor | Stream]) -> object:
    """The JSON form of a tree, whose tensors go into `parts`. Containers are tagged, so no data can pass for one."""

    def part(kind: str, content: Tensor | Stream) -> dict[str, str]:
        unique = name if name not in parts else f"{name}#{len(parts)}"
        parts[unique] = content
        return {kind: unique}

    if isinstance(value, Tensor):
        _check_tensor(value, name)
        return part("tensor", value.detach().cpu().contiguous())
    if isinstance(value, np.ndarray) and value.dtype.hasobject:
        return {"objects": [value.shape, [pack(item, name, parts) for item in value.flat]]}
    if isinstance(value, np.ndarray) and value.dtype.name in DTYPES:
        return part("array", torch.from_numpy(np.require(value, value.dtype.name, ["C", "W"])))
    if isinstance(value, bytes):
        return part("bytes", torch.from_numpy(np.frombuffer(value, np.uint8).copy()))
    if isinstance(value, Stream):
        return part("stream", value)
    if isinstance(value, TensorDict):
        content = indexable_leaves(value), list(value.shape), groups_of(value)
        return {"tensordict": [pack(item, name, parts) for item in content]}
    if isinstance(value, Mapping):
        return {"dict": [[pack(k, name, parts), pack(v, f"{name}/{k}", parts)] for k, v in value.items()]}
    if isinstance(value, list | tuple):
        items = [pack(item, f"{name}/{i}", parts) for i, item in enumerate(value)]
        return items if isinstance(value, list) else {"tuple": items}
    if isinstance(value, np.generic):
        return pack(value.item(), name, parts)
    if value is None or isinstance(value, bool | int | float | str):
        return value
    raise TypeError(f"{name} cannot be saved: a {type(value).__name__} is neither a tensor nor plain data.")


def unpack(value: object, parts: Mapping[str, Any]) -> Any:
    if isinstance(value, list):
        return [unpack(item, parts) for item in value]
    if not isinstance(value, dict):
        return value
    ((kind, content),) = value.items()
    if kind == "dict":
        return {unpack(key, parts): unpack(item, parts) for key, item in content}
    if kind == "tuple":
        return tuple(unpack(content, parts))
    if kind == "objects":
        shape, items = unpack(content, parts)
        return objects(items, shape)
    if kind == "tensordict":
        leaves, batch_size, groups = unpack(content, parts)
        return to_tensordict(leaves, batch_size, None, groups)
    if kind == "bytes":
        return parts[content].numpy().tobytes()
    return parts[content].numpy() if kind == "array" else parts[content]


def _header(code: int, sizes: Sequence[int]) -> bytes:
    return struct.pack(f"<2sBBI{len(sizes)}q", _MAGIC, _VERSION, code, len(sizes), *sizes)


def to_bytes(value: object, name: str = "The value") -> bytes:
    """Encode `value`: a tensor, a TensorDict, or dicts, lists and tuples of those, arrays and plain values.

    Devices and gradients are left behind. Any other object is refused, with its place under `name`.
    """
    if isinstance(value, Tensor):
        try:
            code, array = _CODES[value.dtype], numpy_view(value)
        except (KeyError, TypeError, RuntimeError):
            _check_tensor(value, name)
            raise
        return b"".join((_header(code, array.shape), array.ravel().data))
    parts: dict[str, Tensor | Stream] = {}
    tree = pack(value, name, parts)
    pieces = [json.dumps([list(parts), tree]).encode(), *map(to_bytes, parts.values())]
    return b"".join((_header(_TREE, [len(piece) for piece in pieces]), *pieces))


def from_bytes(data: bytes | bytearray | memoryview) -> Any:
    """What `to_bytes` encoded as `data`, on the CPU and in memory of its own."""
    try:
        magic, version, code, count = _HEADER.unpack_from(data)
        if magic != _MAGIC:
            raise ValueError("they do not start as an encoding does")
        if version > _VERSION:
            raise ValueError(f"they have format version {version}, which needs a newer Canter")
        sizes, start = struct.unpack_from(f"<{count}q", data, _HEADER.size), _HEADER.size + 8 * count
        if code == _TREE:
            return _tree_from(memoryview(data)[start:], sizes)
        dtype, stored = _BY_CODE[code]
        if len(data) - start != math.prod(sizes) * stored.itemsize:
            raise ValueError(f"their length does not fit a {dtype} tensor of shape {list(sizes)}")
        tensor = torch.from_numpy(np.ndarray(sizes, stored, data, start).copy())
        return tensor.view(dtype) if dtype in _STAND_INS else tensor
    except InputError:
        raise
    except (struct.error, ValueError, LookupError, TypeError, AttributeError, RuntimeError) as error:
        raise InputError(f"These bytes cannot be decoded: {error}.") from error


def _tree_from(body: memoryview, lengths: tuple[int, ...]) -> object:
    if sum(lengths) != len(body) or min(lengths) < 0:
        raise ValueError("their length does not fit their header")
    pieces = [body[start:stop] for start, stop in itertools.pairwise([0, *itertools.accumulate(lengths)])]
    names, tree = json.loads(bytes(pieces[0]))
    return unpack(tree, dict(zip(names, map(from_bytes, pieces[1:]), strict=True)))
