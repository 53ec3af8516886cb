"""One worker's steps on their way to batches. A lane outlives the workers that feed it."""

import numpy as np

from canter.collectors.base import POLICY_VERSION
from canter.data.columns import Row
from canter.data.keys import beside, under
from canter.envs.rollout import join_columns
from canter.envs.spec_set import Layout
from canter.processes.remote import Remote


class Lane:
    """If `holds_back`, the last step that came stays here until the next ones have come.

    That is the only way to mark an episode as truncated when its worker dies: a step that has been
    handed out cannot be changed, and making one up would teach the policy something false.
    """

    def __init__(self, worker: Remote, layout: Layout, holds_back: bool) -> None:
        self.worker, self._layout, self._holds_back = worker, layout, holds_back
        self._size = tuple(layout.specs["done"].shape)
        self.version = 0  # Of the worker's policy.
        self.update: object = None  # What its policy was last brought up to date with.
        self.turn = 0  # When it was last given an order.
        self.seed: int | None = None  # To send with the next order.
        self.env_state: dict[str, object] | None = None  # The latest known, which a new worker starts from.
        self.is_new = False  # The worker has just taken another's place.
        self.restart()

    def restart(self) -> None:
        """Drop what was collected, or is being, and start new episodes."""
        self.ready: Row | None = None  # A batch, perhaps still in the worker's memory.
        self._held: Row | None = None
        self.wanted, self.must_reset = False, True
        self.episodes = np.full(self._size, -1, np.int64)

    @property
    def extra_steps(self) -> int:
        return int(self._holds_back and self._held is None)

    def accept(self, columns: Row) -> None:
        dim = len(self._size)
        columns[POLICY_VERSION] = np.full(columns["next", "done"].shape[: dim + 1], self.version, np.int64)
        if self._holds_back:
            self._add_truncated(columns)
            columns = columns if self._held is None else join_columns([self._held, columns], dim)
            envs = (slice(None),) * dim
            self._held = {key: column[(*envs, slice(-1, None))].copy() for key, column in columns.items()}
            columns = {key: column[(*envs, slice(-1))] for key, column in columns.items()}
        self.ready, self.wanted = columns, False

    def _add_truncated(self, columns: Row) -> None:
        """Every batch has the flag, and not only those after a fault."""
        for done in self._layout.done_keys:
            for key in (done, under("next", done)):
                if beside(key, "truncated") not in columns:
                    columns[beside(key, "truncated")] = np.zeros_like(columns[key])

    def break_episodes(self) -> None:
        """End the episodes that were under way as truncated, at the step that was held back."""
        self.wanted = False
        if self._held is not None:
            for done in (under("next", key) for key in self._layout.done_keys):
                self._held[beside(done, "truncated")][~self._held[done].astype(bool)] = True
                self._held[done][...] = True

    def keep_ready(self) -> None:
        """Copy the batch out of the memory that the worker's next answer will overwrite."""
        if self.ready is not None:
            self.ready = {key: column.copy() for key, column in self.ready.items()}
