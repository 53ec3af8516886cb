"""CUDA graphs' rules on the CPU: operations are recorded once, and replayed on the same memory without Python."""

import torch
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

aten = torch.ops.aten
# What a capture refuses: reading a value on the host, a shape that depends on values, a copy from the host.
FORBIDDEN = {
    aten._local_scalar_dense.default,
    aten.nonzero.default,
    aten.masked_select.default,
    aten.equal.default,
    aten.lift_fresh.default,
}


class Tape(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.operations = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        masks = operation is aten.index.Tensor and any(i is not None and i.dtype is torch.bool for i in args[1])
        number = operation is aten.lift_fresh.default and not args[0].ndim
        if (operation in FORBIDDEN and not number) or masks:
            raise RuntimeError(f"{operation} cannot be captured.")
        result = operation(*args, **(kwargs or {}))
        self.operations.append((operation, args, kwargs or {}, result))
        return result

    @torch.no_grad()
    def replay(self):
        for operation, args, kwargs, result in self.operations:
            if operation.is_view or torch.Tag.inplace_view in operation.tags:
                continue
            for held, fresh in zip(
                pytree.tree_leaves(result), pytree.tree_leaves(operation(*args, **kwargs)), strict=True
            ):
                if isinstance(held, torch.Tensor) and held.data_ptr() != fresh.data_ptr():
                    held.data.copy_(fresh)


class Emulator:
    """Stands in for `graphs.CudaRecorder`."""

    replays = 0

    def __init__(self, device):
        pass

    def warm(self, work):
        with Tape():
            return work()

    def record(self, work):
        with Tape() as tape:
            result = work()
        already_run = [True]  # Recording here does the work, so the first replay has nothing left to do.

        def replay():
            Emulator.replays += 1
            already_run.pop() if already_run else tape.replay()

        return replay, result
