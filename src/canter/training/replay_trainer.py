"""Learning from stored transitions, whether an env is still adding to them or not."""

from functools import partial
from typing import Any

from torch import Tensor

from canter.data import LazyTensorStorage
from canter.data.keys import Leaves, inside
from canter.modules.program import BatchShape
from canter.objectives import SoftUpdate
from canter.objectives.off_policy import OffPolicyLoss
from canter.training.encoder import FEATURES
from canter.training.env_trainer import EnvTrainer
from canter.training.flat_actions import ACTION
from canter.training.memory import Memory
from canter.training.q_networks import flat_action
from canter.training.weights import Weights, joined, learner_state, load_learner, loss_weights, policy_weights

# The other loss that CQL offers its actor, in place of "loss_actor".
_UNUSED = "loss_actor_bc"


class ReplayTrainer(EnvTrainer):
    """Subclasses write `make_loss`, call `learn_from`, and then `learn`. One Adam steps every network at once."""

    memory: Memory

    def __init__(self, source: Any, settings: Any, num_envs: int) -> None:
        super().__init__(source, settings, num_envs)
        self.action = flat_action(self.policy)
        self.loss = self.make_loss().set_keys(action=ACTION).make_value_estimator(gamma=settings.gamma).to(self.device)
        self.optimizer = self.adam(self.loss.parameters())
        self.targets = SoftUpdate(self.loss, tau=settings.tau)
        self.updates, self._actor_delay = 0, getattr(settings, "actor_delay", 1)
        self._terms = self.compiled(self.terms)

    def learn_from(self, memory: Memory) -> None:
        storage = memory.buffer.storage
        # On the host, the sum tree and stacked frames have kernels of their own, and are sampled outside the graph.
        plain = type(storage) is LazyTensorStorage and not memory.prioritized
        self.memory, whole = memory, storage.on_device or (plain and self.has_cpu_graphs)
        if whole:
            self._sample, self._prioritize = self.compiled(memory.sample), self.compiled(memory.prioritize)
            self._updates, self._descend = [self.repeated(self.update, x) for x in (False, True)], self.descend
        else:
            self._sample, self._prioritize = memory.sample, memory.prioritize
            self._updates, self._descend = [partial(self.update, x) for x in (False, True)], self.captured(self.descend)

    def make_loss(self) -> OffPolicyLoss:
        raise NotImplementedError

    def weights(self) -> Weights:
        return joined(policy_weights(self.policy), loss_weights(self.loss))

    def state_dict(self) -> dict[str, Any]:
        return {**super().state_dict(), **learner_state(self.weights(), self.optimizer), "updates": self.updates}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        load_learner(self.weights(), self.optimizer, state["weights"], state["optimizer"])
        self.updates = state["updates"]

    def prepare(self, values: Leaves) -> None:
        """Add what the networks read. Replay holds raw observations, since the normaliser keeps changing."""
        encoder = self.policy.encoder
        values[FEATURES], values["next", FEATURES] = encoder.encode(values), encoder.encode(inside(values, "next"))
        values[ACTION] = self.action.encode(values)

    def follow(self, with_actor: bool) -> None:
        """Move the targets after a gradient step."""
        self.targets.step()

    def update(self, with_actor: bool) -> None:
        """One whole gradient step. It never waits for the device."""
        sample = self._sample()
        error = self._descend(sample, with_actor)
        if self.memory.prioritized:
            self._prioritize(sample, error.sqrt() if self.loss.squares_td_error else error)

    def terms(self, sample: Leaves, with_actor: bool) -> tuple[dict[str, Any], Tensor]:
        """The loss's terms and TD errors."""
        values, options = dict(sample), {} if with_actor else {"with_actor": False}
        self.prepare(values)
        terms = self.loss.terms(values, BatchShape((self.settings.batch_size,)), False, **options)
        return {name: term for name, term in terms.items() if name != _UNUSED}, values["td_error"]

    def descend(self, sample: Leaves, with_actor: bool) -> Tensor:
        """Take a step on the sample. Returns its TD errors, from before that."""
        terms, error = self._terms(sample, with_actor)
        terms["grad_norm"] = self.optimizer.minimize(*[term for name, term in terms.items() if name.startswith("loss")])
        self.follow(with_actor)
        self.note(terms)
        return error

    def take_steps(self, count: int) -> None:
        settings = self.settings
        if settings.anneal:
            self.optimizer.lr = settings.lr * max(1 - self.steps / settings.steps, 0)
        for _ in range(count):
            self.updates += 1
            self._updates[self.updates % self._actor_delay == 0]()

    def metrics(self) -> dict[str, float]:
        """The latest value of each term. A NaN in any step has reached the weights, and so shows in the last."""
        self.check_finite(metrics := self.noted())
        return metrics

    def learn(self, count: int) -> dict[str, float]:
        """Take `count` gradient steps."""
        with self.timing("update"):
            self.take_steps(count)
            return self.metrics() if count > 0 else {}
