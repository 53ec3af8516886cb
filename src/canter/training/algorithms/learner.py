"""What every algorithm is: networks, a loss, an optimiser, an update and a state dict."""

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor, nn

from canter.data.files import State
from canter.data.keys import Leaves
from canter.graphs import RECORDERS, capture
from canter.graphs.cpu import Replayed
from canter.objectives import FlatAdam
from canter.processes import ranks
from canter.training.agents.policy import Policy
from canter.training.agents.task import Task
from canter.training.agents.weights import Weights, adam_state, detached, load_learner, named_weights
from canter.training.settings.base import AgentSettings
from canter.training.settings.schedules import Scheduled, scheduled
from canter.training.sources.replay import BatchSource

S = TypeVar("S", bound=AgentSettings, covariant=True)
T = TypeVar("T")
Terms = dict[str, Tensor]


class Learner(Generic[S]):
    """It is built around a `policy` from `make_policy`, which is on its device already, and trains it in place."""

    optimizer: FlatAdam
    takes_memory = False  # Whether it trains a policy's memory.

    def __init__(self, policy: Policy, settings: S) -> None:
        self.policy, self.settings, self.device = policy, settings, policy.device

    @staticmethod
    def make_policy(task: Task, settings: Any) -> Policy:
        """The untrained policy, for the learner's own settings. It raises an InputError if the task does not fit."""
        raise NotImplementedError

    def parts(self) -> Mapping[str, nn.Module | Tensor]:
        """What has weights to save besides the policy, by the name that a checkpoint knows it under."""
        raise NotImplementedError

    def weights(self) -> Weights:
        return named_weights(self.policy, self.parts())

    def state_dict(self) -> State:
        return {"weights": detached(weights := self.weights()), "optimizer": adam_state(self.optimizer, weights)}

    def load_state_dict(self, state: State, group: str = "") -> None:
        misfit = f"The checkpoint's group {group!r}" if group else "The checkpoint"
        load_learner(
            self.weights(), self.optimizer, state["weights"], state["optimizer"], f"{misfit} does not fit config.toml"
        )

    def anneal(self, remaining: float) -> None:
        """Set what has a schedule, by the share of training that is still to come."""
        settings = vars(self.settings)
        if "lr" in settings:
            lr = scheduled("lr", settings["lr"], remaining, settings.get("anneal", False))
            if lr != self.optimizer.lr:
                self.optimizer.lr = lr

    def follow_policy(self) -> None:
        """Bring copies, such as targets, level with networks that have just been given another run's weights."""

    def adam(
        self, parameters: Iterable[Tensor], lr: Scheduled, max_grad_norm: float = 0, eps: float = 1e-8
    ) -> FlatAdam:
        betas = vars(self.settings).get("adam_beta1", 0.9), 0.999
        optimizer = FlatAdam(parameters, scheduled("lr", lr, 1.0), betas, eps, max_grad_norm or None)
        optimizer.reduce_gradients = ranks.averaged if ranks.size() > 1 else None
        if self.settings.compile:
            optimizer.compile()
        return optimizer

    def compiled(self, function: Callable[..., T]) -> Callable[..., T]:
        """A part of the update, compiled with its backward pass if the settings ask for that."""
        return torch.compile(function, dynamic=False) if self.settings.compile else function

    @property
    def has_cpu_graphs(self) -> bool:
        """torch's compiler and a recording would each have the work to themselves."""
        settings = self.settings
        return settings.graphs and not settings.compile and self.device.type == "cpu" and "cpu" not in RECORDERS

    def captured(self, function: Callable[..., T], on_gpu: bool = True) -> Callable[..., T]:
        """`function` as a graph, under the rules of `canter.graphs.capture`.

        Only its loop reaches a learner's networks, so graphs need not look for changes to them. Whoever holds the
        result should not be held by `function`, or only the cycle collector could free the two.
        """
        return self._as_graph(function, on_gpu) if ranks.size() == 1 else function

    def _as_graph(self, function: Callable[..., T], on_gpu: bool = True) -> Callable[..., T]:
        if self.has_cpu_graphs:
            return Replayed(function, warmup=1, sealed=True)
        return capture(function, self.device) if self.settings.graphs and on_gpu else function

    def descent(
        self, terms_of: Callable[..., Terms], before: Callable[[Terms], None] | None = None
    ) -> Callable[..., Terms]:
        """A step down the losses among the terms, which are first shown to `before`. It returns them, with "grad_norm".

        A graph is checked by running it again, which would put several learners out of step. So theirs hold only the
        work up to the gradients, in which they do not meet.
        """
        if ranks.size() == 1:
            return partial(_descend, terms_of, before, self.optimizer)
        gradients = self._as_graph(partial(_gradients, terms_of, self.optimizer.params))
        return partial(_descend_together, gradients, before, self.optimizer)


class StepLearner(Learner[S]):
    """It takes one gradient step on each batch that is drawn for it, from replay or from a dataset."""

    actor_delay = 1  # Updates for each that is `with_actor`.
    round_size = 20  # Updates between reports, offline.
    watches = False

    def update(self, batch: Leaves, with_actor: bool) -> Terms:
        """In operations that a graph can hold. Returns the terms to log, and any "td_error" to prioritise by."""
        raise NotImplementedError

    def advance(self, before: int, steps: int) -> None:
        """Off-policy: the envs have gone from `before` steps to `steps`."""

    def watch(self, reward: Tensor, done: Tensor) -> None:
        """Off-policy, if `watches`: the envs' latest rewards and ends, as [envs, time, 1]."""

    def study(self, dataset: Leaves) -> BatchSource:
        """Offline: take in a dataset's statistics. Returns what draws batches of it."""
        raise NotImplementedError

    def review(self) -> dict[str, float]:
        """Offline: called after each round. Returns further metrics."""
        return {}


def _descend(
    terms_of: Callable[..., Terms], before: Callable[[Terms], None] | None, optimizer: FlatAdam, *given: object
) -> Terms:
    terms = terms_of(*given)
    if before is not None:
        before(terms)
    return {**terms, "grad_norm": torch.as_tensor(optimizer.minimize(*losses_in(terms)))}


def _gradients(terms_of: Callable[..., Terms], params: list[Tensor], *given: object) -> tuple[Terms, dict[int, Tensor]]:
    terms = terms_of(*given)
    found = torch.autograd.grad([loss for loss in losses_in(terms) if loss.requires_grad], params, allow_unused=True)
    return {name: term.detach() for name, term in terms.items()}, {at: x for at, x in enumerate(found) if x is not None}


def _descend_together(
    gradients: Callable[..., tuple[Terms, dict[int, Tensor]]],
    before: Callable[[Terms], None] | None,
    optimizer: FlatAdam,
    *given: object,
) -> Terms:
    terms, found = gradients(*given)
    if before is not None:
        before(terms)
    for at, param in enumerate(optimizer.params):
        param.grad = found.get(at)
    return {**terms, "grad_norm": torch.as_tensor(optimizer.step())}


def has_stepped(optimizer: FlatAdam) -> bool:
    return any(bool(state["step"]) for state in optimizer.state.values() if state)


def losses_in(terms: Mapping[str, Tensor]) -> list[Tensor]:
    return [term for name, term in terms.items() if name.startswith("loss")]


class Notes:
    """The latest value of each term, kept where a replay keeps its own. Nothing is read until it is logged."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._values = device, dict[str, Tensor]()

    def write(self, terms: Mapping[str, Tensor]) -> None:
        for name, term in terms.items():
            if name not in self._values:
                self._values[name] = torch.zeros((), device=self._device)
            self._values[name].copy_(term.detach().reshape(()))

    def read(self) -> dict[str, float]:
        return {name: value.item() for name, value in self._values.items()}
