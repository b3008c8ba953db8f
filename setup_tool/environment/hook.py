"""Our own files in site-packages: `imprint_runtime`, and the start-up hook.

No package owns them, so `pip freeze` does not list them and `uv sync` does not remove them.
"""

import hashlib
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from .. import user_python
from .._plumbing import reads
from .._plumbing.children import Child
from .locate import Environment

_SOURCE = Path(user_python.__file__).parent
PACKAGE = "imprint_runtime"
AUTOLOAD = "imprint_autoload.py"
PTH = "imprint_runtime.pth"
_RELEASE = "release_" + "[0-9a-f]" * 12  # the names of the subpackages with each release's modules
_INIT = '''\
"""Lets a program use the ONNX Runtime that imprint-setup proved."""

from .{release} import *
from .{release} import importing
'''
# Releases up to 0.3.0 wrote their modules straight into the package. Only `uninstall` needs to know them.
_LOOSE_MODULES = """
    applying arenas calls copies cuda decision devices entries folders forking gpu_use guards handlers identity
    importing interruptions loading logs model_files names noting offers option_calls output own_session plugins
    policies process protobuf recommend recording records reverting sampling session_options sessions setting tallies
    tuned tuned_session verdicts webgpu
"""


def wanted_files(environment: Environment, *, autoload: bool) -> dict[Path, bytes | None]:
    """Each file's content, or None where it must not exist. Each is written after the files that it needs.

    The modules go into a subpackage of their own, which `__init__.py` imports. So a program has the modules of one
    release, also if it imports some of them after an update.
    """
    sources = {}
    with reads.about("records"):  # a new version of this tool is no change to the environment
        for path in [*sorted((_SOURCE / PACKAGE).rglob("*.py")), _SOURCE / AUTOLOAD]:
            reads.note(path)
            sources[path.relative_to(_SOURCE).as_posix().removeprefix(f"{PACKAGE}/")] = path.read_bytes()
    site = Path(environment.python.scheme["purelib"])
    start_up = {
        site / AUTOLOAD: sources.pop(AUTOLOAD),
        site / PTH: b"import imprint_autoload; imprint_autoload.install()\n",
        site / "imprint_runtime.start": b"imprint_autoload:install\n",  # newer Pythons run this, and not the line above
    }
    release = f"release_{hashlib.sha256(repr(sources).encode()).hexdigest()[:12]}"
    package = {site / PACKAGE / release / name: source for name, source in sources.items()}
    package[site / PACKAGE / "__init__.py"] = _INIT.format(release=release).encode()
    if autoload:
        return {**package, **start_up}
    return dict.fromkeys(reversed(start_up)) | package


def files_to_uninstall(environment: Environment) -> dict[Path, bytes | None]:
    """Those of every release, in an order in which no program starts a part of the hook."""
    package = Path(environment.python.scheme["purelib"], PACKAGE)
    files = [*reversed(wanted_files(environment, autoload=True)), *package.glob(f"{_RELEASE}/**/*.py")]
    files += [package / f"{name}.py" for name in _LOOSE_MODULES.split()]
    return outdated(dict.fromkeys(files))


def top_of(file: Path) -> Path:
    """The entry of site-packages that a file of the hook is, or lies in."""
    return next((folder for folder in file.parents[:3] if folder.name == PACKAGE), file)


def is_missing(outdated_files: dict[Path, bytes | None]) -> bool:
    """Whether programs lack the hook. One that is only out of date has its modules elsewhere, and works."""
    missing = {path.name for path, content in outdated_files.items() if content and not path.is_file()}
    for path in outdated_files:
        if path.parts[-2:] == (PACKAGE, "__init__.py") and path.is_file():
            return PTH in missing or AUTOLOAD in missing
    return bool(missing)


def compile_files(environment: Environment) -> None:
    """A program that may not write bytecode, as in most containers, would compile the hook on every start."""
    site = Path(environment.python.scheme["purelib"])
    sources = [str(site / PACKAGE), str(site / AUTOLOAD)]
    Child([environment.python.executable, "-I", "-S", "-m", "compileall", "-q", *sources], timeout=60).wait()


def outdated(files: Mapping[Path, bytes | None]) -> dict[Path, bytes | None]:
    return {path: content for path, content in files.items() if content_of(path) != content}


def content_of(path: Path) -> bytes | None:
    with suppress(OSError):
        if reads.is_file(path):
            return path.read_bytes()
    return None
