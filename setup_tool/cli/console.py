"""Results go to stdout. Progress, warnings and errors go to stderr."""

from __future__ import annotations

import errno
import json
import os
import shutil
import sys
import textwrap
import time
from typing import TYPE_CHECKING, Any, TextIO

from .._plumbing.redaction import printable
from .._plumbing.words import amount, sentences

if TYPE_CHECKING:
    from rich.progress import Progress

    from ..errors import SetupError
    from ..messages import Event

_COLOURS = {"error": 31, "warning": 33, "info": 36, "good": 32}
_SECONDS_BETWEEN_LINES = 5


class Console:
    lost_output: OSError | None = None  # why stdout did not take all that it was given
    leaves_stdout_alone = False  # it belongs to the command of `run`

    def __init__(self, as_json: bool = False, quiet: bool = False, verbose: bool = False) -> None:
        self.as_json, self.quiet, self.verbose = as_json, quiet, verbose
        self._bar: Progress | None = None
        self._download: str | None = None
        self._last_line = 0.0

    def close(self) -> None:
        """Takes a download's bar off the screen."""
        if self._bar:
            self._bar.stop()
        self._bar = self._download = None

    def document(self, document: dict[str, Any]) -> None:
        if self.as_json:
            echo(json.dumps(document, indent=2))

    def line(self, text: str = "", label: str = "", tone: str | None = None, width: int = 0) -> None:
        """A line of the result. Long ones wrap under their own start, after the label."""
        self.close()
        if not (self.as_json or (self.quiet and tone != "error")):
            _write(text, label, tone, width, err=False)

    def warn(self, *parts: str | None) -> None:
        self.close()
        _write(sentences(*parts), "warning:", "warning")

    def fail(self, error: SetupError) -> None:
        _write(error.message, "error:", "error")
        for line in error.fix.splitlines():
            _write(line, width=len("error: "))
        self.document(error.to_dict())

    def progress(self, event: Event) -> None:
        if self.quiet or (event.kind == "detail" and not self.verbose):
            return
        if event.message != self._download:
            self.close()
            _write(event.message, width=2 if event.kind == "detail" else 0)
            if event.kind == "download":
                self._start_download(event)
        if self._bar:
            self._bar.update(self._bar.task_ids[0], completed=event.done)
        elif self._download and time.monotonic() - self._last_line > _SECONDS_BETWEEN_LINES:
            self._last_line = time.monotonic()
            _write(f"{amount(event.done)} so far", width=2)

    def _start_download(self, event: Event) -> None:
        self._download, self._last_line = event.message, time.monotonic()
        if is_terminal(sys.stderr) and os.environ.get("TERM") != "dumb":
            from rich import console, progress

            parts = progress.BarColumn(), progress.DownloadColumn(), progress.TransferSpeedColumn()
            self._bar = progress.Progress(
                *parts, progress.TimeRemainingColumn(), console=console.Console(stderr=True), transient=True
            )
            self._bar.add_task("", total=event.total)
            self._bar.start()


def echo(text: str, *, err: bool = False) -> None:
    """Output that cannot be written never stops the work: a full disk can clear, and `head` leaves early."""
    err = err or Console.leaves_stdout_alone
    stream = sys.stderr if err else sys.stdout
    try:
        if stream:
            stream.write(f"{text}\n")
            stream.flush()
    except OSError as error:
        if not err and error.errno not in (errno.EPIPE, errno.EINVAL):  # the second is Windows' word for the first
            Console.lost_output = error


def discard_unwritten() -> None:
    """Drops output that cannot be written, or Python would complain at exit, and change the exit code."""
    for stream in filter(None, (sys.stdout, sys.stderr)):
        try:
            stream.flush()
        except OSError:
            with open(os.devnull, "wb") as nowhere:
                os.dup2(nowhere.fileno(), stream.fileno())


def one_line(text: str) -> str:
    return printable(text).replace("\n", " ")


def is_terminal(stream: TextIO | None) -> bool:
    return stream is not None and not stream.closed and stream.isatty()


def columns() -> int:
    return min(shutil.get_terminal_size().columns, 120) - 1


def _write(text: str, label: str = "", tone: str | None = None, width: int = 0, *, err: bool = True) -> None:
    stream = sys.stderr if err or Console.leaves_stdout_alone else sys.stdout
    text = one_line(text)
    indent = max(width, len(label) + 1 if label else 0)
    padding = " " * (indent - len(label))
    if is_terminal(stream):  # a log keeps one line for one message
        room = max(20, columns() - indent)
        if len(text) > room:
            text = ("\n" + " " * indent).join(textwrap.wrap(text, room, break_long_words=False, break_on_hyphens=False))
        if tone and label and _has_colour():
            label = f"\x1b[1;{_COLOURS[tone]}m{label}\x1b[0m"
    echo(f"{label}{padding}{text}".rstrip(), err=err)


def _has_colour() -> bool:
    """Windows' old console would print the codes."""
    understands_codes = os.name != "nt" or "WT_SESSION" in os.environ or "TERM" in os.environ
    return understands_codes and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"
