"""Results go to stdout. Progress, warnings and errors go to stderr."""

from __future__ import annotations

import errno
import json
import os
import shutil
import sys
import textwrap
import time
from typing import TYPE_CHECKING, Any, Self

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

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._end_download()

    @property
    def shows_rows_to_a_person(self) -> bool:
        are_terminals = all(stream and stream.isatty() for stream in (sys.stdout, sys.stderr))
        return are_terminals and not (self.as_json or self.quiet)

    def has_room_for(self, columns: int) -> bool:
        """Whether a line of the result can be that long without being wrapped."""
        return not (sys.stdout and sys.stdout.isatty()) or columns <= _columns()

    def document(self, document: dict[str, Any]) -> None:
        if self.as_json:
            echo(json.dumps(document, indent=2))

    def line(self, text: str = "", label: str = "", tone: str | None = None, width: int = 0) -> None:
        """A line of the result. Long ones wrap under their own start, after the label."""
        self._end_download()
        if not (self.as_json or (self.quiet and tone != "error")):
            _write(text, label, tone, width, err=False)

    def warn(self, *parts: str | None) -> None:
        self._end_download()
        _write(sentences(*parts), "warning:", "warning", 0, err=True)

    def fail(self, error: SetupError) -> None:
        _write(error.message, "error:", "error", 0, err=True)
        for line in error.fix.splitlines():
            _write(line, "", None, len("error: "), err=True)
        self.document(error.to_dict())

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
        if sys.stderr and sys.stderr.isatty() and os.environ.get("TERM") != "dumb":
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


def _write(text: str, label: str, tone: str | None, width: int, *, err: bool) -> None:
    stream = sys.stderr if err or Console.leaves_stdout_alone else sys.stdout
    text = one_line(text)
    indent = max(width, len(label) + 1 if label else 0)
    padding = " " * (indent - len(label))
    if stream and stream.isatty():  # a log keeps one line for one message
        room = max(20, _columns() - indent)
        if len(text) > room:
            text = ("\n" + " " * indent).join(textwrap.wrap(text, room, break_long_words=False, break_on_hyphens=False))
        if tone and label and _has_colour():
            label = f"\x1b[1;{_COLOURS[tone]}m{label}\x1b[0m"
    echo(f"{label}{padding}{text}".rstrip(), err=err)


def _columns() -> int:
    return min(shutil.get_terminal_size().columns, 120) - 1


def _has_colour() -> bool:
    """Windows' old console would print the codes."""
    understands_codes = os.name != "nt" or "WT_SESSION" in os.environ or "TERM" in os.environ
    return understands_codes and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"
