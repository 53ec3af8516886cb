"""Logging to plain files."""

from collections.abc import Mapping
from pathlib import Path
from types import SimpleNamespace
from typing import SupportsFloat

import torch
from torch import Tensor

from canter.data.files import replacing
from canter.errors import InputError, require, suggest
from canter.record.logger import Folder, Logger, as_number
from canter.record.video import frames_of, write_mp4

_FORMATS = ("pt", "mp4")


class CSVLogger(Logger):
    """Under `log_dir`/`exp_name`, which is `experiment.log_dir`, it adds "step,value" to scalars/NAME.csv, and writes
    texts/NAMESTEP.txt and videos/NAME_STEP. A `video_format` of "pt" is the tensor, and "mp4" plays at `video_fps`.
    """

    def __init__(
        self, exp_name: str, log_dir: Folder | None = None, video_format: str = "pt", video_fps: float = 30
    ) -> None:
        if video_format not in _FORMATS:
            raise InputError(f"Unknown video_format {video_format!r}. {suggest(video_format, _FORMATS)}")
        if video_format == "mp4":
            require("imageio_ffmpeg", "video")
        super().__init__(exp_name, log_dir or "csv_logs")
        self.video_format, self.video_fps = video_format, video_fps
        folder = Path(log_dir or "csv_logs", exp_name)
        self.experiment, self._folder = SimpleNamespace(log_dir=str(folder)), folder.absolute()
        for kind in ("scalars", "texts", "videos"):
            (folder / kind).mkdir(parents=True, exist_ok=True)

    def _file(self, kind: str, name: str) -> Path:
        if Path(name).anchor or ".." in Path(name).parts:
            raise InputError(f"The name {name!r} would lead out of the logger's folder.")
        (path := self._folder / kind / name).parent.mkdir(parents=True, exist_ok=True)
        return path

    def log_scalar(self, name: str, value: SupportsFloat, step: int | None = None) -> None:
        number = as_number(name, value)
        with self._file("scalars", f"{name}.csv").open("a", encoding="utf-8") as file:
            file.write(f"{self._step(name, step)},{number}\n")

    def log_text(self, name: str, text: str, step: int | None = None) -> None:
        self._file("texts", f"{name}{self._step(name, step)}.txt").write_text(text, "utf-8", "backslashreplace")

    def log_video(self, name: str, video: Tensor, step: int | None = None, *, fps: float | None = None) -> None:
        frames = frames_of(video)
        with replacing(self._file("videos", f"{name}_{self._step(name, step)}.{self.video_format}")) as scratch:
            if self.video_format == "mp4":
                write_mp4(frames, fps or self.video_fps, scratch)
            else:
                torch.save(video, scratch)

    def log_hparams(self, cfg: Mapping[str, object]) -> None:
        self.log_text("hparams", "\n".join(f"{name}: {value}" for name, value in sorted(cfg.items())))

    def print_log_dir(self) -> None:
        """Print the path of every file that has been written."""
        for path in sorted(self._folder.rglob("*")):
            if path.is_file():
                print(Path(self.experiment.log_dir, path.relative_to(self._folder)))
