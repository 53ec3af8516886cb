"""Prioritised replay (Schaul et al., 2016)."""

import math
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from canter.data.encoding import numpy_view
from canter.data.files import State
from canter.data.keys import Key, Leaves
from canter.data.replay.rows import Array, Rows, as_tensor
from canter.data.replay.samplers import Sampler
from canter.data.replay.storage import CPU, Storage, positive, tensor_length
from canter.data.room import check_memory
from canter.errors import InputError, suggest
from canter.kernels.sum_tree import SumTree, TensorSumTree

_REDUCTIONS: dict[str, Callable[[Tensor, int], Tensor]] = {
    "max": torch.amax,
    "min": torch.amin,
    "mean": torch.mean,
    "median": lambda values, dim: values.median(dim).values,
}
_KERNEL_DTYPES = torch.float32, torch.float64
WriteCount = Tensor | int | None
Values = TypeVar("Values", Tensor, np.ndarray)


def _valid(priority: Values) -> Values:
    return (priority >= 0) & (priority < math.inf)


def _on_host(priority: Tensor) -> np.ndarray:
    return numpy_view(priority if priority.dtype in _KERNEL_DTYPES else priority.cpu().double())


class PrioritizedSampler(Sampler):
    """Draws row i with probability P(i) in proportion to (priority + `eps`) ^ `alpha`, among up to `max_capacity`.

    Samples carry "priority_weight", (min P / P(i)) ^ beta. `beta` may be changed at any time. A new row has the
    highest priority seen so far, which starts at 1. `reduction` makes one priority of a row that has several.
    """

    def __init__(self, max_capacity: int, alpha: float, beta: float, eps: float = 1e-8, reduction: str = "max") -> None:
        for name, value in (("alpha", alpha), ("beta", beta), ("eps", eps)):
            if not 0 <= value < math.inf:
                raise InputError(f"{name} must be 0 or more, not {value!r}.")
        if reduction not in _REDUCTIONS:
            raise InputError(f"Unknown reduction {reduction!r}. {suggest(reduction, _REDUCTIONS)}")
        self.max_capacity, self.reduction = positive("max_capacity", max_capacity), reduction
        self._alpha, self._eps = float(alpha), float(eps)
        self.beta: Any = beta  # A number, or a tensor for a graph to read.
        self.priority_key: Key | None = None  # Where a write may bring its own priorities.

    @property
    def alpha(self) -> float:
        return self._alpha

    @property
    def eps(self) -> float:
        return self._eps

    def attach(self, storage: Storage, counter: int, compilable: bool) -> None:
        if storage.max_size > self.max_capacity:
            raise InputError(f"max_capacity is {self.max_capacity:,}, which is less than the storage's max_size.")
        # Apple's GPUs have no float64.
        self._in_torch = storage.clock.device.type != "mps" and (storage.on_device or compilable)
        super().attach(storage, counter, compilable)

    def clear(self) -> None:
        rows, device = self.storage.max_size, self.counter.device
        check_memory(11 * rows, rows, device, "sample it without priorities")
        with torch.inference_mode(False):
            self._tree = TensorSumTree(rows, device) if self.traceable else SumTree(rows)

    def _priorities(self, priority: ArrayLike | Tensor, count: int, name: Key) -> Tensor:
        """One priority a row."""
        if not isinstance(priority, Tensor):
            priority = as_tensor(np.asarray(priority, np.float64))
        if priority.shape != (count,):
            if priority.numel() == 1 or (priority.numel() == count == len(priority)):
                priority = priority.reshape(-1).expand(count)
            elif priority.ndim and len(priority) == count:
                rows = priority.detach().reshape(count, -1).double()
                # A reduction must not hide a bad priority.
                priority = _REDUCTIONS[self.reduction](rows, 1)
                priority = torch.where(_valid(rows).all(1), priority, torch.where(_valid(rows), 0, rows).sum(1))
            else:
                raise InputError(f"{name!r} has shape {list(priority.shape)}, which does not fit {count} rows.")
        return priority.detach().to(self.counter.device, torch.float64) if self.traceable else priority

    def _can_look(self, values: Array) -> bool:
        """Looking at values on a device would wait for it."""
        if torch.compiler.is_compiling() or (self.traceable and self.storage.is_traced):
            return False
        return not isinstance(values, Tensor) or values.is_cpu or not self.on_device

    def _check(self, priority: Values, name: Key) -> Values:
        if self._can_look(priority) and not (valid := _valid(priority)).all():
            raise InputError(f"{name!r} must be finite and not negative, and holds {float(priority[~valid][0])}.")
        return priority

    def stage(self, rows: Rows) -> Array | None:
        if self.priority_key is None or self.priority_key not in rows.leaves:
            return None
        priority = self._priorities(rows.leaves[self.priority_key], rows.size, self.priority_key)
        if self.traceable:
            return self._check(priority, self.priority_key)
        return self._check(_on_host(priority), self.priority_key)

    def written(self, slots: Array, staged: Any) -> None:
        tree = self._tree
        if isinstance(tree, TensorSumTree):
            priority = tree.highest
            if staged is not None:
                priority = torch.where(_valid(staged), staged, priority)
                tree.highest.copy_(torch.maximum(tree.highest, priority.amax()))
            tree.set(torch.as_tensor(slots, device=self.counter.device), (priority + self._eps) ** self._alpha)
            return
        if staged is not None:
            tree.highest = max(tree.highest, float(staged.max()))
        masses = ((tree.highest if staged is None else staged.astype(np.float64)) + self._eps) ** self._alpha
        tree.set(numpy_view(slots) if isinstance(slots, Tensor) else slots, masses)

    def update(
        self, slots: ArrayLike | Tensor, priority: ArrayLike | Tensor, write_count: WriteCount, name: Key
    ) -> None:
        """Give `slots` a `priority`, called `name` in errors, but for those written again since `write_count`."""
        slots = slots if isinstance(slots, Tensor) else as_tensor(np.asarray(slots))
        if not slots.numel():
            return
        if slots.dtype is not torch.int64:
            if slots.is_floating_point() or slots.dtype is torch.bool:
                raise InputError(f"The index must hold integers, not {slots.dtype}.")
            slots = slots.long()
        if slots.ndim != 1:
            priority = priority if isinstance(priority, Tensor) else as_tensor(np.asarray(priority, np.float64))
            slots, priority, write_count = self._flattened(slots, priority, write_count)
        count, storage, tree = slots.shape[0], self.storage, self._tree
        priority = self._priorities(priority, count, name)
        if isinstance(tree, TensorSumTree):
            self._check_update(slots, priority, name)
            self._update_blind(tree, slots.to(priority.device), priority, write_count)
            return
        index, written = numpy_view(slots), storage.write_count
        if isinstance(write_count, Tensor):
            then = numpy_view(write_count)
        else:
            then = np.array(written if write_count is None else write_count, np.int64, ndmin=1)
        if then.shape != (count,) and (then := then.reshape(-1)).size not in (1, count):
            raise InputError(f"write_count has {then.size} values, and the index has {count}.")
        if not tree.update(index, _on_host(priority), self._alpha, self._eps, written, storage.capacity, then):
            self._check_update(index, _on_host(priority), name)

    def _check_update(self, index: Values, priority: Values, name: Key) -> None:
        self._check(priority, name)
        if self._can_look(index) and (outside := (index < 0) | (index >= len(self.storage))).any():
            raise IndexError(f"Index {int(index[outside][0])} is outside the buffer's {len(self.storage)} rows.")

    def _flattened(self, slots: Tensor, priority: Tensor, write_count: WriteCount) -> tuple[Tensor, Tensor, WriteCount]:
        """An index of several dimensions either repeats along rows that have a shape, or is a reshaped sample's."""
        dims = max(slots.ndim - self.storage.row_dims, min(slots.ndim, 1))
        if isinstance(write_count, Tensor):
            write_count = write_count.reshape(math.prod(slots.shape[:dims]), -1)[:, 0]
        if priority.shape[:dims] == slots.shape[:dims]:
            priority = priority.reshape(-1, *priority.shape[dims:])
        return slots.reshape(math.prod(slots.shape[:dims]), -1)[:, 0], priority, write_count

    def _update_blind(self, tree: TensorSumTree, slots: Tensor, priority: Tensor, write_count: WriteCount) -> None:
        """Without a look at the values nothing can be raised, so a bad update is dropped whole."""
        storage = self.storage
        kept = (_valid(priority) & (slots >= 0) & (slots < tensor_length(storage))).all()
        if write_count is not None:
            then = write_count.to(slots.device) if isinstance(write_count, Tensor) else write_count
            since = storage.clock - then
            kept = kept & ((slots - then) % storage.capacity >= since) & (since >= 0)
        slots = slots.clamp(0, storage.capacity - 1)
        tree.set(slots, torch.where(kept, (priority + self._eps) ** self._alpha, tree.masses[slots]))
        tree.highest.copy_(torch.maximum(tree.highest, torch.where(kept, priority, 0).amax()))

    def _pick(self, count: int) -> tuple[Array, Leaves]:
        storage = self.storage
        if isinstance(self._tree, TensorSumTree):
            drawn, weight = self._tree.draw(self.counter, tensor_length(storage), count, self.beta)
            return drawn, {"priority_weight": weight, "write_count": storage.clock.repeat(count)}
        slots, weight = self._tree.draw(self._host_counter, len(storage), count, self.beta)
        stamps = np.empty(count, np.int64)
        stamps.fill(storage.write_count)
        return slots, {"priority_weight": weight, "write_count": torch.from_numpy(stamps)}

    def snapshot(self) -> State:
        masses = torch.as_tensor(self._tree.masses[: len(self.storage)]).to(CPU)
        settings = {"max_capacity": self.max_capacity, "alpha": self._alpha, "beta": float(self.beta), "eps": self._eps}
        return {**settings, "reduction": self.reduction, "masses": masses, "highest": float(self._tree.highest)}

    def restore(self, state: State | None) -> None:
        slots = np.arange(len(self.storage), dtype=np.int64)
        if state is None:
            self.written(slots, None)
            return
        # The masses only have their meaning under the exponent that made them.
        self._alpha, self._eps = state["alpha"], state["eps"]
        self.beta = torch.full_like(self.beta, state["beta"]) if isinstance(self.beta, Tensor) else state["beta"]
        if isinstance(self._tree, TensorSumTree):
            self._tree.set(torch.from_numpy(slots).to(self.counter.device), state["masses"].to(self.counter.device))
            self._tree.highest.fill_(state["highest"])
        else:
            self._tree.set(slots, state["masses"].numpy())
            self._tree.highest = state["highest"]
