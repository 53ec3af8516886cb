"""The envs that a run trains in: in this process, in workers, or on Ray."""

import contextlib
import copy
import functools
import math
import pickle
import sys
from collections.abc import Callable, Mapping, Sequence

from torch import nn

from canter.collectors import Collector, MultiSyncCollector, RayCollector
from canter.collectors.base import BaseCollector
from canter.collectors.multi import MultiCollector
from canter.data.files import State
from canter.envs import EnvBase, SerialEnv
from canter.envs.serial import member_states
from canter.graphs.cpu import seal
from canter.training.settings.base import AgentSettings
from canter.training.sources.calls import call_each, call_or_catch
from canter.training.sources.env_watch import EnvWatch


class Pool:
    """`count` envs from `make`, which is given how many to batch. Workers have equally many, so there may be more.

    With workers, `env` is a closed sample of one's share: it has specs, and gives any error that they would.
    The state has the same form with any number of workers, so evaluation and a resumed run can load it.
    """

    collector: BaseCollector

    def __init__(self, make: Callable[..., EnvBase], count: int, settings: AgentSettings) -> None:
        self._settings, self._workers = settings, max(settings.workers, 1) if settings.workers or settings.ray else 0
        self._make = functools.partial(make, share := math.ceil(count / max(self._workers, 1)))
        self.env = self._make(watch=EnvWatch(settings, share))
        self.size = self.env.batch_size.numel() * max(self._workers, 1)
        self._remote: MultiCollector | None = None
        self._last_state: State = {}
        self._remembered_at, self._abandoned = 0, False
        self._learns = any(not isinstance(value, dict) or value for value in self.env.state_dict().values())
        if self._workers:
            self.env.close()

    def start(self, policy: nn.Module, steps: int, random_frames: int = 0) -> None:
        """Make the collector, whose batches are [envs, steps]. Workers act with a copy of the policy."""
        settings, frames = self._settings, steps * self.size
        seal(policy)
        if not self._workers:
            graphs = settings.graphs
            self.collector = Collector(
                self.env, policy, frames_per_batch=frames, init_random_frames=random_frames, cudagraph_policy=graphs
            )
            return
        kind = functools.partial(RayCollector, sync=True, address=settings.ray) if settings.ray else MultiSyncCollector
        self.collector = self._remote = kind(
            self._make,
            policy,
            num_workers=self._workers,
            frames_per_batch=frames,
            init_random_frames=random_frames,
            device="cpu",
            cat_results=0,
            timeout=settings.worker_timeout or None,
            restarts=settings.restarts,
        )

    def seed(self, seed: int) -> None:
        if self._remote is None:
            self.env._set_seed(seed)
        else:
            self._remote.set_seed(seed)

    def call(self, name: str, args: Sequence[object], kwargs: Mapping[str, object]) -> list[object]:
        """Each env's method of that name, or its attribute. What that raises is raised here, and stops no worker."""
        if self._remote is None:
            return call_each(self.env, name, args, kwargs)
        results: list[object] = []
        for share in self._remote._apply_to_envs(functools.partial(call_or_catch, name=name, args=args, kwargs=kwargs)):
            if isinstance(answer := pickle.loads(share), Exception):
                raise answer
            results += answer
        return results

    def state_dict(self) -> State:
        if self._abandoned:
            return self._last_state
        if self._remote is None:
            return self.env.state_dict()
        return self._joined(member_states(self._remote.state_dict()["env"], self._workers))

    def remember(self, steps: int) -> None:
        """Note the state for `abandon`, between rounds. Envs in this process lose theirs only to a NaN."""
        due = self._remote is not None or steps > 1.01 * self._remembered_at  # Statistics move ever more slowly.
        if (self._learns and due) or not self._last_state:
            self._last_state, self._remembered_at = copy.deepcopy(self.state_dict()), steps

    def abandon(self, is_sound: Callable[[State], bool]) -> None:
        """After a fault the envs may be gone or spoilt. If so, `state_dict` gives what was last remembered."""
        with contextlib.suppress(Exception):
            if self._learns and is_sound(state := self.state_dict()) and _shapes(state) == _shapes(self._last_state):
                self._last_state = state
        self._abandoned = True

    def _joined(self, shares: list[State]) -> State:
        if not isinstance(self.env, SerialEnv):
            return shares[0]
        states = [state for share in shares for state in member_states(share, self.env.num_workers)]
        return {f"worker{index}": state for index, state in enumerate(states)}

    def load_state_dict(self, state: State) -> None:
        shares = [state] * (workers := max(self._workers, 1))
        if isinstance(self.env, SerialEnv):
            states, count = member_states(state, len(state)), self.env.num_workers
            shares = [
                {f"worker{index}": states[(start + index) % len(states)] for index in range(count)}
                for start in range(0, count * workers, count)
            ]
        if self._remote is None:
            return self.env.load_state_dict(shares[0])
        by_worker = {f"worker{index}": share for index, share in enumerate(shares)}
        self._remote.load_state_dict({**self._remote.counters(), "env": by_worker})

    def close(self) -> None:
        if self._remote is not None:
            self._remote.shutdown()
        elif not self._workers:
            # What ended the run may have felled the env's own processes too, and it is the one to tell of.
            with contextlib.suppress(*[Exception] * (sys.exc_info()[0] is not None)):
                self.env.close()


def _shapes(state: object) -> object:
    if isinstance(state, dict | list):
        return [_shapes(inner) for inner in (state.values() if isinstance(state, dict) else state)]
    return getattr(state, "shape", None)
