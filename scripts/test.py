"""Runs ruff, mypy, the tests and the audit of the shipped locks. With arguments, runs only pytest with them."""

import os
import subprocess
import sys

from toolenv import ROOT, tool_python

EVERYTHING = [
    ["ruff", "check", "."],
    ["ruff", "format", "--check", "."],
    ["mypy", "--platform", "linux"],
    ["mypy", "--platform", "win32"],
    ["setup_tool", "audit", "--locks", "locks"],
    ["pytest", "-q", "-n", str((os.cpu_count() or 1) + 1), "--dist", "worksteal"],
]

python = tool_python("test")
for step in [["pytest", *sys.argv[1:]]] if sys.argv[1:] else EVERYTHING:
    print("$", *step, flush=True)
    if code := subprocess.call([python, "-m", *step], cwd=ROOT):
        sys.exit(code)
