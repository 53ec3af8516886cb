"""How much memory is free, and refusing what cannot fit before any of it is allocated."""

import contextlib
import ctypes
import math
import os
import sys
from decimal import Decimal
from pathlib import Path, PurePosixPath

import torch

from canter.errors import InputError

ALWAYS_FITS = 1 << 26
_CPU, _PROC, _CGROUPS = torch.device("cpu"), Path("/proc"), Path("/sys/fs/cgroup")


def in_units(size: float) -> str:
    power = min(int(math.log2(max(size, 1))) // 10, 5)
    count, unit = (
        Decimal(size) / 1024**power,
        ("bytes", "KiB", "MiB", "GiB", "TiB", "PiB")[power],
    )  # No float overflows.
    return f"{count:,.1f} {unit}" if count < 1e6 else f"{count:.1e} {unit}"


def _table(path: Path) -> dict[str, int]:
    """The names and numbers in one of Linux's files of statistics, or none on another system."""
    with contextlib.suppress(OSError):
        rows = [line.split() for line in path.read_text(errors="replace").splitlines()]
        return {row[0].removesuffix(":"): int(row[1]) for row in rows if row[1:] and row[1].isdigit()}
    return {}


def _limit(path: Path) -> float:
    with contextlib.suppress(OSError, ValueError):  # No limit is written "max".
        return int(path.read_text())
    return math.inf


def _left_in_cgroups(swap: int) -> float:
    """The least that this process's control group, or one above it, has left. Cached files would make way."""
    left = math.inf
    with contextlib.suppress(OSError):
        for line in (_PROC / "self/cgroup").read_text().splitlines():
            _, controllers, place = line.split(":", 2)
            own = PurePosixPath(place.lstrip("/"))
            for group in (own, *own.parents):
                if not controllers:
                    folder = _CGROUPS / group
                    limit = _limit(folder / "memory.max") + min(swap, _limit(folder / "memory.swap.max"))
                    left = min(left, limit - _table(folder / "memory.stat").get("anon", 0))
                elif "memory" in controllers.split(","):  # The first version of control groups.
                    folder = _CGROUPS / "memory" / group
                    limit = _limit(folder / "memory.limit_in_bytes") + swap
                    limit = min(limit, _limit(folder / "memory.memsw.limit_in_bytes"))
                    left = min(left, limit - _table(folder / "memory.stat").get("total_rss", 0))
    return left


def _left_in_process() -> float:
    """Under `ulimit -v` and `ulimit -d`."""
    if sys.platform != "linux":
        return math.inf
    import resource

    used = _table(_PROC / "self/status")
    limits = {
        "VmSize": resource.getrlimit(resource.RLIMIT_AS)[0],
        "VmData": resource.getrlimit(resource.RLIMIT_DATA)[0],
    }
    return min((limit - 1024 * used.get(name, 0) for name, limit in limits.items() if limit >= 0), default=math.inf)


def used_memory() -> int:
    """What this process holds, files aside. 0 where the system does not say."""
    return 1024 * _table(_PROC / "self/status").get("RssAnon", 0)


def free_on_machine() -> float:
    """What this process and any that it starts can take between them."""
    if sys.platform == "win32":
        status = (ctypes.c_uint64 * 8)(64)  # A MEMORYSTATUSEX, which starts with its own size.
        return status[2] if ctypes.windll.kernel32.GlobalMemoryStatusEx(status) else math.inf
    if "MemAvailable" not in (fields := _table(_PROC / "meminfo")):
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    swap = 1024 * fields.get("SwapFree", 0)
    return max(0, min(1024 * fields["MemAvailable"] + swap, _left_in_cgroups(swap)))


def free_memory(device: torch.device = _CPU) -> float:
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    return math.inf if device.type == "meta" else max(0, min(free_on_machine(), _left_in_process()))


def check_fits(size: float, what: str, advice: str) -> None:
    """Refuse `what`, if it needs more bytes of the host's memory than are free."""
    if size > ALWAYS_FITS and size > (free := free_memory()):
        raise InputError(f"{what} needs at least {in_units(size)} of memory, and {in_units(free)} is free. {advice}")


def check_memory(size: int, rows: int, device: torch.device, alternative: str) -> None:
    if size > ALWAYS_FITS:
        check_room(size, rows, free_memory(device), f"of {device} memory", f"or {alternative}")


def check_room(size: int, rows: int, free: float, place: str, advice: str) -> None:
    if size > free:
        raise InputError(
            f"A buffer of {rows:,} rows needs {in_units(size)} {place}, and {in_units(free)} is free. "
            f"Lower its size to {int(rows * free / size):,} rows or fewer, {advice}."
        )
