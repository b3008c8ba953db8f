"""Which environment a command is about."""

import os
import shutil
import sys
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from .._plumbing.children import Child
from .._plumbing.words import quoted
from ..errors import SetupError, file_errors
from ..options import Options
from ..target.describe import HOME
from .interpreter import Interpreter, describe

UNFINISHED = "creating"  # in the home folder, until a new environment has its first runtime


@dataclass(frozen=True)
class Environment:
    root: Path
    home: Path  # our records, the file lock, overlays and swaps
    python: Interpreter  # for an environment that does not exist yet, the one it will be made from
    exists: bool
    config_stamp: tuple[int, int] | None = None  # of a virtual environment's pyvenv.cfg, when it was located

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
    """The environment of a command that changes it.

    Where the user is plainly at work in another, ./.venv is not made unasked.
    """
    if names_none(options) and (other := _conda_python(even_base=False) or _poetry_python()):
        raise SetupError(
            "environment_unclear",
            "There is no ./.venv, and this shell or project has an environment of its own.",
            f"To set that one up, run `imprint-setup --python {quoted(other)}`. For a new one, add `--venv .venv`.",
        )
    return locate_named(options)


def locate_to_look(options: Options) -> Environment:
    """The environment of a command that only looks.

    With no environment named, it takes the Python that the user would run.
    """
    if names_none(options):
        active = _conda_python(even_base=False) or _poetry_python() or _conda_python(even_base=True)
        for python in filter(None, [active, shutil.which("python"), shutil.which("python3")]):
            with suppress(SetupError):
                return _of_interpreter(python)
    return locate_named(options)


def locate_named(options: Options) -> Environment:
    if options.python and not options.venv:
        return _of_interpreter(str(options.python))
    root = Path(os.path.abspath(options.venv or os.environ.get("VIRTUAL_ENV") or ".venv"))
    with file_errors(root):
        entries = os.listdir(root) if root.exists() else []
        # In this order: a run that is creating the environment writes the marker before pyvenv.cfg.
        exists = "pyvenv.cfg" in entries and not (root / HOME / UNFINISHED).exists()
    if not exists and entries and HOME not in entries:
        raise SetupError(
            "not_an_environment",
            f"{root} holds other files and is not a virtual environment.",
            "Give --venv a new or empty folder. For conda or a system Python, use --python.",
        )
    wanted = _of_interpreter(str(options.python)).python if options.python else None
    if not exists:
        return Environment(root, root / HOME, wanted or describe(sys.executable), exists=False)
    python = describe(venv_python(root))
    if wanted and wanted.version != python.version:
        message = f"{root} exists, and has Python {python.version}, not {wanted.version}."
        raise SetupError("usage", message, "Leave out --python, or give --venv a new folder.")
    return Environment(root, root / HOME, python, True, config_stamp(root))


def config_stamp(root: Path) -> tuple[int, int] | None:
    """Changes when the environment is made again. None if there is none, or it is not a virtual one."""
    try:
        status = (root / "pyvenv.cfg").stat()
    except OSError:
        return None
    return status.st_size, status.st_mtime_ns


def venv_python(root: Path) -> str:
    return str(root / ("Scripts/python.exe" if os.name == "nt" else "bin/python"))


def _of_interpreter(name: str) -> Environment:
    python = describe(os.path.abspath(name if os.path.isfile(name) else shutil.which(name) or name))
    return Environment(Path(python.prefix), Path(python.home), python, True, config_stamp(Path(python.prefix)))


def names_none(options: Options) -> bool:
    return not (options.venv or options.python or os.environ.get("VIRTUAL_ENV") or os.path.exists(".venv"))


def _conda_python(*, even_base: bool) -> str | None:
    """Many shells have conda's base environment active without their user meaning to work in it."""
    prefix = os.environ.get("CONDA_PREFIX")
    if not prefix or (os.environ.get("CONDA_DEFAULT_ENV") == "base" and not even_base):
        return None
    python = os.path.join(prefix, "python.exe" if os.name == "nt" else "bin/python")
    return python if os.path.isfile(python) else None


def _poetry_python() -> str | None:
    poetry = shutil.which("poetry") if os.path.isfile("poetry.lock") else None
    if poetry is None:
        return None
    with suppress(OSError):
        python = Child([poetry, "env", "info", "--executable"], timeout=60).wait().text.strip()
        if os.path.isfile(python):
            return python
    return None
