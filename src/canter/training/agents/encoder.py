"""From an env's observations to the vector that networks read."""

from collections.abc import Iterable, Mapping, Sequence
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor, nn

from canter.data.keys import Key
from canter.data.specs import Bounded, Categorical, MultiCategorical, TensorSpec, Unbounded
from canter.envs.libs.spaces import Codec
from canter.errors import InputError
from canter.modules.masks import choice_counts
from canter.modules.moments import RunningMoments
from canter.training.agents.custom import MAKE_ANEW, CustomEncoder, packing_dtype
from canter.training.agents.pooling import learn_moments
from canter.training.agents.vision import Image
from canter.training.settings.code import Code

FEATURES = "_features"
_OWNERS = WeakKeyDictionary[nn.Module, int]()  # The encoder that each of the users' modules was last made for.
_CLIP = 10.0  # Deviations. A feature that was constant so far would otherwise explode when it first moves.


class Encoder(nn.Module):
    """Joins leaves into one float32 vector: choices one-hot, and the rest as they are.

    With `normalize`, real-valued leaves are standardised. The statistics change only in `observe`, so
    acting never moves them, and they travel with the policy's state dict.

    `images` are the leaves in `whites`. They come first, flattened, with their white at 255, for `Vision` to read,
    and then `vector_width` other values. If there is nothing else the vector is uint8 like them, and for one image it
    is a view. `scale_bytes` divides all other bytes by 255 too. Leaves beyond `observations` are left out.
    For a `custom` encoder, which unpacks the vector again, choices and images are left as they are.
    """

    scale: Tensor
    shift: Tensor
    real: Tensor

    def __init__(
        self, observations: Codec, whites: Mapping[Key, float], normalize: bool, scale_bytes: bool, custom: bool = False
    ) -> None:
        super().__init__()
        self._options = normalize, scale_bytes, custom
        specs = {part.key: part.spec for part in observations.parts}
        self._observations, self._packing = observations, packing_dtype(observations) if custom else None
        places = {key: place for place, key in enumerate(specs)}
        self._specs = {places[key]: spec for key, spec in specs.items() if key not in whites}
        self._images = {places[key]: image for key in specs if key in whites and (image := Image.of(specs[key]))}
        self.images, self._gains = list(self._images.values()), {places[key]: 255 / x for key, x in whites.items()}
        self._scaled = [place for place, spec in self._specs.items() if scale_bytes and spec.dtype is torch.uint8]
        self._counts = {place: _counts(spec) for place, spec in self._specs.items()}  # A graph could not read them.
        widths = [sum(self._counts[place]) or spec.shape.numel() for place, spec in self._specs.items()]
        real = [isinstance(spec, Bounded | Unbounded) and at not in self._scaled for at, spec in self._specs.items()]
        if custom:
            widths = [spec.shape.numel() for spec in self._specs.values()]
            real = [spec.dtype.is_floating_point for spec in self._specs.values()]
        self.has_trunk = custom or bool(self.images)
        self.vector_width, self.normalize = sum(widths), normalize and any(real)
        self.width = self.vector_width + sum(image.size for image in self.images)
        self.moments = RunningMoments([sum(widths)])
        self.register_buffer("real", torch.from_numpy(np.repeat(np.array(real, bool), widths)), persistent=False)
        self.register_buffer("scale", torch.ones(sum(widths)))
        self.register_buffer("shift", torch.zeros(sum(widths)))

    def like(self, observations: Codec, whites: Mapping[Key, float]) -> "Encoder":
        return Encoder(observations, whites, *self._options)

    def example(self) -> Tensor:
        """The features of one possible observation, on the CPU."""
        leaves = [part.spec.project(torch.ones_like(part.spec.zero())) for part in self._observations.parts]
        return self(*[leaf.to(self.scale.device) for leaf in leaves]).cpu()

    def custom(self, make: Code) -> CustomEncoder:
        """A new one of the user's encoders."""
        made = CustomEncoder(make, self._observations, [*self._images, *self._specs], self.example())
        if _OWNERS.get(made.module) == id(self):
            raise InputError(f"The encoder {make} returned one module twice. {MAKE_ANEW}")
        _OWNERS[made.module] = id(self)
        return made

    def _packed(self, leaves: Sequence[Tensor], places: Iterable[int]) -> list[Tensor]:
        return [_flat(leaves[at], self._observations.parts[at].spec).to(self._packing) for at in places]

    def _joined(self, leaves: Sequence[Tensor]) -> Tensor:
        if self._packing is not None:
            return torch.cat(self._packed(leaves, self._specs), -1)
        parts = [_flattened(leaves[at], spec, self._counts[at], at in self._scaled) for at, spec in self._specs.items()]
        return parts[0] if len(parts) == 1 else torch.cat(parts, -1)

    def forward(self, *leaves: Tensor) -> Tensor:
        if self._packing is not None:
            parts = self._packed(leaves, self._images)
            if self._specs:
                x = self._joined(leaves)
                normal = torch.addcmul(self.shift, x, self.scale).clamp(-_CLIP, _CLIP) if self.normalize else None
                parts.append(x if normal is None else torch.where(self.real, normal, x))
            return parts[0] if len(parts) == 1 else torch.cat(parts, -1)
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
            learn_moments(self.moments, self._joined(leaves))
            scale = (self.moments.var + 1e-8).rsqrt()
            self.scale.copy_(torch.where(self.real, scale, 1))
            self.shift.copy_(torch.where(self.real, -self.moments.mean * scale, 0))


def _flat(leaf: Tensor, spec: TensorSpec) -> Tensor:
    return leaf if spec.ndim == 1 else leaf.unsqueeze(-1) if spec.ndim == 0 else leaf.flatten(-spec.ndim)


def _counts(spec: TensorSpec) -> list[int]:
    """For the choices that arrive as indices. Bits and one-hot vectors are features as they are."""
    return (choice_counts(spec) or []) if isinstance(spec, Categorical | MultiCategorical) else []


def one_hots(choices: Tensor, counts: list[int]) -> Tensor:
    """From [*batch, choices] to [*batch, options]."""
    hot = [choices[..., i, None] == torch.arange(n, device=choices.device) for i, n in enumerate(counts)]
    return torch.cat(hot, -1).float()


def _flattened(leaf: Tensor, spec: TensorSpec, counts: list[int], scaled: bool) -> Tensor:
    leaf = _flat(leaf, spec)
    if counts:
        return one_hots(leaf, counts)
    if leaf.dtype is torch.float32:
        return leaf
    return leaf / 255 if scaled else leaf.float()
