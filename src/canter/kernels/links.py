"""Episodes in a ring of slots, as one small integer a slot.

A link is twice the distance to the episode's next step, or 0 if that is not there, plus 1 if the step before
is there. A next step is younger than the slot that points to it, so it is never the first to be overwritten.
"""

import numpy as np

from canter.kernels.draws import next_bits
from canter.kernels.jit import kernel


@kernel
def distances_back(start: int, stream: np.ndarray, done: np.ndarray, tails: np.ndarray, capacity: int) -> np.ndarray:
    """How far back each new row's previous step lies, or 0. `tails` holds each stream's latest row, or -1."""
    back = np.zeros(len(stream), np.int64)
    for i in range(len(stream)):
        tail = tails[stream[i]]
        if tail >= 0 and start + i - tail < capacity:
            back[i] = start + i - tail
        tails[stream[i]] = -1 if done[i] else start + i
    return back


@kernel
def link(links: np.ndarray, start: int, back: np.ndarray, capacity: int) -> None:
    for i in range(len(back)):
        slot = (start + i) % capacity
        ahead = np.int64(links[slot]) >> 1
        if ahead:
            links[(slot + ahead) % capacity] -= 1
        links[slot] = back[i] > 0
        if back[i]:
            links[(slot - back[i]) % capacity] += 2 * back[i]


@kernel(inline="always")
def _walk(links: np.ndarray, slot: int, capacity: int, out: np.ndarray) -> int:
    """Follow an episode for as long as it and `out` last, and count the steps."""
    for steps in range(len(out)):
        out[steps] = slot
        ahead = np.int64(links[slot]) >> 1
        if not ahead:
            return steps + 1
        slot += int(ahead)
        if slot >= capacity:
            slot -= capacity
    return len(out)


@kernel
def _all_starts(links: np.ndarray, written: int, capacity: int, steps: int, strict: bool) -> np.ndarray:
    length = min(written, capacity)
    left = np.empty(length, np.int32)
    for age in range(length):
        slot = (written - 1 - age) % capacity
        ahead = np.int64(links[slot]) >> 1
        left[slot] = min(left[(slot + ahead) % capacity] + 1, steps) if ahead else 1
    starts, count = np.empty(length, np.int64), 0
    for slot in range(length):
        if left[slot] == steps or not (strict or links[slot] & 1):
            starts[count] = slot
            count += 1
    return starts[:count]


@kernel
def draw_slices(
    links: np.ndarray,
    counter: np.ndarray,
    written: int,
    capacity: int,
    steps: int,
    strict: bool,
    out: np.ndarray,
    ends: np.ndarray,
) -> int:
    """Fill `out` with slices of `steps` steps, each as likely as any other, and mark their ends.

    Unless `strict`, a shorter episode is a slice too. Returns the number of slots, which is 0 if there is no slice.
    Starts are drawn until one fits. Only where hardly any does are all of them looked at.
    """
    length, filled = min(written, capacity), 0
    starts = np.empty(0, np.int64)
    for _ in range(len(out) // steps):
        window, found = out[filled : filled + steps], 0
        for _ in range(0 if len(starts) else min(length, 32 * steps + 256)):
            slot = next_bits(counter) % length
            walked = _walk(links, slot, capacity, window)
            if walked == steps or not (strict or links[slot] & 1):
                found = walked
                break
        if not found:
            if not len(starts):
                starts = _all_starts(links, written, capacity, steps, strict)
            if not len(starts):
                return 0
            found = _walk(links, starts[next_bits(counter) % len(starts)], capacity, window)
        filled += found
        ends[filled - 1] = True
    return filled
