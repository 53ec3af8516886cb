"""LLVM: describing this processor, compiling for one, and loading the result."""

import ctypes
import threading
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from types import ModuleType
from typing import TYPE_CHECKING

import torch

if TYPE_CHECKING:
    from llvmlite.binding import TargetMachine

_lock = threading.Lock()
_OPENMP = "GOMP_parallel", "omp_get_thread_num", "omp_get_num_threads", "omp_get_max_threads"


@dataclass(frozen=True)
class Target:
    """A processor, as LLVM names it, and how many threads large products may use."""

    triple: str
    cpu: str
    features: str
    threads: int = 1

    @property
    def lanes(self) -> int:
        """How many float32 a vector register holds."""
        features = self.features.split(",")
        return 16 if "+avx512bw" in features else 8 if "+avx" in features else 4

    @property
    def registers(self) -> int:
        return 32 if self.lanes == 16 or self.triple.startswith(("aarch64", "arm64")) else 16


@cache
def _llvm() -> ModuleType:
    from llvmlite import binding  # On first use, since it takes a tenth of a second.

    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    return binding


@cache
def _has_openmp() -> bool:
    """Point LLVM at the OpenMP that torch uses, if it has GNU's interface."""
    try:
        library = ctypes.CDLL(torch._C.__file__)
        for name in _OPENMP:
            _llvm().add_symbol(name, ctypes.cast(library[name], ctypes.c_void_p).value)
    except (OSError, AttributeError):
        return False
    return True


@cache
def processor() -> tuple[str, str, str]:
    llvm = _llvm()
    triple = llvm.get_process_triple()
    try:
        features = llvm.get_host_cpu_features().flatten()
    except RuntimeError:  # LLVM cannot ask every system. The processor's name then implies them.
        features = ""
    # Elements one by one are as quick as these instructions, and on many processors several times quicker.
    return triple, llvm.get_host_cpu_name(), features + ",+prefer-no-scatter" * triple.startswith("x86_64")


def host() -> Target:
    return Target(*processor(), threads=torch.get_num_threads() if _has_openmp() else 1)


def version() -> str:
    return str(_llvm().llvm_version_info)


def _machine(target: Target) -> "TargetMachine":
    reloc = "static" if target.triple.startswith("x86") else "default"
    found = _llvm().Target.from_triple(target.triple)
    return found.create_target_machine(
        target.cpu, target.features, opt=2, reloc=reloc, codemodel="jitdefault", jit=True
    )


def compile_text(text: str, target: Target) -> bytes:
    """An object file."""
    with _lock:
        llvm, machine = _llvm(), _machine(target)
        module = llvm.parse_assembly(text, llvm.create_context())
        module.triple, module.data_layout = target.triple, str(machine.target_data)
        module.verify()  # LLVM would end the process on what this refuses.
        return machine.emit_object(module)


class Library:
    """An object file, loaded for as long as this lives."""

    def __init__(self, code: bytes) -> None:
        with _lock:
            llvm = _llvm()
            self._engine = llvm.create_mcjit_compiler(llvm.parse_assembly("", llvm.create_context()), _machine(host()))
            self._engine.add_object_file(llvm.ObjectFileRef.from_data(code))
            self._engine.finalize_object()
        self.address = cache(self._engine.get_function_address)
        # Given the address of a list of steps, it returns that of one which failed, or None.
        self.run: Callable[[int], int | None] = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p)(self.address("run"))
