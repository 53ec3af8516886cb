"""Loggers and video."""

from canter.record.choosing import generate_exp_name, get_logger
from canter.record.csv_logger import CSVLogger
from canter.record.logger import Logger
from canter.record.recorder import PixelRenderTransform, VideoRecorder
from canter.record.tensorboard_logger import TensorboardLogger
from canter.record.wandb_logger import WandbLogger

__all__ = [
    "CSVLogger",
    "Logger",
    "PixelRenderTransform",
    "TensorboardLogger",
    "VideoRecorder",
    "WandbLogger",
    "generate_exp_name",
    "get_logger",
]
