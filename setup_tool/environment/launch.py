"""Runs a user's command in an environment. Its streams are its own, and so are the signals that stop it."""

import os
import shutil
import signal
import stat
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path

from .._plumbing import signals
from .._plumbing.words import quoted
from ..errors import SetupError
from .locate import Environment

_STOPS_BEFORE_A_KILL = 3
_WINDOWS_CONTROL_C = 0xC000013A
_ENDED_BY_A_STOP = (-signal.SIGINT, -signal.SIGTERM, 128 + signal.SIGINT, 128 + signal.SIGTERM, _WINDOWS_CONTROL_C)


@dataclass(frozen=True)
class Ended:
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


def active_variables(environment: Environment, data_dir: Path) -> dict[str, str]:
    """Our own variables, as activating the environment would change them."""
    python = environment.python
    folders = dict.fromkeys([os.path.dirname(python.executable), python.scheme["scripts"]])
    variables = {**os.environ, "PATH": os.pathsep.join([*folders, os.environ.get("PATH", os.defpath)])}
    variables.pop("VIRTUAL_ENV", None)
    if python.is_venv:
        variables["VIRTUAL_ENV"] = str(environment.root)
        variables.pop("PYTHONHOME", None)
    if data_dir != environment.home or "IMPRINT_DATA_DIR" in variables:
        variables["IMPRINT_DATA_DIR"] = str(data_dir)
    return variables


def resolved(command: Sequence[str], environment: Environment, variables: Mapping[str, str]) -> list[str]:
    """The command with its program's full path. `python`, and a script's name, mean the environment's interpreter."""
    name, python = command[0], environment.python.executable
    if name in ("python", "python3"):
        return [python, *command[1:]]
    if name.endswith(".py") and os.path.isfile(name):
        return [python, *command]
    if name.endswith(".ipynb") and os.path.isfile(name):
        fix = f"Give `jupyter execute {quoted(name)}` as the command."
        raise SetupError("command_missing", f"{name!r} is a notebook.", fix)
    program = shutil.which(name, path=variables["PATH"])
    if program is None and "=" in name:
        message = f"{name!r} sets a variable, which only a shell understands."
        raise SetupError("command_missing", message, "Put it before `imprint-setup`, and the command gets it too.")
    if program is None:
        message = f"{name!r} is no script here, and no program in {environment.root} or on PATH."
        raise SetupError("command_missing", message, "Give the command as you would type it, after `--`.")
    return [program, *command[1:]]


def can_use_up_stdin() -> bool:
    """Whether stdin is a pipe or a file, which only the first of two commands gets to read."""
    try:
        return not stat.S_ISCHR(os.fstat(0).st_mode)
    except OSError:  # it is closed
        return False


def run(command: Sequence[str], variables: Mapping[str, str], *, stdout_to_stderr: bool = False) -> Ended:
    """Waits for the command to end. A request to stop is for the command; the third kills it."""
    with signals.collected() as stops, _Witness() as witness:
        started = time.monotonic()
        try:
            # The descriptors that we inherited are the command's too, as a shell's `<(...)` is. Our own never pass.
            stdout = sys.stderr if stdout_to_stderr else None
            process = subprocess.Popen(command, env=variables, stdout=stdout, close_fds=False)
        except OSError as error:
            message = f"{command[0]} could not be started: {error.strerror}."
            raise SetupError("command_missing", message, "Check that it runs by itself.") from None
        handled = 0
        while process.poll() is None:
            if handled < len(stops):
                handled += 1
                if handled >= _STOPS_BEFORE_A_KILL:
                    process.kill()
                elif not witness.got_it_too():
                    process.send_signal(stops[handled - 1])
            time.sleep(0.005)
        seconds = time.monotonic() - started
    if getattr(signal, "SIGHUP", None) in stops:  # nobody is left to read a result
        raise signals.Interrupted
    return Ended(process.returncode, seconds, bool(stops) or process.returncode in _ENDED_BY_A_STOP)


class _Witness(ExitStack):
    """Tells whether a signal went to our whole process group, as a terminal's does, or to this process alone.

    In the first case the command has it already, and many servers take a second one as an order to quit at once.
    The witness is an idle child that any such signal ends.
    """

    def __init__(self) -> None:
        super().__init__()
        self._process = self._start()

    def got_it_too(self) -> bool:
        if self._process is None:
            return True
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(0.3)
            self._process = self._start()
            return True
        return False

    def _start(self) -> "subprocess.Popen[bytes] | None":
        if os.name == "nt":  # its console tells every process
            return None
        command = [sys.executable, "-I", "-S", "-c", "import os; os.read(0, 1)"]
        return self.enter_context(subprocess.Popen(command, stdin=subprocess.PIPE, stderr=subprocess.DEVNULL))
