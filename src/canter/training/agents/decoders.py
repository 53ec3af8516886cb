"""How a network's draws go back to the env as actions, and stored actions become draws again."""

import itertools
import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from canter.data.keys import Key, Leaves
from canter.data.specs import Bounded
from canter.errors import InputError
from canter.modules.masks import choice_counts
from canter.training.agents.encoder import one_hots
from canter.training.agents.heads import ToBounds, ToSpec, head_for
from canter.training.agents.task import Task

ACTION, MASK = "_action", "_mask"
_MOST_CHOICES = 4096
_FAR = 3.0  # An unbounded draw is remembered as at most this.


def is_discrete(task: Task) -> bool:
    return all(choice_counts(spec) is not None for spec in task.action_specs.values())


class Decoder(nn.Module):
    """Calling it with the values of the keys in `draws` gives a tuple of the env's actions."""

    draws: list[Key] = [ACTION]
    width: int  # Of the network's output.

    def __init__(self, task: Task) -> None:
        super().__init__()
        self._keys, self._masks, self._places = list(task.action_specs), task.action_masks(), task.mask_places

    def allowed(self, observations: Sequence[Tensor]) -> dict[int, Tensor]:
        """For each masked part of the action, by its place, what is nonzero for the options that it may take."""
        found = self._masks(*[observations[place] for place in self._places])
        return {self._keys.index(key): options for key, options in found.items()}

    def encode(self, actions: Sequence[Tensor]) -> list[Tensor]:
        """The way back."""
        raise NotImplementedError

    def embed(self, *draws: Tensor) -> Tensor:
        """The draws as `embedded` features."""
        raise NotImplementedError

    @property
    def embedded(self) -> int:
        return self.width

    def masks(self, observations: Sequence[Tensor]) -> Leaves:
        """What the actor reads of the observations that rule choices out."""
        return {}


class SeparateActions(Decoder):
    """A distribution for each part of the action."""

    def __init__(self, task: Task) -> None:
        super().__init__(task)
        self.heads = [head_for(spec, key in self._masks.covered) for key, spec in task.action_specs.items()]
        self.parts = nn.ModuleList(head.part for head in self.heads)
        self.draws, self.width = [f"_draw_{i}" for i in range(len(self.heads))], sum(x.width for x in self.heads)

    def forward(self, *draws: Tensor) -> tuple[Tensor, ...]:
        return tuple(head.part(draw) for head, draw in zip(self.heads, draws, strict=True))

    def encode(self, actions: Sequence[Tensor]) -> list[Tensor]:
        return [head.part.encode(action) for head, action in zip(self.heads, actions, strict=True)]

    def embed(self, *draws: Tensor) -> Tensor:
        parts = []
        for head, draw in zip(self.heads, draws, strict=True):
            if head.continuous:
                parts.append(draw.clamp(-_FAR, _FAR))
            else:
                counts = head.options.get("nvec")
                parts.append(one_hots(draw, counts) if counts else one_hots(draw[..., None], [head.width]))
        return torch.cat(parts, -1)

    def masks(self, observations: Sequence[Tensor]) -> Leaves:
        return {f"{MASK}_{i}": options for i, options in self.allowed(observations).items()}


class ContinuousAction(Decoder):
    """All parts as one vector in [-1, 1]."""

    def __init__(self, task: Task) -> None:
        super().__init__(task)
        for key, spec in task.action_specs.items():
            if choice_counts(spec) is not None:
                raise InputError(f"This algorithm needs continuous actions, but {key!r} is {spec}. Try dqn or ppo.")
            if not (isinstance(spec, Bounded) and (spec.high.double() - spec.low.double() < 1e30).all()):
                raise InputError(f"This algorithm needs bounded actions, but {key!r} is {spec}. Try ppo.")
        self._parts = [ToBounds(spec) for spec in task.action_specs.values()]
        self.parts, self.widths = nn.ModuleList(self._parts), [part.shape.numel() for part in self._parts]
        self.width = sum(self.widths)

    def forward(self, action: Tensor) -> tuple[Tensor, ...]:
        return tuple(part(piece) for part, piece in zip(self._parts, action.split(self.widths, -1), strict=True))

    def encode(self, actions: Sequence[Tensor]) -> list[Tensor]:
        return [torch.cat([part.encode(action) for part, action in zip(self._parts, actions, strict=True)], -1)]

    def embed(self, *draws: Tensor) -> Tensor:
        return draws[0]


class DiscreteAction(Decoder):
    """All parts as one index among the combinations of their choices."""

    table: Tensor
    strides: Tensor

    def __init__(self, task: Task) -> None:
        super().__init__(task)
        self.counts: list[int] = []
        self.masked, self.widths, self._choices = bool(task.masks), [], []
        for key, spec in task.action_specs.items():
            if (counts := choice_counts(spec)) is None:
                raise InputError(f"This algorithm needs discrete actions, but {key!r} is {spec}. Try sac, td3 or ppo.")
            self._choices.append(slice(len(self.counts), len(self.counts) + len(counts)))
            self.counts += counts
            self.widths.append(len(counts))
        self.width = math.prod(self.counts)
        if self.width > _MOST_CHOICES:
            raise InputError(
                f"The action has {self.width:,} combinations, and this algorithm takes {_MOST_CHOICES:,}. Try ppo."
            )
        self._parts = [ToSpec(spec) for spec in task.action_specs.values()]
        table = list(itertools.product(*map(range, self.counts)))
        strides = [math.prod(self.counts[i + 1 :]) for i in range(len(self.counts))]
        self.register_buffer("table", torch.tensor(table), persistent=False)
        self.register_buffer("strides", torch.tensor(strides), persistent=False)

    def forward(self, index: Tensor) -> tuple[Tensor, ...]:
        pieces = nn.functional.embedding(index, self.table).split(self.widths, -1)
        return tuple(part(piece) for part, piece in zip(self._parts, pieces, strict=True))

    def encode(self, actions: Sequence[Tensor]) -> list[Tensor]:
        choices = [part.encode(action) for part, action in zip(self._parts, actions, strict=True)]
        return [(torch.cat(choices, -1) * self.strides).sum(-1)]

    def embed(self, *draws: Tensor) -> Tensor:
        return one_hots(nn.functional.embedding(draws[0], self.table), self.counts)

    @property
    def embedded(self) -> int:
        return sum(self.counts)

    def masks(self, observations: Sequence[Tensor]) -> Leaves:
        """Which combinations are allowed. A choice that has no option left does not matter, and rules none out."""
        verdicts = []
        for part, options in self.allowed(observations).items():
            choices = self._choices[part]
            for one, column in zip(options.bool().split(self.counts[choices], -1), self.table.T[choices], strict=True):
                verdicts.append(one[..., column] | ~one.any(-1, keepdim=True))
        return {MASK: torch.stack(verdicts).all(0)} if verdicts else {}
