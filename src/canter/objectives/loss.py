"""What every loss shares: keys, masks, weights and the reduction."""

import contextlib
import enum
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import cached_property, partial, wraps
from types import FunctionType
from typing import Any, TypeVar

import torch
from tensordict import TensorDict, TensorDictBase
from tensordict.nn import InteractionType, set_interaction_type
from torch import Tensor
from torch.nn.functional import l1_loss, mse_loss, smooth_l1_loss

from canter.data.keys import Key, Leaves, groups_of, leaves_of
from canter.errors import suggest
from canter.graphs.autograd import Differentiable
from canter.graphs.cpu import may_replay
from canter.graphs.tracing import RECURRENCE
from canter.modules.batch_renorm import batch_norms_in, in_mode
from canter.modules.guarded import overrides, refuse_overrides
from canter.modules.program import BatchShape
from canter.objectives.keyed import aligned
from canter.objectives.networks import NetworkHolder
from canter.objectives.targets import fill_lazy, has_lazy

T = TypeVar("T")
Terms = dict[str, Tensor]
GroupItem = tuple[tuple[str, ...], tuple[int, ...]]

_DISTANCES: dict[str, Callable[..., Tensor]] = {"l1": l1_loss, "l2": mse_loss, "smooth_l1": smooth_l1_loss}


class ValueEstimators(enum.Enum):
    """What `make_value_estimator` bootstraps by: one step, the whole trace, a mix of all lengths, or GAE."""

    TD0 = "TD0"
    TD1 = "TD1"
    TDLambda = "TDLambda"
    GAE = "GAE"


def default_value_kwargs(value_type: ValueEstimators) -> dict[str, float | bool]:
    """The usual keywords for an estimator of `value_type`."""
    traced = ValueEstimators(value_type) in (ValueEstimators.TDLambda, ValueEstimators.GAE)
    return {"gamma": 0.99, **({"lmbda": 0.95} if traced else {}), "differentiable": True}


def distance_loss(v1: Tensor, v2: Tensor, loss_function: str) -> Tensor:
    """The `loss_function`, "l1", "l2" or "smooth_l1", of each element of `v1` and `v2`, which have one shape."""
    if v1.shape != v2.shape:
        raise ValueError(f"The shapes {list(v1.shape)} and {list(v2.shape)} differ.")
    return distance_of(loss_function)(v1, v2)


def distance_of(name: str) -> Callable[..., Tensor]:
    """The element-wise loss called "l1", "l2" or "smooth_l1"."""
    if name not in _DISTANCES:
        raise ValueError(f"Unknown loss function {name!r}. {suggest(name, _DISTANCES)}")
    return partial(_DISTANCES[name], reduction="none")


@dataclass(frozen=True)
class _Objects:
    """A batch's entries that are not tensors. No module that a graph stands in for reads them, so all are alike."""

    leaves: Leaves = field(compare=False)


Term = Callable[["LossModule", TensorDictBase], tuple[Tensor, Terms]]


def term(part: str, output: str) -> Term:
    """The method for the loss called `output`, which the method `part` works out as `terms` would."""

    def method(self: "LossModule", tensordict: TensorDictBase) -> tuple[Tensor, Terms]:
        found = self._run(tensordict, part)
        return found[output], {name: value for name, value in found.items() if not name.startswith("loss_")}

    method.__doc__ = f'"{output}" alone, for `tensordict`.'
    vars(method)["output"] = output
    return method


def _term_methods(kind: type) -> dict[str, str]:
    """The output of each, by its name."""
    members = [item for base in kind.__mro__ for item in vars(base).items() if isinstance(item[1], FunctionType)]
    return {name: vars(member)["output"] for name, member in members if "output" in vars(member)}


def _in_loss(forward: Callable[..., T]) -> Callable[..., T]:
    """Recurrent modules take sequences in a user's loss too. With converted networks, actors do not explore."""

    @wraps(forward)
    def wrapped(self: "LossModule", *args: object, **kwargs: object) -> T:
        outer, RECURRENCE.in_loss = RECURRENCE.in_loss, True
        try:
            with set_interaction_type(InteractionType.DETERMINISTIC) if self._held else contextlib.nullcontext():
                return forward(self, *args, **kwargs)
        finally:
            RECURRENCE.in_loss = outer

    return wrapped


class LossModule(NetworkHolder):
    """A loss. Call it on a `tensordict`, add up its outputs named "loss_..." and call `backward`.

    `reduction` is "mean" (the default), "sum" or "none". Samples count in proportion to "priority_weight", if the
    batch has it, and not at all where ("collector", "mask") is False. Subclasses write `terms`, or else `forward`.

    Where a loss has methods for single terms, each returns that loss for a `tensordict`, and a dict of what else it
    found. Calling the loss calls any that a subclass overrides.
    """

    default_keys = {
        "reward": "reward",
        "done": "done",
        "terminated": "terminated",
        "mask": ("collector", "mask"),
        "priority_weight": "priority_weight",
    }
    _written: tuple[str, ...] = ()  # Which of the keys a call writes into the batch.
    _uncalled: tuple[str, ...] = ()  # TorchRL's methods that have no counterpart.
    _ready = False  # Whether a first call has checked the class, and run any lazy network.
    _overridable: dict[str, str] = {}
    _overridden: tuple[str, ...] = ()

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        cls._overridable = _term_methods(cls)
        if "forward" in vars(cls) and overrides(cls, "forward"):
            cls.forward = _in_loss(cls.forward)  # type: ignore[method-assign]

    def __init__(self, reduction: str | None = None) -> None:
        super().__init__()
        self.reduction = reduction or "mean"

    def __setattr__(self, name: str, value: object) -> None:
        if name == "reduction" and value not in ("mean", "sum", "none"):
            raise ValueError(f"reduction must be 'mean', 'sum' or 'none', not {value!r}.")
        super().__setattr__(name, value)
        if name in self._overridable:
            self._ready = False

    def __getattr__(self, name: str) -> Any:
        if name == "value_estimator" and overrides(type(self), "make_value_estimator"):
            if not hasattr(self, "_value_estimator"):
                self.make_value_estimator(self.default_value_estimator)
            return self._value_estimator
        return super().__getattr__(name)

    def terms(self, values: Leaves, batch: BatchShape, diagnose: bool = True) -> Terms:
        """The outputs, from the leaves `values` of a batch of shape `batch`. It may add to `values`.
        Without `diagnose`, outputs that are only for logging may be left out.
        """
        raise NotImplementedError

    def forward(self, tensordict: TensorDictBase) -> TensorDict:
        if not self._ready:
            self._prepare(tensordict)
        return TensorDict(self._by_methods(tensordict) if self._overridden else self._run(tensordict), [])

    def _prepare(self, tensordict: TensorDictBase) -> None:
        self._ready, kind = True, type(self)
        try:
            if not overrides(kind, "terms"):
                refuse_overrides(kind, self._uncalled, "Override terms, or forward.")
                self._overridden = tuple(x for x in self._overridable if overrides(kind, x) or x in vars(self))
            if not torch.compiler.is_compiling() and has_lazy(self):
                self._run_lazy(tensordict.copy())
        except BaseException:
            self._ready = False
            raise

    def _run_lazy(self, tensordict: TensorDictBase) -> None:
        fill_lazy(self.target_pairs())
        pairs = [(network, target) for network, target in self.target_pairs() if has_lazy(target)]
        with torch.no_grad(), in_mode(batch_norms_in(self), False):
            self._run(tensordict)
        for network, target in pairs:
            target.requires_grad_(False).load_state_dict(network.state_dict())
        self._wire()

    def _by_methods(self, tensordict: TensorDictBase) -> Terms:
        """All the terms, with each override's in the place of the loss's own."""
        terms = self._run(tensordict)
        for name in self._overridden:
            terms |= self._from_method(name, tensordict)
        return terms

    def _from_method(self, name: str, tensordict: TensorDictBase) -> Terms:
        loss, *rest = found if isinstance(found := getattr(self, name)(tensordict), tuple) else (found,)
        extra = dict(rest[0].items()) if rest and hasattr(rest[0], "items") else {}
        if (errors := extra.pop("td_error", None)) is not None and "priority" in self._written:
            key, size = self.tensor_keys.priority, tensordict.batch_size
            if errors.shape[1 : len(size) + 1] == size and errors.ndim > tensordict.get(key, errors[0]).ndim:
                errors = errors.amax(0)  # Each critic has its own.
            if errors.shape[: len(size)] == size:
                tensordict.set(key, errors.detach())
        return {**extra, self._overridable[name]: self._reduced(loss, tensordict)}

    def _reduced(self, loss: Tensor, tensordict: TensorDictBase) -> Tensor:
        """Some methods give a loss for each sample."""
        if self.reduction == "none" or not loss.ndim:
            return loss
        return self._reduce(loss.squeeze(-1) if loss.ndim > tensordict.ndim else loss, leaves_of(tensordict))

    def _run(self, tensordict: TensorDictBase, part: str = "terms") -> Terms:
        if not self._ready:
            self._prepare(tensordict)
        leaves, groups = leaves_of(tensordict), tuple(groups_of(tensordict).items())
        objects = _Objects({key: leaves.pop(key) for key in list(leaves) if not isinstance(leaves[key], Tensor)})
        evaluate = self._replayed if may_replay() else self._evaluate
        terms, written = evaluate(leaves, objects, tuple(tensordict.batch_size), groups, part)
        for key, value in written.items():
            tensordict.set(key, value)
        return terms

    def _evaluate(
        self, tensors: Leaves, objects: _Objects, size: tuple[int, ...], groups: Iterable[GroupItem], part: str
    ) -> tuple[Terms, Leaves]:
        self._follow()  # A graph notices any such change by itself, and gives way to this.
        values = {**tensors, **objects.leaves}
        outer, RECURRENCE.in_loss = RECURRENCE.in_loss, True
        try:
            terms = getattr(self, part)(values, BatchShape(torch.Size(size), dict(groups)))
        finally:
            RECURRENCE.in_loss = outer
        written = [getattr(self.tensor_keys, name) for name in self._written]  # torch 2.11 cannot compile `vars`.
        return terms, {key: values[key] for key in written if values.get(key) is not tensors.get(key)}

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
