"""Getting the code for a tape: from this process's memory, from the cache, or by compiling it."""

from collections.abc import Mapping
from functools import cache, partial
from timeit import timeit
from typing import NamedTuple

import torch
from torch import UntypedStorage

from canter.graphs import cache as disk
from canter.graphs import machine
from canter.graphs.plan import Plan, make_plan
from canter.graphs.program import Program
from canter.graphs.tape import Recorder, Tape
from canter.graphs.views import GENERATOR

_MOST_LOADED = 64
# From how many multiply-adds on each product stands for the rest. Smaller ones never gain from BLAS.
_PROBES = {1 << 28: (512, 1024, 1024), 1 << 22: (256, 256, 256)}
_BLAS_MARGIN = 1.15  # Its result has to be copied, and has no activation fused into it.


class Code(NamedTuple):
    plan: Plan
    library: machine.Library

    def bind(self, tape: Tape, storages: Mapping[int, UntypedStorage] | None = None) -> Program:
        return Program(self.plan, self.library, tape, tape.storages if storages is None else storages)


_loaded: dict[str, Code] = {}


def code_for(tape: Tape, may_use_blas: bool = True) -> Code:
    target, kept = machine.host(), frozenset(tape.storages)
    lasting = kept - tape.made - {GENERATOR}
    key = disk.key_of(
        tape.text, tape.sizes, sorted(kept), sorted(lasting), torch.get_default_dtype(), target, may_use_blas
    )
    if (code := _loaded.pop(key, None)) is None:
        if (content := disk.read(key)) is None:
            prefers_blas = partial(_prefers_blas, target, torch.get_num_threads()) if may_use_blas else lambda _: False
            disk.write(key, content := make_plan(tape.ops, tape.sizes, kept, lasting, target, prefers_blas).to_bytes())
        code = Code(plan := Plan.from_bytes(content), machine.Library(plan.code))
    _loaded[key] = code
    if len(_loaded) > _MOST_LOADED:
        _loaded.pop(next(iter(_loaded)), None)
    return code


def _prefers_blas(target: machine.Target, threads: int, multiply_adds: int) -> bool:
    shape = next((shape for least, shape in _PROBES.items() if multiply_adds >= least), None)
    return shape is not None and _blas_wins(target, threads, *shape)


@cache
def _blas_wins(target: machine.Target, threads: int, m: int, k: int, n: int) -> bool:
    """Timed once on each machine and then remembered, so that runs with one seed go on agreeing to the last bit."""
    key = disk.key_of("blas", target, threads, m, k, n)
    if (verdict := disk.read(key)) is None:
        a, b = torch.ones(m, k, dtype=torch.float32, device="cpu"), torch.ones(n, k, dtype=torch.float32, device="cpu")
        with Recorder([a, b]) as recorder:
            product = a @ b.T
        tape = recorder.finish()
        sides = code_for(tape, may_use_blas=False).bind(tape), partial(torch.mm, a, b.T, out=product)
        own, blas = map(min, zip(*[[timeit(side, number=1) for side in sides] for _ in range(6)], strict=True))
        disk.write(key, verdict := b"blas" if blas * _BLAS_MARGIN < own else b"own")
    return verdict == b"blas"
