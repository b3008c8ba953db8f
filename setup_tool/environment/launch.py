"""Runs a user's command in an environment. Its streams are its own, and so are the signals that stop it.

`run` needs this when there is nothing to do, so it imports next to nothing.
"""

import os
import shutil
import signal
import stat
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import NamedTuple

from .._plumbing import children, signals
from .._plumbing.words import quoted
from ..errors import SetupError

_STOPS_BEFORE_A_KILL = 3
_WINDOWS_CONTROL_C = 0xC000013A
_ENDED_BY_A_STOP = (-signal.SIGINT, -signal.SIGTERM, 128 + signal.SIGINT, 128 + signal.SIGTERM, _WINDOWS_CONTROL_C)


def means_python(name: str) -> bool:
    """Whether a command's first word stands for the environment's Python."""
    return name in ("python", "python3") or (name.endswith(".py") and os.path.isfile(name))


class Activation(NamedTuple):
    root: str
    python: str
    changes: dict[str, str | None]  # that activating the environment makes to our variables; None unsets one
    is_a_scripts: bool

    def variables(self) -> dict[str, str]:
        return {name: value for name, value in {**os.environ, **self.changes}.items() if value is not None}

    def resolved(self, command: Sequence[str], variables: Mapping[str, str]) -> list[str]:
        """The command with its program's full path. `python`, and a script's name, mean the environment's Python."""
        name = command[0]
        if means_python(name):
            arguments = command if name.endswith(".py") else command[1:]
            if arguments and arguments[0].endswith(".py") and not os.path.isfile(arguments[0]):
                raise SetupError("command_missing", f"There is no script {arguments[0]}.", "Check its path.")
            uv = shutil.which("uv") if self.is_a_scripts else None  # which installs what the script has come to need
            return [uv, "run", "--quiet", "--script", *arguments] if uv else [self.python, *arguments]
        if name.endswith(".ipynb"):
            fix = f"Give `jupyter execute {quoted(name)}` as the command."
            raise SetupError("command_missing", f"{name!r} is a notebook.", fix)
        program = shutil.which(name, path=variables["PATH"])
        if program is None:
            message = f"{name!r} is no Python script here, and no executable program in {self.root} or on PATH."
            fix = (
                "After `--`, start with a program, such as `python` or `./serve.sh`. Set variables before our command."
            )
            raise SetupError("command_missing", message, fix)
        return [program, *command[1:]]


class Ended(NamedTuple):
    code: int
    seconds: float
    was_stopped: bool  # by Ctrl-C or SIGTERM

    @property
    def has_failed(self) -> bool:
        return self.code != 0 and not self.was_stopped

    @property
    def in_words(self) -> str:
        if -self.code in list(signal.Signals):
            return f"the signal {signal.Signals(-self.code).name}"
        return f"exit code {self.code}"


def become(command: Sequence[str], variables: Mapping[str, str]) -> int:
    """Replaces this process with the command. Windows cannot, so there it waits, and returns the exit code."""
    try:
        if sys.platform != "win32":
            signals.as_at_the_start()
            os.execve(command[0], list(command), variables)
        with signals.collected():  # the console tells the command too, and it decides
            process = subprocess.Popen(command, env=variables, close_fds=False)
            children.end_with_us(process.pid)
            code = process.wait()
    except OSError as error:
        raise _not_started(command, error) from None
    return code - 2**32 if code >= 2**31 else code  # a crash's code, as `sys.exit` takes it


def can_use_up_stdin() -> bool:
    """Whether stdin is a pipe or a file, which only the first of two commands gets to read."""
    try:
        return not stat.S_ISCHR(os.fstat(0).st_mode)
    except OSError:  # it is closed
        return False


def run(command: Sequence[str], variables: Mapping[str, str], *, stdout_to_stderr: bool = False) -> Ended:
    """Waits for the command to end. A request to stop is for the command; the third kills it."""
    with signals.collected() as stops, ExitStack() as stack:
        witness, started = _start_witness(stack), time.monotonic()
        try:
            # The descriptors that we inherited are the command's too, as a shell's `<(...)` is. Our own never pass.
            stdout = sys.stderr if stdout_to_stderr else None
            process = subprocess.Popen(command, env=variables, stdout=stdout, close_fds=False)
        except OSError as error:
            raise _not_started(command, error) from None
        handled = 0
        while process.poll() is None:
            if handled < len(stops):
                handled += 1
                if handled >= _STOPS_BEFORE_A_KILL:
                    process.kill()
                elif witness:
                    try:
                        witness.wait(0.3)
                        witness = _start_witness(stack)
                    except subprocess.TimeoutExpired:
                        process.send_signal(stops[handled - 1])
            time.sleep(0.005)
        seconds = time.monotonic() - started
    if getattr(signal, "SIGHUP", None) in stops:  # nobody is left to read a result
        raise signals.Interrupted
    return Ended(process.returncode, seconds, bool(stops) or process.returncode in _ENDED_BY_A_STOP)


def _not_started(command: Sequence[str], error: OSError) -> SetupError:
    message = f"{command[0]} could not be started: {error.strerror}."
    return SetupError("command_missing", message, "Check that it runs by itself.")


def _start_witness(stack: ExitStack) -> "subprocess.Popen[bytes] | None":
    """An idle child, which ends if a signal goes to our whole process group, as a terminal's does.

    The command then has that signal already, and many servers take a second one as an order to quit at once.
    """
    if os.name == "nt":  # its console tells every process
        return None
    command = [sys.executable, "-I", "-S", "-c", "import os; os.read(0, 1)"]
    return stack.enter_context(subprocess.Popen(command, stdin=subprocess.PIPE, stderr=subprocess.DEVNULL))
