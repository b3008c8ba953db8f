"""Our own files in site-packages: `imprint_runtime`, and the start-up hook.

No package owns them, so `pip freeze` does not list them and `uv sync` does not remove them.
"""

from pathlib import Path

from .. import target
from .._plumbing.children import Child
from .locate import Environment

_SOURCE = Path(target.__file__).parent
PACKAGE = "imprint_runtime"
AUTOLOAD = "imprint_autoload.py"
PTH = "imprint_runtime.pth"


def wanted_files(environment: Environment, *, helper: bool, autoload: bool) -> dict[Path, bytes | None]:
    """Each file's content, or None where it must not exist. The package comes before the files that start it."""
    modules = sorted((_SOURCE / PACKAGE).glob("*.py"), key=lambda path: (path.name == "__init__.py", path.name))
    package = {f"{PACKAGE}/{path.name}": path.read_bytes() for path in modules}
    start_up = {
        AUTOLOAD: (_SOURCE / AUTOLOAD).read_bytes(),
        PTH: b"import imprint_autoload; imprint_autoload.install()\n",
        "imprint_runtime.start": b"imprint_autoload:install\n",  # newer Pythons run this, and not the line above
    }
    files: dict[str, bytes | None] = {} if helper and autoload else dict.fromkeys(reversed(start_up))
    files |= package if helper else dict.fromkeys(package)
    if helper and autoload:
        files |= start_up
    site = Path(environment.python.scheme["purelib"])
    return {site / name: content for name, content in files.items()}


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
        return path.read_bytes() if path.is_file() else None
    except OSError:
        return None
