"""Processes that learn in step, and what they work out together. Alone, every function here gives back what it got."""

import contextlib
import pickle
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import TypeVar, cast

import cloudpickle
import torch
import torch.distributed as dist
from torch import Tensor

from canter.errors import CanterError

T = TypeVar("T")
FOR_EVER = timedelta(days=365)


class Apart(CanterError):
    """Another rank has failed, died or stopped answering."""


@dataclass
class _Team:
    rank: int
    size: int
    host: "dist.ProcessGroupGloo"
    gpu: "dist.ProcessGroupNCCL | None"
    timeout: timedelta


_teams: list[_Team] = []  # At most one. No frame holds its groups, so that leaving closes their sockets.


def size() -> int:
    return _teams[0].size if _teams else 1


def rank() -> int:
    return _teams[0].rank if _teams else 0


@contextlib.contextmanager
def joined(store: "dist.Store", rank: int, size: int, seconds: float, on_gpu: bool, loopback: bool) -> Iterator[None]:
    """Meet the others through `store`. Any later wait for them lasts at most `seconds`, or with 0 for ever."""
    timeout = timedelta(seconds=seconds) if seconds else FOR_EVER
    meeting, prefixed = max(timeout, timedelta(minutes=2)), dist.PrefixStore("gloo", store)
    with _together():
        options = vars(dist.ProcessGroupGloo)["_Options"]()  # It has no public name.
        options._timeout, options._devices = meeting, [dist.ProcessGroupGloo.create_device(hostname="127.0.0.1")]
        _teams.append(
            _Team(
                rank, size, dist.ProcessGroupGloo(prefixed, rank, size, options if loopback else meeting), None, timeout
            )
        )
    try:
        if on_gpu:
            nccl = dist.ProcessGroupNCCL.Options()
            nccl._timeout = meeting
            _teams[0].gpu = dist.ProcessGroupNCCL(dist.PrefixStore("nccl", store), rank, size, nccl)
        yield
    finally:
        _teams.clear()


@contextlib.contextmanager
def _together() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise Apart(str(error).partition("\n")[0]) from None


def _group_for(tensor: Tensor) -> "dist.ProcessGroup":
    return cast("dist.ProcessGroup", _teams[0].gpu if tensor.is_cuda and _teams[0].gpu is not None else _teams[0].host)


def _reduced(tensor: Tensor, operation: "dist.ReduceOp.RedOpType", timeout: timedelta | None = None) -> Tensor:
    options = dist.AllreduceOptions()
    options.reduceOp, options.timeout = dist.ReduceOp(operation), timeout or _teams[0].timeout
    shared = tensor if tensor.is_cuda else tensor.cpu()
    with _together():
        _group_for(shared).allreduce([shared], options).wait()
    return shared.to(tensor.device)


def summed(tensor: Tensor) -> Tensor:
    return _reduced(tensor.clone(), dist.ReduceOp.SUM) if _teams else tensor


def greatest(tensor: Tensor) -> Tensor:
    return _reduced(tensor.clone(), dist.ReduceOp.MAX) if _teams else tensor


def total(number: float) -> float:
    return summed(torch.tensor(number, dtype=torch.float64)).item() if _teams else number


def least(number: int) -> int:
    return -int(greatest(torch.tensor(-number))) if _teams else number


def averaged(tensors: Sequence[Tensor | None]) -> list[Tensor | None]:
    """In one flat all-reduce. Every rank must lack the same ones."""
    present = [tensor.to_dense() for tensor in tensors if tensor is not None]
    if not (_teams and present):
        return list(tensors)
    flat = _reduced(torch.cat([tensor.flatten() for tensor in present]), dist.ReduceOp.SUM).div_(size())
    pieces = iter(flat.split([tensor.numel() for tensor in present]))
    return [None if tensor is None else next(pieces).view(tensor.shape).to(tensor.dtype) for tensor in tensors]


def _broadcast(tensor: Tensor, timeout: timedelta | None = None) -> None:
    options = dist.BroadcastOptions()
    options.rootRank, options.timeout = 0, timeout or _teams[0].timeout
    with _together():
        _group_for(tensor).broadcast([tensor], options).wait()


@torch.no_grad()
def level(tensors: Sequence[Tensor]) -> None:
    """Give each tensor the value that it has on rank 0."""
    for tensor in tensors if _teams else ():
        _broadcast(shared := (tensor if tensor.is_cuda else tensor.cpu()).contiguous().clone())
        tensor.copy_(shared)


def _bytes(data: bytes) -> Tensor:
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)


def told(value: T, timeout: timedelta | None = None) -> T:
    """Rank 0's `value`, which the others wait for as long as `timeout` says."""
    if not _teams:
        return value
    data = _bytes(cloudpickle.dumps(value))
    _broadcast(length := torch.tensor([len(data)]), timeout)
    _broadcast(data := data if rank() == 0 else data.new_empty(int(length)))
    return value if rank() == 0 else pickle.loads(data.numpy().data)


def gathered(value: T, timeout: timedelta | None = None) -> list[T]:
    """Every rank's `value`."""
    if not _teams:
        return [value]
    data, lengths = _bytes(cloudpickle.dumps(value)), torch.zeros(size(), dtype=torch.int64)
    lengths[rank()] = len(data)
    parts = (whole := data.new_zeros(int((lengths := _reduced(lengths, dist.ReduceOp.SUM, timeout)).sum()))).split(
        lengths.tolist()
    )
    parts[rank()].copy_(data)
    _reduced(whole, dist.ReduceOp.SUM)
    return [pickle.loads(part.numpy().data) for part in parts]
