"""An env's action, in however many parts, as the one vector or index that a Q-network works with."""

import itertools
import math
from typing import Any

import torch
from torch import Tensor, nn

from canter.data.keys import Key, Leaves
from canter.data.specs import Bounded, OneHot
from canter.errors import InputError
from canter.training.heads import ToBounds, ToSpec, choice_counts, mask_for
from canter.training.task import Task

ACTION = "_action"
_MOST_CHOICES = 4096


def _flat(leaf: Tensor, spec: Any) -> Tensor:
    return leaf if spec.ndim == 1 else leaf.reshape(*leaf.shape[: leaf.ndim - spec.ndim], -1)


class ContinuousAction(nn.Module):
    """A vector in [-1, 1]. Calling it gives the env's parts, and `encode` is the way back."""

    def __init__(self, task: Task) -> None:
        super().__init__()
        self.specs = task.action_specs
        for key, spec in self.specs.items():
            if choice_counts(spec) is not None:
                raise InputError(f"This algorithm needs continuous actions, but {key!r} is {spec}. Try dqn or ppo.")
            if not (isinstance(spec, Bounded) and (spec.high.double() - spec.low.double() < 1e30).all()):
                raise InputError(f"This algorithm needs bounded actions, but {key!r} is {spec}. Try ppo.")
        self.parts = nn.ModuleList(map(ToBounds, self.specs.values()))
        self.widths = [spec.shape.numel() for spec in self.specs.values()]
        self.width = sum(self.widths)

    def forward(self, action: Tensor) -> Any:
        if len(self.widths) == 1:
            return self.parts[0](action)
        return tuple(part(piece) for part, piece in zip(self.parts, action.split(self.widths, -1), strict=True))

    def encode(self, values: Leaves) -> Tensor:
        parts: Any = self.parts
        pieces = [
            ((_flat(values[key], spec) - part.centre) / part.radius.clamp_min(1e-30)).float()
            for (key, spec), part in zip(self.specs.items(), parts, strict=True)
        ]
        return pieces[0] if len(pieces) == 1 else torch.cat(pieces, -1)


class DiscreteAction(nn.Module):
    """An index among all combinations of the env's choices. `mask_keys` are the observations that rule some out."""

    table: Tensor
    strides: Tensor

    def __init__(self, task: Task) -> None:
        super().__init__()
        self.specs = task.action_specs
        self.counts: list[int] = []
        masks: dict[Key, slice] = {}
        self.widths = []
        for key, spec in self.specs.items():
            if (counts := choice_counts(spec)) is None:
                raise InputError(f"DQN needs discrete actions, but {key!r} is {spec}. Try sac, td3 or ppo.")
            if (mask := mask_for(key, spec, task.observation_specs)) is not None:
                masks.setdefault(mask, slice(len(self.counts), len(self.counts) + len(counts)))
            self.counts += counts
            self.widths.append(len(counts))
        self.width, self.mask_keys, self._masked = math.prod(self.counts), list(masks), list(masks.values())
        if self.width > _MOST_CHOICES:
            raise InputError(f"The action has {self.width:,} combinations, and DQN takes {_MOST_CHOICES:,}. Try ppo.")
        self.parts = nn.ModuleList(map(ToSpec, self.specs.values()))
        table = list(itertools.product(*map(range, self.counts)))
        strides = [math.prod(self.counts[i + 1 :]) for i in range(len(self.counts))]
        self.register_buffer("table", torch.tensor(table), persistent=False)
        self.register_buffer("strides", torch.tensor(strides), persistent=False)

    def forward(self, index: Tensor) -> Any:
        pieces = nn.functional.embedding(index, self.table).split(self.widths, -1)
        parts = tuple(part(piece) for part, piece in zip(self.parts, pieces, strict=True))
        return parts[0] if len(parts) == 1 else parts

    def encode(self, values: Leaves) -> Tensor:
        choices = []
        for key, spec in self.specs.items():
            flat = _flat(values[key], spec).long()
            choices.append(flat.unflatten(-1, (-1, spec.n)).argmax(-1) if isinstance(spec, OneHot) else flat)
        return choices[0][..., 0] if len(self.counts) == 1 else (torch.cat(choices, -1) * self.strides).sum(-1)

    def allowed(self, *masks: Tensor) -> Tensor:
        """Which combinations the masks allow. Each holds its choices' options end to end."""
        verdicts = []
        for mask, choices in zip(masks, self._masked, strict=True):
            options = mask.bool().split(self.counts[choices], -1)
            verdicts += [one[..., column] for one, column in zip(options, self.table.T[choices], strict=True)]
        return verdicts[0] if len(verdicts) == 1 else torch.stack(verdicts).all(0)


class JointMask(nn.Module):
    def __init__(self, action: DiscreteAction) -> None:
        super().__init__()
        self.action = action

    def forward(self, *masks: Tensor) -> Tensor:
        return self.action.allowed(*masks)
