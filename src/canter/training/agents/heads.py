"""For each kind of action: the distribution that a network's outputs stand for, and its way back to the env."""

import math
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn
from torch.distributions import Distribution

from canter.data.specs import Bounded, Categorical, OneHot, TensorSpec
from canter.modules import distributions
from canter.modules.masks import choice_counts


class ToBounds(nn.Module):
    """Maps flat values in [-1, 1] onto a continuous spec. Unbounded dimensions pass unscaled."""

    low: Tensor
    high: Tensor
    centre: Tensor
    radius: Tensor

    def __init__(self, spec: TensorSpec) -> None:
        super().__init__()
        self.shape, self.dtype = spec.shape, spec.dtype
        wide = torch.float64 if spec.dtype is torch.float64 else torch.float32
        unlimited = torch.full([spec.shape.numel()], math.inf, dtype=wide)
        low, high = (
            (spec.low.flatten().to(wide), spec.high.flatten().to(wide))
            if isinstance(spec, Bounded)
            else (-unlimited, unlimited)
        )
        # Envs often write "no limit" as the largest float.
        limited = (high - low) < 1e30
        centre = torch.where(limited, (high + low) / 2, torch.zeros_like(low).clamp(low, high))
        for name, value in {
            "low": low,
            "high": high,
            "centre": centre,
            "radius": torch.where(limited, (high - low) / 2, 1),
        }.items():
            self.register_buffer(name, value.clone(), persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        action = torch.addcmul(self.centre, x, self.radius).clamp(self.low, self.high)
        return _shaped(action if self.dtype.is_floating_point else action.round(), self.shape, self.dtype)

    def encode(self, action: Tensor) -> Tensor:
        centre, radius = self.centre.to(action.device), self.radius.to(action.device)  # A dataset may be elsewhere.
        return ((_flat(action, self.shape) - centre) / radius.clamp_min(1e-30)).float()


class ToSpec(nn.Module):
    """Gives flat choices the spec's shape and dtype."""

    def __init__(self, spec: TensorSpec) -> None:
        super().__init__()
        self.spec = spec

    def forward(self, choices: Tensor) -> Tensor:
        spec = self.spec
        if isinstance(spec, OneHot):
            choices = (choices[..., None] == torch.arange(spec.n, device=choices.device)).flatten(-2)
        return _shaped(choices, spec.shape, spec.dtype)

    def encode(self, action: Tensor) -> Tensor:
        flat = _flat(action, self.spec.shape).long()
        return flat.unflatten(-1, (-1, self.spec.n)).argmax(-1) if isinstance(self.spec, OneHot) else flat


class _Index(nn.Identity):
    """A single choice is the action as it stands."""

    def encode(self, action: Tensor) -> Tensor:
        return action


def _flat(action: Tensor, shape: torch.Size) -> Tensor:
    return action if len(shape) == 1 else action.reshape(*action.shape[: action.ndim - len(shape)], -1)


def _shaped(flat: Tensor, shape: torch.Size, dtype: torch.dtype) -> Tensor:
    shaped = flat if len(shape) == 1 else flat.reshape(flat.shape[:-1] + shape)
    return shaped if shaped.dtype is dtype else shaped.to(dtype)


class WithScale(nn.Module):
    """Pairs means with deviations that are learnt, but do not depend on the observation."""

    def __init__(self, width: int, log_std: float) -> None:
        super().__init__()
        self.log_std = nn.Parameter(torch.full([width], log_std))

    def forward(self, loc: Tensor) -> tuple[Tensor, Tensor]:
        return loc, self.log_std.exp().expand_as(loc)


@dataclass
class Head:
    """`width` network outputs parameterise `family`. `part` turns a draw into the action, and back."""

    width: int
    family: type[Distribution]
    part: ToBounds | ToSpec | _Index
    masked: bool = False
    options: dict[str, list[int]] = field(default_factory=dict)

    @property
    def continuous(self) -> bool:
        return self.family is distributions.IndependentNormal


def head_for(spec: TensorSpec, masked: bool) -> Head:
    counts = choice_counts(spec)
    if counts is None:
        return Head(spec.shape.numel(), distributions.IndependentNormal, ToBounds(spec))
    if isinstance(spec, Categorical) and not spec.shape and spec.dtype is torch.int64:
        return Head(spec.n, distributions.MaskedCategorical if masked else distributions.Categorical, _Index(), masked)
    return Head(sum(counts), distributions.MultiCategorical, ToSpec(spec), masked, {"nvec": counts})
