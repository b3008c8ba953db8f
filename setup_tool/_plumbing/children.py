"""Runs every child process: with a deadline that holds, and with nothing left behind."""

import json
import os
import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple, Self

from .. import target

# Makes `target/` importable under a name of its own, without putting our packages on the child's path.
_BOOTSTRAP = (
    "import sys;p=sys.modules['_imprint']=type(sys)('_imprint');p.__path__=[sys.argv[1]];"
    "__import__('_imprint.protocol').protocol.serve(*sys.argv[2:])"
)


class Finished(NamedTuple):
    output: bytes
    code: int | None  # None when the deadline passed

    @property
    def text(self) -> str:
        return self.output.replace(b"\0", b"").decode(errors="replace")

    def reply(self) -> Any:
        """The last whole reply of a child from `target/`, or None. Whatever else it printed is ignored."""
        for line in reversed(self.output.splitlines()):
            _, mark, document = line.partition(target.MARK.encode())
            if mark:
                with suppress(ValueError):
                    return json.loads(document)
        return None


class Child:
    """Starts at once, so that several can run side by side. Leaving the `with` block ends it."""

    def __init__(
        self,
        command: Sequence[str],
        timeout: float,
        *,
        env: Mapping[str, str] | None = None,
        cwd: str | os.PathLike[str] | None = None,
        with_stderr: bool = False,
        listens: bool = False,
    ) -> None:
        """With `listens`, the child's stdin is a pipe, to which `tell` writes."""
        self._timeout, self._listens = timeout, listens
        self._deadline = time.monotonic() + timeout
        self._chunks: deque[bytes] = deque(maxlen=256)  # a child that floods its output keeps only the end
        self._process = subprocess.Popen(
            command,
            bufsize=0,
            stdin=subprocess.PIPE if listens else subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT if with_stderr else subprocess.DEVNULL,
            env=env,
            cwd=cwd,
            creationflags=getattr(subprocess, "CREATE_NO_WINDOW", 0),
        )
        # A daemon thread, because a child stuck in the driver survives any kill and never closes its pipe.
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._process.poll() is None:
            self._kill()
        if self._process.stdin:
            self._process.stdin.close()

    @property
    def is_listening(self) -> bool:
        """Whether the child is running, and `tell` has not been called yet."""
        return self._listens and self._process.poll() is None

    def tell(self, line: str) -> None:
        """Writes a line to stdin, and restarts the timeout. A thread writes, so a hung child cannot block us."""
        self._listens = False
        self._deadline = time.monotonic() + self._timeout
        threading.Thread(target=self._write, args=[f"{line}\n".encode()], daemon=True).start()

    def wait(self) -> Finished:
        with self:
            while self._reader.is_alive() and self._process.poll() is None and self._time_left():
                self._reader.join(0.1)
            while self._process.poll() is None and self._time_left():
                time.sleep(0.001)  # Popen.wait() with a timeout sleeps for up to 50 ms at a time
            code = self._process.poll()
        self._reader.join(0.5)
        return Finished(b"".join(self._chunks.copy()), code)

    def _time_left(self) -> float:
        return max(0.0, self._deadline - time.monotonic())

    def _read(self) -> None:
        assert self._process.stdout
        with self._process.stdout as pipe:
            while chunk := pipe.read(1 << 16):
                self._chunks.append(chunk)

    def _write(self, data: bytes) -> None:
        assert self._process.stdin
        with suppress(OSError, ValueError):  # it has ended, which `wait` reports
            while data:
                data = data[self._process.stdin.write(data) :]

    def _kill(self) -> None:
        import psutil

        with suppress(psutil.Error):
            for descendant in psutil.Process(self._process.pid).children(recursive=True):
                with suppress(psutil.Error):
                    descendant.kill()
        with suppress(OSError, subprocess.TimeoutExpired):
            self._process.kill()
            self._process.wait(1)


def ask(
    python: str,
    module: str,
    request: Mapping[str, Any],
    timeout: float,
    *,
    flags: Sequence[str] = (),
    env: Mapping[str, str] | None = None,
    listens: bool = False,
) -> Child:
    """Run `target/<module>.py` in `python`, isolated from the caller's folder and PYTHON* variables."""
    folder = os.path.dirname(target.__file__)
    utf8 = f"-Xutf8={sys.flags.utf8_mode}"  # or it could spell a path in another way than we do
    command = [python, "-I", utf8, *flags, "-c", _BOOTSTRAP, folder, module, json.dumps(request)]
    return Child(command, timeout, env={**os.environ, "ORT_DISABLE_TELEMETRY": "1", **(env or {})}, listens=listens)
