"""The run folder: config.toml, metrics.jsonl, checkpoints/ and summary.json."""

import contextlib
import dataclasses
import functools
import json
import os
import re
import shutil
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path

import filelock

from canter.data.files import State, load_entry, load_versioned_state, save_state, sync, usual_mode, write_text
from canter.data.replay.journal import bytes_beyond, sweep
from canter.errors import DivergedError, InputError
from canter.training.loop.base import REPLAY, ROWS
from canter.training.loop.finite import check_weights
from canter.training.runs.config import Config, read_config
from canter.training.runs.migrations import CHECKPOINT_FORMAT, migrate
from canter.training.settings.base import Settings

_SAMPLES = "samples.jsonl"
_KEPT = 2  # The one before the latest is a fallback if the latest is damaged.
_SPARE_BYTES = 1 << 20  # Of rows that the fallback may always keep for itself.
# These are only ever copied into networks and optimisers, and a language model's would not fit in memory twice.
_MAPPED = ("state/trainer/weights/", "state/trainer/optimizer/")


def check_unused(path: Path) -> None:
    if path.exists() and (not path.is_dir() or any(path.iterdir())):
        hint = f", or carry on with: canter resume {path}" if (path / "config.toml").exists() or seeds_in(path) else ""
        raise InputError(f"{path} is not an empty folder, and will not be overwritten. Choose another{hint}.")


def check_new_file(path: Path, suffixes: tuple[str, ...]) -> None:
    if path.suffix.lower() not in suffixes:
        raise InputError(f"{path} must end in {' or '.join(suffixes)}.")
    if not path.parent.is_dir():
        raise InputError(f"Cannot write {path}: there is no folder {path.parent}.")
    if path.is_dir():
        raise InputError(f"Cannot write {path}: it is a folder.")


def runs_in(path: Path) -> list[Path]:
    """The run at a path, or else those in it, each of which may be a folder of seeds."""
    if (path / "config.toml").is_file():
        return [path]
    return sorted(file.parent for pattern in ("*", "*/seed-*") for file in path.glob(f"{pattern}/config.toml"))


def seeds_in(path: Path) -> list[Path]:
    """The runs in a folder of seeds, by seed. A run itself has none."""
    found = [] if (path / "config.toml").exists() else [file.parent for file in path.glob("seed-*/config.toml")]
    return sorted((run for run in found if run.name[5:].isdigit()), key=lambda run: int(run.name[5:]))


def new_folder(config: Config) -> Path:
    """Make the first free one of runs/ALGORITHM-ENV-N."""
    stem = re.sub(r"[^\w.-]+", "_", f"{config.algorithm}-{config.env or 'env'}")[:80]
    number = 1
    while True:
        try:
            (path := Path("runs") / f"{stem}-{number}").mkdir(parents=True)
            return path
        except FileExistsError:
            number += 1


def read_checkpoint(path: Path) -> State:
    """The state in one of a run's checkpoints, in the present format."""
    return _migrated(path, *_read_as_saved(path))


def _read_as_saved(path: Path) -> tuple[State, int]:
    return load_versioned_state(path, kind="checkpoint", version=CHECKPOINT_FORMAT, mapped=_MAPPED)


def _migrated(path: Path, state: State, version: int) -> State:
    return state if version == CHECKPOINT_FORMAT else migrate(state, version, RunFolder(path.parent.parent).config())


class RunFolder:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path)

    @classmethod
    def create(cls, path: Path | None, config: Config) -> "RunFolder":
        path = path or new_folder(config)
        check_unused(path)
        try:
            (path / "checkpoints").mkdir(parents=True)
        except FileExistsError:
            raise InputError(f"Another run has just taken {path}.") from None
        except OSError as error:
            raise InputError(f"Cannot make the run folder {path}: {error.strerror}.") from error
        folder = cls(path)
        folder.write_config(config)
        return folder

    def config(self) -> Config:
        if not (self.path / "config.toml").is_file():
            hint = f" Name one of the runs in it, such as {found[0]}." if (found := runs_in(self.path)) else ""
            raise InputError(f"{self.path} is not a run folder: it has no config.toml.{hint}")
        return read_config(self.path / "config.toml")

    @functools.cached_property
    def algorithm(self) -> str:
        return self.config().algorithm

    def write_settings(self, settings: Settings) -> None:
        self.write_config(dataclasses.replace(self.config(), settings=settings))

    def write_config(self, config: Config) -> None:
        write_text(self.path / "config.toml", config.as_toml())
        self.algorithm = config.algorithm

    def summary(self) -> State | None:
        """None unless the run has ended."""
        try:
            summary = json.loads((self.path / "summary.json").read_bytes())
        except (FileNotFoundError, NotADirectoryError, ValueError):
            return None
        return summary if isinstance(summary, dict) else None

    def write_summary(self, summary: State) -> None:
        write_text(self.path / "summary.json", json.dumps(summary, indent=2) + "\n")

    def drop_summary(self) -> None:
        """A summary says that the run has ended, so one that carries on has none."""
        (self.path / "summary.json").unlink(missing_ok=True)

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Keep any other process from training in this folder. The lock dies with its holder."""
        try:
            held = filelock.FileLock(self.path / ".lock", mode=usual_mode(self.path)).acquire(timeout=0)
        except filelock.Timeout:
            raise InputError(f"Another process is training in {self.path}.") from None
        with held:
            yield

    def log(self, metrics: State) -> None:
        with (self.path / "metrics.jsonl").open("a", encoding="utf-8") as file:
            file.write(json.dumps(metrics) + "\n")

    def log_samples(self, samples: list[State]) -> None:
        # Half of a surrogate pair is written as JSON's escape for it.
        with (self.path / _SAMPLES).open("a", encoding="utf-8", errors="backslashreplace") as file:
            file.writelines(json.dumps(sample, ensure_ascii=False) + "\n" for sample in samples)

    def metrics(self) -> list[State]:
        return self._rows("metrics.jsonl")

    def _rows(self, name: str) -> list[State]:
        """The logged rows, without a line that a crash cut short."""
        path, rows = self.path / name, []
        for line in path.read_bytes().splitlines() if path.exists() else ():
            with contextlib.suppress(ValueError):
                rows.append(json.loads(line))
        return [row for row in rows if isinstance(row, dict) and isinstance(row.get("step"), int)]

    def rewind(self, step: int) -> None:
        """Forget what was logged after a checkpoint, since training takes those steps again."""
        rows = [json.dumps(row) + "\n" for row in self.metrics() if row["step"] <= step]
        write_text(self.path / "metrics.jsonl", "".join(rows))
        if (self.path / _SAMPLES).exists():
            kept = [json.dumps(row, ensure_ascii=False) + "\n" for row in self._rows(_SAMPLES) if row["step"] <= step]
            write_text(self.path / _SAMPLES, "".join(kept).encode(errors="backslashreplace").decode())

    def checkpoints(self) -> list[Path]:
        """Oldest first."""
        found = [path for path in self.path.glob("checkpoints/step-*") if path.name[5:].isdigit()]
        return sorted(found, key=lambda path: int(path.name[5:]))

    def latest(self) -> tuple[Path, State]:
        """The newest checkpoint's folder and state."""
        found = self.checkpoints()
        if not found:
            raise InputError(f"{self.path} has no checkpoint.")
        way_back = f" Remove that folder to go back to {found[-2].name}." if found[1:] else ""
        try:
            saved = _read_as_saved(found[-1])
        except InputError as error:
            if not way_back or "Upgrade" in str(error):
                raise
            raise InputError(f"{error}{way_back}") from error
        state = _migrated(found[-1], *saved)
        try:  # The first release could save such weights.
            check_weights(state["trainer"], state["steps"])
        except DivergedError as error:
            raise DivergedError(f"{found[-1]} cannot be used. {error}{way_back}") from None
        return found[-1], state

    def best(self) -> tuple[Path, State]:
        """The folder and state of the checkpoint that did best in the evaluations during training."""
        # The latest names it, and need not be usable itself.
        noted = next(iter(self._bests(self.checkpoints()[-1:])), None) or self.latest()[1]["best"]
        if (best := self.standing_best(noted)) is None:
            asked = self.config().settings.eval_every
            cause = "has not been evaluated yet" if asked else "was trained without eval_every"
            cause = f"lacks {self._checkpoint(noted['step'])}" if noted else cause
            raise InputError(f"{self.path} has no best checkpoint, since it {cause}.")
        return self._checkpoint(best["step"]), read_checkpoint(self._checkpoint(best["step"]))

    def standing_best(self, noted: State | None) -> State | None:
        """The step and return `noted` as the best or, if that checkpoint is gone, those of the best that is left."""
        if noted is None or self._checkpoint(noted["step"]).exists():
            return noted
        left = [best for best in self._bests(self.checkpoints()) if self._checkpoint(best["step"]).exists()]
        instead = f"That of step {left[-1]['step']} is the best that is left." if left else "No other was evaluated."
        warnings.warn(f"The best checkpoint, {self._checkpoint(noted['step'])}, is gone. {instead}", stacklevel=2)
        return left[-1] if left else None

    def _bests(self, checkpoints: list[Path]) -> list[State]:
        return [best for path in checkpoints if (best := load_entry(path, "best"))]

    def _checkpoint(self, step: int) -> Path:
        return self.path / "checkpoints" / f"step-{step:09d}"

    def save_checkpoint(self, step: int, state: State, save_more: Callable[[Path], None]) -> None:
        """A checkpoint gets its name only once it is whole, and loses it before it is deleted."""
        root = self.path / "checkpoints"
        scratch, final = root / ".partial", self._checkpoint(step)
        if final.exists():
            return
        shutil.rmtree(scratch, ignore_errors=True)
        try:
            save_state(scratch, state, kind="checkpoint", version=CHECKPOINT_FORMAT)
            save_more(scratch)
            scratch.rename(final)
            sync(root)
            with contextlib.suppress(OSError):  # On Windows a reader may hold one. It goes next time.
                self._prune(scratch)
        except OSError as error:
            kept = f" {found[-1]} still stands." if (found := self.checkpoints()) else ""
            raise OSError(f"Could not save a checkpoint in {root}: {error.strerror or error}.{kept}") from error
        finally:
            shutil.rmtree(scratch, ignore_errors=True)
            saves = [path / REPLAY for path in self.checkpoints()]
            sweep(root / ROWS, [*saves, *(shard for save in saves for shard in save.glob("learner-*"))])

    def _prune(self, scratch: Path) -> None:
        """A run may go back to any of the latest checkpoints, so the best that each names stays, without its replay."""
        found = self.checkpoints()
        bests = {self._checkpoint(best["step"]) for best in self._bests(found[-_KEPT:])}
        for old in found[:-_KEPT]:
            if (spare := old / REPLAY if old in bests else old).exists():
                shutil.rmtree(spare.rename(scratch))
        # A buffer that is overwritten this fast would be on disk twice, and is soon filled again.
        for fallback in found[-_KEPT:-1]:
            extra, whole = bytes_beyond(fallback / REPLAY, found[-1] / REPLAY)
            if extra > max(whole // 2, _SPARE_BYTES):
                shutil.rmtree((fallback / REPLAY).rename(scratch))
