"""The networks of the DDPG and the duelling DQN papers."""

from collections.abc import Callable, Mapping
from typing import TypeVar

import torch
from torch import Tensor, nn

from canter.data.specs import Device
from canter.modules.convnet import ConvNet
from canter.modules.mlp import MLP

Options = Mapping[str, object] | None
T = TypeVar("T")


def _made(kind: Callable[..., T], given: Options, **defaults: object) -> T:
    return kind(**{"activation_class": nn.ELU, **defaults, **(given or {})})


def _starting_small(network: MLP) -> MLP:
    last = next(layer for layer in reversed(network) if isinstance(layer, nn.Linear))
    for weight in () if isinstance(last, nn.LazyLinear) else last.parameters():
        nn.init.uniform_(weight, -3e-3, 3e-3)
    return network


class DdpgMlpActor(nn.Module):
    """From an `observation` to `action_dim` numbers, by ELU layers of 400 and 300 (Lillicrap et al., 2016).

    `mlp_net_kwargs` change the `MLP`, whose weights are made on `device`.
    """

    def __init__(self, action_dim: int, mlp_net_kwargs: Options = None, device: Device = None) -> None:
        super().__init__()
        sizes = {"out_features": action_dim, "depth": 2, "num_cells": [400, 300]}
        self.mlp = _starting_small(_made(MLP, mlp_net_kwargs, **sizes, device=device))

    def forward(self, observation: Tensor) -> Tensor:
        return self.mlp(observation)


class DdpgMlpQNet(nn.Module):
    """A value, from a layer of 400 for the `observation`, and then one of 300 for that and the `action`.

    `mlp_net_kwargs_net1` and `mlp_net_kwargs_net2` change the two `MLP`s, whose weights are made on `device`.
    """

    def __init__(
        self, mlp_net_kwargs_net1: Options = None, mlp_net_kwargs_net2: Options = None, device: Device = None
    ) -> None:
        super().__init__()
        self.mlp1 = _made(MLP, mlp_net_kwargs_net1, out_features=400, activate_last_layer=True, device=device)
        self.mlp2 = _starting_small(_made(MLP, mlp_net_kwargs_net2, out_features=1, num_cells=[300], device=device))

    def forward(self, observation: Tensor, action: Tensor) -> Tensor:
        return self.mlp2(torch.cat([self.mlp1(observation), action], -1))


class DuelingCnnDQNet(nn.Module):
    """`value` + `advantage` - its mean, from the `features` of `images` (Wang et al., 2016).

    Those two give `out_features_value` and `out_features` numbers, by a layer of 512 unless `mlp_kwargs` say otherwise.
    `cnn_kwargs` change the `ConvNet`, which is DQN's with ELUs. The weights are made on `device`.
    """

    def __init__(
        self,
        out_features: int,
        out_features_value: int = 1,
        cnn_kwargs: Options = None,
        mlp_kwargs: Options = None,
        device: Device = None,
    ) -> None:
        super().__init__()
        layers = {"num_cells": [32, 64, 64], "kernel_sizes": [8, 4, 3], "strides": [4, 2, 1]}
        self.features = _made(ConvNet, cnn_kwargs, **layers, device=device)
        self.advantage, self.value = (
            _made(MLP, mlp_kwargs, out_features=width, depth=1, num_cells=512, device=device)
            for width in (out_features, out_features_value)
        )

    def forward(self, images: Tensor) -> Tensor:
        advantage = self.advantage(features := self.features(images))
        return self.value(features) + advantage - advantage.mean(-1, keepdim=True)
