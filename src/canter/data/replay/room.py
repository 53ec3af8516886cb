"""Refusing a buffer that cannot fit, before any of it is allocated."""

import contextlib
import ctypes
import math
import os
import sys
from pathlib import Path

import torch

from canter.errors import InputError

_ALWAYS_FITS = 1 << 26


def in_units(size: float) -> str:
    power = min(int(math.log2(max(size, 1))) // 10, 5)
    return f"{size / 1024**power:,.1f} {('bytes', 'KiB', 'MiB', 'GiB', 'TiB', 'PiB')[power]}"


def _container_limit() -> float:
    for name in ("memory.max", "memory/memory.limit_in_bytes"):
        with contextlib.suppress(OSError, ValueError):
            return int(Path("/sys/fs/cgroup", name).read_text())
    return math.inf


def free_memory(device: torch.device) -> float:
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    if device.type == "meta":
        return math.inf
    if sys.platform == "win32":
        status = (ctypes.c_uint64 * 8)(64)  # A MEMORYSTATUSEX, which starts with its own size.
        return status[2] if ctypes.windll.kernel32.GlobalMemoryStatusEx(status) else math.inf
    with contextlib.suppress(OSError, KeyError):
        fields = dict(line.split()[:2] for line in Path("/proc/meminfo").read_text().splitlines())
        return min(1024 * (int(fields["MemAvailable:"]) + int(fields["SwapFree:"])), _container_limit())
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def check_memory(size: int, rows: int, device: torch.device, alternative: str) -> None:
    if size > _ALWAYS_FITS:
        check_room(size, rows, free_memory(device), f"of {device} memory", f"or {alternative}")


def check_room(size: int, rows: int, free: float, place: str, advice: str) -> None:
    if size > free:
        raise InputError(
            f"A buffer of {rows:,} rows needs {in_units(size)} {place}, and {in_units(free)} is free. "
            f"Lower its size to {int(rows * free / size):,} rows or fewer, {advice}."
        )
