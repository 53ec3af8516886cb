"""Dense networks, as the settings shape them."""

import itertools
import math
from collections.abc import Iterable

import torch
from torch import Tensor, nn

from canter.modules import MLP
from canter.modules.batch_renorm import BatchRenorm1d
from canter.training.settings.base import AgentSettings
from canter.training.settings.off_policy import SoftSettings

_CLASSES = nn.Tanh, nn.ReLU, nn.ELU, nn.GELU, nn.SiLU, nn.Mish, nn.SELU, nn.Softplus, nn.Sigmoid
ACTIVATIONS = {kind.__name__.lower(): kind for kind in _CLASSES} | {"leaky_relu": nn.LeakyReLU}


def dense(
    inputs: int, outputs: int, widths: tuple[int, ...], settings: AgentSettings, last_gain: float | None = None
) -> nn.Module:
    """It joins its arguments. With `last_gain`, weights start orthogonal and the last layer's are scaled."""
    if isinstance(settings, SoftSettings) and settings.batch_norm != "off":
        return _Joining(*_batch_normed(inputs, outputs, widths, settings))
    norms = (nn.LayerNorm(width) for width in widths)
    mlp = MLP(
        inputs,
        outputs,
        num_cells=widths,
        activation_class=ACTIVATIONS[settings.activation],
        norm_class=norms.__next__ if settings.layer_norm else None,
    )
    layers = [layer for layer in mlp if isinstance(layer, nn.Linear)]
    for layer in layers if last_gain is not None else ():
        nn.init.orthogonal_(layer.weight, last_gain if last_gain and layer is layers[-1] else math.sqrt(2))
        nn.init.zeros_(layer.bias)
    return mlp


class _Joining(nn.Sequential):
    def forward(self, *inputs: Tensor) -> Tensor:
        return super().forward(torch.cat(inputs, -1) if inputs[1:] else inputs[0])


def _batch_normed(inputs: int, outputs: int, widths: tuple[int, ...], settings: SoftSettings) -> list[nn.Module]:
    def norm(width: int) -> nn.Module:
        most_r, most_d = (3.0, 5.0) if settings.renorm_after else (1.0, 0.0)
        # The loss turns to a batch's statistics where it needs them. Acting takes the running ones.
        return BatchRenorm1d(width, eps=1e-3, max_r=most_r, max_d=most_d, warmup_steps=settings.renorm_after).eval()

    before, layers = settings.batch_norm == "before", [norm(inputs)]
    # The next norm would remove this shift, and Adam would make a random walk of its rounding errors.
    layers[0].get_parameter("bias").requires_grad_(not (before and widths))
    for read, written in itertools.pairwise((inputs, *widths)):
        pair = norm(written), ACTIVATIONS[settings.activation]()
        layers += nn.Linear(read, written, bias=not before), *(pair if before else pair[::-1])
    return [*layers, nn.Linear((inputs, *widths)[-1], outputs)]


class Dueling(nn.Module):
    """V(s) + A(s, a) - mean A(s, .), whose streams part before the last hidden layer (Wang et al., 2016).

    Gives `atoms` values for each of the `actions`, flat.
    """

    def __init__(self, inputs: int, actions: int, atoms: int, settings: AgentSettings) -> None:
        super().__init__()
        widths, self.atoms, self.body = (inputs, *settings.actor_widths), atoms, nn.Sequential()
        for read, written in itertools.pairwise(widths[:-1]):
            norm = [nn.LayerNorm(written)] if settings.layer_norm else []
            self.body.extend([nn.Linear(read, written), *norm, ACTIVATIONS[settings.activation]()])
        shared, *last = widths[-2:]
        self.value = dense(shared, atoms, tuple(last), settings)
        self.advantage = dense(shared, actions * atoms, tuple(last), settings)

    def forward(self, features: Tensor) -> Tensor:
        shared = self.body(features)
        advantage = self.advantage(shared).unflatten(-1, (-1, self.atoms))
        return (advantage + (self.value(shared).unsqueeze(-2) - advantage.mean(-2, keepdim=True))).flatten(-2)


def weight_matrices(network: nn.Module, with_last: bool) -> list[Tensor]:
    """Of the layers that `dense` made within `network`."""
    own = [part for part in network.modules() if isinstance(part, MLP | _Joining)]
    stacks = [[layer.weight for layer in part if isinstance(layer, nn.Linear)] for part in own[-1:]]
    return [weight for weights in stacks for weight in (weights if with_last else weights[:-1])]


@torch.no_grad()
def to_unit_rows(weights: Iterable[Tensor]) -> None:
    """Before a norm, growing weights would only slow learning down (Lyle et al., 2024)."""
    for weight in weights:
        weight.div_(torch.linalg.vector_norm(weight, dim=1, keepdim=True).clamp_min(1e-12))
