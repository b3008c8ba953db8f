"""Reads small files however people saved them, and writes, moves and deletes files safely."""

import base64
import errno
import hashlib
import json
import os
import shutil
import stat
import sys
import time
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path

from ..errors import SetupError, file_errors
from . import reads

MEGABYTE = 1 << 20
_JUNCTION = 0xA0000003  # IO_REPARSE_TAG_MOUNT_POINT, which `stat` names only on Windows
# The first file in a temporary folder of ours and the last to go, so that a later run knows whose the folder is.
MARKER = "made-by-imprint-setup"


def read_text(path: Path, megabytes: int) -> str:
    """The text of a file in UTF-8, UTF-16 or UTF-32, with plain line ends.

    A legacy code page's own letters become U+FFFD.
    """
    reads.note(path)
    if not stat.S_ISREG(path.stat().st_mode):  # opening a FIFO would wait for ever
        raise SetupError("file_error", f"{path} is not a regular file.", "Move it away and run again.")
    with path.open("rb") as file:
        data = file.read(megabytes * MEGABYTE + 1)
    if len(data) > megabytes * MEGABYTE:
        fix = "Check that it is the right file; if it is damaged, move it away and run again."
        raise SetupError("file_too_large", f"{path} is over {megabytes} MB, far more than such a file ever holds.", fix)
    text = data.decode(json.detect_encoding(data), errors="replace")
    text = text.replace("\r\n", "\n").replace("\r", "\n")
    # Joined files have a byte order mark in the middle; DOS tools end a file with Ctrl-Z.
    return text.replace("\ufeff", "").rstrip("\x1a")


def write_atomically(path: Path, data: bytes, *, durable: bool = True) -> None:
    """A file that we can make again need not be `durable`: flushing waits for all else that is being written."""
    path = Path(os.path.realpath(path))
    draft = Path(draft_of(path))
    with file_errors(path):
        make_folder(path.parent)
        try:
            draft.unlink(missing_ok=True)
            with draft.open("xb") as file:
                file.write(data)
                if durable:
                    file.flush()
                    os.fsync(file.fileno())
            if path.exists():
                shutil.copymode(path, draft)
                _take_owner(draft, path.stat())
            else:
                share_like(draft, path.parent.stat())
            _replace(draft, path)
        finally:
            with suppress(OSError):
                draft.unlink()


def draft_of(path: str | Path) -> str:
    """Where a file is written before it takes its name."""
    folder, name = os.path.split(path)
    return os.path.join(folder, f".{name}.tmp")


def move(source: str | Path, destination: str | Path) -> None:
    """`destination` appears whole or not at all, also on another file system. The file keeps its time."""
    try:
        _replace(source, destination)
    except OSError as error:
        if error.errno != errno.EXDEV:
            raise
        copy_atomically(source, destination)
        _take_owner(destination, os.lstat(source))
        os.unlink(source)


def move_folder(source: Path, destination: Path, first: Iterable[Path] = ()) -> None:
    """Moves a folder in one step; or onto another file system file by file, starting with `first`."""
    try:
        _replace(source, destination)
    except OSError as error:
        if error.errno != errno.EXDEV:
            raise
        for path in dict.fromkeys([*first, *map(Path, files_under(source))]):
            moved = destination / path.relative_to(source)
            make_folder(moved.parent)
            move(path, moved)


def copy_atomically(source: str | Path, destination: str | Path) -> None:
    draft = draft_of(destination)
    try:
        shutil.copy2(source, draft, follow_symlinks=False)
        _replace(draft, destination)
    finally:
        with suppress(FileNotFoundError):
            os.unlink(draft)


def link_or_copy(source: str | Path, destination: str | Path) -> None:
    try:
        os.link(source, destination)
    except OSError:  # another file system, or one without hard links
        shutil.copy2(source, destination)


def _replace(source: str | Path, destination: str | Path) -> None:
    # Windows' virus scanners and indexers hold a new file open for a moment.
    for pause in (0.05, 0.2, 0.5, 1, 2) if os.name == "nt" else ():
        with suppress(PermissionError):
            return os.replace(source, destination)
        time.sleep(pause)
    return os.replace(source, destination)


def make_folder(folder: Path) -> None:
    """Makes a folder and its parents. Each new folder is as accessible as the one that holds it."""
    if folder.is_dir():
        return
    if folder.parent != folder:
        make_folder(folder.parent)
    folder.mkdir(exist_ok=True)
    share_like(folder, folder.parent.stat())


def share_like(path: str | Path, folder: os.stat_result) -> None:
    """Whoever owns or can read the folder can do so with this new file, whatever our user and umask are."""
    if sys.platform == "win32":
        return
    mode = os.lstat(path).st_mode
    wanted = mode | (folder.st_mode & (0o555 if mode & stat.S_IXUSR else 0o444))
    if wanted != mode:
        with suppress(PermissionError):
            os.chmod(path, stat.S_IMODE(wanted))
    _take_owner(path, folder)


def is_another_users(status: os.stat_result) -> bool:
    """Whether we are root, at work on what belongs to someone else."""
    return sys.platform != "win32" and os.geteuid() == 0 and status.st_uid != 0


def _take_owner(path: str | Path, model: os.stat_result) -> None:
    if sys.platform != "win32" and is_another_users(model):
        with suppress(OSError):  # a user namespace or NFS may not allow it
            os.lchown(path, model.st_uid, model.st_gid)


def has_hash(path: str | Path, recorded: str) -> bool:
    """`recorded` is as in a wheel's RECORD. One of an unknown kind cannot be told wrong."""
    algorithm, _, expected = recorded.partition("=")
    if algorithm not in ("sha256", "sha384", "sha512"):
        return os.path.isfile(path)
    try:
        with open(path, "rb") as file:
            digest = hashlib.file_digest(file, algorithm).digest()
    except (OSError, ValueError):
        return False
    return expected.rstrip("=") in (base64.urlsafe_b64encode(digest).decode().rstrip("="), digest.hex())


def is_link(path: str | Path) -> bool:
    """Whether it is a link or a junction.

    Windows users link folders with junctions, and `os.rmdir` removes one however full it is.
    """
    try:
        status = os.lstat(path)
    except OSError:
        return False
    return stat.S_ISLNK(status.st_mode) or getattr(status, "st_reparse_tag", 0) == _JUNCTION


def files_under(folder: str | Path) -> list[str]:
    """Links to folders count as files, and are not followed."""
    if os.path.islink(folder) or os.path.isfile(folder):
        return [str(folder)]
    found = []
    for parent, folders, names in os.walk(folder):
        links = [name for name in folders if os.path.islink(os.path.join(parent, name))]
        found += [os.path.join(parent, name) for name in names + links]
    return found


def compiled_files(paths: Iterable[str]) -> list[str]:
    """The bytecode that Python has cached for these files."""
    modules, found = set(map(os.path.split, paths)), []
    for folder in {folder for folder, name in modules if name.endswith(".py")}:
        with suppress(OSError):
            for entry in list(os.scandir(os.path.join(folder, "__pycache__"))):
                if (folder, entry.name.partition(".")[0] + ".py") in modules:
                    found.append(entry.path)
    return sorted(found)


def is_newer(path: Path, than: Path) -> bool:
    """A file that exists is newer than one that does not."""
    if not os.path.isfile(path):
        return False
    return not os.path.isfile(than) or os.path.getmtime(path) > os.path.getmtime(than)


def writable(folder: Path) -> bool:
    """Whether `folder` can be written, or made. Writes nothing."""
    nearest = nearest_existing(folder)
    return nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK)


def nearest_existing(path: Path) -> Path:
    return next(filter(os.path.exists, (path, *path.parents)), path)


def listed_files(folder: Path, names: Iterable[str]) -> list[str]:
    """The paths of these names, without those that `..` or a link would put outside the folder."""
    real_folder = os.path.realpath(folder)
    is_inside = cache(lambda parent: Path(os.path.realpath(parent)).is_relative_to(real_folder))
    paths = []
    for name in names:
        path = os.path.normpath(os.path.join(folder, name))
        if "\0" not in name and is_inside(os.path.dirname(path)):
            paths.append(path)
    return paths


def delete_listed(folder: Path, files: Sequence[str], records: Sequence[str] = ()) -> None:
    """Deletes the files, then the folders that this leaves empty, up to `folder` itself.

    Raises the first error, after going on past it. The `records` that list the files go only once all of those have, so
    that a later run can finish the work.
    """
    errors = _delete(files) or _delete(records)
    prune({str(folder), *map(os.path.dirname, [*files, *records])}, keep=[str(folder.parent)])
    if errors:
        raise errors[0]


def _delete(files: Sequence[str]) -> list[OSError]:
    errors = []
    for path in filter(is_file_or_link, [*map(draft_of, files), *files]):
        try:
            Path(path).unlink(missing_ok=True)
        except OSError as error:
            errors.append(error)
    return errors


def prune(folders: Iterable[str], keep: Collection[str]) -> None:
    """Removes those that are empty, and then their parents, short of the ones to `keep`."""
    for folder in sorted(folders, reverse=True):
        with suppress(OSError):
            while folder not in keep and not is_link(folder):
                with suppress(FileNotFoundError):
                    os.rmdir(folder)
                folder = os.path.dirname(folder)


def remove_emptied(folder: Path) -> None:
    """A temporary folder, with its marker. If anything else is left in it, the marker stays and this raises OSError."""
    if os.listdir(folder) == [MARKER]:
        (folder / MARKER).unlink()
    folder.rmdir()


def is_file_or_link(path: str) -> bool:
    return os.path.isfile(path) or os.path.islink(path)


def size_of(files: Iterable[str]) -> int:
    """The bytes that deleting them frees. A file that has another hard link frees none."""
    size = 0
    for path in files:
        with suppress(OSError):
            status = os.lstat(path)
            if status.st_nlink == 1:
                size += status.st_size
    return size
