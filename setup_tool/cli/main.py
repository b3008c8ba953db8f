"""The entry point, and the one place where an exception becomes a message and an exit code."""

import io
import os
import sys
from typing import NoReturn

import click

from ..errors import SetupError
from . import signals
from .commands import cli
from .console import Console


def main() -> NoReturn:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):  # a legacy code page cannot spell every path
            stream.reconfigure(errors="backslashreplace")
    try:
        signals.install()
        sys.exit(cli.main(prog_name="imprint-setup", standalone_mode=False, windows_expand_args=False))
    except signals.Interrupted:
        _fail(
            SetupError(
                "interrupted", "Interrupted. Nothing is left half done.", "Run again to go on: downloads resume."
            )
        )
    except click.UsageError as error:
        command = error.ctx.command_path if error.ctx else "imprint-setup"
        _fail(SetupError("usage", error.format_message(), f"See `{command} --help`."))
    except SetupError as error:
        _fail(error)
    except Exception as error:
        fix = "Please report it, with the output of the same command with -v."
        if {"-v", "--verbose"} & set(sys.argv):
            import traceback

            fix = f"Please report it.\n{traceback.format_exc()}"
        _fail(SetupError("internal_error", f"imprint-setup has a bug: {error!r}.", fix))


def _fail(error: SetupError) -> NoReturn:
    # Not from click: it may have given up before it came to --json.
    as_json = "--json" in sys.argv or os.environ.get("IMPRINT_JSON", "").lower() in ("1", "true", "yes", "on", "t", "y")
    Console(as_json).fail(error)
    sys.exit({"usage": 2, "interrupted": 130}.get(error.code, 1))
