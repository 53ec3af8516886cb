"""A built Unity player: finding its executable, running it, reading its log and ending it."""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from canter.errors import InputError

_SUFFIXES = {"win32": (".exe",), "darwin": (".app",)}.get(sys.platform, (".x86_64", ".x86"))
_PROXIES = {"http_proxy", "https_proxy", "grpc_proxy"}  # gRPC would send even a call to localhost through them.
_LOG_LINES = 20
QUIT_SECONDS = 5.0


def find_executable(name: str | os.PathLike[str]) -> Path:
    """From the executable's path, with or without its suffix, or from the folder of a build."""
    given = Path(name).expanduser().absolute()
    found = [path for path in (given, *(Path(f"{given}{suffix}") for suffix in _SUFFIXES)) if _is_player(path)][:1]
    if not found and given.is_dir():
        inside = (path for path in sorted(given.iterdir()) if path.suffix in _SUFFIXES)
        found = [path for path in inside if _is_player(path) and not path.name.startswith("UnityCrashHandler")]
    if len(found) == 1 and found[0].is_dir():
        found = [path for path in sorted(found[0].glob("Contents/MacOS/*")) if not path.name.startswith(".")]
    if len(found) > 1:
        raise InputError(f"{name} holds several players: {', '.join(path.name for path in found)}. Name one.")
    if not found:
        raise InputError(f"There is no Unity player at {given}. Give a build's folder, or its {_SUFFIXES[0]} file.")
    if not os.access(found[0], os.X_OK):
        raise InputError(f"The Unity player {found[0]} is not executable. Run: chmod +x '{found[0]}'")
    return found[0]


def _is_player(path: Path) -> bool:
    return os.path.isfile(path) or (path.suffix == ".app" and os.path.isdir(path))


def is_unity_build(executable: Path) -> bool:
    """Whether Unity's data folder lies where a player would look for it."""
    in_bundle = executable.parent.name == "MacOS" and (executable.parent.parent / "Resources" / "Data").is_dir()
    return in_bundle or executable.with_name(f"{executable.stem}_Data").is_dir()


class Player:
    """A running player. Its logs are temporary, unless there is a `log_folder` to keep them in."""

    def __init__(self, executable: Path, port: int, arguments: Sequence[str], log_folder: Path | None) -> None:
        self._scratch = Path(tempfile.mkdtemp(prefix="canter-unity-")) if log_folder is None else None
        folder = (log_folder or self._scratch or Path()).absolute()
        self._logs = folder / f"player-{port}.log", folder / f"player-{port}.out"
        try:
            folder.mkdir(parents=True, exist_ok=True)
            with self._logs[1].open("wb") as output:
                self._process = subprocess.Popen(
                    [executable, "--mlagents-port", str(port), "-logFile", self._logs[0], *arguments],
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=output,
                    env={name: value for name, value in os.environ.items() if name.lower() not in _PROXIES},
                    # A group of its own: Ctrl-C is for the trainer, and closing reaches the player's children.
                    start_new_session=True,
                    creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
                )
        except OSError as error:
            self._remove_scratch()
            raise InputError(f"Cannot start the Unity player {executable}: {error}.") from error

    def fate(self) -> str | None:
        """How it ended, or None while it runs."""
        code = self._process.poll()
        if code is None:
            return None
        return f"exited with code {code}" if code >= 0 else f"was killed by signal {-code} ({signal.strsignal(-code)})"

    def log_tail(self) -> str:
        lines = []
        for path in self._logs:
            with contextlib.suppress(OSError), path.open("rb") as file:
                file.seek(max(0, path.stat().st_size - 8192))
                text = file.read().decode(errors="replace")
                lines += [line for line in text.splitlines() if line.strip()][-_LOG_LINES:]
        return "\n  ".join(["The end of its log:", *lines]) if lines else "Its log is empty."

    def close(self, patient: bool) -> None:
        """End it and whatever it started. A player that has been told to quit is given time to."""
        try:
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(QUIT_SECONDS if patient else 0)
        finally:
            if sys.platform != "win32":
                with contextlib.suppress(ProcessLookupError, PermissionError):
                    os.killpg(self._process.pid, signal.SIGKILL)
            self._process.kill()
            self._process.wait()
            self._remove_scratch()

    def _remove_scratch(self) -> None:
        if self._scratch is not None:
            shutil.rmtree(self._scratch, ignore_errors=True)
