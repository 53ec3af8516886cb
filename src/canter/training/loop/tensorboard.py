"""Logging to TensorBoard."""

from pathlib import Path

from canter.errors import require


def check_installed() -> None:
    require("tensorboard", "tensorboard")


class TensorBoardLog:
    """Events in RUN/tensorboard. Any that an earlier attempt wrote after `step` are hidden."""

    def __init__(self, run: Path, step: int) -> None:
        check_installed()
        from torch.utils.tensorboard import SummaryWriter

        self._writer = SummaryWriter(run / "tensorboard", purge_step=step + 1, flush_secs=10)

    def write(self, row: dict[str, float]) -> None:
        for name, value in row.items():
            if name != "step":
                self._writer.add_scalar(name, value, row["step"])

    def close(self) -> None:
        self._writer.close()
