"""Our own files in site-packages: `imprint_runtime`, and the start-up hook.

No package owns them, so `pip freeze` does not list them and `uv sync` does not remove them.
"""

import re
from graphlib import TopologicalSorter
from pathlib import Path

from .. import target
from .._plumbing import reads
from .._plumbing.children import Child
from .locate import Environment

_SOURCE = Path(target.__file__).parent
PACKAGE = "imprint_runtime"
AUTOLOAD = "imprint_autoload.py"
PTH = "imprint_runtime.pth"
_RETIRED = ("webgpu.py", "arenas.py", "option_calls.py", "reverting.py")  # which earlier releases wrote
_IMPORT = re.compile(r"from \.(\w*) import ([\w, ]*\w)")


def wanted_files(environment: Environment, *, helper: bool, autoload: bool) -> dict[Path, bytes | None]:
    """Each file's content, or None where it must not exist. Each is written after the files that it needs."""
    site = Path(environment.python.scheme["purelib"])
    package = {site / PACKAGE / f"{name}.py": source for name, source in _modules().items()}
    start_up = {
        site / AUTOLOAD: _source_of(_SOURCE / AUTOLOAD),
        site / PTH: b"import imprint_autoload; imprint_autoload.install()\n",
        site / "imprint_runtime.start": b"imprint_autoload:install\n",  # newer Pythons run this, and not the line above
    }
    if helper and autoload:
        return {**package, **start_up}
    no_start_up = dict.fromkeys(reversed(start_up))
    if helper:
        return no_start_up | package
    return no_start_up | dict.fromkeys([*package, *(site / PACKAGE / name for name in _RETIRED)])


def _modules() -> dict[str, bytes]:
    """The package's modules, each after those that it imports: programs go on starting during an upgrade."""
    sources = {path.stem: _source_of(path) for path in sorted((_SOURCE / PACKAGE).glob("*.py"))}
    order: TopologicalSorter[str] = TopologicalSorter()
    for name, source in sources.items():
        order.add(name)
        for module, names in _IMPORT.findall(source.decode()):
            order.add(name, *(module or names).split(", "))
    return {name: sources[name] for name in order.static_order()}


def _source_of(path: Path) -> bytes:
    with reads.about("records"):  # a new version of this tool is no change to the environment
        reads.note(path)
    return path.read_bytes()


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
