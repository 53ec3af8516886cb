"""From an env's observations to the vector that networks read."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor, nn

from canter.data.keys import Key
from canter.data.specs import Bounded, Categorical, MultiCategorical, TensorSpec, Unbounded
from canter.modules.moments import RunningMoments
from canter.training.agents.vision import Image

FEATURES = "_features"
_CLIP = 10.0  # Deviations. A feature that was constant so far would otherwise explode when it first moves.


class Encoder(nn.Module):
    """Joins leaves into one float32 vector: choices one-hot, and the rest as they are.

    With `normalize`, real-valued leaves are standardised. The statistics change only in `observe`, so
    acting never moves them, and they travel with the policy's state dict.

    `images` are the leaves in `whites`. They come first, flattened, with their white at 255, for `Vision` to read,
    and then `vector_width` other values. If there is nothing else the vector is uint8 like them, and for one image it
    is a view. `scale_bytes` divides all other bytes by 255 too. Leaves beyond `specs` are left out.
    """

    scale: Tensor
    shift: Tensor
    real: Tensor

    def __init__(
        self, specs: Mapping[Key, TensorSpec], whites: Mapping[Key, float], normalize: bool, scale_bytes: bool
    ) -> None:
        super().__init__()
        places = {key: place for place, key in enumerate(specs)}
        self._specs = {places[key]: spec for key, spec in specs.items() if key not in whites}
        self._images = {places[key]: image for key in specs if key in whites and (image := Image.of(specs[key]))}
        self.images, self._gains = list(self._images.values()), {places[key]: 255 / x for key, x in whites.items()}
        self._scaled = [place for place, spec in self._specs.items() if scale_bytes and spec.dtype is torch.uint8]
        widths = [_flattened(spec.zero(), spec, False).shape[-1] for spec in self._specs.values()]
        real = [isinstance(spec, Bounded | Unbounded) and at not in self._scaled for at, spec in self._specs.items()]
        self.vector_width, self.normalize = sum(widths), normalize and any(real)
        self.width = self.vector_width + sum(image.size for image in self.images)
        self.moments = RunningMoments([sum(widths)])
        self.register_buffer("real", torch.from_numpy(np.repeat(np.array(real, bool), widths)), persistent=False)
        self.register_buffer("scale", torch.ones(sum(widths)))
        self.register_buffer("shift", torch.zeros(sum(widths)))

    def _joined(self, leaves: Sequence[Tensor]) -> Tensor:
        parts = [_flattened(leaves[place], spec, place in self._scaled) for place, spec in self._specs.items()]
        return parts[0] if len(parts) == 1 else torch.cat(parts, -1)

    def forward(self, *leaves: Tensor) -> Tensor:
        flats = [(leaves[at].flatten(-len(image.shape)), self._gains[at]) for at, image in self._images.items()]
        parts = [flat if gain == 1 else flat.float() * gain for flat, gain in flats]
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


def _flattened(leaf: Tensor, spec: TensorSpec, scaled: bool) -> Tensor:
    if spec.ndim != 1:
        leaf = leaf.unsqueeze(-1) if spec.ndim == 0 else leaf.flatten(-spec.ndim)
    if isinstance(spec, Categorical | MultiCategorical):
        counts = spec.nvec.flatten().tolist() if isinstance(spec, MultiCategorical) else [spec.n] * spec.shape.numel()
        hot = [leaf[..., i, None] == torch.arange(n, device=leaf.device) for i, n in enumerate(counts)]
        return torch.cat(hot, -1).float()
    if leaf.dtype is torch.float32:
        return leaf
    return leaf / 255 if scaled else leaf.float()
