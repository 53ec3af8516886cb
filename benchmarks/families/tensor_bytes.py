"""A tensor to bytes and back, beside the usual ways."""

import ctypes
import io
import pickle
from functools import partial

import numpy as np
import safetensors.torch
import torch

from benchmarks.workload import Family, Library, Work


def _torch_save(tensor: torch.Tensor) -> bytes:
    file = io.BytesIO()
    torch.save(tensor, file)
    return file.getvalue()


def _storage_bytes(tensor: torch.Tensor) -> bytes:
    storage = tensor.untyped_storage()
    return ctypes.string_at(storage.data_ptr(), storage.nbytes())


def convert(lib: Library, shape: tuple[int, ...], dtype: torch.dtype, back: bool) -> Work:
    """NumPy and the untyped storage give the elements alone, and are told the shape and dtype."""
    tensor = (255 * torch.rand(shape)).to(dtype)
    numpy_dtype = tensor.numpy().dtype
    encode, decode = {
        "canter": lambda: (lib.to_bytes, lib.from_bytes),
        "safetensors": lambda: (lambda t: safetensors.torch.save({"t": t}), lambda b: safetensors.torch.load(b)["t"]),
        "numpy": lambda: (
            lambda t: t.numpy().tobytes(),
            lambda b: torch.from_numpy(np.frombuffer(b, numpy_dtype).reshape(shape).copy()),
        ),
        "pickle": lambda: (pickle.dumps, pickle.loads),
        "torch.save": lambda: (_torch_save, lambda b: torch.load(io.BytesIO(b))),
        "untyped storage": lambda: (_storage_bytes, lambda b: torch.frombuffer(bytearray(b), dtype=dtype).view(shape)),
    }[lib.name]()
    return Work(partial(decode, encode(tensor))) if back else Work(partial(encode, tensor), decode)


TENSORS = {
    "17 floats": ((17,), torch.float32),
    "4 x 84 x 84 uint8": ((4, 84, 84), torch.uint8),
    "256 x 1,024 floats": ((256, 1024), torch.float32),
}
ROWS = {
    f"{name}, {way}": partial(convert, shape=shape, dtype=dtype, back=way == "from bytes")
    for way in ("to bytes", "from bytes")
    for name, (shape, dtype) in TENSORS.items()
}
PEERS = ("safetensors", "numpy", "pickle", "torch.save", "untyped storage")

FAMILIES = {"tensor_bytes": Family("Tensor to bytes", ROWS, reach=1, floor=3.82, headline=False, peers=PEERS)}
