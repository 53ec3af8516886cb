"""Logging to TensorBoard."""

import html
import io
from collections.abc import Mapping
from pathlib import Path
from typing import SupportsFloat

from torch import Tensor

from canter.errors import require
from canter.record.logger import Folder, Logger, as_number, flattened
from canter.record.video import frames_of, write_gif


class TensorboardLogger(Logger):
    """Writes events into `log_dir`/`exp_name` through `experiment`, a `SummaryWriter`. Videos are animated images.

    With `purge_step`, viewers hide what an earlier attempt wrote there from that step on.
    """

    def __init__(self, exp_name: str, log_dir: Folder = "tb_logs", *, purge_step: int | None = None) -> None:
        require("tensorboard", "tensorboard")
        from torch.utils.tensorboard import SummaryWriter

        super().__init__(exp_name, log_dir)
        self.experiment = SummaryWriter(Path(log_dir, exp_name), purge_step=purge_step, flush_secs=10)

    def log_scalar(self, name: str, value: SupportsFloat, step: int | None = None) -> None:
        self.experiment.add_scalar(name, as_number(name, value), self._step(name, step))

    def log_text(self, name: str, text: str, step: int | None = None) -> None:
        # The viewer reads Markdown, in which a block of HTML is left alone.
        shown = html.escape(text).encode(errors="backslashreplace").decode()
        self.experiment.add_text(name, f"<pre>{shown}</pre>", self._step(name, step))

    def log_video(self, name: str, video: Tensor, step: int | None = None, *, fps: float | None = None) -> None:
        from tensorboard.compat.proto.summary_pb2 import Summary

        write_gif(frames := frames_of(video), fps or 30, gif := io.BytesIO())  # `add_video` would need MoviePy.
        height, width = frames.shape[1:3]
        image = Summary.Image(height=height, width=width, colorspace=3, encoded_image_string=gif.getvalue())
        summary = Summary(value=[Summary.Value(tag=name, image=image)])
        self.experiment._get_file_writer().add_summary(summary, self._step(name, step))

    def log_hparams(self, cfg: Mapping[str, object]) -> None:
        plain = {name: x if isinstance(x, bool | int | float) else str(x) for name, x in flattened(cfg, ".")}
        self.experiment.add_hparams(plain, {}, run_name=".")

    def close(self) -> None:
        self.experiment.close()
