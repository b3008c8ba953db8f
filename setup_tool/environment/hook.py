"""Our own files in site-packages: `imprint_runtime`, and the start-up hook.

No package owns them, so `pip freeze` does not list them and `uv sync` does not remove them.
"""

import os
from pathlib import Path

from .. import target
from .._plumbing import reads
from .._plumbing.children import Child
from .locate import Environment

_SOURCE = Path(target.__file__).parent
PACKAGE = "imprint_runtime"
AUTOLOAD = "imprint_autoload.py"
PTH = "imprint_runtime.pth"
_RETIRED = ("webgpu.py",)  # modules that only earlier releases wrote


def wanted_files(environment: Environment, *, helper: bool, autoload: bool) -> dict[Path, bytes | None]:
    """Each file's content, or None where it must not exist, in order: a file is there only while those it needs are."""
    site = Path(environment.python.scheme["purelib"])
    reads.note(_SOURCE / AUTOLOAD, *(_SOURCE / PACKAGE).glob("*.py"))
    package = _package_files(site / PACKAGE)
    start_up = {
        site / AUTOLOAD: (_SOURCE / AUTOLOAD).read_bytes(),
        site / PTH: b"import imprint_autoload; imprint_autoload.install()\n",
        site / "imprint_runtime.start": b"imprint_autoload:install\n",  # newer Pythons run this, and not the line above
    }
    retired: dict[Path, bytes | None] = {site / PACKAGE / name: None for name in _RETIRED}
    if helper and autoload:
        return retired | package | start_up
    files = dict.fromkeys(reversed(start_up)) | retired
    if helper:
        return files | package
    return files | dict.fromkeys(package)


def _package_files(folder: Path) -> dict[Path, bytes]:
    """In an upgrade, a new module is written before those that import it."""

    def order(source: Path) -> tuple[bool, bool, str]:
        return source.name == "__init__.py", os.path.exists(folder / source.name), source.name

    return {folder / source.name: source.read_bytes() for source in sorted((_SOURCE / PACKAGE).glob("*.py"), key=order)}


def is_missing(outdated_files: dict[Path, bytes | None]) -> bool:
    """The hook of another release still works, although it lacks some of this one's files."""
    missing = {path.name for path, content in outdated_files.items() if content and not path.is_file()}
    is_of_another_release = any(path.name == AUTOLOAD and path.is_file() for path in outdated_files)
    if is_of_another_release:
        return PTH in missing
    return bool(missing)


def starts(environment: Environment) -> bool:
    """Whether the file that starts the hook is there."""
    return Path(environment.python.scheme["purelib"], PTH).is_file()


def compile_files(environment: Environment) -> Child:
    """A program that may not write bytecode, as in most containers, would compile the hook on every start."""
    files = wanted_files(environment, helper=True, autoload=True)
    sources = [str(path) for path in files if path.suffix == ".py" and path.is_file()]
    return Child([environment.python.executable, "-I", "-S", "-m", "compileall", "-q", *sources], timeout=60)


def outdated(files: dict[Path, bytes | None]) -> dict[Path, bytes | None]:
    return {path: content for path, content in files.items() if content_of(path) != content}


def content_of(path: Path) -> bytes | None:
    try:
        return path.read_bytes() if reads.is_file(path) else None
    except OSError:
        return None
