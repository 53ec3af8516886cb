"""Samples that a thread prepares before they are asked for."""

from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Generic, TypeVar

Ready = TypeVar("Ready")


class Prefetcher(Generic[Ready]):
    """Keeps `depth` samples under way.

    Whatever changes the buffer first calls `settle`, so which rows are drawn does not depend on the thread's pace.
    """

    def __init__(self, depth: int) -> None:
        self._depth, self._thread = depth, ThreadPoolExecutor(1, "canter-prefetch")
        self._queue: deque[Future[Ready | None]] = deque()

    def fill(self, prepare: Callable[[], Ready | None]) -> None:
        """`prepare` gives None when there is nothing to draw ahead."""
        while len(self._queue) < self._depth:
            self._queue.append(self._thread.submit(prepare))

    def take(self) -> Ready | None:
        while self._queue:
            if (ready := self._queue.popleft().result()) is not None:
                return ready
        return None

    def settle(self) -> None:
        for last in list(self._queue)[-1:]:  # A writer in another thread may find the queue changing.
            last.exception()

    def clear(self) -> None:
        self.settle()
        self._queue.clear()
