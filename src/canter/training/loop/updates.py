"""A learner's gradient steps on batches from a source, each as one graph."""

from collections.abc import Callable
from functools import partial

from torch import Tensor

from canter.data.keys import Leaves
from canter.graphs.cpu import Replayed
from canter.training.algorithms.learner import Notes, StepLearner
from canter.training.loop.base import check_finite
from canter.training.settings.base import AgentSettings
from canter.training.sources.replay import BatchSource


class Updates:
    """`count` is how many there have been."""

    def __init__(self, learner: StepLearner[AgentSettings], source: BatchSource) -> None:
        self.count, self._delay, self._notes = 0, learner.actor_delay, Notes(learner.device)
        descend: Callable[..., Tensor | None] = partial(_descend, learner, self._notes)
        sample: Callable[[], Leaves] = source.sample
        prioritize: Callable[[Leaves, Tensor], None] = source.prioritize
        if source.on_device:
            sample, prioritize = learner.compiled(sample), learner.compiled(prioritize)
        update: Callable[[bool], None] = partial(_update, sample, learner.captured(descend), prioritize)
        if source.on_device or (source.in_graph and learner.has_cpu_graphs):
            update = learner.captured(partial(_update, sample, descend, prioritize))
        self._update = [
            update.repeater(flag) if isinstance(update, Replayed) else partial(update, flag) for flag in (False, True)
        ]

    def take(self, count: int) -> None:
        for _ in range(count):
            self.count += 1
            self._update[self.count % self._delay == 0]()

    def metrics(self, step: int) -> dict[str, float]:
        """The latest value of each term. A NaN in any update has reached the weights, and so shows in the last."""
        check_finite(metrics := self._notes.read(), step)
        return metrics


def _descend(learner: StepLearner[AgentSettings], notes: Notes, batch: Leaves, with_actor: bool) -> Tensor | None:
    terms = learner.update(batch, with_actor)
    errors = terms.pop("td_error", None)
    notes.write(terms)
    return errors


def _update(
    sample: Callable[[], Leaves],
    descend: Callable[[Leaves, bool], Tensor | None],
    prioritize: Callable[[Leaves, Tensor], None],
    with_actor: bool,
) -> None:
    if (errors := descend(batch := sample(), with_actor)) is not None:
        prioritize(batch, errors)
