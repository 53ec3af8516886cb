"""A pool that holds each distinct frame once, with a count of its users. Frames are rows of 64-bit words.

`table` has a row for each place in the pool: its users, its frame's hash, and the next place in its bucket or,
if it has no users, in the free list. `heads` has each bucket's first place, and last the free list's. -1 is none.
"""

import numpy as np

from canter.kernels.draws import mix
from canter.kernels.jit import kernel

USERS, HASH, NEXT = range(3)


@kernel
def _hash(frame: np.ndarray) -> np.int64:
    total = np.uint64(0)
    for i in range(len(frame)):
        total += mix(frame[i] + np.uint64(i) * np.uint64(0x2545F4914F6CDD1D))
    return np.int64(total >> np.uint64(1))


@kernel
def _same(a: np.ndarray, b: np.ndarray) -> bool:
    difference = np.uint64(0)
    for i in range(len(a)):
        difference |= a[i] ^ b[i]
    return bool(difference == 0)


@kernel
def index(pool: np.ndarray, table: np.ndarray, heads: np.ndarray) -> None:
    """Fill in all else from the users. The lowest free places are used first, so the rest are never touched."""
    heads[:] = -1
    for place in range(len(table) - 1, -1, -1):
        bucket = len(heads) - 1
        if table[place, USERS]:
            table[place, HASH] = _hash(pool[place])
            bucket = table[place, HASH] % (len(heads) - 1)
        table[place, NEXT], heads[bucket] = heads[bucket], place


@kernel
def acquire(pool: np.ndarray, table: np.ndarray, heads: np.ndarray, frames: np.ndarray, out: np.ndarray) -> int:
    """Find or add each frame, and write its place. Returns how many were done before the pool was full."""
    for i in range(len(frames)):
        code = _hash(frames[i])
        bucket = code % (len(heads) - 1)
        place = heads[bucket]
        while place >= 0 and not (table[place, HASH] == code and _same(pool[place], frames[i])):
            place = table[place, NEXT]
        if place < 0:
            place = heads[-1]
            if place < 0:
                return i
            heads[-1] = table[place, NEXT]
            table[place, HASH], table[place, NEXT], heads[bucket] = code, heads[bucket], place
            for word in range(pool.shape[1]):
                pool[place, word] = frames[i, word]
        table[place, USERS] += 1
        out[i] = place
    return len(frames)


@kernel
def release(table: np.ndarray, heads: np.ndarray, places: np.ndarray) -> None:
    for place in places:
        table[place, USERS] -= 1
        if table[place, USERS]:
            continue
        bucket = table[place, HASH] % (len(heads) - 1)
        if heads[bucket] == place:
            heads[bucket] = table[place, NEXT]
        else:
            before = heads[bucket]
            while table[before, NEXT] != place:
                before = table[before, NEXT]
            table[before, NEXT] = table[place, NEXT]
        table[place, NEXT], heads[-1] = heads[-1], place
