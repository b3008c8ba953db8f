"""Runs every child process: with a deadline that holds, and with nothing left behind."""

import json
import os
import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from typing import Any, NamedTuple

from .. import user_python
from .threads import Stop

# Makes `user_python/` importable under a name of its own, without putting our packages on the child's path.
_BOOTSTRAP = (
    "import sys;p=sys.modules['_imprint']=type(sys)('_imprint');p.__path__=[sys.argv[1]];"
    "__import__('_imprint.protocol').protocol.serve(*sys.argv[2:])"
)
_EXTENDED_LIMITS = 9
_KILL_ON_CLOSE, _SILENT_BREAKAWAY = 0x2000, 0x1000  # with the second, what the child starts is its own business
_SET_QUOTA_AND_TERMINATE = 0x0101


class Finished(NamedTuple):
    output: bytes
    code: int | None  # None when the deadline passed

    @property
    def text(self) -> str:
        return self.output.replace(b"\0", b"").decode(errors="replace")

    def reply(self) -> Any:
        """The last whole reply of a child from `user_python/`, or None. Whatever else it printed is ignored."""
        for line in reversed(self.output.splitlines()):
            _, mark, document = line.partition(user_python.MARK.encode())
            if mark:
                with suppress(ValueError):
                    return json.loads(document)
        return None


class Child(AbstractContextManager["Child"]):
    """Starts at once, so that several can run side by side. Leaving the `with` block ends it."""

    def __init__(
        self,
        command: Sequence[str],
        timeout: float,
        *,
        env: Mapping[str, str] | None = None,
        cwd: str | os.PathLike[str] | None = None,
        with_stderr: bool = False,
    ) -> None:
        self._deadline = time.monotonic() + timeout
        self._chunks: deque[bytes] = deque(maxlen=256)  # a child that floods its output keeps only the end
        self._process = subprocess.Popen(
            command,
            bufsize=0,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT if with_stderr else subprocess.DEVNULL,
            env=env,
            cwd=cwd,
            creationflags=getattr(subprocess, "CREATE_NO_WINDOW", 0),
        )
        # A daemon thread, because a child stuck in the driver survives any kill and never closes its pipe.
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    def __exit__(self, *_: object) -> None:
        if self._process.poll() is not None:
            return
        import psutil

        with suppress(psutil.Error):
            for descendant in psutil.Process(self._process.pid).children(recursive=True):
                with suppress(psutil.Error):
                    descendant.kill()
        with suppress(OSError, subprocess.TimeoutExpired):
            self._process.kill()
            self._process.wait(1)

    def wait(self, stop: Stop | None = None) -> Finished:
        with self:
            while self._process.poll() is None and time.monotonic() < self._deadline:
                if stop:
                    stop.check()
                self._reader.join(0.1)  # Popen.wait() with a timeout would notice its end up to 50 ms late
                time.sleep(0.001)
            code = self._process.poll()
        self._reader.join(0.5)
        return Finished(b"".join(self._chunks.copy()), code)

    def _read(self) -> None:
        assert self._process.stdout
        with self._process.stdout as pipe:
            while chunk := pipe.read(1 << 16):
                self._chunks.append(chunk)


def ask(
    python: str,
    function: str,
    request: Mapping[str, Any],
    timeout: float,
    *,
    flags: Sequence[str] = (),
    env: Mapping[str, str] | None = None,
    is_long_lived: bool = False,
) -> Child:
    """Calls `module.function` of `user_python/` in `python`, apart from the caller's folder and PYTHON* variables."""
    folder = os.path.dirname(user_python.__file__)
    utf8 = f"-Xutf8={sys.flags.utf8_mode}"  # or it could spell a path in another way than we do
    command = [python, "-I", utf8, *flags, "-c", _BOOTSTRAP, folder, function, json.dumps(request)]
    if is_long_lived:  # it then ends by itself if we are killed
        command.append(str(os.getpid()))
    return Child(command, timeout, env={**os.environ, "ORT_DISABLE_TELEMETRY": "1", **(env or {})})


def end_with_us(pid: int) -> None:
    """Has Windows end that process if this one is killed. If it refuses, the process just goes on."""
    if sys.platform != "win32":
        return
    import ctypes

    kernel = ctypes.WinDLL("kernel32")
    kernel.CreateJobObjectW.restype = kernel.OpenProcess.restype = ctypes.c_void_p
    job = ctypes.c_void_p(kernel.CreateJobObjectW(None, None))  # closed when this process ends
    limits = (ctypes.c_uint32 * 36)()  # a JOBOBJECT_EXTENDED_LIMIT_INFORMATION
    limits[4] = _KILL_ON_CLOSE | _SILENT_BREAKAWAY  # its LimitFlags
    kernel.SetInformationJobObject(job, _EXTENDED_LIMITS, limits, ctypes.sizeof(limits))
    kernel.AssignProcessToJobObject(job, ctypes.c_void_p(kernel.OpenProcess(_SET_QUOTA_AND_TERMINATE, False, pid)))
