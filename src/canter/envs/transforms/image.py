"""Transforms of images. All but `ToTensorImage` expect [..., channels, height, width], and keep uint8 as it is."""

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import interpolate

from canter.data.specs import Bounded, TensorSpec, Unbounded
from canter.envs.transforms.base import Keys, Transform

_LUMA = (0.2989, 0.587, 0.114)  # ITU-R BT.601.
_INTERPOLATIONS = ("nearest", "nearest-exact", "bilinear", "bicubic", "area")


class _ImageTransform(Transform):
    """Takes `in_keys`, or "pixels", to `out_keys`. Each value that it gives blends those it was given, and black."""

    def __init__(self, in_keys: Keys = None, out_keys: Keys = None) -> None:
        super().__init__(in_keys or ["pixels"], out_keys)

    def _limits(self, spec: Bounded) -> tuple[Tensor, Tensor]:
        return spec.low.min().clamp(max=0), spec.high.max().clamp(min=0)

    def _leaf_spec(self, spec: TensorSpec) -> TensorSpec:
        result = self._apply_transform(spec.zero())
        if spec.dtype is torch.uint8 and not isinstance(spec, Bounded):
            spec = Bounded(0, 255, dtype=torch.uint8)
        if not isinstance(spec, Bounded):
            return Unbounded(result.shape, result.device, result.dtype)
        return Bounded(*self._limits(spec), result.shape, result.device, result.dtype)

    def _refuse(self, value: Tensor | TensorSpec, wanted: str) -> ValueError:
        return ValueError(f"{type(self).__name__} needs {self.in_keys} as {wanted}, not {list(value.shape)}.")


class ToTensorImage(_ImageTransform):
    """[..., height, width, channels] to [..., channels, height, width], with integers divided by 255.

    A `dtype` of uint8 only moves the channels, and so keeps batches a quarter of the size. `from_int` says whether
    to divide, whatever the input's dtype. `shape_tolerant` passes images whose channels are already in front.
    """

    def __init__(
        self,
        from_int: bool | None = None,
        *,
        dtype: torch.dtype | None = None,
        in_keys: Keys = None,
        out_keys: Keys = None,
        shape_tolerant: bool = False,
    ) -> None:
        super().__init__(in_keys, out_keys)
        self.from_int, self.dtype, self.shape_tolerant = from_int, dtype or torch.get_default_dtype(), shape_tolerant
        if from_int and not self.dtype.is_floating_point:
            raise ValueError(f"from_int divides by 255, which needs a floating dtype, not {self.dtype}.")

    def _scaled(self, value: Tensor) -> Tensor:
        if value.is_floating_point() and not self.dtype.is_floating_point:
            raise ValueError(f"ToTensorImage cannot keep {self.in_keys}, which is {value.dtype}, as {self.dtype}.")
        by_dtype = self.dtype.is_floating_point and not value.is_floating_point()
        converted = value.to(self.dtype, memory_format=torch.contiguous_format)
        return converted / 255 if (by_dtype if self.from_int is None else self.from_int) else converted

    def _apply_transform(self, value: Tensor) -> Tensor:
        if value.ndim < 3:
            raise self._refuse(value, "[..., height, width, channels]")
        in_front = self.shape_tolerant and value.shape[-1] > value.shape[-3]
        return self._scaled(value if in_front else value.movedim(-1, -3))

    def _limits(self, spec: Bounded) -> tuple[Tensor, Tensor]:
        return self._scaled(spec.low.min()), self._scaled(spec.high.max())


class GrayScale(_ImageTransform):
    """Red, green and blue to one channel of brightness."""

    def _apply_transform(self, value: Tensor) -> Tensor:
        if value.shape[-3:-2] != (3,):
            raise self._refuse(value, "[..., 3, height, width], which ToTensorImage gives")
        red, green, blue = (value if value.dtype is torch.float64 else value.float()).split(1, -3)
        gray = (red * _LUMA[0]).add_(green, alpha=_LUMA[1]).add_(blue, alpha=_LUMA[2])
        return (gray if value.is_floating_point() else gray.round_()).to(value.dtype)


class Resize(_ImageTransform):
    """Gives the last two dimensions the sizes `w` and `h`, in that order, by torch's `interpolation` mode.

    `w` alone is both sizes, or a pair of them. Shrinking is antialiased.
    """

    def __init__(
        self,
        w: int | list[int] | tuple[int, int],
        h: int | None = None,
        interpolation: str = "bilinear",
        in_keys: Keys = None,
        out_keys: Keys = None,
    ) -> None:
        super().__init__(in_keys, out_keys)
        self.w, self.h = w if isinstance(w, list | tuple) else (w, w if h is None else h)
        if h not in (None, self.h):
            raise ValueError(f"Resize was given the sizes {w}, and also h={h}.")
        if min(self.w, self.h) < 1:
            raise ValueError(f"Resize needs sizes of at least 1, not {self.w} and {self.h}.")
        if interpolation not in _INTERPOLATIONS:
            raise ValueError(f"interpolation must be one of {', '.join(_INTERPOLATIONS)}, not {interpolation!r}.")
        self.interpolation = interpolation

    def _leaf_spec(self, spec: TensorSpec) -> TensorSpec:
        if spec.ndim > len(getattr(self.parent, "batch_size", ())) + 2 and spec.shape[-1] <= 4 < min(spec.shape[-3:-1]):
            raise self._refuse(spec, "[..., channels, height, width], which ToTensorImage gives")
        return super()._leaf_spec(spec)

    def _apply_transform(self, value: Tensor) -> Tensor:
        if value.ndim < 2:
            raise self._refuse(value, "[..., height, width]")
        if self.interpolation.startswith("nearest"):  # As `interpolate` picks them, which ONNX's export gets wrong.
            for dim, size in ((-2, self.w), (-1, self.h)):
                centres = np.arange(size, dtype=np.float32) + 0.5 * (self.interpolation == "nearest-exact")
                picks = np.minimum(centres * (np.float32(value.shape[dim]) / size), value.shape[dim] - 1)
                value = value.index_select(dim, torch.tensor(picks.astype(int).tolist(), device=value.device))
            return value
        planes = value.reshape(-1, 1, *value.shape[-2:])
        planes = planes if value.dtype is torch.float64 else planes.float()
        smooth = self.interpolation.startswith("bi")
        resized = interpolate(planes, (self.w, self.h), mode=self.interpolation, antialias=smooth)
        # Cubics overshoot, and so can rounding errors.
        resized = resized.clamp(planes.amin((2, 3), True), planes.amax((2, 3), True))
        resized = resized if value.is_floating_point() else resized.round_()
        return resized.to(value.dtype).reshape(*value.shape[:-2], self.w, self.h)
