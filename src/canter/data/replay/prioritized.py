"""Prioritised replay (Schaul et al., 2016)."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from canter.data.encoding import numpy_view
from canter.data.keys import Key, Leaves
from canter.data.replay.room import check_memory
from canter.data.replay.rows import Rows, as_tensor
from canter.data.replay.samplers import Sampler
from canter.data.replay.storage import CPU, Slots, Storage, positive
from canter.errors import InputError, suggest
from canter.kernels.sum_tree import SumTree, TensorSumTree

_REDUCTIONS: dict[str, Any] = {
    "max": torch.amax,
    "min": torch.amin,
    "mean": torch.mean,
    "median": lambda values, dim: values.median(dim).values,
}
_KERNEL_DTYPES = torch.float32, torch.float64


def _valid(priority: Any) -> Any:
    return (priority >= 0) & (priority < math.inf)


class PrioritizedSampler(Sampler):
    """Draws row i with probability P(i) in proportion to (priority + eps) ^ alpha.

    Samples carry "priority_weight", (min P / P(i)) ^ beta. `beta` may be changed at any time. A new row has the
    highest priority seen so far, which starts at 1. `reduction` makes one priority of a row that has several.
    """

    _traceable = True

    def __init__(self, max_capacity: int, alpha: float, beta: float, eps: float = 1e-8, reduction: str = "max") -> None:
        for name, value in (("alpha", alpha), ("beta", beta), ("eps", eps)):
            if not 0 <= value < math.inf:
                raise InputError(f"{name} must be 0 or more, not {value!r}.")
        if reduction not in _REDUCTIONS:
            raise InputError(f"Unknown reduction {reduction!r}. {suggest(reduction, _REDUCTIONS)}")
        self.max_capacity, self.reduction = positive("max_capacity", max_capacity), reduction
        self._alpha, self._eps = float(alpha), float(eps)
        self.beta: Any = beta
        self.priority_key: Key | None = None  # Where a write may bring its own priorities.

    @property
    def alpha(self) -> float:
        return self._alpha

    @property
    def eps(self) -> float:
        return self._eps

    def _attach(self, storage: Storage, counter: int, compilable: bool) -> None:
        if storage.max_size > self.max_capacity:
            raise InputError(f"max_capacity is {self.max_capacity:,}, which is less than the storage's max_size.")
        # Apple's GPUs have no float64.
        self._traceable = storage.clock.device.type != "mps" and (storage.on_device or compilable)
        super()._attach(storage, counter, compilable)

    def _clear(self) -> None:
        rows, device = self.storage.max_size, self._counter.device
        check_memory(11 * rows, rows, device, "sample it without priorities")
        with torch.inference_mode(False):
            self._tree: Any = TensorSumTree(rows, device) if self._traceable else SumTree(rows)
            self._highest: Any = torch.ones(1, dtype=torch.float64, device=device) if self._traceable else 1.0

    def _priorities(self, priority: Any, count: int, name: Key) -> Any:
        """One priority a row, as the tree takes them."""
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
        if self._traceable:
            return priority.detach().to(self._counter.device, torch.float64)
        return numpy_view(priority if priority.dtype in _KERNEL_DTYPES else priority.cpu().double())

    def _can_look(self, values: Any) -> bool:
        """Looking at values on a device would wait for it."""
        if torch.compiler.is_compiling() or (self._traceable and self.storage.is_traced):
            return False
        return not isinstance(values, Tensor) or values.is_cpu or not self.on_device

    def _check(self, priority: Any, name: Key) -> None:
        if self._can_look(priority) and not (valid := _valid(priority)).all():
            raise InputError(f"{name!r} must be finite and not negative, and holds {float(priority[~valid][0])}.")

    def _stage(self, rows: Rows) -> Any:
        if self.priority_key is None or self.priority_key not in rows.leaves:
            return None
        priority = self._priorities(rows.leaves[self.priority_key], rows.size, self.priority_key)
        self._check(priority, self.priority_key)
        return priority

    def _written(self, slots: Slots, staged: Any) -> None:
        priority = self._highest
        if self._traceable:
            slots = torch.as_tensor(slots, device=self._counter.device)
            if staged is not None:
                priority = torch.where(_valid(staged), staged, priority)
                self._highest.copy_(torch.maximum(self._highest, priority.amax()))
        else:
            slots = numpy_view(slots) if isinstance(slots, Tensor) else slots
            if staged is not None:
                priority = staged.astype(np.float64)
                self._highest = max(self._highest, float(priority.max()))
        self._tree.set(slots, (priority + self._eps) ** self._alpha)

    def _update(self, slots: Any, priority: Any, write_count: Any, name: Key) -> None:
        """Set priorities, but for slots that were written again after `write_count` rows had been."""
        slots = slots if isinstance(slots, Tensor) else as_tensor(np.asarray(slots))
        if not slots.numel():
            return
        if slots.dtype is not torch.int64:
            if slots.is_floating_point() or slots.dtype is torch.bool:
                raise InputError(f"The index must hold integers, not {slots.dtype}.")
            slots = slots.long()
        if slots.ndim != 1:
            slots, priority, write_count = self._flattened(slots, priority, write_count)
        count, storage = slots.shape[0], self.storage
        priority = self._priorities(priority, count, name)
        if self._traceable:
            self._check_update(slots, priority, name)
            self._update_blind(slots.to(priority.device), priority, write_count)
            return
        index, written = numpy_view(slots), storage.write_count
        if isinstance(write_count, Tensor):
            then = numpy_view(write_count)
        else:
            then = np.array(written if write_count is None else write_count, np.int64, ndmin=1)
        if then.shape != (count,) and (then := then.reshape(-1)).size not in (1, count):
            raise InputError(f"write_count has {then.size} values, and the index has {count}.")
        highest = self._tree.update(index, priority, self._alpha, self._eps, written, storage.capacity, then)
        if highest < 0:
            self._check_update(index, priority, name)
        if highest > self._highest:
            self._highest = highest

    def _check_update(self, index: Any, priority: Any, name: Key) -> None:
        self._check(priority, name)
        if self._can_look(index) and (outside := (index < 0) | (index >= len(self.storage))).any():
            raise IndexError(f"Index {int(index[outside][0])} is outside the buffer's {len(self.storage)} rows.")

    def _flattened(self, slots: Tensor, priority: Any, write_count: Any) -> tuple[Tensor, Any, Any]:
        """An index of several dimensions either repeats along rows that have a shape, or is a reshaped sample's."""
        dims = max(slots.ndim - self.storage._row_dims, min(slots.ndim, 1))
        if isinstance(write_count, Tensor):
            write_count = write_count.reshape(math.prod(slots.shape[:dims]), -1)[:, 0]
        priority = priority if isinstance(priority, Tensor) else as_tensor(np.asarray(priority, np.float64))
        if priority.shape[:dims] == slots.shape[:dims]:
            priority = priority.reshape(-1, *priority.shape[dims:])
        return slots.reshape(math.prod(slots.shape[:dims]), -1)[:, 0], priority, write_count

    def _update_blind(self, slots: Tensor, priority: Tensor, write_count: Any) -> None:
        """Without a look at the values nothing can be raised, so a bad update is dropped whole."""
        storage = self.storage
        kept = (_valid(priority) & (slots >= 0) & (slots < storage._tensor_length())).all()
        if write_count is not None:
            then = write_count.to(slots.device) if isinstance(write_count, Tensor) else write_count
            since = storage.clock - then
            kept = kept & ((slots - then) % storage.capacity >= since) & (since >= 0)
        slots = slots.clamp(0, storage.capacity - 1)
        self._tree.set(slots, torch.where(kept, (priority + self._eps) ** self._alpha, self._tree.masses[slots]))
        self._highest.copy_(torch.maximum(self._highest, torch.where(kept, priority, 0).amax()))

    def _draw(self, count: int) -> tuple[Slots, Leaves]:
        storage = self.storage
        if self._traceable:
            slots, weight = self._tree.draw(self._counter, storage._tensor_length(), count, self.beta)
            return slots, {"priority_weight": weight, "write_count": storage.clock.repeat(count)}
        slots, weight = self._tree.draw(self._host_counter, len(storage), count, self.beta)
        stamps = np.empty(count, np.int64)
        stamps.fill(storage.write_count)
        return slots, {"priority_weight": weight, "write_count": torch.from_numpy(stamps)}

    def _settings(self) -> dict[str, Any]:
        return {
            "max_capacity": self.max_capacity,
            "alpha": self._alpha,
            "beta": float(self.beta),
            "eps": self._eps,
            "reduction": self.reduction,
        }

    def _state(self) -> Any:
        masses = torch.as_tensor(self._tree.masses[: len(self.storage)]).to(CPU)
        return {**self._settings(), "masses": masses, "highest": float(self._highest)}

    def _restore(self, state: Any) -> None:
        slots = np.arange(len(self.storage), dtype=np.int64)
        if state is None:
            self._written(slots, None)
            return
        # The masses only have their meaning under the exponent that made them.
        self._alpha, self._eps = state["alpha"], state["eps"]
        self.beta = torch.full_like(self.beta, state["beta"]) if isinstance(self.beta, Tensor) else state["beta"]
        if self._traceable:
            self._tree.set(torch.from_numpy(slots).to(self._counter.device), state["masses"].to(self._counter.device))
            self._highest.fill_(state["highest"])
        else:
            self._tree.set(slots, state["masses"].numpy())
            self._highest = state["highest"]
