"""The entry point, and the one place where an exception becomes a message and an exit code."""

import gc
import io
import os
import sys
from typing import Any, NoReturn

from .._plumbing import signals
from ..errors import SetupError
from ..install.memo import Memo, our_arguments
from . import render
from .console import Console, discard_unwritten


def main() -> NoReturn:
    if sys.getfilesystemencoding() == "ascii":  # a stored path such as "données" could not be opened
        arguments = [word for word in sys.orig_argv[1:] if word != "-Xutf8=0"]
        os.execv(sys.executable, [sys.executable, "-Xutf8", *arguments])
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):  # a legacy code page cannot spell every path
            stream.reconfigure(errors="backslashreplace")
    try:
        signals.install()
        code = _run()
    except signals.Interrupted:
        fix = "Run again to go on. What was downloaded is kept."
        code = _fail(SetupError("interrupted", "Interrupted. Nothing is left half done.", fix))
    except SetupError as error:
        code = _fail(error)
    except Exception as error:
        code = _fail(_bug(error))
    if Console.lost_output and code == 0:
        message = f"The command finished, but its output could not be written: {Console.lost_output.strerror}."
        code = _fail(SetupError("disk_full", message, "Free some space, and run it again."))
    discard_unwritten()
    gc.freeze()  # or Python would spend a tenth of a second looking for garbage on its way out
    sys.exit(code)


def _run() -> int:
    gc.set_threshold(50_000)  # importing makes many objects, and no garbage
    memo = Memo.of_command_line()
    reply = None if "_IMPRINT_SETUP_COMPLETE" in os.environ else memo.recall()
    if not reply:
        from .app import run_command

        reply = run_command(memo)
    return reply if isinstance(reply, int) else _answer(reply)


def _answer(reply: dict[str, Any]) -> int:
    """Ends a run, `status` or `run`, whether its reply is new or repeated."""
    console, document, require_gpu = Console(**reply["console"]), reply["document"], reply["require_gpu"]
    not_tuned = document["not_tuned"]
    if "command_starts_at" in reply:
        Console.leaves_stdout_alone = True
        console.quiet |= not (document["changed"] or document["smoke_tested"] or console.verbose)
    code = (render.show_packages if reply.get("freeze") else render.show)(console, document, require_gpu)
    if not_tuned:
        console.warn("--require-tuned was given.", not_tuned["message"], not_tuned["fix"], f"[{not_tuned['code']}]")
        return render.NO_GPU
    if code != render.OK or "command_starts_at" not in reply:
        return code

    from ..environment.launch import Activation, become

    activation = Activation(*reply["activation"])
    variables = activation.variables()
    if require_gpu:
        variables["IMPRINT_STRICT"] = "1"
    if reply["require_tuned"]:
        variables["IMPRINT_REQUIRE_TUNED"] = "1"
    return become(activation.resolved(sys.argv[reply["command_starts_at"] :], variables), variables)


def _bug(error: Exception) -> SetupError:
    import traceback

    from .._plumbing.redaction import hide_addresses

    fix = "Please report it, with the output of the same command with -v."
    if {"-v", "--verbose"} & set(our_arguments()):
        fix = f"Please report it.\n{hide_addresses(traceback.format_exc())}"
    return SetupError("internal_error", f"imprint-setup has a bug: {hide_addresses(repr(error))}.", fix)


def _fail(error: SetupError) -> int:
    # Not from click: it may have given up before it came to --json.
    variable = os.environ.get("IMPRINT_JSON", "").lower()
    as_json = "--json" in our_arguments() or variable in ("1", "true", "yes", "on", "t", "y")
    Console(as_json).fail(error)
    return {"usage": 2, "interrupted": 130}.get(error.code, 1)
