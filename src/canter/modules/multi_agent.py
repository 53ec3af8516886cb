"""An MLP for each agent of a group."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from canter.data.specs import Device
from canter.modules.guarded import Guarded
from canter.modules.mlp import MLP


class MultiAgentMLP(Guarded, nn.Module):
    """Joins its `inputs`, and maps [..., `n_agents`, `n_agent_inputs`] to [..., `n_agents`, `n_agent_outputs`].

    With `centralized`, or `centralised`, each agent's network reads all the agents' inputs, as a central critic does.
    With `share_params` they all use one network. `device`, `depth`, `num_cells`, `activation_class` and other `kwargs`
    go to `MLP`.
    """

    def __init__(
        self,
        n_agent_inputs: int | None,
        n_agent_outputs: int,
        n_agents: int,
        *,
        centralized: bool | None = None,
        share_params: bool,
        device: Device = None,
        depth: int | None = None,
        num_cells: int | Sequence[int] | None = None,
        activation_class: Callable[..., nn.Module] = nn.Tanh,
        centralised: bool | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__()
        if (centralized is None) == (centralised is None):
            raise TypeError("MultiAgentMLP needs centralized, in one spelling.")
        centralized = bool(centralized or centralised)
        if n_agents < 1:
            raise ValueError(f"n_agents must be at least 1, not {n_agents}.")
        self.n_agent_inputs, self.n_agent_outputs, self.n_agents = n_agent_inputs, n_agent_outputs, n_agents
        self.centralized, self.share_params = centralized, share_params
        width = n_agent_inputs * n_agents if centralized and n_agent_inputs is not None else n_agent_inputs
        self.networks = nn.ModuleList(
            MLP(width, n_agent_outputs, depth, num_cells, activation_class, device=device, **kwargs)
            for _ in range(1 if share_params else n_agents)
        )
        self._fixed = "n_agent_inputs", "n_agent_outputs", "n_agents", "centralized", "share_params"

    def forward(self, *inputs: Tensor) -> Tensor:
        x = inputs[0] if len(inputs) == 1 else torch.cat(inputs, -1)
        if x.ndim < 2 or x.shape[-2] != self.n_agents or self.n_agent_inputs not in (None, x.shape[-1]):
            wanted = f"{self.n_agents}, {self.n_agent_inputs or 'features'}"
            raise ValueError(f"MultiAgentMLP needs an input of shape [..., {wanted}], not {list(x.shape)}.")
        if not self.share_params:
            parts = [x.flatten(-2)] * self.n_agents if self.centralized else x.unbind(-2)
            return torch.stack([network(part) for network, part in zip(self.networks, parts, strict=True)], -2)
        if not self.centralized:
            return self.networks[0](x)
        # A copy for each agent, so that writing to one's output does not change the others'.
        return self.networks[0](x.flatten(-2)).unsqueeze(-2).expand(*x.shape[:-1], -1).contiguous()
