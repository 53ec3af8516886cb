"""A thread that repeats some work until it is stopped."""

import threading
from collections.abc import Callable

from canter.envs import set_exploration_type
from canter.graphs.cpu import are_enabled, cpu_graphs


class Background:
    """Calls `work` until that returns False. An error is printed when it happens, and raised by `check`."""

    def __init__(self, work: Callable[[], bool]) -> None:
        self._stopping, self._error = threading.Event(), list[BaseException]()
        self._thread = threading.Thread(target=self._run, args=(work, are_enabled()), name="canter", daemon=True)
        self._thread.start()

    def _run(self, work: Callable[[], bool], graphs: bool) -> None:
        try:
            # The mode is otherwise the whole process's, and a loss in another thread sets it too.
            with set_exploration_type(None, thread_local=True), cpu_graphs(graphs):
                while not self._stopping.is_set() and work():
                    pass
        except BaseException as error:
            self._error.append(error)
            raise

    @property
    def is_running_elsewhere(self) -> bool:
        return self._thread.is_alive() and self._thread is not threading.current_thread()

    def check(self) -> None:
        if self._error:
            raise self._error.pop()

    def stop(self, timeout: float | None = None) -> None:
        """Wait for the call under way."""
        self._stopping.set()
        self._thread.join(timeout)
        if self._thread.is_alive():
            raise TimeoutError(f"The work under way did not end within {timeout:g} seconds.")
