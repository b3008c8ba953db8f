"""The checkout's own environment, `.tool`, which the other scripts make on first use."""

import hashlib
import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]


def tool_python(extra: str = "") -> str:
    """A Python that has this checkout installed, with `extra`."""
    if sys.version_info < (3, 11):  # noqa: UP036
        sys.exit("imprint-setup needs Python 3.11 or later.")
    folder = ROOT / ".tool"
    python = folder / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
    wanted = f"{ROOT}[{extra}]" if extra else str(ROOT)
    project = hashlib.sha256(str(ROOT).encode() + (ROOT / "pyproject.toml").read_bytes()).hexdigest()[:12]
    stamp = folder / f"installed-{project}-{extra}"
    is_installed = any(folder.glob(f"{stamp.name}*"))  # with no extra, an install with any will do
    if not (is_installed and python.exists()):
        print("Installing imprint-setup into .tool (once)", file=sys.stderr)
        for command in ([sys.executable, "-m", "venv", folder], [python, "-m", "pip", "install", "-q", "-e", wanted]):
            run = subprocess.run(list(map(str, command)), stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
            if run.returncode:
                sys.exit(f"{run.stdout.decode(errors='replace')}\nCould not set up {folder}; see above.")
        stamp.touch()
    return str(python)
