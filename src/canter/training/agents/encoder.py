"""From an env's observations to the vector that networks read."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from canter.data.specs import Bounded, Categorical, MultiCategorical, TensorSpec, Unbounded
from canter.modules.moments import RunningMoments
from canter.training.agents.vision import Image

FEATURES = "_features"
_CLIP = 10.0  # Deviations. A feature that was constant so far would otherwise explode when it first moves.


class Encoder(nn.Module):
    """Joins leaves into one float32 vector: choices one-hot, bytes scaled to [0, 1], the rest as they are.

    With `normalize`, real-valued leaves are standardised. The statistics change only in `observe`, so
    acting never moves them, and they travel with the policy's state dict.

    `images` come first, flattened, with values up to 255, for `Vision` to read, and then `vector_width` other values.
    If there is nothing else the
    vector is uint8 like them, and for one image it is a view.
    """

    scale: Tensor
    shift: Tensor
    real: Tensor

    def __init__(self, specs: Sequence[TensorSpec], normalize: bool) -> None:
        super().__init__()
        images = {place: image for place, spec in enumerate(specs) if (image := Image.of(spec)) is not None}
        self._specs = {place: spec for place, spec in enumerate(specs) if place not in images}
        self._images, self.images = images, list(images.values())
        widths = [_flattened(spec.zero(), spec).shape[-1] for spec in self._specs.values()]
        real = [
            isinstance(spec, Bounded | Unbounded) and spec.dtype is not torch.uint8 for spec in self._specs.values()
        ]
        self.vector_width, self.normalize = sum(widths), normalize and any(real)
        self.width = self.vector_width + sum(image.size for image in self.images)
        self.moments = RunningMoments([sum(widths)])
        self.register_buffer("real", torch.from_numpy(np.repeat(np.array(real, bool), widths)), persistent=False)
        self.register_buffer("scale", torch.ones(sum(widths)))
        self.register_buffer("shift", torch.zeros(sum(widths)))

    def _joined(self, leaves: Sequence[Tensor]) -> Tensor:
        parts = [_flattened(leaves[place], spec) for place, spec in self._specs.items()]
        return parts[0] if len(parts) == 1 else torch.cat(parts, -1)

    def forward(self, *leaves: Tensor) -> Tensor:
        flats = [leaves[place].flatten(-len(image.shape)) for place, image in self._images.items()]
        parts = [flat.float() * 255 if flat.is_floating_point() else flat for flat in flats]
        if self._specs:
            x = self._joined(leaves)
            x = torch.addcmul(self.shift, x, self.scale).clamp_(-_CLIP, _CLIP) if self.normalize else x
            parts = [*(part.float() for part in parts), x]
        return parts[0] if len(parts) == 1 else torch.cat(parts, -1)

    @torch.no_grad()
    def observe(self, *leaves: Tensor) -> None:
        """Learn the statistics of a batch."""
        if self.normalize:
            self.moments.update(self._joined(leaves))
            scale = (self.moments.var + 1e-8).rsqrt()
            self.scale.copy_(torch.where(self.real, scale, 1))
            self.shift.copy_(torch.where(self.real, -self.moments.mean * scale, 0))


def _flattened(leaf: Tensor, spec: TensorSpec) -> Tensor:
    if spec.ndim != 1:
        leaf = leaf.unsqueeze(-1) if spec.ndim == 0 else leaf.flatten(-spec.ndim)
    if isinstance(spec, Categorical | MultiCategorical):
        counts = spec.nvec.flatten().tolist() if isinstance(spec, MultiCategorical) else [spec.n] * spec.shape.numel()
        hot = [leaf[..., i, None] == torch.arange(n, device=leaf.device) for i, n in enumerate(counts)]
        return torch.cat(hot, -1).float()
    if leaf.dtype is torch.float32:
        return leaf
    return leaf / 255 if spec.dtype is torch.uint8 else leaf.float()
