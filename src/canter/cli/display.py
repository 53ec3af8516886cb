"""Showing a run's progress: live on a terminal, as plain lines elsewhere."""

import contextlib
import sys
import time
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rich.console import Group

    from canter.training.loop.driver import Progress

_REDRAW_SECONDS = 0.2
_LINE_SECONDS = 2.0


class _Pace:
    """The latest evaluation, and steps a second since the first report, which has one-off costs and resumed steps."""

    def __init__(self, interval: float) -> None:
        self._interval, self._shown = interval, -interval
        self._first: tuple[float, int] | None = None
        self.rate: float | None = None
        self.evaluated: float | None = None

    def due(self, progress: "Progress") -> bool:
        now, self.evaluated = time.monotonic(), (progress.metrics or {}).get("eval_return", self.evaluated)
        if self._first is None:
            self._first = now, progress.step
        elif now > self._first[0]:
            self.rate = (progress.step - self._first[1]) / (now - self._first[0])
        if now - self._shown < self._interval and progress.step < progress.total:
            return False
        self._shown = now
        return True


def _figures(progress: "Progress", pace: _Pace) -> dict[str, str]:
    spent, rate = sum(progress.seconds.values()) or 1.0, pace.rate
    return {
        "step": f"{progress.step:,}/{progress.total:,}",
        "return": "-" if progress.recent_return is None else f"{progress.recent_return:,.2f}",
        **({} if pace.evaluated is None else {"eval": f"{pace.evaluated:,.2f}"}),
        "steps/s": "-" if rate is None else f"{rate:,.0f}" if rate >= 10 else f"{rate:.2f}",
        "time": ", ".join(f"{phase} {seconds / spent:.0%}" for phase, seconds in progress.seconds.items()),
    }


def _panel(title: str, progress: "Progress", pace: _Pace) -> "Group":
    from rich.console import Group
    from rich.panel import Panel
    from rich.progress_bar import ProgressBar
    from rich.table import Table
    from rich.text import Text

    table, rate = Table.grid(padding=(0, 2)), pace.rate
    table.add_column(style="dim")
    table.add_row("", ProgressBar(progress.total, progress.step, width=48))
    for name, text in _figures(progress, pace).items():
        table.add_row(name, text)
    table.add_row("left", str(timedelta(seconds=round(max(progress.total - progress.step, 0) / rate))) if rate else "-")
    table.add_row("run", Text(str(progress.run)))
    # The cursor rests on an empty line. After a full one, the terminal's echo of Ctrl-C would wrap and tear the panel.
    return Group(Panel(table, title=Text(title), title_align="left", expand=False), Text())


@contextlib.contextmanager
def display(title: str) -> Iterator[Callable[["Progress"], None]]:
    """A function to call after each iteration."""
    if not sys.stdout.isatty():
        pace = _Pace(_LINE_SECONDS)

        def write_line(progress: "Progress") -> None:
            if pace.due(progress):
                print(
                    "  ".join(f"{name} {text}" for name, text in _figures(progress, pace).items()),
                    flush=True,
                )

        yield write_line
        return

    from rich.live import Live
    from rich.text import Text

    pace = _Pace(_REDRAW_SECONDS)
    # Making envs or loading a model can take minutes. If that fails, the line is taken away again.
    with Live(Text(f"{title}: starting"), auto_refresh=False, transient=True) as live:

        def redraw(progress: "Progress") -> None:
            if pace.due(progress):
                live.transient = False
                live.update(_panel(title, progress, pace), refresh=True)

        yield redraw
