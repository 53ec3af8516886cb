"""A float64 sum tree, for drawing slots in proportion to their mass.

Parents are recomputed from their children, never adjusted, so rounding does not build up. A descent
only enters a child that has mass, so it cannot end on an empty slot. Each parent also keeps the
least positive mass beneath it.
"""

import numpy as np
import torch
from torch import Tensor

from canter.kernels.draws import UNIT, next_bits, tensor_bits
from canter.kernels.jit import kernel

_FAN = 8  # A node's children fill one cache line.
_TENSOR_FAN = 128  # On a device each level costs several launches, so there are few levels.


def _level_sizes(capacity: int, fan: int) -> list[int]:
    """From the root down to the leaves, each padded to whole families."""
    sizes = [-(-capacity // fan) * fan]
    while sizes[-1] > fan:
        sizes.append(-(-sizes[-1] // fan**2) * fan)
    return [fan, *reversed(sizes)]


@kernel
def _refresh(sums: np.ndarray, least: np.ndarray, starts: np.ndarray, nodes: np.ndarray) -> None:
    """Recompute every ancestor of the leaves `nodes`, which is used up."""
    bottom = len(starts) - 1
    for level in range(bottom, 0, -1):
        below = sums if level == bottom else least
        previous = -1
        for i in range(len(nodes)):
            parent = nodes[i] = nodes[i] // _FAN
            if parent == previous:
                continue
            previous, first = parent, np.uint64(starts[level] + parent * _FAN)
            total, smallest = 0.0, np.inf
            for j in range(_FAN):
                total += sums[first + np.uint64(j)]
                mass = below[first + np.uint64(j)]
                smallest = min(smallest, mass if mass > 0 else np.inf)
            sums[starts[level - 1] + parent] = total
            least[starts[level - 1] + parent] = smallest


@kernel
def _update(
    sums: np.ndarray,
    least: np.ndarray,
    starts: np.ndarray,
    slots: np.ndarray,
    priority: np.ndarray,
    alpha: float,
    eps: float,
    written: int,
    capacity: int,
    then: np.ndarray,
) -> float:
    for i in range(len(slots)):
        if not (0 <= priority[i] < np.inf and 0 <= slots[i] < min(written, capacity)):
            return -1.0
    kept, count, highest = np.empty(len(slots), np.int64), 0, 0.0
    for i in range(len(slots)):
        since = then[i if len(then) > 1 else 0]
        if since == written or (slots[i] - since) % capacity >= written - since > 0:
            value = float(np.float64(priority[i]))
            sums[starts[-1] + slots[i]], highest = (value + eps) ** alpha, max(highest, value)
            kept[count] = slots[i]
            count += 1
    _refresh(sums, least, starts, kept[:count])
    return highest


@kernel
def _descend(sums: np.ndarray, starts: np.ndarray, mass: np.ndarray, out: np.ndarray) -> None:
    # The whole batch goes down a level at a time, so that its cache misses overlap.
    out[:] = 0
    for level in range(1, len(starts)):
        for i in range(len(out)):
            first = np.uint64(starts[level] + out[i] * _FAN)
            target, before, chosen, skipped = mass[i], 0.0, 0, 0.0
            for j in range(_FAN):
                child = sums[first + np.uint64(j)]
                reached = (child > 0) & (before <= target)
                chosen = max(chosen, j * reached)
                skipped = max(skipped, before * reached)
                before += child
            out[i], mass[i] = out[i] * _FAN + chosen, target - skipped


@kernel
def _draw(
    sums: np.ndarray,
    least: np.ndarray,
    starts: np.ndarray,
    counter: np.ndarray,
    length: int,
    beta: float,
    out: np.ndarray,
    weight: np.ndarray,
) -> None:
    mass = np.empty(len(out))
    for i in range(len(out)):
        bits = next_bits(counter)
        out[i], mass[i], weight[i] = bits % length, bits * UNIT * sums[0], 1
    if sums[0] > 0:
        _descend(sums, starts, mass, out)
        for i in range(len(out)):
            weight[i] = (least[0] / sums[starts[-1] + out[i]]) ** beta


class SumTree:
    """The tree in host memory."""

    def __init__(self, capacity: int) -> None:
        sizes = _level_sizes(capacity, _FAN)
        self._starts = np.cumsum([0, *sizes[:-1]], dtype=np.int64)
        unaligned = np.zeros(sum(sizes) + _FAN)
        self._sums = unaligned[-unaligned.ctypes.data // 8 % _FAN :]
        self._least = np.zeros(self._starts[-1])
        self.masses = self._sums[self._starts[-1] :]
        self.nbytes = self._sums.nbytes + self._least.nbytes
        self.highest = 1.0  # Of all the priorities so far.

    def set(self, slots: np.ndarray, masses: np.ndarray | float) -> None:
        self.masses[slots] = masses
        _refresh(self._sums, self._least, self._starts, slots.copy())

    def update(
        self,
        slots: np.ndarray,
        priority: np.ndarray,
        alpha: float,
        eps: float,
        written: int,
        capacity: int,
        then: np.ndarray,
    ) -> bool:
        """Set masses to (priority + eps) ^ alpha, in a ring that has had `written` rows.

        Slots written since it had had `then` rows (one number, or one a slot) are skipped. If any priority is
        negative or not finite, or any slot is empty, nothing changes and the result is False.
        """
        top = _update(self._sums, self._least, self._starts, slots, priority, alpha, eps, written, capacity, then)
        if top > self.highest:
            self.highest = top
        return top >= 0

    def draw(self, counter: np.ndarray, length: int, count: int, beta: float) -> tuple[np.ndarray, Tensor]:
        """Slots, and their weights (least mass / mass) ^ beta. Uniform below `length` if there is no mass."""
        slots, weight = np.empty(count, np.int64), np.empty(count, np.float32)
        _draw(self._sums, self._least, self._starts, counter, length, float(beta), slots, weight)
        return slots, torch.from_numpy(weight)


class TensorSumTree:
    """`SumTree` in torch operations, none of which waits for the device."""

    def __init__(self, capacity: int, device: torch.device) -> None:
        sizes = _level_sizes(capacity, _TENSOR_FAN)
        self._sums = [torch.zeros(size, dtype=torch.float64, device=device) for size in sizes]
        self.masses, self.highest = self._sums[-1], torch.ones(1, dtype=torch.float64, device=device)
        self._least = [torch.zeros_like(level) for level in self._sums[:-1]] + [self.masses]
        self._positions = torch.arange(_TENSOR_FAN, device=device)

    def set(self, slots: Tensor, masses: Tensor) -> None:
        self.masses[slots] = masses
        for level in range(len(self._sums) - 1, 0, -1):
            slots = slots // _TENSOR_FAN
            below = self._least[level].view(-1, _TENSOR_FAN)[slots]
            self._sums[level - 1][slots] = self._sums[level].view(-1, _TENSOR_FAN)[slots].sum(1)
            self._least[level - 1][slots] = torch.where(below > 0, below, torch.inf).amin(1)

    def find(self, fractions: Tensor) -> Tensor:
        mass = (fractions * self._sums[0][0])[:, None]
        slots = torch.zeros_like(fractions, dtype=torch.int64)
        for level in self._sums[1:]:
            children = level.view(-1, _TENSOR_FAN)[slots]
            before = children.cumsum(1) - children
            chosen = (self._positions * ((children > 0) & (before <= mass))).amax(1)
            slots, mass = slots * _TENSOR_FAN + chosen, mass - before.gather(1, chosen[:, None])
        return slots

    def draw(self, counter: Tensor, length: Tensor, count: int, beta: float | Tensor) -> tuple[Tensor, Tensor]:
        bits, has_mass = tensor_bits(counter, count), self._sums[0][0] > 0
        slots = torch.where(has_mass, self.find(bits.double() * UNIT), bits % length)
        return slots, torch.where(has_mass, (self._least[0][0] / self.masses[slots]) ** beta, 1).float()
