"""A copy of a bundle's locks in `.imprint`, so that the environment can do without the bundle once it is unplugged."""

import hashlib
import re
from contextlib import suppress
from pathlib import Path

from .._plumbing import reads
from .._plumbing.files import delete_listed, is_link, read_text
from ..environment.hook import content_of, outdated
from ..errors import SetupError
from ..lockfile import BUILD_OF_LOCK, lock_path, logical_lines, notes_in

BUNDLE_FILE = "bundle.json"

_NAME = re.compile("locks-[0-9a-f]{12}")
_HEADER = "# A copy of a bundle's lock, kept by imprint-setup.\n"


def copy_of(bundle: Path, home: Path) -> tuple[str, dict[Path, bytes | None]]:
    """The copy's name, and its files that are still to be written. The name comes from the content."""
    files = {}
    for name in BUILD_OF_LOCK:
        path = lock_path(bundle, name)
        with suppress(OSError, SetupError):  # a run that needs this lock has reported that
            files[path.name] = _pins_and_notes(read_text(path, megabytes=16))
    files[BUNDLE_FILE] = content_of(bundle / BUNDLE_FILE) or b"{}"
    folder = home / f"locks-{hashlib.sha256(repr(files).encode()).hexdigest()[:12]}"
    return folder.name, outdated({folder / name: data for name, data in files.items()})


def find_copy(home: Path, name: str | None) -> Path | None:
    if name and _NAME.fullmatch(name) and reads.is_file(lock_path(home / name, "cpu")):
        return home / name
    return None


def copies_in(home: Path) -> dict[Path, list[str]]:
    """Each copy's files. The locks come last, since their first line is the proof that the folder is ours."""
    copies = {}
    for folder in sorted(home.glob("locks-*")):
        locks = []
        for name in BUILD_OF_LOCK:
            path = lock_path(folder, name)
            if (content_of(path) or b"").startswith(_HEADER.encode()):
                locks.append(str(path))
        if locks and _NAME.fullmatch(folder.name) and not is_link(folder):
            copies[folder] = [str(folder / BUNDLE_FILE), *locks]
    return copies


def remove_copies(home: Path, kept: str | None = None) -> None:
    for folder, files in copies_in(home).items():
        if folder.name != kept:
            delete_listed(folder, files[:1], records=files[1:])


def _pins_and_notes(lock: str) -> bytes:
    """A lock without its options and other comments: they can hold a password, and every user reads the copy."""
    notes = [f"# {kind}: {words}\n" for kind, words in notes_in(lock) if "://" not in words]
    pins = [f"{line}\n" for _, line in logical_lines(lock) if not line.startswith("-")]
    return "".join([_HEADER, *notes, *pins]).encode()
