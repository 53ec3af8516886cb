"""Random numbers for replay: SplitMix64, whose whole state is one counter.

The NumPy and torch forms give the same numbers, so sampling does not depend on the device, and a
compiled or captured graph draws fresh ones each time that it runs.
"""

import numpy as np
import torch
from torch import Tensor

from canter.kernels.jit import kernel

# As signed integers, which is all that torch can multiply.
_STEP, _FIRST, _SECOND = (n - 2**64 for n in (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB))
UNIT = 2.0**-53


@kernel(inline="always")
def mix(value: int) -> np.uint64:
    z = np.uint64(value)
    z = (z ^ (z >> np.uint64(30))) * np.uint64(_FIRST)
    z = (z ^ (z >> np.uint64(27))) * np.uint64(_SECOND)
    return z ^ (z >> np.uint64(31))


@kernel(inline="always")
def next_bits(counter: np.ndarray) -> np.int64:
    """53 random bits."""
    counter[0] += 1
    return np.int64(mix(np.uint64(counter[0]) * np.uint64(_STEP)) >> np.uint64(11))


def tensor_bits(counter: Tensor, count: int) -> Tensor:
    """`next_bits`, `count` times."""

    def shifted(z: Tensor, bits: int) -> Tensor:
        return (z >> bits) & ((1 << (64 - bits)) - 1)

    z = (counter + torch.arange(1, count + 1, device=counter.device)) * _STEP
    counter.add_(count)
    z = (z ^ shifted(z, 30)) * _FIRST
    z = (z ^ shifted(z, 27)) * _SECOND
    return shifted(z ^ shifted(z, 31), 11)


@kernel
def uniform(counter: np.ndarray, length: int, out: np.ndarray) -> None:
    for i in range(len(out)):
        out[i] = next_bits(counter) % length


@kernel
def permuted(key: int, length: int, start: int, out: np.ndarray) -> None:
    """Part of the permutation of range(length) that `key` names, which is never held in memory.

    A Feistel network permutes the next power of two, and is applied again until it lands in range.
    """
    bits = 4
    while (1 << bits) < length:
        bits += 1
    half = bits // 2
    low_mask, high_mask = (1 << half) - 1, (1 << (bits - half)) - 1
    rounds = 8 if bits < 10 else 3  # Narrow halves mix slowly.
    keys = np.empty(2 * rounds, np.int64)
    for r in range(2 * rounds):
        keys[r] = mix(key * 16 + r) >> np.uint64(1)
    pending, left = np.arange(len(out)), len(out)
    out[:] = pending + start
    while left:
        count, left = left, 0
        for r in range(rounds):
            for i in pending[:count]:
                low, high = out[i] & low_mask, out[i] >> half
                low ^= np.int64(mix(keys[2 * r] ^ high)) & low_mask
                high ^= np.int64(mix(keys[2 * r + 1] ^ low)) & high_mask
                out[i] = high << half | low
        for i in pending[:count]:
            pending[left] = i
            left += out[i] >= length
