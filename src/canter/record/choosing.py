"""A logger by its name, as a configuration file would give it."""

import importlib.util
import time
import uuid
from collections.abc import Callable, Mapping

from canter.errors import InputError, suggest
from canter.record.csv_logger import CSVLogger
from canter.record.logger import Folder, Logger
from canter.record.tensorboard_logger import TensorboardLogger
from canter.record.wandb_logger import WandbLogger

_LOGGERS: dict[str, Callable[..., Logger]] = {"csv": CSVLogger, "tensorboard": TensorboardLogger, "wandb": WandbLogger}


def generate_exp_name(model_name: str, experiment_name: str) -> str:
    """`model_name`, `experiment_name`, eight random digits and the time."""
    return f"{model_name}_{experiment_name}_{uuid.uuid4().hex[:8]}_{time.strftime('%y_%m_%d-%H_%M_%S')}"


def get_logger(
    logger_type: str | None,
    logger_name: Folder,
    experiment_name: str,
    *,
    wandb_kwargs: Mapping[str, object] | None = None,
) -> Logger | None:
    """A logger of `experiment_name` in the folder `logger_name`, or None for an empty `logger_type`.

    That is "csv", whose videos are MP4 files if the 'video' extra is there, "tensorboard" or "wandb". `wandb_kwargs`
    are for the last alone.
    """
    if not logger_type:
        return None
    if logger_type not in _LOGGERS:
        raise InputError(f"Unknown logger_type {logger_type!r}. {suggest(logger_type, _LOGGERS)}")
    options = dict(wandb_kwargs or {}) if logger_type == "wandb" else {}
    if logger_type == "csv" and importlib.util.find_spec("imageio_ffmpeg"):
        options["video_format"] = "mp4"
    return _LOGGERS[logger_type](experiment_name, log_dir=logger_name, **options)
