"""From each agent's value, [*batch, agents, 1], to the team's, [*batch, 1]."""

import math
from collections.abc import Sequence

from torch import Tensor, nn
from torch.nn.functional import elu

from canter.data.specs import Device


def _check(values: Tensor, agents: int) -> None:
    if values.shape[-2:] != (agents, 1):
        raise ValueError(f"A mixer needs values of [*batch, {agents}, 1], not {list(values.shape)}.")


class VDNMixer(nn.Module):
    """The sum of `n_agents` `values` (Sunehag et al., 2018). It has no weights, so `device` makes no difference."""

    def __init__(self, n_agents: int, device: Device = None) -> None:
        super().__init__()
        self.n_agents = n_agents

    def forward(self, values: Tensor) -> Tensor:
        _check(values, self.n_agents)
        return values.sum(-2)


class QMixer(nn.Module):
    """Mixes `n_agents` `values` by a layer of `mixing_embed_dim`, whose weights are positive and follow from a `state`
    of `state_shape` (Rashid et al., 2018). It is made on `device`.
    """

    def __init__(self, state_shape: Sequence[int], mixing_embed_dim: int, n_agents: int, device: Device = None) -> None:
        super().__init__()
        self.state_shape, self.n_agents = tuple(state_shape), n_agents
        size, width = math.prod(state_shape), mixing_embed_dim
        self.hyper_w_1, self.hyper_w_final, self.hyper_b_1 = (nn.Linear(size, n * width) for n in (n_agents, 1, 1))
        self.V = nn.Sequential(nn.Linear(size, width), nn.ReLU(), nn.Linear(width, 1))
        self.to(device)

    def forward(self, values: Tensor, state: Tensor) -> Tensor:
        _check(values, self.n_agents)
        if state.shape != (wanted := values.shape[:-2] + self.state_shape):
            raise ValueError(f"QMixer needs a state of {list(wanted)}, not {list(state.shape)}.")
        state = state.reshape(*values.shape[:-2], -1)
        weights = self.hyper_w_1(state).abs().unflatten(-1, (self.n_agents, -1))
        hidden = elu((values * weights).sum(-2) + self.hyper_b_1(state))
        return (hidden * self.hyper_w_final(state).abs()).sum(-1, keepdim=True) + self.V(state)
