"""Results go to stdout. Progress, warnings and errors go to stderr."""

import errno
import json
import os
import shutil
import sys
import textwrap
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Self, TypeVar

import click

from ..errors import SetupError
from ..messages import Document, Event, amount

if TYPE_CHECKING:
    from rich.progress import Progress

D = TypeVar("D", bound=Document)

_COLOURS = {"error": "red", "warning": "yellow", "info": "cyan", "good": "green"}
_SECONDS_BETWEEN_LINES = 5


class Console:
    def __init__(self, as_json: bool = False, quiet: bool = False, verbose: bool = False) -> None:
        self.as_json, self.quiet, self.verbose = as_json, quiet, verbose
        self._bar: Progress | None = None
        self._download: str | None = None
        self._last_line = 0.0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._end_download()

    def show(self, result: D, render: Callable[["Console", D], None]) -> None:
        self._end_download()
        render(self, result)
        if self.as_json:
            echo(json.dumps(result.to_dict(), indent=2))

    def line(self, text: str = "", label: str = "", tone: str | None = None, width: int = 0) -> None:
        """A line of the result. Long ones wrap under their own start, after the label."""
        if not (self.as_json or (self.quiet and tone != "error")):
            _write(text, label, tone, width, err=False)

    def warn(self, *parts: str | None) -> None:
        _write(" ".join(filter(None, parts)), "warning:", "warning", 0, err=True)

    def fail(self, error: SetupError) -> None:
        _write(error.message, "error:", "error", 0, err=True)
        _write(error.fix, "", None, len("error: "), err=True)
        if self.as_json:
            echo(json.dumps(error.to_dict(), indent=2))

    def progress(self, event: Event) -> None:
        if self.quiet or (event.kind == "detail" and not self.verbose):
            return
        if event.kind != "download":
            self._end_download()
            _write(event.message, "", None, 2 if event.kind == "detail" else 0, err=True)
            return
        if self._download != event.message:
            self._end_download()
            self._start_download(event)
        if self._bar:
            self._bar.update(self._bar.task_ids[0], completed=event.done)
        elif time.monotonic() - self._last_line > _SECONDS_BETWEEN_LINES and event.done != event.total:
            self._last_line = time.monotonic()
            _write(amount(event.done) + (f" of {amount(event.total)}" if event.total else ""), "", None, 2, err=True)

    def _start_download(self, event: Event) -> None:
        _write(event.message, "", None, 0, err=True)
        self._download, self._last_line = event.message, time.monotonic()
        if sys.stderr.isatty() and os.environ.get("TERM") != "dumb":
            from rich import console, progress

            columns = progress.BarColumn(), progress.DownloadColumn(), progress.TransferSpeedColumn()
            self._bar = progress.Progress(
                *columns, progress.TimeRemainingColumn(), console=console.Console(stderr=True), transient=True
            )
            self._bar.add_task("", total=event.total)
            self._bar.start()

    def _end_download(self) -> None:
        if self._bar:
            self._bar.stop()
        self._bar = self._download = None


def echo(text: str, *, err: bool = False) -> None:
    """A reader that has left, as `head` does, changes neither the work nor the exit code."""
    try:
        click.echo(text, err=err)
    except OSError as error:
        if error.errno not in (errno.EPIPE, errno.EINVAL):  # the second is Windows' word for it
            raise
        with open(os.devnull, "wb") as nowhere:  # or Python complains when it flushes at exit
            os.dup2(nowhere.fileno(), (sys.stderr if err else sys.stdout).fileno())


def _write(text: str, label: str, tone: str | None, width: int, *, err: bool) -> None:
    indent = max(width, len(label) + 1 if label else 0)
    if (sys.stderr if err else sys.stdout).isatty():  # a log keeps one line for one message
        room = max(20, min(shutil.get_terminal_size().columns, 120) - indent - 1)
        lines = (
            [text] if len(text) <= room else textwrap.wrap(text, room, break_long_words=False, break_on_hyphens=False)
        )
        text = ("\n" + " " * indent).join(lines)
    coloured = tone and not os.environ.get("NO_COLOR")
    styled = click.style(label, fg=_COLOURS[tone], bold=True) if tone and coloured and label else label
    echo(f"{styled}{' ' * (indent - len(label))}{text}".rstrip(), err=err)
