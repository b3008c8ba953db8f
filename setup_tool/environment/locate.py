"""Which environment a command is about."""

import os
import shutil
import sys
from pathlib import Path

import msgspec

from ..errors import SetupError, file_errors
from ..options import Options
from ..target.describe import HOME
from .interpreter import Interpreter, describe

UNFINISHED = "creating"  # in the home folder, until a new environment has its first runtime


class Environment(msgspec.Struct, frozen=True):
    root: Path
    home: Path  # our records, the file lock and swaps
    python: Interpreter  # for an environment that does not exist yet, the one it will be made from
    exists: bool

    @property
    def unfinished(self) -> bool:
        return (self.home / UNFINISHED).exists()

    def require(self) -> None:
        if not self.exists:
            raise SetupError(
                "no_environment",
                f"There is no environment at {self.root}.",
                "Run `imprint-setup` to create it, or name another with --venv or --python.",
            )


def locate(options: Options) -> Environment:
    if options.python:
        name = str(options.python)  # on Windows, which() takes no Path before Python 3.12
        python = describe(os.path.abspath(name if os.path.exists(name) else shutil.which(name) or name))
        return Environment(Path(python.prefix), Path(python.home), python, exists=True)
    root = Path(os.path.abspath(options.venv or os.environ.get("VIRTUAL_ENV") or ".venv"))
    with file_errors(root):
        entries = os.listdir(root) if root.exists() else []
        # In this order: a run that is creating the environment writes the marker before pyvenv.cfg.
        if "pyvenv.cfg" in entries and not (root / HOME / UNFINISHED).exists():
            return Environment(root, root / HOME, describe(venv_python(root)), exists=True)
    if entries and HOME not in entries:
        raise SetupError(
            "not_an_environment",
            f"{root} holds other files and is not a virtual environment.",
            "Give --venv a new or empty folder. For conda or a system Python, use --python.",
        )
    return Environment(root, root / HOME, describe(sys.executable), exists=False)


def venv_python(root: Path) -> str:
    return str(root / ("Scripts/python.exe" if os.name == "nt" else "bin/python"))
