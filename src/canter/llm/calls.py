"""Calling a user's functions side by side, with a time-out."""

import asyncio
import functools
import inspect
import math
import os
import threading
import time
from collections import deque
from collections.abc import Awaitable, Callable, Generator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass

import torch

_FAULTS = (Exception, SystemExit, asyncio.CancelledError)  # Code that a model wrote may call exit().
Call = Callable[[], object]
Outcomes = Generator[tuple[int, object], None, None]


@dataclass(frozen=True)
class Failure:
    """Stands for the result of a call that raised. Without an `error`, it ran out of time."""

    error: BaseException | None = None


def outcomes(calls: Sequence[Call], workers: int = 0, timeout: float = 0) -> Outcomes:
    """Each call's index and its result or `Failure`, as it ends. Each may take `timeout` seconds, or with 0 any time.

    Async functions all run at once. Others run in `workers` threads, or without those or a time-out in the caller's,
    since a function may not be safe in another. A thread cannot be stopped, so one that is late is left behind.
    """
    waiting = deque(index for index, call in enumerate(calls) if not inspect.iscoroutinefunction(call))
    running: dict[Future[object], tuple[int, float]] = {}
    threads: set[Future[object]] = set()

    def watch(future: Future[object], index: int) -> Future[object]:
        running[future] = index, time.monotonic() + (timeout or math.inf)
        return future

    try:
        for index in sorted({*range(len(calls))} - {*waiting}):
            watch(_settled(Future(), calls[index]), index)
        while waiting or running:
            for future in [future for future in running if future.done()]:
                index, _ = running.pop(future)
                if inspect.isawaitable(result := future.result()):
                    watch(asyncio.run_coroutine_threadsafe(_awaited(result), _event_loop(os.getpid())), index)
                else:
                    yield index, result
            for future in [x for x, (_, deadline) in running.items() if deadline < time.monotonic() and not x.done()]:
                future.cancel()
                yield running.pop(future)[0], Failure()
            threads &= running.keys()
            if waiting and not (workers or timeout):
                watch(_settled(Future(), calls[waiting[0]]), waiting.popleft())
            elif waiting and len(threads) < max(workers, 1):
                threads.add(watch(_in_thread(calls[waiting[0]]), waiting.popleft()))
            elif running:
                left = min(deadline for _, deadline in running.values()) - time.monotonic()
                wait(running, min(max(left, 0), 1), FIRST_COMPLETED)  # On Windows, Ctrl-C cannot end a wait.
    finally:
        for future in running:
            future.cancel()


def _settled(future: Future[object], call: Call) -> Future[object]:
    try:
        with torch.no_grad():
            future.set_result(call())
    except _FAULTS as error:
        future.set_result(Failure(error))
    return future


def _in_thread(call: Call) -> Future[object]:
    """A pool's threads would hold up the program's exit until a late call ended."""
    future = Future[object]()
    future.set_running_or_notify_cancel()
    threading.Thread(target=_settled, args=(future, call), daemon=True).start()
    return future


async def _awaited(pending: Awaitable[object]) -> object:
    try:
        return await pending
    except _FAULTS as error:
        return Failure(error)


@functools.cache
def _event_loop(process: int) -> asyncio.AbstractEventLoop:
    """One for all calls, since a client stays bound to its first. It has a thread, as a notebook's is taken."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return loop
