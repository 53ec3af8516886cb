"""Frames, as [time, height, width, 3] of bytes, and the files that hold them."""

import contextlib
import math
from collections.abc import Sequence
from pathlib import Path
from typing import BinaryIO

import numpy as np
import torch
from torch import Tensor

from canter.errors import InputError, require

Frames = np.ndarray | Sequence[np.ndarray]


def as_bytes(images: Tensor) -> Tensor:
    """RGB from [..., 1, 3 or 4, height, width]. Floats that reach no higher than 1 are shares of 255."""
    if images.ndim < 3 or images.shape[-3] not in (1, 3, 4):
        raise InputError(f"Images must be [..., 1, 3 or 4 channels, height, width], not {list(images.shape)}.")
    images = images.detach().cpu()[..., :3, :, :]
    if images.is_floating_point():
        images = (images * 255 if images.max() <= 1 else images).round()
    return images.clamp(0, 255).to(torch.uint8).expand(*images.shape[:-3], 3, -1, -1)


def tiled(images: Tensor) -> Tensor:
    """From [count, ..., height, width] to one near-square grid of them, [..., taller, wider]."""
    columns = math.ceil(math.sqrt(len(images)))
    padded = torch.cat([images, images.new_zeros((-len(images) % columns, *images.shape[1:]))])
    return torch.cat([torch.cat(row.unbind(), -1) for row in padded.split(columns)], -2)


def frames_of(video: Tensor) -> np.ndarray:
    """From [*videos, time, channels, height, width], with several side by side."""
    if video.ndim < 4 or not video.numel():
        raise InputError(f"A video must be [*videos, time, channels, height, width], not {list(video.shape)}.")
    return tiled(as_bytes(video.reshape(-1, *video.shape[-4:]))).movedim(-3, -1).numpy()


def write_gif(frames: Frames, rate: float, file: Path | BinaryIO) -> None:
    image = require("PIL.Image", "video")
    stride = math.ceil(rate / 50)  # Viewers slow down a GIF that is quicker than 50 frames a second.
    first, *rest = (image.fromarray(frame) for frame in frames[::stride])
    first.save(file, "GIF", save_all=True, append_images=rest, duration=1000 * stride / rate, loop=0)


def write_mp4(frames: Frames, rate: float, path: Path) -> None:
    ffmpeg, (height, width) = require("imageio_ffmpeg", "video"), frames[0].shape[:2]
    writer = ffmpeg.write_frames(path, (width, height), fps=rate, macro_block_size=2, ffmpeg_log_level="error")
    with contextlib.closing(writer):
        writer.send(None)
        for frame in frames:
            writer.send(np.ascontiguousarray(frame[..., :3]))
