"""Runs the linters, the tests and the audit of the shipped locks. With arguments, runs only pytest with them."""

import os
import subprocess
import sys

from toolenv import ROOT, tool_python

EVERYTHING = [
    ["-m", "ruff", "check", "."],
    ["-m", "ruff", "format", "--check", "."],
    ["-m", "mypy", "--platform", "linux"],
    ["-m", "mypy", "--platform", "win32"],
    ["-c", "from importlinter.cli import lint_imports_command as main; main()", "--no-cache"],
    ["-m", "setup_tool", "audit", "--locks", "locks"],
    ["-m", "compileall", "-q", "setup_tool"],  # children that may not write bytecode would compile it each time
    ["-m", "pytest", "-q", "-n", str((os.cpu_count() or 1) + 1), "--dist", "worksteal"],
]


def has_room_in_memory(folder: str) -> bool:
    if sys.platform != "linux" or not os.access(folder, os.W_OK):
        return False
    disk = os.statvfs(folder)
    return disk.f_bavail * disk.f_frsize > 4e9 and not disk.f_flag & os.ST_NOEXEC


python = tool_python("test")
# The tests make and delete many small files. Those for a real GPU need tens of gigabytes, and have arguments.
if not sys.argv[1:] and has_room_in_memory("/dev/shm"):
    os.environ.setdefault("TMPDIR", "/dev/shm")
for step in [["-m", "pytest", *sys.argv[1:]]] if sys.argv[1:] else EVERYTHING:
    print("$ python", *step, flush=True)
    if code := subprocess.call([python, *step], cwd=ROOT):
        sys.exit(code)
