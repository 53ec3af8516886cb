"""Logging to Weights & Biases."""

import html
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import SupportsFloat

from torch import Tensor

from canter.errors import InputError, one_line, require
from canter.record.logger import Folder, Logger, as_number
from canter.record.video import frames_of, write_mp4


class WandbLogger(Logger):
    """Starts the run `exp_name` in `project`, or carries on the one with this `id`. It is `experiment`.

    Its files are in `save_dir`, or `log_dir`, and with `offline` they stay there. Videos play at `video_fps`. Other
    `kwargs` go to `wandb.init`. Charts go by "step", which need not rise from one call to the next.
    """

    def __init__(
        self,
        exp_name: str,
        offline: bool = False,
        save_dir: Folder | None = None,
        id: str | None = None,
        project: str | None = None,
        *,
        log_dir: Folder | None = None,
        video_fps: float = 32,
        **kwargs: object,
    ) -> None:
        if save_dir and log_dir:
            raise InputError("save_dir is another name for log_dir. Give only one.")
        wandb = require("wandb", "wandb")
        super().__init__(exp_name, save_dir or log_dir)
        self.video_fps = video_fps
        if self.log_dir:
            Path(self.log_dir).mkdir(parents=True, exist_ok=True)
        options = {"name": exp_name, "dir": self.log_dir, "id": id, "project": project, "resume": id and "allow"}
        try:
            self.experiment = wandb.init(**options | kwargs | ({"mode": "offline"} if offline else {}))
        except wandb.Error as error:
            raise InputError(f"Weights & Biases cannot start a run: {one_line(error)}") from error
        self.experiment.define_metric("*", step_metric="step")

    def _log(self, name: str, value: object, step: int | None) -> None:
        self.experiment.log({name: value, "step": self._step(name, step)})

    def log_scalar(self, name: str, value: SupportsFloat, step: int | None = None) -> None:
        self._log(name, as_number(name, value), step)

    def _log_numbers(self, numbers: dict[str, float], step: int | None) -> None:
        if step is None:
            return super()._log_numbers(numbers, step)
        self.experiment.log({**numbers, "step": int(step)})

    def log_text(self, name: str, text: str, step: int | None = None) -> None:
        shown = html.escape(text).encode(errors="backslashreplace").decode()
        self._log(name, require("wandb", "wandb").Html(f"<pre>{shown}</pre>"), step)

    def log_video(self, name: str, video: Tensor, step: int | None = None, *, fps: float | None = None) -> None:
        with tempfile.TemporaryDirectory() as folder:  # Given an array, it would need MoviePy.
            write_mp4(frames_of(video), fps or self.video_fps, path := Path(folder, "video.mp4"))
            self._log(name, require("wandb", "wandb").Video(str(path), format="mp4"), step)

    def log_hparams(self, cfg: Mapping[str, object]) -> None:
        self.experiment.config.update(dict(cfg), allow_val_change=True)

    def close(self) -> None:
        self.experiment.finish()
