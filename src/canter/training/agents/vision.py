"""Networks for observations that hold images."""

import itertools
import math
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from canter.data.specs import Bounded, TensorSpec, Unbounded
from canter.modules.convnet import ConvNet

_SMALLEST_SIDE, _LARGE_SIDE = 8, 36
BRIGHT = 32  # Bytes that never reach this are codes, not shades.
# Channels, kernels and strides: those of Mnih et al. (2015), which need a side of 36, and a pair for smaller images.
_LARGE = [32, 64, 64], [8, 4, 3], [4, 2, 1]
_SMALL = [16, 32], [4, 3], [2, 1]
_BOARD = [16], [3], [1]  # MinAtar's (Young and Tian, 2019), for planes of flags.
_IMPALA = 16, 32, 32


@dataclass(frozen=True)
class Image:
    """An observation's shape, seen as planes of `height` x `width`."""

    shape: tuple[int, ...]
    channels_last: bool
    height: int
    width: int
    is_board: bool = False

    @classmethod
    def of(cls, spec: TensorSpec) -> "Image | None":
        """Bytes with two or more dimensions have an image's form, and so have floats in [0, 1] with three or more.

        So have square planes of flags.
        """
        shape = tuple(spec.shape)
        if spec.dtype is torch.bool and len(shape) >= 3 and (side := shape[-2]) in (shape[-3], shape[-1]):
            return cls(shape, shape[-3] == side, side, side, True) if side >= _SMALLEST_SIDE else None
        if spec.dtype is torch.uint8:
            fits = isinstance(spec, Bounded | Unbounded) and len(shape) >= 2
        else:
            unit = isinstance(spec, Bounded) and bool((spec.low == 0).all() and (spec.high == 1).all())
            fits = unit and spec.dtype.is_floating_point and len(shape) >= 3
        if not fits:
            return None
        last = len(shape) > 2 and shape[-1] < shape[-3]
        height, width = shape[-3:-1] if last else shape[-2:]
        return cls(shape, last, height, width) if min(height, width) >= _SMALLEST_SIDE else None

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def convolutions(self) -> tuple[list[int], list[int], list[int]]:
        if self.is_board and self.height < _LARGE_SIDE:
            return _BOARD
        return _LARGE if min(self.height, self.width) >= _LARGE_SIDE else _SMALL

    def planes(self, flat: Tensor) -> Tensor:
        """[*batch, size] as [*batch, channels, height, width]."""
        image = flat.unflatten(-1, self.shape)
        image = image.movedim(-1, -3) if self.channels_last else image
        return image.unsqueeze(-3) if len(self.shape) == 2 else image.flatten(-len(self.shape), -3)


def white_of(spec: TensorSpec, peak: float | None = None) -> float | None:
    """The value that stands for full brightness, or None for what is no image. `peak` is the largest one seen.

    A board of small codes is no image, unless it is too large for anything but convolutions.
    """
    if (image := Image.of(spec)) is None:
        return None
    if spec.dtype is not torch.uint8:
        return 1.0
    high = float(spec.high.max()) if isinstance(spec, Bounded) else 255.0
    if (top := min(high, peak or 255.0)) >= BRIGHT and high == 255:
        return 255.0
    return max(top, 1.0) if min(image.height, image.width) >= _LARGE_SIDE else None


class _Residual(nn.Sequential):
    def __init__(self, channels: int) -> None:
        first, second = (nn.Conv2d(channels, channels, 3, padding=1) for _ in range(2))
        super().__init__(nn.ReLU(), first, nn.ReLU(), second)

    def forward(self, x: Tensor) -> Tensor:
        return x + super().forward(x)


class Impala(nn.Sequential):
    """The residual convolutions of Espeholt et al. (2018): three stages of five, which each halve the sides."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        for read, written in itertools.pairwise((channels, *_IMPALA)):
            self.extend([nn.Conv2d(read, written, 3, padding=1), nn.MaxPool2d(3, 2, 1)])
            self.extend([_Residual(written), _Residual(written)])
        self.extend([nn.ReLU(), nn.Flatten()])

    def forward(self, planes: Tensor) -> Tensor:
        x = planes.reshape(-1, *planes.shape[-3:])
        features: Tensor = super().forward(x if x.is_floating_point() else x / 255)
        return features.reshape(*planes.shape[:-3], features.shape[-1])


class Vision(nn.Module):
    """Replaces the images at the start of an encoder's features by what convolutions make of them."""

    def __init__(self, images: list[Image], width: int, orthogonal: bool, impala: bool = False) -> None:
        super().__init__()
        self.images, self._rest = images, width - sum(image.size for image in images)
        self.networks = nn.ModuleList()
        for image in images:
            cells, kernels, strides = image.convolutions
            channels = image.size // (image.height * image.width)
            self.networks.append(
                Impala(channels)
                if impala
                else ConvNet(channels, None, cells, kernels, strides, activation_class=nn.ReLU)
            )
        for layer in self.modules() if orthogonal and not impala else ():  # Residual blocks would add up the gains.
            if isinstance(layer, nn.Conv2d) and layer.bias is not None:
                nn.init.orthogonal_(layer.weight, math.sqrt(2))
                nn.init.zeros_(layer.bias)
        with torch.no_grad():
            self.out_features = self(torch.zeros(width)).shape[-1]

    def forward(self, features: Tensor) -> Tensor:
        *flats, rest = features.split([*(image.size for image in self.images), self._rest], -1)
        parts = []
        for image, network, flat in zip(self.images, self.networks, flats, strict=True):
            planes = image.planes(flat)
            parts.append(network(planes if planes.dtype is torch.uint8 else planes / 255))
        return torch.cat([*parts, rest], -1) if self._rest or len(parts) > 1 else parts[0]
