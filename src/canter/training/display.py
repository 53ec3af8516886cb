"""Showing how runs get on: live on a terminal or in a notebook, and as plain lines elsewhere."""

import contextlib
import importlib
import sys
import time
from collections.abc import Iterator, Mapping
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, TextIO

from canter.errors import InputError
from canter.training.loop.driver import Progress

if TYPE_CHECKING:
    from rich.console import RenderableType

_REDRAW_SECONDS = 0.2
_LINE_SECONDS = 2.0
_OWN_FIGURES = ("step", "return", "eval", "steps/s", "time", "left", "run")


def number(value: float) -> str:
    return f"{value:,.2f}" if abs(value) >= 0.1 or not value else f"{value:.2g}"


def evaluation_lines(summary: Mapping[str, object]) -> list[str]:
    """The return, and then the evaluation's other means."""
    if not summary["eval_episodes"]:
        return []
    mean, std = summary["eval_return_mean"], summary["eval_return_std"]
    others = [
        f"{name[5:-5]} {number(value)}"
        for name, value in summary.items()
        if name.startswith("eval_") and name.endswith("_mean") and name != "eval_return_mean"
        if isinstance(value, float)
    ]
    lines = [f"Return {mean:.2f} +/- {std:.2f} over {summary['eval_episodes']} episodes"]
    return lines + [f"Means: {', '.join(others)}"] * bool(others)


class _Pace:
    """A run's latest news, and its steps a second since the first, which has one-off costs and resumed steps."""

    def __init__(self, progress: Progress) -> None:
        self.progress, self._first = progress, (time.monotonic(), progress.step)
        self.evaluated: float | None = None
        self.rate: float | None = None
        self.written = -float("inf")

    def update(self, progress: Progress, now: float) -> None:
        self.progress, self.evaluated = progress, (progress.metrics or {}).get("eval_return", self.evaluated)
        if progress.step > self._first[1] and now > self._first[0]:
            self.rate = (progress.step - self._first[1]) / (now - self._first[0])

    def figures(self) -> dict[str, str]:
        progress, rate = self.progress, self.rate
        spent = sum(progress.seconds.values()) or 1.0
        return {
            "step": f"{progress.step:,}/{progress.total:,}",
            "return": "-" if progress.recent_return is None else f"{progress.recent_return:,.2f}",
            **{"info/" * (name in _OWN_FIGURES) + name: number(value) for name, value in progress.recent.items()},
            **({} if self.evaluated is None else {"eval": f"{self.evaluated:,.2f}"}),
            "steps/s": "-" if rate is None else f"{rate:,.0f}" if rate >= 10 else f"{rate:.2f}",
            "time": ", ".join(f"{phase} {seconds / spent:.0%}" for phase, seconds in progress.seconds.items()),
        }

    def left(self) -> str:
        steps = max(self.progress.total - self.progress.step, 0)
        return str(timedelta(seconds=round(steps / self.rate))) if self.rate else "-"


def _panel(title: str, paces: list[_Pace], several: bool) -> "RenderableType":
    from rich.panel import Panel
    from rich.progress_bar import ProgressBar
    from rich.table import Table
    from rich.text import Text

    if not paces:  # Making envs or loading a model can take minutes.
        return Text(f"{title}: starting")
    table = Table.grid(padding=(0, 2))
    table.add_column(style="dim")
    if several:
        rows = [{**pace.figures(), "left": pace.left()} for pace in paces]
        names = [name for name in dict.fromkeys(name for row in rows for name in row) if name != "time"]
        table.add_row("", *map(Text, names), style="dim")
        for pace, row in zip(paces, rows, strict=True):
            table.add_row(Text(pace.progress.run.name), *(Text(row.get(name, "-")) for name in names))
    else:
        progress = paces[0].progress
        table.add_row("", ProgressBar(progress.total, progress.step, width=48))
        for name, text in {**paces[0].figures(), "left": paces[0].left(), "run": str(progress.run)}.items():
            table.add_row(Text(name), Text(text))
    return Panel(table, title=Text(title), title_align="left", expand=False)


class _Terminal:
    """The cursor rests on an empty line above the picture, so that erasing it never takes what others have written."""

    def __init__(self) -> None:
        from rich.console import Console

        self._stream, self._console = sys.stdout, Console(file=sys.stdout, force_jupyter=False)
        self.is_able = not (self._console.is_dumb_terminal or self._console.legacy_windows)
        self._is_drawn = self.is_mid_line = False

    def draw(self, picture: "RenderableType", keep: bool = False) -> None:
        with self._console.capture() as captured:
            self._console.print(picture)
        lines = captured.get().splitlines()[: max(self._console.height - 2, 1)]
        text = "\n".join(lines)
        self._write("\n" * self.is_mid_line + "\r\x1b[J" + (f"{text}\n" if keep else f"\n{text}\x1b[{len(lines)}A\r"))
        self._is_drawn, self.is_mid_line = not keep, False

    def erase(self) -> None:
        if self._is_drawn:
            self._is_drawn = False
            self._write("\r\x1b[J")

    def _write(self, text: str) -> None:
        with contextlib.suppress(OSError):  # The terminal has been closed, and training is about to save.
            self._stream.write(text)
            self._stream.flush()


class _Sharing:
    """A stream that has the picture make way, so that `print`, `input` and a debugger work as ever."""

    def __init__(self, stream: TextIO, terminal: _Terminal) -> None:
        self._stream, self._terminal = stream, terminal

    def write(self, text: str) -> int:
        if text:
            self._terminal.erase()
            self._terminal.is_mid_line = not text.endswith("\n")
        return self._stream.write(text)

    def flush(self) -> None:
        self._terminal.erase()
        self._stream.flush()

    def __getattr__(self, name: str) -> object:
        return getattr(self._stream, name)


class _Notebook:
    """One output of the cell, rewritten in place."""

    def __init__(self) -> None:
        from rich.console import Console

        self._console = Console(force_jupyter=False, force_terminal=False, color_system=None, width=120)
        self._output = importlib.import_module("IPython.display").display({"text/plain": ""}, raw=True, display_id=True)

    @staticmethod
    def is_there() -> bool:
        return "IPython" in sys.modules and hasattr(sys.modules["IPython"].get_ipython(), "kernel")

    def draw(self, picture: "RenderableType", keep: bool = False) -> None:
        with self._console.capture() as captured:
            self._console.print(picture)
        self._output.update({"text/plain": captured.get()}, raw=True)

    def erase(self) -> None:
        self.draw("")


class Display:
    """Set `several` for more than one run. Without a `screen` it writes lines, if it is to be `shown` at all."""

    def __init__(self, title: str, shown: bool, screen: _Terminal | _Notebook | None = None) -> None:
        self.several, self._title, self._shown, self._screen = False, title, shown, screen
        self._paces: dict[Path, _Pace] = {}
        self._drawn, self._is_kept = -float("inf"), False

    def show(self, progress: Progress) -> None:
        """Call it after each iteration."""
        if not self._shown:
            return
        if progress.run not in self._paces:
            self._paces[progress.run] = _Pace(progress)
        pace, now, is_last = self._paces[progress.run], time.monotonic(), progress.step >= progress.total
        pace.update(progress, now)
        if self._screen is not None:
            if is_last or now - self._drawn >= _REDRAW_SECONDS:
                self.draw()
                self._drawn = now
        elif is_last or now - pace.written >= _LINE_SECONDS:
            figures = [f"{name} {text}" for name, text in pace.figures().items()]
            pace.written = now
            self.say("  ".join([progress.run.name] * self.several + figures))

    def draw(self, keep: bool = False) -> None:
        if self._screen is not None:
            self._screen.draw(_panel(self._title, list(self._paces.values()), self.several), keep)

    def say(self, *lines: str) -> None:
        if self._shown:
            print(*lines, sep="\n", flush=True)

    def end(self, run: Path) -> None:
        """The picture of a lone run stays."""
        if run in self._paces and not self.several:
            self.draw(keep=True)
            self._is_kept = True
        self._paces.pop(run, None)

    def report(self, run: Path, summary: Mapping[str, object]) -> None:
        """`end` a run that has finished, and say how it did."""
        self.end(run)
        took = f"{summary['steps']:,} steps in {summary['train_seconds']:.1f} s"
        took = f"Took {took}, with no update" if "untrained" in summary else f"Trained for {took}"
        self.say(f"{took}, into {run}", *evaluation_lines(summary))

    def close(self) -> None:
        for run in list(self._paces):
            self.end(run)
        if self._screen is not None and not self._is_kept:
            self._screen.erase()


@contextlib.contextmanager
def displaying(title: str, shown: bool | None) -> Iterator[Display]:
    """Unless `shown` says otherwise, only a terminal or a notebook shows anything."""
    if not (shown is None or isinstance(shown, bool)):
        raise InputError(f"progress must be True, False or None, not {shown!r}.")
    screen: _Terminal | _Notebook | None = None
    with contextlib.ExitStack() as stack:
        if shown is not False and _Notebook.is_there():
            screen = _Notebook()
        elif shown is not False and _is_terminal(sys.stdout):
            shown = True
            if (terminal := _Terminal()).is_able:
                screen = terminal
                stack.enter_context(contextlib.redirect_stdout(_Sharing(sys.stdout, terminal)))
                if _is_terminal(sys.stderr):
                    stack.enter_context(contextlib.redirect_stderr(_Sharing(sys.stderr, terminal)))
        display = stack.enter_context(contextlib.closing(Display(title, bool(shown or screen), screen)))
        display.draw()
        yield display


def _is_terminal(stream: TextIO | None) -> bool:
    return stream is not None and hasattr(stream, "isatty") and stream.isatty()
