"""The loggers that a run's settings ask for, besides its own metrics.jsonl."""

import contextlib
import os
import uuid
from collections.abc import Iterator, Mapping
from pathlib import Path

from canter.errors import require
from canter.record import Logger, TensorboardLogger, WandbLogger
from canter.training.settings.base import Settings


def check_installed(settings: Settings) -> None:
    for name, wanted in (("tensorboard", settings.tensorboard), ("wandb", settings.wandb)):
        if wanted:
            require(name, name)


@contextlib.contextmanager
def opened(settings: Settings, run: Path, step: int, config: Mapping[str, object]) -> Iterator[list[Logger]]:
    """For a run that stands at `step`. TensorBoard hides what an earlier attempt wrote after that."""
    with contextlib.ExitStack() as stack:
        loggers: list[Logger] = []
        if settings.tensorboard:
            loggers.append(TensorboardLogger("tensorboard", run, purge_step=step + 1))
            stack.callback(loggers[-1].close)
        if settings.wandb:
            project = os.environ.get("WANDB_PROJECT", "canter")
            loggers.append(WandbLogger(run.name, save_dir=run, id=_wandb_id(run), project=project, reinit="create_new"))
            stack.callback(loggers[-1].close)
            loggers[-1].log_hparams(config)
        yield loggers


def _wandb_id(run: Path) -> str:
    """The same after a resume, which so carries on its charts."""
    if not (file := run / "wandb" / "id").exists():
        file.parent.mkdir(exist_ok=True)
        file.write_text(uuid.uuid4().hex[:12])
    return file.read_text()
