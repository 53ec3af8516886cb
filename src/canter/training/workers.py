"""Training with the envs in worker processes, or on Ray."""

import contextlib
import functools
import math
from typing import Any

from torch import Tensor

from canter.collectors import MultiSyncCollector, RayCollector
from canter.collectors.multi import MultiCollector
from canter.data import Composite
from canter.data.specs import fields_of
from canter.envs import EnvBase, SerialEnv
from canter.envs.serial import member_states
from canter.envs.spec_set import KINDS
from canter.training.sources import make_batch
from canter.training.task import Task


class WorkerEnvs(EnvBase):
    """Stands in a trainer for the envs that its workers hold: their specs, seed and learnt state, but no steps.

    Every worker has the same number of envs, so `num_envs` is rounded up to a multiple of the workers.
    The state has the form that it would have without workers, so evaluation can load it.
    """

    def __init__(self, source: Any, settings: Any, num_envs: int) -> None:
        self._settings, self._workers = settings, max(settings.workers, 1)
        self._make = functools.partial(make_batch, source, math.ceil(num_envs / self._workers))
        self._collector: MultiCollector | None = None
        self._seed: int | None = None
        # One share is made here as well, so that a bad name or task gives its usual error.
        with contextlib.closing(self._make()) as share:
            super().__init__(batch_size=(self._workers * share.batch_size[0],))
            self.task = Task.of(share)
            self._members = share.num_workers if isinstance(share, SerialEnv) else 0
            for kind in KINDS:
                self._set_spec(kind, _resized(share.row_layout.specs[kind], self.batch_size[0]))

    def start(self, policy: Any, **options: Any) -> MultiCollector:
        """The collector, whose batches are [envs, time] like those of a `Collector`."""
        self.close()
        settings = self._settings
        kind: Any = functools.partial(RayCollector, sync=True, address=settings.ray)
        self._collector = collector = (kind if settings.ray else MultiSyncCollector)(
            self._make,
            policy,
            num_workers=self._workers,
            device="cpu",
            cat_results=0,
            timeout=settings.worker_timeout or None,
            restarts=settings.restarts,
            **options,
        )
        self._set_seed(self._seed)
        return collector

    def _set_seed(self, seed: int | None) -> None:
        self._seed = seed
        if self._collector is not None and seed is not None:
            self._collector.set_seed(seed)

    def _started(self) -> MultiCollector:
        if self._collector is None:
            raise RuntimeError("The envs have no state before make_collector has started their workers.")
        return self._collector

    def state_dict(self) -> dict[str, Any]:
        shares = member_states(self._started().state_dict()["env"], self._workers)
        if not self._members:
            return shares[0]
        states = [state for share in shares for state in member_states(share, self._members)]
        return {f"worker{index}": state for index, state in enumerate(states)}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        shares = [state_dict] * self._workers
        if count := self._members:
            states = member_states(state_dict, len(state_dict))
            shares = [
                {f"worker{index}": states[(start + index) % len(states)] for index in range(count)}
                for start in range(0, self.batch_size[0], count)
            ]
        collector = self._started()
        by_worker = {f"worker{index}": share for index, share in enumerate(shares)}
        collector.load_state_dict({**collector.counters(), "env": by_worker})

    def close(self) -> None:
        if self._collector is not None:
            self._collector.shutdown()


def _resized(spec: Any, size: int) -> Any:
    """The spec of a batch of `size` envs that are like this batch's first."""
    if isinstance(spec, Composite):
        return Composite({key: _resized(part, size) for key, part in spec.items()}, shape=(size, *spec.shape[1:]))
    fields = {name: value[:1] if isinstance(value, Tensor) else value for name, value in fields_of(spec).items()}
    return type(spec)(**fields, shape=(size, *spec.shape[1:]), dtype=spec.dtype)
