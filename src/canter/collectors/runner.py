"""What a collector's worker holds: an env, a copy of the policy, and the rollout loop."""

import pickle
from dataclasses import dataclass

from canter.collectors.setup import Setup, placed_on
from canter.collectors.weights import load_weights, unpacked
from canter.data.columns import Row
from canter.data.specs import Device
from canter.envs import ExplorationType, set_exploration_type
from canter.envs.base import EnvMaker, Keywords
from canter.envs.seeding import derive_seeds
from canter.envs.spec_set import Layout
from canter.graphs import cpu_graphs
from canter.processes.remote import Reply, seed_globals


@dataclass
class Order:
    """A batch to collect, and what to do first. New weights come in the row beside it."""

    steps: int
    random: bool
    reset: bool
    seed: int | None
    env_state: dict[str, object] | None  # To load, if not None.
    wants_env_state: bool
    # The weights that are not tensors, a pickled policy that is not a module, or None for no change.
    policy: dict[str, object] | bytes | None = None


class Runner:
    def __init__(
        self,
        member: tuple[EnvMaker, Keywords],
        setup: Setup,
        policy: bytes,
        device: Device,
        mode: ExplorationType,
        graphs: bool,
    ) -> None:
        acting = placed_on(pickle.loads(policy), device)
        self.env, self._graphs = setup.make_env(*member, acting), graphs
        self.close, self.exploration_type = self.env.close, mode
        try:
            self.loop = setup.make_loop(self.env, False)
            self.loop.use(acting)
        except BaseException:
            self.close()
            raise

    def describe(self) -> tuple[Layout, Device]:
        return self.env.row_layout, self.env.device

    def collect(self, order: Order, arrays: Row) -> Reply:
        if isinstance(order.policy, bytes):
            self.loop.use(pickle.loads(order.policy))
        elif order.policy is not None:
            load_weights(self.loop.policy, unpacked(order.policy, arrays))
        if order.env_state is not None:
            self.env.load_state_dict(order.env_state)
        if order.seed is not None:
            seed_globals(derive_seeds(order.seed, 1, 0)[0])
            self.env._set_seed(order.seed)
        if order.reset:
            self.loop.restart()
        with set_exploration_type(self.exploration_type), cpu_graphs(self._graphs):
            columns = self.loop.run(order.steps, random=order.random)
        return self.env.state_dict() if order.wants_env_state else None, columns

    def apply(self, function: bytes, _: None) -> Reply:
        return {"result": pickle.loads(function)(self.env)}, None

    def state(self, *_: None) -> Reply:
        return self.env.state_dict(), None

    def load(self, state: dict[str, object], _: None) -> Reply:
        self.env.load_state_dict(state)
        return None, None
