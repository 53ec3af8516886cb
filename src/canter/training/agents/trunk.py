"""A network that starts with convolutions, or with a user's own encoder."""

import torch
from torch import Tensor, nn

from canter.training.agents.custom import CustomEncoder
from canter.training.agents.vision import Vision

Trunk = Vision | CustomEncoder


class TrunkNetwork(nn.Module):
    """An MLP of what the `trunk` makes of the features, and of any further inputs."""

    def __init__(self, trunk: Trunk, mlp: nn.Module) -> None:
        super().__init__()
        self.trunk, self.mlp, self.trains_trunk = trunk, mlp, True

    def forward(self, features: Tensor, *extra: Tensor) -> Tensor:
        with torch.set_grad_enabled(self.trains_trunk and torch.is_grad_enabled()):
            seen = self.trunk(features)
        return self.mlp(seen, *extra)
