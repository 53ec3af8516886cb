"""Transforms that render an env, and that keep its frames for a logger."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from canter.data.columns import Row, in_form_of
from canter.data.composite import Composite
from canter.data.keys import as_keys
from canter.data.specs import Unbounded
from canter.envs.base import EnvBase
from canter.envs.transforms.base import Keys, Transform
from canter.errors import InputError
from canter.record.logger import Logger
from canter.record.video import as_bytes, tiled


class VideoRecorder(Transform):
    """Keeps every `skip`th image of `in_keys`, or "pixels", until `dump` gives them to `logger` as the video `tag`.

    `skip` is 2 in a single env, and else 1. A batch is shown as a grid, and channels may come first or last. Frames
    beyond `max_frames` are dropped, and `fps` takes the place of the logger's.
    """

    def __init__(
        self,
        logger: Logger,
        tag: str,
        in_keys: Keys = None,
        skip: int | None = None,
        *,
        fps: float | None = None,
        max_frames: int | None = None,
    ) -> None:
        super().__init__(in_keys or ["pixels"])
        if not hasattr(logger, "log_video"):
            raise InputError(f"VideoRecorder needs a logger, not {logger!r}.")
        if min(limit for limit in (skip, max_frames, 1) if limit is not None) < 1:
            raise InputError(f"skip and max_frames must be at least 1, not {skip} and {max_frames}.")
        self.logger, self.tag, self.skip, self.fps, self.max_frames = logger, tag, skip, fps, max_frames
        self._frames: list[Tensor] = []
        self._seen = self._dumps = 0

    @property
    def _resets_by_mask(self) -> bool:
        return False

    def _apply_transform(self, value: Tensor) -> Tensor:
        skip = self.skip or (2 if self.parent is not None and self.parent.batch_size.numel() == 1 else 1)
        self._seen += 1
        if self._seen % skip == 0 and len(self._frames) != self.max_frames:
            images = value[None] if value.ndim == 2 else value
            images = as_bytes(images.movedim(-1, -3) if images.shape[-1] in (1, 3, 4) else images)
            self._frames.append(tiled(images.reshape(-1, *images.shape[-3:])))
        return value

    def _map_specs(self, spec: Composite) -> Composite:
        return spec

    def dump(self, suffix: str | None = None, step: int | None = None) -> None:
        """Log the frames, if there are any, with `suffix` after the tag. `step` counts the dumps unless it is given."""
        if self._frames:
            name, rate = f"{self.tag}_{suffix}" if suffix else self.tag, {"fps": self.fps} if self.fps else {}
            self.logger.log_video(name, torch.stack(self._frames)[None], self._dumps if step is None else step, **rate)
            self._frames, self._seen, self._dumps = [], 0, self._dumps + 1


class PixelRenderTransform(Transform):
    """Adds what the env's `render_method` returns for `kwargs`, after `preproc`, as `out_keys`, or "pixels".

    It is always a tensor, so `as_non_tensor` makes no difference to a `VideoRecorder`. A batch of envs renders each.
    """

    _needs_env = True

    def __init__(
        self,
        out_keys: Keys = None,
        preproc: Callable[[np.ndarray], np.ndarray | Tensor] | None = None,
        as_non_tensor: bool | None = None,
        render_method: str = "render",
        **kwargs: object,
    ) -> None:
        super().__init__()
        self.out_keys = as_keys(out_keys or ["pixels"])
        if len(self.out_keys) != 1:
            raise InputError(f"PixelRenderTransform writes one key, not {self.out_keys}.")
        self.preproc, self.render_method, self.kwargs = preproc, render_method, kwargs

    @property
    def _resets_by_mask(self) -> bool:
        return False

    def _render(self) -> np.ndarray:
        if (image := getattr(self.parent, self.render_method)(**self.kwargs)) is None:
            raise InputError(f"The env's {self.render_method} returned None. It must return an array, as 'rgb_array'.")
        image = np.array(image if self.preproc is None else self.preproc(image))
        size = tuple(self.parent.batch_size)
        # A simulator may draw one picture for its whole batch.
        return image if image.ndim > len(size) + 2 or not size else np.broadcast_to(image, size + image.shape).copy()

    def attach_env(self, parent: EnvBase) -> None:
        super().attach_env(parent)
        parent.reset()  # Few simulators can draw before that.

    def transform_observation_spec(self, spec: Composite) -> Composite:
        image = torch.from_numpy(self._render())
        return spec.update({self.out_keys[0]: Unbounded(image.shape, dtype=image.dtype)})

    def _map_row(self, row: Row) -> Row:
        return {**row, self.out_keys[0]: in_form_of(row["done"], self._render())}
