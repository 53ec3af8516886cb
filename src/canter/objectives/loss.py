"""What every loss shares: keys, masks, weights and the reduction."""

import enum
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import cached_property, partial

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor
from torch.nn.functional import l1_loss, mse_loss, smooth_l1_loss

from canter.data.keys import Key, Leaves, groups_of, leaves_of
from canter.errors import suggest
from canter.graphs.autograd import Differentiable
from canter.graphs.cpu import may_replay
from canter.graphs.tracing import RECURRENCE
from canter.modules.program import BatchShape
from canter.objectives.keyed import KeyedModule, aligned

Terms = dict[str, Tensor]
GroupItem = tuple[tuple[str, ...], tuple[int, ...]]

_DISTANCES: dict[str, Callable[..., Tensor]] = {"l1": l1_loss, "l2": mse_loss, "smooth_l1": smooth_l1_loss}


class ValueEstimators(enum.Enum):
    """What `make_value_estimator` bootstraps by: one step, the whole trace, a mix of all lengths, or GAE."""

    TD0 = "TD0"
    TD1 = "TD1"
    TDLambda = "TDLambda"
    GAE = "GAE"


def distance_of(name: str) -> Callable[..., Tensor]:
    """The element-wise loss called "l1", "l2" or "smooth_l1"."""
    if name not in _DISTANCES:
        raise ValueError(f"Unknown loss function {name!r}. {suggest(name, _DISTANCES)}")
    return partial(_DISTANCES[name], reduction="none")


@dataclass(frozen=True)
class _Objects:
    """A batch's entries that are not tensors. No module that a graph stands in for reads them, so all are alike."""

    leaves: Leaves = field(compare=False)


class LossModule(KeyedModule):
    """A loss. Call it on a `tensordict`, add up its outputs named "loss_..." and call `backward`.

    `reduction` is "mean" (the default), "sum" or "none". Samples count in proportion to "priority_weight", if the
    batch has it, and not at all where ("collector", "mask") is False. Subclasses write `terms`.
    """

    default_keys = {
        "reward": "reward",
        "done": "done",
        "terminated": "terminated",
        "mask": ("collector", "mask"),
        "priority_weight": "priority_weight",
    }
    _written: tuple[str, ...] = ()  # Which of the keys a call writes into the batch.

    def __init__(self, reduction: str | None = None) -> None:
        super().__init__()
        self.reduction = reduction or "mean"

    def __setattr__(self, name: str, value: object) -> None:
        if name == "reduction" and value not in ("mean", "sum", "none"):
            raise ValueError(f"reduction must be 'mean', 'sum' or 'none', not {value!r}.")
        super().__setattr__(name, value)

    def terms(self, values: Leaves, batch: BatchShape, diagnose: bool = True) -> Terms:
        """The outputs, from the leaves `values` of a batch of shape `batch`. It may add to `values`.
        Without `diagnose`, outputs that are only for logging may be left out.
        """
        raise NotImplementedError

    def forward(self, tensordict: TensorDictBase) -> TensorDict:
        leaves, groups = leaves_of(tensordict), tuple(groups_of(tensordict).items())
        objects = _Objects({key: leaves.pop(key) for key in list(leaves) if not isinstance(leaves[key], Tensor)})
        evaluate = self._replayed if may_replay() else self._evaluate
        terms, written = evaluate(leaves, objects, tuple(tensordict.batch_size), groups)
        for key, value in written.items():
            tensordict.set(key, value)
        return TensorDict(terms, [])

    def _evaluate(
        self, tensors: Leaves, objects: _Objects, size: tuple[int, ...], groups: Iterable[GroupItem]
    ) -> tuple[Terms, Leaves]:
        self._follow()  # A graph notices any such change by itself, and gives way to this.
        values = {**tensors, **objects.leaves}
        outer, RECURRENCE.in_loss = RECURRENCE.in_loss, True
        try:
            terms = self.terms(values, BatchShape(torch.Size(size), dict(groups)))
        finally:
            RECURRENCE.in_loss = outer
        written = [getattr(self.tensor_keys, name) for name in self._written]  # torch 2.11 cannot compile `vars`.
        return terms, {key: values[key] for key in written}

    @cached_property
    def _replayed(self) -> Callable[..., tuple[Terms, Leaves]]:
        return Differentiable(self._evaluate, owner=self, quiet=True)

    def __getstate__(self) -> dict[str, object]:
        """A copy records graphs of its own."""
        return {name: value for name, value in super().__getstate__().items() if name != "_replayed"}

    def _reduce(self, losses: Tensor, values: Leaves) -> Tensor:
        """sum(w l) / n over the n samples that are not masked out, for the mean."""
        keys, reduction = self.tensor_keys, self.reduction
        if (weight := values.get(keys.priority_weight)) is not None:
            losses = losses * _over(weight, losses, keys.priority_weight)
        if (mask := self._mask(values, losses)) is not None:
            losses = torch.where(mask, losses, 0)
            if reduction == "mean":
                return losses.sum() / mask.sum().clamp_min(1)
        return losses.mean() if reduction == "mean" else losses.sum() if reduction == "sum" else losses

    def _check_scalar(self, shape: torch.Size, needed: Tensor) -> None:
        """Refuse a critic whose output, of `shape`, is wider than the rewards or targets that it learns from."""
        if math.prod(shape) > needed.numel():
            raise ValueError(
                f"{type(self).__name__} needs one value per sample, {list(needed.shape)}, but the critic gives "
                f"{list(shape)}. It cannot train quantiles or atoms."
            )

    def _mask(self, values: Leaves, like: Tensor) -> Tensor | None:
        mask = values.get(self.tensor_keys.mask)
        return None if mask is None else _over(mask.bool(), like, self.tensor_keys.mask)

    def _average(self, statistic: Tensor, values: Leaves) -> Tensor:
        """The mean of a logged quantity over the samples that count."""
        statistic, mask = statistic.detach(), self._mask(values, statistic)
        return statistic.mean() if mask is None else torch.where(mask, statistic, 0).sum() / mask.sum().clamp_min(1)


def _over(factor: Tensor, losses: Tensor, key: Key) -> Tensor:
    """A per-sample factor, spread over any further dimensions that the losses have."""
    shaped = factor.squeeze(-1) if factor.ndim == losses.ndim + 1 else aligned(factor, losses)
    if shaped.ndim != losses.ndim or any(n not in (1, m) for n, m in zip(shaped.shape, losses.shape, strict=True)):
        raise ValueError(f"{key!r} has shape {list(factor.shape)}, which does not fit losses of {list(losses.shape)}.")
    return shaped.expand(losses.shape)
