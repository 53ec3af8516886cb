"""Exploration noise that is correlated in time (Eberhard et al., 2023; Hollenstein et al., 2024)."""

import math

import torch
from torch import Tensor, nn

from canter.modules.exploration import is_exploring

NOISE = "_noise"
_TIME_SCALES = 1.0, 4.0, 16.0, 64.0, 256.0


class ColoredNoise(nn.Module):
    """`width` standard normals whose power falls about as frequency ** -`color`: 1 is pink, and 2 red.

    Each is a sum of autoregressions of unlike time scales. Those are its state, which starts anew where it is 0.
    """

    kept: Tensor
    fresh: Tensor
    shares: Tensor

    def __init__(self, width: int, color: float) -> None:
        super().__init__()
        times = torch.tensor(_TIME_SCALES)[:, None]
        kept, power = 1 - 1 / times, times ** (color - 1)
        self.shape, self._power = (len(times), width), power / power.sum()
        for name, value in {
            "kept": kept,
            "fresh": (1 - kept**2).sqrt(),
            "shares": self._power.sqrt(),
        }.items():
            self.register_buffer(name, value, persistent=False)

    def forward(self, like: Tensor, state: Tensor | None) -> tuple[Tensor, Tensor]:
        """The noise for the batch of `like`, and the next state."""
        draws = torch.randn((*like.shape[:-1], *self.shape), device=like.device)
        if state is not None:
            draws = torch.where(state == 0, draws, self.kept * state + self.fresh * draws)
        return (self.shares * draws).sum(-2), draws

    def fade(self, share: float) -> None:
        """Keep that `share` of the power that is not white. The deviation stays 1."""
        lasting = self._power[1:] * share
        self.shares.copy_(torch.cat([1 - lasting.sum(0, keepdim=True), lasting]).sqrt())

    def blank(self, like: Tensor) -> Tensor:
        return like.new_zeros((*like.shape[:-1], *self.shape))


class SquashedRedraw(nn.Module):
    """While exploring, a squashed normal's action is drawn again with this `noise`."""

    def __init__(self, noise: ColoredNoise) -> None:
        super().__init__()
        self.noise = noise

    def forward(self, state: Tensor | None, loc: Tensor, scale: Tensor, action: Tensor) -> tuple[Tensor, Tensor]:
        if not is_exploring():
            return self.noise.blank(loc), action
        noise, state = self.noise(loc, state)
        return state, torch.addcmul(loc, scale, noise).tanh()


class Redraw(nn.Module):
    """The same for several plain normals. Each is a mean, a deviation, a draw and its log-probability."""

    def __init__(self, noise: ColoredNoise) -> None:
        super().__init__()
        self.noise = noise

    def forward(self, state: Tensor | None, *normals: Tensor) -> tuple[Tensor, ...]:
        locs, scales = normals[0::4], normals[1::4]
        if not is_exploring():
            return self.noise.blank(locs[0]), *[
                x for pair in zip(normals[2::4], normals[3::4], strict=True) for x in pair
            ]
        noises, state = self.noise(locs[0], state)
        drawn = [state]
        for loc, scale, noise in zip(locs, scales, noises.split([x.shape[-1] for x in locs], -1), strict=True):
            log_prob = -(noise.square() / 2 + scale.log() + math.log(2 * math.pi) / 2).sum(-1)
            drawn += torch.addcmul(loc, scale, noise), log_prob
        return tuple(drawn)
