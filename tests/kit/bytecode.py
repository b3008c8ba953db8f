"""Spares the tool's `compileall` child from compiling the same hook in every test, which is a fifth of a first run.

That child still runs, and finds most of the bytecode up to date. The modules that record a program are left to it, so
that tests see whether it did its job. Runs that are not forked get no such help.
"""

import marshal
import struct
from contextlib import suppress
from importlib.util import MAGIC_NUMBER, cache_from_source
from pathlib import Path

from setup_tool import user_python

_COMPILED = {}  # by source
for _path in Path(user_python.__file__).with_name("imprint_runtime").rglob("*.py"):
    if _path.parent.name != "record":
        _COMPILED[_path.read_bytes()] = marshal.dumps(compile(_path.read_bytes(), _path, "exec"))


def write_before_compileall(event, arguments):
    """An audit hook."""
    if event != "subprocess.Popen" or "compileall" not in arguments[1]:
        return
    for folder in map(Path, arguments[1]):
        if folder.name == "imprint_runtime":
            for path in folder.rglob("*.py"):
                with suppress(OSError, KeyError):
                    _write(path)


def _write(path):
    code, status, bytecode = _COMPILED[path.read_bytes()], path.stat(), Path(cache_from_source(path))
    bytecode.parent.mkdir(exist_ok=True)
    with bytecode.open("xb") as file:
        file.write(MAGIC_NUMBER + struct.pack("<3L", 0, int(status.st_mtime) % 2**32, status.st_size) + code)
